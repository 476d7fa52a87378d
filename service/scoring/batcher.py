"""Scores the requests that are waiting together, and never waits for more."""

import asyncio
from collections import deque
from time import perf_counter
from typing import NamedTuple

from model_store.common.compiled import Doubles
from model_store.common.errors import UserError
from service.scoring.loaded_version import Model, Scorable

# The loop reads its sockets between batches, so no batch may take long.
_BATCH_RECORDS = 128


class _Waiting(NamedTuple):
    model: Model
    role: str
    part: Scorable
    scores: asyncio.Future[Doubles]


class Batcher:
    """Runs on the event loop: handing a batch to a thread costs more than scoring a record.

    The batch is scheduled behind the handlers of all requests that have arrived, so those join it.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: deque[_Waiting] = deque()
        self._scheduled = False
        self._quiet = True
        self.waiting_records = 0
        self.last_finished = 0.0

    async def score(self, model: Model, role: str, part: Scorable) -> Doubles:
        if self._quiet and not self._scheduled:
            # Requests are coming one at a time, so waiting for the loop's turn would gather none.
            self._schedule()
            (result,) = model.score([part], role)
            if isinstance(result, UserError):
                raise result
            return result
        scores: asyncio.Future[Doubles] = self._loop.create_future()
        self._queue.append(_Waiting(model, role, part, scores))
        self.waiting_records += part.size
        if not self._scheduled:
            self._schedule()
        return await scores

    def _schedule(self) -> None:
        self._scheduled = True
        self._loop.call_soon(self._score_next)

    def _take_batch(self) -> list[_Waiting]:
        queue = self._queue
        batch = [queue.popleft()]
        first, records = batch[0], batch[0].part.size
        while queue and records + queue[0].part.size <= _BATCH_RECORDS:
            if (
                queue[0].part.layout is not first.part.layout
                or queue[0].role != first.role
                or type(queue[0].part) is not type(first.part)
            ):
                break
            records += queue[0].part.size
            batch.append(queue.popleft())
        self.waiting_records -= records
        return batch

    def _score_next(self) -> None:
        # If it was quiet, one request of this turn has been scored already, without queueing.
        self._quiet = len(self._queue) + self._quiet <= 1
        # A canary's requests lie between the others', so one turn may take several batches.
        enough = self.waiting_records - _BATCH_RECORDS
        while self._queue and self.waiting_records > enough:
            batch = self._take_batch()
            results: list[Doubles | UserError] | list[Exception]
            try:
                results = batch[0].model.score([waiting.part for waiting in batch], batch[0].role)
            except Exception as error:  # Each waiting request reports it.
                results = [error] * len(batch)
            for waiting, result in zip(batch, results, strict=True):
                if waiting.scores.cancelled():
                    continue
                if isinstance(result, Exception):
                    waiting.scores.set_exception(result)
                else:
                    waiting.scores.set_result(result)
        self.last_finished = perf_counter()
        self._scheduled = False
        if self._queue:
            self._quiet = False
            self._schedule()
