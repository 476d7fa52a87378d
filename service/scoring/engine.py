"""The path that every scoring request takes."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from model_store.common.errors import Overloaded
from model_store.common.failures import Failures
from model_store.features.requests.payload import Decoded, Payload
from model_store.feedback.request_ids import make_request_id
from model_store.feedback.roles import ScoreRole
from model_store.scoring.runtime import Device
from service.scoring.batcher import Batcher
from service.scoring.loaded_version import LoadedVersion, Scores, join_scores
from service.scoring.ranking import Ranking
from service.scoring.served_versions import ServedVersions
from service.scoring.slices import decode, slices_of
from service.scoring.trials import Trials
from service.scoring.version_watcher import VersionWatcher
from service.settings import MAX_QUEUE, Settings
from service.side_threads import aside
from service.telemetry.impression_log import ImpressionLog, Scored
from service.telemetry.tally import Tally
from service.telemetry.ticks import Ticks

_HEAVY_QUEUES = 32
_TOO_MANY = "Too many records are waiting; try again shortly."


class Asked(NamedTuple):
    """What a request says outside its body."""

    top_k: int | None = None
    rank_by: str | None = None


NOTHING_ASKED = Asked()


class Engine:
    def __init__(
        self,
        settings: Settings,
        watcher: VersionWatcher,
        tally: Tally,
        log: ImpressionLog | None,
        failures: Failures,
        endpoint: str | None,
        device: Device,
    ) -> None:
        self._max_queue = settings.max_queue or MAX_QUEUE[device]
        self._endpoint = endpoint
        self._batcher = Batcher()
        self.trials = Trials(self._batcher, tally, log, settings.max_records, failures)
        self.settings = settings
        self._watcher = watcher
        self._tally = tally
        self._log = log
        self._ticks = Ticks()
        self._heavy_records = 0

    def admit(self) -> ServedVersions:
        """The versions for a new request, unless the worker is overloaded or not ready."""
        if self._batcher.light_records >= self._max_queue:
            raise Overloaded(_TOO_MANY)
        return self._watcher.require_served()

    def pass_time(self) -> None:
        if self._log:
            tick = self._ticks.next()
            self._log.pass_time(self._ticks.writer, tick)

    async def _decode(self, payload: Payload, version: LoadedVersion) -> Decoded:
        started = time.perf_counter()
        request = await decode(payload, version.layouts, self.settings.max_records)
        self._tally.stage_seconds["decode"] += time.perf_counter() - started
        return request

    async def _route(
        self, served: ServedVersions, payload: Payload
    ) -> tuple[LoadedVersion, ScoreRole, Decoded]:
        """Between the active version and the canary."""
        assert served.canary
        request = None
        if served.sticky_column is None:
            to_canary = served.goes_to_canary(())
        elif (first := await self._decode(payload, served.active)).is_light:
            request = first._replace(parts=tuple(first.parts))
            to_canary = served.goes_to_canary(request.parts)
        else:  # This uses its parts up.
            to_canary = await aside(served.goes_to_canary, first.parts)
        if to_canary:
            return served.canary, "canary", await self._decode(payload, served.canary)
        return served.active, "active", request or await self._decode(payload, served.active)

    async def _score_heavy(
        self, version: LoadedVersion, role: ScoreRole, request: Decoded
    ) -> Scores:
        """Heavy requests have an allowance of their own, so they never crowd out light ones."""
        if self._heavy_records >= _HEAVY_QUEUES * self._max_queue:
            raise Overloaded(_TOO_MANY)
        self._heavy_records += request.size
        try:
            pieces = [
                await self._batcher.score(version, role, piece)
                async for piece in slices_of(version, request)
            ]
        finally:
            self._heavy_records -= request.size
        return join_scores(pieces)

    async def score(
        self,
        payload: Payload,
        asked: Asked = NOTHING_ASKED,
        is_trusted: Callable[[], bool] = bool,
        allow_canary: bool = True,
    ) -> tuple[Scored, Ranking | None]:
        """The request's scores from one version, and its ranking if it asks for one."""
        served = self.admit()
        if served.canary and allow_canary:
            version, role, request = await self._route(served, payload)
        else:
            version, role = served.active, "active"
            request = await self._decode(payload, version)
        factors = None
        if (formula := asked.rank_by if request.rank_by is None else request.rank_by) is not None:
            limit = self.settings.max_records
            read = partial(version.ranker.read_factors, formula, payload, limit, is_trusted())
            factors = read() if request.is_light and payload.is_quick else await aside(read)
        if request.is_light and request.size:
            (part,) = request.parts
            probabilities, recalled, outcomes = await self._batcher.score(version, role, part)
        else:
            probabilities, recalled, outcomes = await self._score_heavy(version, role, request)
        values = version.ranker.values(factors, probabilities, outcomes) if factors else None

        tick = self._ticks.next()
        writer, log = self._ticks.writer, self._log
        is_logged = log is not None and log.takes(payload, request.size, recalled)
        request_id = make_request_id(tick, writer, is_logged, request.size, self._endpoint)
        scored = Scored(
            request_id,
            tick,
            writer,
            is_logged,
            version.name,
            role,
            probabilities,
            payload,
            version.schema,
            recalled,
            outcomes,
        )
        if log and is_logged:
            log.add(scored)
        if role == "canary":
            self.trials.add(scored, served.active, "baseline")
        elif served.shadow:
            self.trials.add(scored, served.shadow, "shadow")
        if top_k := request.top_k or asked.top_k:
            order = np.argsort(-(probabilities if values is None else values), kind="stable")
            return scored, Ranking(values, order[:top_k])
        return scored, Ranking(values, None) if factors else None
