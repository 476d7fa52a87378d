"""One worker process: its parts, and the threads and tasks that run beside its requests."""

import asyncio
import gc
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from model_store.common.failures import Failures
from model_store.registry.heartbeats import Presence, Statistics
from model_store.registry.paths import created
from model_store.registry.store import Store
from model_store.scoring.runtime import Device
from model_store.scoring.scorer import Scorer
from service.chores import Chores
from service.scoring.engine import Engine
from service.scoring.loaded_version import LoadedVersion
from service.scoring.memory_watcher import Loop, MemoryWatcher
from service.scoring.version_watcher import VersionWatcher
from service.settings import Settings
from service.telemetry.feedback_writer import FeedbackWriter
from service.telemetry.impression_log import ImpressionLog
from service.telemetry.replica_tally import SNAPSHOT_SECONDS, ReplicaTally
from service.telemetry.tally import Tally
from service.telemetry.vitals import Vitals

_FIRST_LOAD_SECONDS = 20.0
# How long the loop may wait for the GIL while another thread loads a version or answers an admin.
_GIL_TURN_SECONDS = 0.0002


def _is_running(task: asyncio.Task[None]) -> bool:
    return not task.done()


class Worker:
    def __init__(self, settings: Settings, device: Device, folder: Path, chores: Chores) -> None:
        """The workers of one replica share `folder`."""
        self.chores = chores
        self.settings = settings
        self.device = device
        self.store = Store(settings.store)
        name = secrets.token_hex(4)
        self.failures = Failures()
        self.tally = Tally(self.failures)
        self.replica_tally = ReplicaTally(
            self.tally, created(folder / "tallies") if settings.workers != 1 else None, name
        )
        paths = self.store.paths
        self.log = self.feedback = None
        if settings.log_impressions:
            self.log = ImpressionLog(paths, settings, self.tally, self.failures)
            self.feedback = FeedbackWriter(paths, name, self.tally)
        self.vitals = Vitals(paths, self.failures, self.log)
        presence = Presence(self.store, device, self._statistics)
        self.watcher = VersionWatcher(self.store, self._load, presence, self.tally, self.failures)
        self.engine = Engine(settings, self.watcher, self.tally, self.log, self.failures)
        self._cache = None
        if settings.redis_url and device == "cpu":
            from service.scoring.redis_cache import RedisCache

            self._cache = RedisCache(settings, self.tally)
        self.memory_watcher = MemoryWatcher(
            self.store, folder, self.watcher, self._cache, self.tally, self.failures
        )

    def _load(self, version: str) -> LoadedVersion:
        scorer = Scorer(self.store.bundle(version), self.device, self.settings.threads or 1)
        memory = self.memory_watcher.memory
        memory.refresh()
        tiers = None
        if self._cache:
            from service.scoring.redis_tier import TieredRows

            tiers = TieredRows(scorer, memory, self._cache, self.settings, self.tally)
        loaded = LoadedVersion(scorer, memory, self.tally, tiers)
        self.memory_watcher.prepare(loaded)
        return loaded

    def _statistics(self) -> Statistics:
        """For each heartbeat, on its thread."""
        with suppress(OSError):
            self.vitals.look_at_store(self.memory_watcher.problems)
        served = self.watcher.served
        drift, squares = served.active.drift.report() if served else (None, [])
        return Statistics(
            traffic=self.tally.traffic(),
            trials=self.engine.trials.totals.report(),
            drift=drift,
            drift_squares=squares,
            logged_share=self.log.sampler.share if self.log else None,
            logging_problem=self.log.problem if self.log else None,
        )

    async def _keep_statistics(self) -> None:
        fade = 0.5 ** (2 * SNAPSHOT_SECONDS / self.settings.monitor_seconds)
        while True:
            await asyncio.sleep(SNAPSHOT_SECONDS)
            with self.failures.caught("keeping statistics"):
                self.watcher.notice_pause()
                self.engine.pass_time()
                if served := self.watcher.served:
                    served.active.drift.fade(fade)
                await self.replica_tally.share()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        threads: list[VersionWatcher | ImpressionLog | Loop] = [
            self.watcher,
            *self.memory_watcher.threads,
        ]
        if self.log:
            import_module("model_store.feedback.requests_log")  # Before any request waits for it
            self.engine.pass_time()
            threads.append(self.log)
        for thread in threads:
            thread.start()
        await asyncio.to_thread(self.watcher.first_load_ended.wait, _FIRST_LOAD_SECONDS)
        if self.log:
            await asyncio.to_thread(self.log.has_started.wait, _FIRST_LOAD_SECONDS)
        sys.setswitchinterval(_GIL_TURN_SECONDS)
        gc.freeze()  # Later collections then skip everything that the imports made.
        tasks = [
            asyncio.create_task(self.engine.trials.run(), name="comparisons"),
            asyncio.create_task(self._keep_statistics(), name="statistics"),
        ]
        self.vitals.watched |= {thread.name: thread.is_alive for thread in threads}
        self.vitals.watched |= {task.get_name(): partial(_is_running, task) for task in tasks}
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            for thread in threads:
                thread.stop()
