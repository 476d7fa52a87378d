"""One worker process: its models, and the path that every scoring request takes."""

import asyncio
import gc
import secrets
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from model_store.bundle import reader as files
from model_store.common.compiled import Ints
from model_store.common.errors import Overloaded
from model_store.common.files import replacing
from model_store.feedback.log import LoopFiles
from model_store.registry.store import Store
from model_store.scoring.runtime import Device
from model_store.scoring.scorer import Scorer
from service.payloads.json import Payload
from service.scoring.batcher import Batcher
from service.scoring.loaded_version import Model
from service.scoring.trials import Trials
from service.scoring.version_watcher import Follower
from service.settings import Settings
from service.telemetry.impression_log import ImpressionLog, Scored
from service.telemetry.tally import Tally

SNAPSHOT_SECONDS = 0.25
_FIRST_LOAD_SECONDS = 20.0
# How long the loop may wait for the GIL while another thread loads a version or answers an admin.
_GIL_TURN_SECONDS = 0.0002


class Engine:
    def __init__(self, settings: Settings, device: Device, snapshots: Path | None = None) -> None:
        """The workers of one replica share their counters through the `snapshots` folder."""
        self.settings, self.device, self.snapshots = settings, device, snapshots
        self.store = Store(settings.store)
        self.loop_files = LoopFiles(self.store)
        self.tally = Tally()
        self.follower = Follower(self.store, device, self._load, self.tally, self._statistics)
        self.tag, self._requests = secrets.token_hex(4), count()
        self.log = None
        if settings.log_impressions:
            self.log = ImpressionLog(
                self.loop_files, self.tag, settings.attribution_seconds, self.tally
            )
        self._cache = None
        if settings.redis_url and device == "cpu":
            from service.scoring.redis_tier import RedisCache

            self._cache = RedisCache(settings, self.tally)

    def _load(self, version: str) -> Model:
        scorer = Scorer(self.store.bundle(version), self.device, self.settings.threads or 1)
        if self._cache:
            from service.scoring.redis_tier import TieredRows

            content = scorer.bundle.manifest.checksums[files.EMBEDDINGS]
            scorer.fetch_rows = TieredRows(
                scorer.table, content, self._cache, self.settings, self.tally
            )
        return Model(scorer, self.tally)

    def _statistics(self) -> dict[str, Any]:
        routes = self.follower.routes
        return {
            "traffic": self.tally.traffic(),
            "trials": self.trials.statistics(),
            "drift": routes and routes.active.drift_counts.astype("<f4").tobytes().hex(),
            "logging_problem": self.log and self.log.problem,
        }

    def share_snapshot(self) -> bytes:
        snapshot = self.tally.snapshot()
        if self.snapshots:
            with suppress(OSError), replacing(self.snapshots / self.tag, durable=False) as file:
                file.write(snapshot)
        return snapshot

    async def _keep_statistics(self) -> None:
        fade = 0.5 ** (2 * SNAPSHOT_SECONDS / self.settings.monitor_seconds)
        while True:
            await asyncio.sleep(SNAPSHOT_SECONDS)
            if self.follower.routes:
                self.follower.routes.active.count_drift(fade)
            if self.snapshots:
                await asyncio.to_thread(self.share_snapshot)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.batcher = Batcher()
        self.trials = Trials(self.batcher, self.tally, self.log, self.settings.max_records)
        threads: list[Follower | ImpressionLog] = [self.follower, *([self.log] if self.log else [])]
        for thread in threads:
            thread.start()
        await asyncio.to_thread(self.follower.settled.wait, _FIRST_LOAD_SECONDS)
        sys.setswitchinterval(_GIL_TURN_SECONDS)
        gc.freeze()  # Later collections then skip everything that the imports made.
        tasks = [asyncio.create_task(work) for work in (self.trials.run(), self._keep_statistics())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            for thread in threads:
                thread.stop()

    def admit(self) -> None:
        if self.batcher.waiting_records >= self.settings.max_queue:
            raise Overloaded("Too many records are waiting; try again shortly.")

    async def score(
        self, payload: Payload, top_k: int | None = None, canary: bool = True
    ) -> tuple[Scored, Ints | None]:
        """The request's scores from one version, and its best positions if it asks for them."""
        self.admit()
        routes, limit = self.follower.ready_routes(), self.settings.max_records
        model, role, started = routes.active, "active", time.perf_counter()
        if (
            routes.canary
            and canary
            and routes.goes_to_canary(next(iter(payload.decode(model, limit)[0]), None))
        ):
            model, role = routes.canary, "canary"
        parts, asked = payload.decode(model, limit)
        top_k = asked or top_k
        self.tally.stage_seconds["decode"] += time.perf_counter() - started
        pieces = []
        for part in parts:
            pieces.append(await self.batcher.score(model, role, part))
        probabilities = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0), *pieces])

        now = time.time_ns() // 1_000_000
        request_id = f"{now:011x}-{self.tag}-{next(self._requests):x}"
        scored = Scored(request_id, now, model.version, role, probabilities, payload)
        if self.log:
            self.log.add(scored)
        if role == "canary":
            self.trials.add(scored, routes.active, "baseline")
        elif routes.shadow:
            self.trials.add(scored, routes.shadow, "shadow")
        return scored, np.argsort(-probabilities, kind="stable")[:top_k] if top_k else None
