"""Puts feedback events on the disk, and says which of them will be joined."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

from model_store.common.errors import NotReady
from model_store.common.files import append, sync
from model_store.feedback.ledgers import Progress, read_progress
from model_store.feedback.request_ids import RequestId
from model_store.feedback.settings import read_window
from model_store.registry.paths import Span, StorePaths, created
from service.telemetry.shared_writes import SharedWrites
from service.telemetry.tally import Tally

_PATIENCE_SECONDS = 5.0
_RETRY_SECONDS = 0.025
# After the clock has stepped back, the new writer's ledger takes a moment to appear.
_YOUNG_SECONDS = 2.0

# Only an accepted event will be joined.
Result = Literal["accepted", "late", "not_logged", "lost", "never_issued"]


class CheckedOutcome(NamedTuple):
    window: float | None
    line: bytes


class CheckedEvent(NamedTuple):
    request: RequestId
    line: bytes
    outcomes: list[CheckedOutcome]


def _is_open(request: RequestId, spans: dict[str, list[Span]]) -> bool:
    time = request.time
    return any(span.first <= time < span.last for span in spans[request.writer])


class FeedbackWriter:
    def __init__(self, paths: StorePaths, name: str, tally: Tally) -> None:
        self.endpoint = paths.endpoint
        self._paths = paths
        self._name = name
        self._counters = tally.counters
        self._writes = SharedWrites(self._write)

    async def take(self, events: list[CheckedEvent]) -> list[Result]:
        """Waits until each event's request is on the disk, or is known never to get there."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        results = await self._share_a_write(events)
        while undecided := [at for at, result in enumerate(results) if result is None]:
            if time.monotonic() > deadline:
                raise NotReady("A request has not reached the disk yet; send the feedback again.")
            await asyncio.sleep(_RETRY_SECONDS)
            again = await self._share_a_write([events[at] for at in undecided])
            for at, result in zip(undecided, again, strict=True):
                results[at] = result
        decided = [result for result in results if result]
        for result, count in Counter(decided).items():
            self._counters["feedback_events", result] += count
        return decided

    async def _share_a_write(self, events: list[CheckedEvent]) -> list[Result | None]:
        try:
            return await self._writes(events)
        except OSError as error:
            raise NotReady(f"The feedback was not stored: {error.strerror}.") from None

    def _open_spans(self) -> dict[str, list[Span]]:
        """By writer."""
        spans = defaultdict(list)
        for span in map(Span.of, self._paths.requests_files()):
            spans[span.writer].append(span)
        return spans

    def _write(self, events: list[CheckedEvent]) -> list[Result | None]:
        """None for an event whose request is still on its way to the disk."""
        now, window = time.time(), read_window(self._paths)
        progress_of = cache(partial(read_progress, self._paths))
        open_before = cache(self._open_spans)

        def judge(request: RequestId) -> Result | None:
            if not request.is_logged:
                return "not_logged"
            if now > request.time + window:
                return "late"
            progress = progress_of(request.writer)
            if request.records is None:  # From a writer of format 1, which kept no ledger
                is_known = not progress and _is_open(request, open_before())
                return "accepted" if is_known else "never_issued"
            progress = progress or Progress(0, abs(now - request.time) < _YOUNG_SECONDS)
            if request.tick <= progress.tick:
                return "accepted"
            return None if progress.is_alive else "lost"

        results = [judge(event.request) for event in events]
        accepted = [at for at, result in enumerate(results) if result == "accepted"]
        if accepted:
            self._append(self._paths.feedback_file, [events[at][:2] for at in accepted])
            # The join reads events only after it has closed a file.
            still_open = self._open_spans()
            for at in accepted:
                if not _is_open(events[at].request, still_open):
                    results[at] = "late"

        later = []
        for at, (request, _, outcomes) in enumerate(events):
            if outcomes and results[at] in ("accepted", "late"):
                in_time = [
                    each for each in outcomes if now <= request.time + (each.window or window)
                ]
                later += [(request, each.line) for each in in_time]
                results[at] = "accepted" if in_time == outcomes else "late"
        self._append(self._paths.outcomes_file, later)
        return results

    def _append(
        self, file_for: Callable[[float, str], Path], events: list[tuple[RequestId, bytes]]
    ) -> None:
        file_of = cache(lambda second: file_for(second, self._name))
        lines: defaultdict[Path, list[bytes]] = defaultdict(list)
        for request, line in events:
            lines[file_of(int(request.time))].append(line)
        for path, group in lines.items():
            if not path.exists():
                created(path.parent)
                sync(path.parent.parent)
            append(path, b"\n".join(group) + b"\n")
