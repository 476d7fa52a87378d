"""Scoring a request again with a second version, after its reply, to compare the two."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from time import perf_counter
from typing import NamedTuple

from model_store.common.failures import Failures
from model_store.features.requests.parts import Part
from model_store.feedback.roles import ScoreRole
from service.scoring.batcher import Batcher
from service.scoring.batches import Work, is_full, prefetch, score_batch, take_batch
from service.scoring.loaded_version import LoadedVersion, Scores, Slice, join_scores
from service.scoring.slices import decode, slices_of
from service.telemetry.comparisons import TrialTotals
from service.telemetry.impression_log import ImpressionLog, Scored
from service.telemetry.tally import Tally

_MAX_WAITING = 1024
_MAX_WAITING_BYTES = 32 << 20
_BYTES_AT_A_TIME = 32 << 10
_PAUSE_SECONDS = 0.002
_STALE_SECONDS = 1.0


class _Retrial(NamedTuple):
    served: Scored
    version: LoadedVersion
    role: ScoreRole
    queued: float
    results: list[Scores | Exception]  # One for each part


class Trials:
    """Works only in moments when no request is waiting, and drops what finds no such moment."""

    def __init__(
        self,
        batcher: Batcher,
        tally: Tally,
        log: ImpressionLog | None,
        max_records: int,
        failures: Failures,
    ) -> None:
        self.totals = TrialTotals()
        self._batcher = batcher
        self._counters = tally.counters
        self._log = log
        self._max_records = max_records
        self._failures = failures
        self._queue: deque[_Retrial] = deque()
        self._bytes = 0
        self._arrived = asyncio.Event()

    def add(self, served: Scored, version: LoadedVersion, role: ScoreRole) -> None:
        if len(self._queue) >= _MAX_WAITING or self._bytes > _MAX_WAITING_BYTES:
            self._counters["comparisons", "shed"] += 1
            return
        self._queue.append(_Retrial(served, version, role, perf_counter(), []))
        self._bytes += len(served.payload.body)
        self._arrived.set()

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
            with self._failures.caught("comparing versions"):
                await self._compare_next()
            if not self._queue:
                self._arrived.clear()

    async def _idle_moment(self, deadline: float) -> bool:
        while perf_counter() < deadline:
            await asyncio.sleep(_PAUSE_SECONDS)
            if (
                not self._batcher.waiting_records
                and perf_counter() - self._batcher.last_finished > 1e-4
            ):
                return True
        return False

    async def _compare_next(self) -> None:
        idle = await self._idle_moment(self._queue[0].queued + _STALE_SECONDS)
        taken = self._take_some()
        if idle and await self._score_again(taken):
            for retrial in taken:
                self._record(retrial)
        else:
            self._counters["comparisons", "shed"] += len(taken)

    def _take_some(self) -> list[_Retrial]:
        taken = []
        size = 0
        while self._queue and size < _BYTES_AT_A_TIME:
            taken.append(self._queue.popleft())
            size += len(taken[-1].served.payload.body)
        self._bytes -= size
        return taken

    async def _score_again(self, retrials: list[_Retrial]) -> bool:
        """Fill in their results. False if, after some batch, no further idle moment came."""
        waiting: deque[Work[_Retrial]] = deque()
        for retrial in retrials:
            try:
                async for part in self._parts(retrial):
                    waiting.append(Work(retrial.version, retrial.role, part, retrial))
                    if _is_full(waiting):
                        await _score_all(waiting)
                        if not await self._idle_moment(perf_counter() + _STALE_SECONDS):
                            return False
            except Exception as error:
                retrial.results.append(error)
        await _score_all(waiting)
        return True

    async def _parts(self, retrial: _Retrial) -> AsyncIterator[Part | Slice]:
        request = await decode(retrial.served.payload, retrial.version.layouts, self._max_records)
        if request.is_light:
            for part in request.parts:
                yield part
        else:
            async for piece in slices_of(retrial.version, request):
                yield piece

    def _record(self, retrial: _Retrial) -> None:
        pieces = [result for result in retrial.results if not isinstance(result, Exception)]
        refused = len(pieces) < len(retrial.results)
        self._counters["comparisons", "refused" if refused else "scored"] += 1
        if refused or not pieces:
            return
        again = retrial.served._replace(
            version=retrial.version.name,
            role=retrial.role,
            probabilities=join_scores(pieces).probabilities,
            recalled=(),
        )
        if self._log and again.is_logged:
            self._log.add(again)
        if retrial.role == "shadow":
            self.totals.add("shadow", candidate=again, active=retrial.served)
        else:
            self.totals.add("canary", candidate=retrial.served, active=again)


def _is_full(waiting: deque[Work[_Retrial]]) -> bool:
    records = sum(work.part.size for work in waiting)
    return is_full(waiting[0].version, records, sum(work.part.bytes for work in waiting))


async def _score_all(waiting: deque[Work[_Retrial]]) -> None:
    while waiting:
        batch = take_batch(waiting)
        results = score_batch(batch, await prefetch(batch))
        for work, result in zip(batch, results, strict=True):
            work.receiver.results.append(result)
