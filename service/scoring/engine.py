"""The path that every scoring request takes."""

import time
from itertools import count

import numpy as np

from model_store.common.compiled import Ints
from model_store.common.errors import Overloaded
from model_store.feedback.request_ids import make_request_id
from model_store.feedback.roles import ScoreRole
from service.payloads.base import Payload
from service.scoring.batcher import Batcher
from service.scoring.loaded_version import LoadedVersion
from service.scoring.served_versions import ServedVersions
from service.scoring.trials import Trials
from service.scoring.version_watcher import VersionWatcher
from service.settings import Settings
from service.telemetry.impression_log import ImpressionLog, Scored
from service.telemetry.tally import Tally


class Engine:
    def __init__(
        self,
        settings: Settings,
        watcher: VersionWatcher,
        tally: Tally,
        log: ImpressionLog | None,
        writer: str,
    ) -> None:
        """`writer` names this worker in its request ids."""
        self._batcher = Batcher()
        self.trials = Trials(self._batcher, tally, log, settings.max_records)
        self._settings = settings
        self._watcher = watcher
        self._tally = tally
        self._log = log
        self._writer = writer
        self._requests = count()

    def admit(self) -> ServedVersions:
        """The versions for a new request, unless the worker is overloaded or not ready."""
        if self._batcher.waiting_records >= self._settings.max_queue:
            raise Overloaded("Too many records are waiting; try again shortly.")
        return self._watcher.require_served()

    def _choose(self, served: ServedVersions, payload: Payload) -> tuple[LoadedVersion, ScoreRole]:
        if served.canary:
            parts = payload.decode(served.active.decoder, self._settings.max_records).parts
            if served.goes_to_canary(next(iter(parts), None)):
                return served.canary, "canary"
        return served.active, "active"

    async def score(
        self, payload: Payload, top_k: int | None = None, allow_canary: bool = True
    ) -> tuple[Scored, Ints | None]:
        """The request's scores from one version, and its best positions if it asks for them."""
        served = self.admit()
        started = time.perf_counter()
        version, role = self._choose(served, payload) if allow_canary else (served.active, "active")
        request = payload.decode(version.decoder, self._settings.max_records)
        self._tally.stage_seconds["decode"] += time.perf_counter() - started
        pieces = []
        for part in request.parts:
            pieces.append(await self._batcher.score(version, role, part))
        probabilities = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0), *pieces])

        now = time.time_ns() // 1_000_000
        request_id = make_request_id(now, self._writer, next(self._requests))
        scored = Scored(request_id, now, version.name, role, probabilities, payload)
        if self._log:
            self._log.add(scored)
        if role == "canary":
            self.trials.add(scored, served.active, "baseline")
        elif served.shadow:
            self.trials.add(scored, served.shadow, "shadow")
        top_k = request.top_k or top_k
        return scored, np.argsort(-probabilities, kind="stable")[:top_k] if top_k else None
