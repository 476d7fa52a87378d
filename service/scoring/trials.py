"""Scoring a request again with a second version, after its reply, to compare the two."""

import asyncio
from collections import deque
from itertools import groupby
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from model_store.common.compiled import Doubles
from model_store.common.errors import UserError
from model_store.registry.heartbeats import Heartbeat
from service.scoring.batcher import Batcher
from service.scoring.loaded_version import Model, Scorable
from service.telemetry.impression_log import ImpressionLog, Scored
from service.telemetry.tally import Tally

_MAX_WAITING = 1024
_MAX_WAITING_BYTES = 32 << 20
_PAUSE_SECONDS = 0.002
_STALE_SECONDS = 1.0
_KEPT_PAIRS = 8


class Retrial(NamedTuple):
    served: Scored
    model: Model
    role: str  # "shadow", or "baseline" for the active version on a canary's request
    queued: float


class Trials:
    """Works only in moments when no request is waiting, and drops what finds no such moment."""

    def __init__(
        self, batcher: Batcher, tally: Tally, log: ImpressionLog | None, max_records: int
    ) -> None:
        self._log = log
        self._batcher, self._counters, self._max_records = batcher, tally.counters, max_records
        self._queue: deque[Retrial] = deque()
        self._bytes = 0
        self._arrived = asyncio.Event()
        # For each (role, candidate, active): records, sums of a, c, a*a, c*c, a*c and |a - c|.
        self._sums: dict[tuple[str, str, str], Doubles] = {}

    def add(self, served: Scored, model: Model, role: str) -> None:
        if len(self._queue) >= _MAX_WAITING or self._bytes > _MAX_WAITING_BYTES:
            self._counters["comparisons", "shed"] += 1
            return
        self._queue.append(Retrial(served, model, role, perf_counter()))
        self._bytes += len(served.payload.body)
        self._arrived.set()

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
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
        deadline = self._queue[0].queued + _STALE_SECONDS
        idle = await self._idle_moment(deadline)
        taken, size = [], 0
        while self._queue and size < 32 << 10:
            taken.append(self._queue.popleft())
            size += len(taken[-1].served.payload.body)
        self._bytes -= size
        if not idle:
            self._counters["comparisons", "shed"] += len(taken)
            return
        work: list[tuple[Retrial, Scorable]] = []
        scores: dict[int, list[Doubles | UserError]] = {id(retrial): [] for retrial in taken}
        for retrial in taken:
            try:
                for part in retrial.served.payload.decode(retrial.model, self._max_records)[0]:
                    work.append((retrial, part))
                    if sum(part.size for _, part in work) >= 128:
                        self._score(work, scores)
                        if not await self._idle_moment(perf_counter() + _STALE_SECONDS):
                            self._counters["comparisons", "shed"] += len(taken)
                            return
            except UserError as error:
                scores[id(retrial)].append(error)
        self._score(work, scores)
        for retrial in taken:
            self._record(retrial, scores[id(retrial)])

    @staticmethod
    def _score(
        work: list[tuple[Retrial, Scorable]], scores: dict[int, list[Doubles | UserError]]
    ) -> None:
        for _, alike in groupby(work, lambda item: (item[1].layout, type(item[1]), item[0].role)):
            retrials, parts = zip(*alike, strict=True)
            for retrial, result in zip(
                retrials, retrials[0].model.score(parts, retrials[0].role), strict=True
            ):
                scores[id(retrial)].append(result)
        work.clear()

    def _record(self, retrial: Retrial, pieces: list[Doubles | UserError]) -> None:
        good = [piece for piece in pieces if not isinstance(piece, UserError)]
        self._counters["comparisons", "scored" if len(good) == len(pieces) else "refused"] += 1
        if not good or len(good) < len(pieces):
            return
        served, again = retrial.served, np.concatenate(good)
        if self._log:
            self._log.add(
                served._replace(
                    version=retrial.model.version, role=retrial.role, probabilities=again
                )
            )
        if retrial.role == "shadow":
            key, active, candidate = (
                ("shadow", retrial.model.version, served.version),
                served.probabilities,
                again,
            )
        else:
            key, active, candidate = (
                ("canary", served.version, retrial.model.version),
                again,
                served.probabilities,
            )
        sums = [len(active), active.sum(), candidate.sum(), active @ active, candidate @ candidate]
        sums += [active @ candidate, np.abs(active - candidate).sum()]
        self._sums[key] = self._sums.pop(key, 0.0) + np.array(sums)
        if len(self._sums) > _KEPT_PAIRS:
            del self._sums[next(iter(self._sums))]

    def statistics(self) -> list[Any]:
        return [[*key, sums.tolist()] for key, sums in self._sums.copy().items()]


def comparisons(workers: list[Heartbeat]) -> list[dict[str, Any]]:
    """What all workers have found, for each pair of versions."""
    totals: dict[tuple[str, ...], Doubles] = {}
    for worker in workers:
        for *key, sums in worker.statistics.get("trials", []):
            totals[tuple(key)] = totals.get(tuple(key), 0.0) + np.array(sums)
    found = []
    for (role, version, against), sums in totals.items():
        active, candidate, active_square, candidate_square, product, gap = sums[1:] / sums[0]
        spreads = (active_square - active**2) * (candidate_square - candidate**2)
        found.append(
            {
                "role": role,
                "version": version,
                "active": against,
                "records": int(sums[0]),
                "mean_score": candidate,
                "active_mean_score": active,
                "mean_absolute_difference": gap,
                "correlation": (product - active * candidate) / spreads**0.5
                if spreads > 1e-24
                else None,
            }
        )
    return found
