"""Puts feedback events on the disk before they are acknowledged."""

import asyncio
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import msgspec
from pydantic import Field

from model_store.common.data_models import Strict
from model_store.common.errors import NotReady, UserError
from model_store.common.files import append, sync
from model_store.feedback.request_ids import request_time
from model_store.registry.paths import StorePaths, created
from service.telemetry.impression_log import FLUSH_SECONDS
from service.telemetry.tally import Tally

_CLOCK_SLACK_SECONDS = 60
Positions = list[Annotated[int, Field(ge=0, lt=2**31, strict=True)]]


class Event(Strict):
    request_id: str
    shown: Positions = Field([], description="Positions in the request's records, from 0")
    clicked: Positions = Field([], description="A clicked record counts as shown")


class FeedbackWriter:
    """Events that arrive while the disk is busy share the next write."""

    def __init__(
        self, paths: StorePaths, writer: str, attribution_seconds: float, tally: Tally
    ) -> None:
        self._paths = paths
        self._writer = writer
        self._attribution_seconds = attribution_seconds
        self._counters = tally.counters
        self._lines: defaultdict[Path, list[bytes]] = defaultdict(list)
        self._next_write: asyncio.Task[None] | None = None
        self._disk = asyncio.Lock()

    async def take(self, events: list[Event]) -> int:
        """Returns how many were accepted. The others came after their attribution window."""
        now = time.time()
        times = [request_time(event.request_id) for event in events]
        for event, requested in zip(events, times, strict=True):
            if requested > now + _CLOCK_SLACK_SECONDS:
                raise UserError(f"The request_id {event.request_id!r} lies in the future.")
        accepted = 0
        for event, requested in zip(events, times, strict=True):
            if now <= requested + self._attribution_seconds:
                line = msgspec.json.encode([event.request_id, event.shown, event.clicked])
                self._lines[self._paths.feedback_file(requested, self._writer)].append(line)
                accepted += 1
        if accepted:
            self._next_write = self._next_write or asyncio.create_task(self._write_waiting())
            await asyncio.shield(self._next_write)
            # Feedback is no use without its request, which some worker may still be writing.
            await asyncio.sleep(min(max(times), now) + 3 * FLUSH_SECONDS - time.time())
        self._counters["feedback_events", "accepted"] += accepted
        self._counters["feedback_events", "late"] += len(events) - accepted
        return accepted

    async def _write_waiting(self) -> None:
        async with self._disk:
            lines = self._lines
            self._lines = defaultdict(list)
            self._next_write = None
            try:
                await asyncio.to_thread(self._append, lines)
            except OSError as error:
                raise NotReady(f"The feedback was not stored: {error.strerror}.") from None

    def _append(self, lines: dict[Path, list[bytes]]) -> None:
        for path, group in lines.items():
            if not path.parent.exists():
                self._paths.create_log()
                created(path.parent)
                sync(self._paths.feedback)
            append(path, b"\n".join(group) + b"\n")
