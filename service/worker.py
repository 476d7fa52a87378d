"""One worker process: its parts, and the threads and tasks that run beside its requests."""

import asyncio
import gc
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from model_store.bundle import file_names
from model_store.registry.heartbeats import Presence, Statistics
from model_store.registry.store import Store
from model_store.scoring.runtime import Device
from model_store.scoring.scorer import Scorer
from service.scoring.engine import Engine
from service.scoring.loaded_version import LoadedVersion
from service.scoring.version_watcher import VersionWatcher
from service.settings import Settings
from service.telemetry.feedback_writer import FeedbackWriter
from service.telemetry.impression_log import ImpressionLog
from service.telemetry.replica_tally import SNAPSHOT_SECONDS, ReplicaTally
from service.telemetry.tally import Tally

_FIRST_LOAD_SECONDS = 20.0
# How long the loop may wait for the GIL while another thread loads a version or answers an admin.
_GIL_TURN_SECONDS = 0.0002


class Worker:
    def __init__(self, settings: Settings, device: Device, snapshots: Path | None = None) -> None:
        """The workers of one replica share their counters through the `snapshots` folder."""
        self.settings = settings
        self.device = device
        self.store = Store(settings.store)
        writer = secrets.token_hex(4)  # Names this worker in request ids and in files
        self.tally = Tally()
        self.replica_tally = ReplicaTally(self.tally, snapshots, writer)
        self.log = self.feedback = None
        if settings.log_impressions:
            logging = self.store.paths, writer, settings.attribution_seconds, self.tally
            self.log = ImpressionLog(*logging)
            self.feedback = FeedbackWriter(*logging)
        presence = Presence(self.store, device, self._statistics)
        self.watcher = VersionWatcher(self.store, self._load, presence, self.tally)
        self.engine = Engine(settings, self.watcher, self.tally, self.log, writer)
        self._cache = None
        if settings.redis_url and device == "cpu":
            from service.scoring.redis_tier import RedisCache

            self._cache = RedisCache(settings, self.tally)

    def _load(self, version: str) -> LoadedVersion:
        scorer = Scorer(self.store.bundle(version), self.device, self.settings.threads or 1)
        if self._cache:
            from service.scoring.redis_tier import TieredRows

            content = scorer.bundle.manifest.checksums[file_names.EMBEDDINGS]
            scorer.fetch_rows = TieredRows(
                scorer.table, content, self._cache, self.settings, self.tally
            )
        return LoadedVersion(scorer, self.tally)

    def _statistics(self) -> Statistics:
        served = self.watcher.served
        return Statistics(
            traffic=self.tally.traffic(),
            trials=self.engine.trials.totals.report(),
            drift=served.active.drift.report() if served else None,
            logging_problem=self.log.problem if self.log else None,
        )

    async def _keep_statistics(self) -> None:
        fade = 0.5 ** (2 * SNAPSHOT_SECONDS / self.settings.monitor_seconds)
        while True:
            await asyncio.sleep(SNAPSHOT_SECONDS)
            if self.watcher.served:
                self.watcher.served.active.drift.count_waiting(fade)
            await self.replica_tally.share()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        threads: list[VersionWatcher | ImpressionLog] = [self.watcher]
        if self.log:
            threads.append(self.log)
        for thread in threads:
            thread.start()
        await asyncio.to_thread(self.watcher.first_load_ended.wait, _FIRST_LOAD_SECONDS)
        sys.setswitchinterval(_GIL_TURN_SECONDS)
        gc.freeze()  # Later collections then skip everything that the imports made.
        tasks = [
            asyncio.create_task(work)
            for work in (self.engine.trials.run(), self._keep_statistics())
        ]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            for thread in threads:
                thread.stop()
