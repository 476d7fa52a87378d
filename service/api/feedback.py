"""POST /feedback: which records were shown and clicked, on the disk before it is acknowledged."""

import asyncio
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import msgspec
from pydantic import Field

from model_store.common.errors import Conflict, NotReady, UserError
from model_store.common.files import append, sync
from model_store.features.schema import Strict
from model_store.feedback.log import request_time
from service.scoring.engine import Engine
from service.telemetry.impression_log import FLUSH_SECONDS

Positions = list[Annotated[int, Field(ge=0, lt=2**31, strict=True)]]
_CLOCK_SLACK_SECONDS = 60


class Event(Strict):
    request_id: str
    shown: Positions = Field([], description="Positions in the request's records, from 0")
    clicked: Positions = Field([], description="A clicked record counts as shown")


class Events(Strict):
    events: list[Event]


class Receipt(Strict):
    accepted: int
    late: int = Field(
        description="Events that came after their attribution window, and are dropped"
    )


class FeedbackWriter:
    """Events that arrive while the disk is busy share the next write."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lines: defaultdict[Path, list[bytes]] = defaultdict(list)
        self._next_write: asyncio.Task[None] | None = None
        self._disk = asyncio.Lock()

    async def take(self, events: list[Event]) -> Receipt:
        engine, now = self._engine, time.time()
        if not engine.log:
            raise Conflict("Impression logging is off; start the service with --log-impressions.")
        times = [request_time(event.request_id) for event in events]
        for event, requested in zip(events, times, strict=True):
            if requested > now + _CLOCK_SLACK_SECONDS:
                raise UserError(f"The request_id {event.request_id!r} lies in the future.")
        accepted = 0
        for event, requested in zip(events, times, strict=True):
            if now <= requested + engine.settings.attribution_seconds:
                line = msgspec.json.encode([event.request_id, event.shown, event.clicked])
                self._lines[engine.loop_files.feedback_folder(requested)].append(line)
                accepted += 1
        if accepted:
            self._next_write = self._next_write or asyncio.create_task(self._write_waiting())
            await asyncio.shield(self._next_write)
            # Feedback is no use without its request, which some worker may still be writing.
            await asyncio.sleep(min(max(times), now) + 3 * FLUSH_SECONDS - time.time())
        engine.tally.counters["feedback_events", "accepted"] += accepted
        engine.tally.counters["feedback_events", "late"] += len(events) - accepted
        return Receipt(accepted=accepted, late=len(events) - accepted)

    async def _write_waiting(self) -> None:
        async with self._disk:
            lines, self._lines, self._next_write = self._lines, defaultdict(list), None
            try:
                await asyncio.to_thread(self._append, lines)
            except OSError as error:
                raise NotReady(f"The feedback was not stored: {error.strerror}.") from None

    def _append(self, lines: dict[Path, list[bytes]]) -> None:
        for folder, group in lines.items():
            if not folder.exists():
                self._engine.loop_files.create()
                folder.mkdir(exist_ok=True)
                sync(folder.parent)
            append(folder / f"{self._engine.tag}.jsonl", b"\n".join(group) + b"\n")
