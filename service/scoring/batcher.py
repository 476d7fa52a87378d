"""Scores the requests that are waiting together, and never waits for more."""

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from time import perf_counter

from model_store.common.compiled import Doubles
from model_store.common.errors import UserError
from model_store.features.parts import BATCH_RECORDS, Part
from model_store.feedback.roles import ScoreRole
from service.scoring.batches import Work, score_batch, take_batch
from service.scoring.loaded_version import LoadedVersion


class Batcher:
    """Runs on the event loop: handing a batch to a thread costs more than scoring a record.

    Its turn is scheduled behind the handlers of all requests that have arrived, so those join it.
    """

    def __init__(self) -> None:
        self._queue: deque[Work[asyncio.Future[Doubles]]] = deque()
        self._turn_is_scheduled = False
        # While requests come one at a time, waiting for a turn would gather none. The first of
        # each turn is then scored at once.
        self._come_singly = True
        self.waiting_records = 0
        self.last_finished = 0.0

    async def score(self, version: LoadedVersion, role: ScoreRole, part: Part) -> Doubles:
        if not self._turn_is_scheduled:
            self._schedule_turn()
            if self._come_singly:
                (result,) = version.score([part], role)
                if isinstance(result, UserError):
                    raise result
                return result
        scores: asyncio.Future[Doubles] = self._loop.create_future()
        self._queue.append(Work(version, role, part, scores))
        self.waiting_records += part.size
        return await scores

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    def _schedule_turn(self) -> None:
        self._turn_is_scheduled = True
        self._loop.call_soon(self._take_turn)

    def _take_turn(self) -> None:
        scored_at_once = 1 if self._come_singly else 0
        arrivals = scored_at_once + len(self._queue)
        # The loop reads its sockets between turns, so a turn scores only about one full batch.
        # That may take several small ones, since a canary's requests lie between the others'.
        scored = 0
        while self._queue and scored < BATCH_RECORDS:
            scored += self._score_next_batch()
        self.last_finished = perf_counter()
        self._come_singly = arrivals <= 1
        self._turn_is_scheduled = False
        if self._queue:
            self._schedule_turn()

    def _score_next_batch(self) -> int:
        """Returns how many records it had."""
        batch = take_batch(self._queue)
        records = sum([work.part.size for work in batch])
        self.waiting_records -= records
        results: Sequence[Doubles | Exception]
        try:
            results = score_batch(batch)
        except Exception as error:  # Each waiting request reports it.
            results = [error] * len(batch)
        for work, result in zip(batch, results, strict=True):
            if work.receiver.cancelled():
                continue
            if isinstance(result, Exception):
                work.receiver.set_exception(result)
            else:
                work.receiver.set_result(result)
        return records
