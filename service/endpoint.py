"""One endpoint in one worker: its parts, and the threads and the task that run beside them."""

import asyncio
import secrets
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import structlog

from model_store.common.failures import Failures
from model_store.registry.heartbeats import Presence, Statistics
from model_store.registry.paths import created
from model_store.registry.store import Store
from model_store.scoring.runtime import Device
from model_store.scoring.scorer import Scorer
from service.pace import Pace
from service.scoring.engine import Engine
from service.scoring.loaded_version import LoadedVersion
from service.scoring.memory_watcher import EndpointMemory, MemoryWatcher
from service.scoring.version_watcher import VersionWatcher
from service.settings import Settings
from service.telemetry.feedback_writer import FeedbackWriter
from service.telemetry.impression_log import ImpressionLog
from service.telemetry.replica_tally import SNAPSHOT_SECONDS, ReplicaTally
from service.telemetry.tally import Tally
from service.telemetry.vitals import Vitals

if TYPE_CHECKING:
    from service.scoring.redis_cache import RedisCache

_log = structlog.get_logger()


class Shared(NamedTuple):
    """What a worker's endpoints have in common."""

    settings: Settings
    device: Device
    folder: Path  # The workers of one replica share it.
    memory: MemoryWatcher
    cache: "RedisCache | None"


class Endpoint:
    def __init__(self, store: Store, shared: Shared, tally: Tally, failures: Failures) -> None:
        settings = shared.settings
        writer = secrets.token_hex(4)
        self.store = store
        self.tally = tally
        self.failures = failures
        self._shared = shared
        self._pace = pace = Pace(may_rest=bool(store.endpoint))
        tallies = shared.folder / "tallies" / (store.root.name if store.endpoint else ".default")
        self.replica_tally = ReplicaTally(
            tally, created(tallies) if settings.workers != 1 else None, writer
        )
        self.log: ImpressionLog | None = None
        self.feedback: FeedbackWriter | None = None
        if settings.log_impressions:
            self.log = ImpressionLog(store.paths, settings, tally, failures, pace)
            self.feedback = FeedbackWriter(store.paths, writer, tally)
        self.vitals = Vitals(store.paths, failures, self.log)
        presence = Presence(store, shared.device, self._statistics)
        self.watcher = VersionWatcher(store, self._load, presence, tally, failures, pace)
        self.memory = EndpointMemory(store, shared.memory, self.watcher, tally, failures, pace)
        self.engine = Engine(
            settings, self.watcher, tally, self.log, failures, store.endpoint, shared.device
        )
        self._threads: list[VersionWatcher | ImpressionLog] = [self.watcher]
        if self.log:
            self._threads.append(self.log)
        self._comparing: asyncio.Task[None] | None = None

    def _load(self, version: str) -> LoadedVersion:
        settings, device, _, _, cache = self._shared
        scorer = Scorer(self.store.bundle(version), device, settings.threads or 1)
        if scorer.refused_int8:
            _log.warning("int8 differs from its probes here, so float32 serves", version=version)
        memory = self.memory.memory
        memory.refresh()
        tiers = None
        if cache:
            from service.scoring.redis_tier import TieredRows

            tiers = TieredRows(scorer, memory, cache, settings, self.tally)
        loaded = LoadedVersion(scorer, memory, self.tally, tiers)
        self.memory.prepare(loaded)
        return loaded

    def _statistics(self) -> Statistics:
        """For each heartbeat, on its thread."""
        with suppress(OSError):
            self.vitals.look_at_store(self.memory.problems)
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

    async def keep_statistics(self) -> None:
        """The worker calls this each `SNAPSHOT_SECONDS`."""
        with self.failures.caught("keeping statistics"):
            self.watcher.notice_pause()
            self.engine.pass_time()
            if served := self.watcher.served:
                served.active.drift.fade(
                    0.5 ** (2 * SNAPSHOT_SECONDS / self._shared.settings.monitor_seconds)
                )
            if not self._pace.is_idle:
                await self.replica_tally.share()

    def start(self) -> None:
        self.engine.pass_time()
        for thread in self._threads:
            thread.start()
        self._comparing = comparing = asyncio.create_task(self.engine.trials.run())
        self.vitals.watched |= {thread.name: thread.is_alive for thread in self._threads}
        self.vitals.watched["comparisons"] = lambda: not comparing.done()

    def wait_until_started(self, seconds: float) -> None:
        """From then on a swap waits for this worker, and feedback finds its ledger."""
        self.watcher.has_reported.wait(seconds)
        if self.log:
            self.log.has_started.wait(seconds)

    async def stop(self) -> None:
        if self._comparing:
            self._comparing.cancel()
        for thread in self._threads:
            await asyncio.to_thread(thread.stop)
