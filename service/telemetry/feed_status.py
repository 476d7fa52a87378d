"""Whether the events that the active version's counters need are coming."""

import time
from typing import Literal

from pydantic import BaseModel

from model_store.entities.counters.values import has_stopped
from model_store.entities.memory import Memory
from model_store.features.counted import Live
from service.telemetry.tally import Tally

_RECENT_SECONDS = 60


class FeedStatus(BaseModel):
    state: Literal["running", "stopped"]
    seconds_since_event: float | None  # None if none has come since training
    label: str
    delay_seconds: float
    stops_after_seconds: float


def feed_status(live: Live, memory: Memory, tally: Tally) -> FeedStatus:
    """As the latest records found it, since their times may be a replay's, or else as of now."""
    counts, now = memory.counters.current, time.time()
    if time.monotonic() - max(tally.counted_at, tally.uncounted_at) < _RECENT_SECONDS:
        is_stopped = tally.uncounted_at > tally.counted_at
    else:
        is_stopped = not counts or has_stopped(counts, live, now)
    fed = memory.counters.last_fed
    return FeedStatus(
        state="stopped" if is_stopped else "running",
        seconds_since_event=fed and max(now - fed, 0),
        label=live.label,
        delay_seconds=live.delay,
        stops_after_seconds=live.longest_gap,
    )
