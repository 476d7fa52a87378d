"""Scores the requests that are waiting together, and never waits for more."""

import asyncio
from collections import deque
from functools import cached_property
from time import perf_counter

from model_store.common.errors import UserError
from model_store.features.requests.parts import Part
from model_store.feedback.roles import ScoreRole
from service.scoring.batches import Work, is_full, prefetch, score_batch, take_batch
from service.scoring.loaded_version import LoadedVersion, Ready, Scores, Slice
from service.side_threads import LONGEST_WAIT_SECONDS, expired

Batch = list[Work[asyncio.Future[Scores]]]


class Batcher:
    """Runs on the event loop: handing a batch to a thread costs more than scoring a record.

    Its turn is scheduled behind the handlers of all requests that have arrived, so those join it.
    """

    def __init__(self) -> None:
        self._queue: deque[Work[asyncio.Future[Scores]]] = deque()
        self._turn_is_scheduled = False
        # While requests come one at a time, waiting for a turn would gather none. The first of
        # each turn is then scored at once.
        self._come_singly = True
        self._scored_at_once = 0
        self._waiting_turn: asyncio.Task[None] | None = None  # The loop holds tasks only weakly.
        self.waiting_records = 0
        self.light_records = 0  # Those of them that are no slice of a heavy request
        self.last_finished = 0.0

    async def score(self, version: LoadedVersion, role: ScoreRole, part: Part | Slice) -> Scores:
        if not self._turn_is_scheduled:
            self._schedule_turn()
            if self._come_singly and not version.reads_redis:
                self._scored_at_once = 1
                (result,) = version.score([part], role)
                if isinstance(result, UserError):
                    raise result
                return result
        scores: asyncio.Future[Scores] = self._loop.create_future()
        self._queue.append(Work(version, role, part, scores, perf_counter()))
        self.waiting_records += part.size
        if type(part) is not Slice:
            self.light_records += part.size
        return await scores

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    def _schedule_turn(self) -> None:
        self._turn_is_scheduled = True
        self._loop.call_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._come_singly = self._scored_at_once + len(self._queue) <= 1
        self._scored_at_once = 0
        # The loop reads its sockets between turns, so a turn scores only about one full batch.
        # That may take several small ones, since a canary's requests lie between the others'.
        batches = []
        records = size = 0
        while self._queue and not is_full(self._queue[0].version, records, size):
            batches.append(batch := take_batch(self._queue))
            records += sum([work.part.size for work in batch])
            size += sum([work.part.bytes for work in batch])
        if any(batch[0].asks_redis for batch in batches):
            self._waiting_turn = self._loop.create_task(self._answer_with_redis(batches))
            return
        for batch in batches:
            self._answer(batch)
        self._end_turn(batches)

    async def _answer_with_redis(self, batches: list[Batch]) -> None:
        try:
            for batch in batches:
                self._answer(batch, await prefetch(batch))
        finally:
            self._end_turn(batches)

    def _end_turn(self, batches: list[Batch]) -> None:
        for batch in batches:
            records = sum([work.part.size for work in batch])
            self.waiting_records -= records
            if type(batch[0].part) is not Slice:
                self.light_records -= records
        self.last_finished = perf_counter()
        self._turn_is_scheduled = False
        if self._queue:
            self._schedule_turn()

    @staticmethod
    def _answer(batch: Batch, ready: Ready | None = None) -> None:
        is_stale = perf_counter() - batch[-1].queued > LONGEST_WAIT_SECONDS
        results = [expired() for _ in batch] if is_stale else score_batch(batch, ready)
        for work, result in zip(batch, results, strict=True):
            if work.receiver.cancelled():
                continue
            if isinstance(result, Exception):
                work.receiver.set_exception(result)
            else:
                work.receiver.set_result(result)
