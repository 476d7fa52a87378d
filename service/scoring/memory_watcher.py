"""The threads that keep a worker's tables and counters current, and their files in order."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from model_store.common.failures import Failures, log_failure
from model_store.entities.needs import unmet_needs
from model_store.entities.snapshots import Snapshots
from model_store.registry.heartbeats import wait_for_memory
from model_store.registry.store import Store
from model_store.registry.tables import memory_of
from service.pace import IDLE_POLL_SECONDS, Pace
from service.scoring.loaded_version import LoadedVersion
from service.scoring.version_watcher import VersionWatcher
from service.telemetry.feed_status import FeedStatus, feed_status
from service.telemetry.shared_writes import SharedWrites
from service.telemetry.tally import Tally

if TYPE_CHECKING:
    from service.scoring.redis_cache import RedisCache

_FOLLOW_SECONDS = 0.05
_UPKEEP_SECONDS = 0.25
_SWEEP_SECONDS = 5.0


class Loop(threading.Thread):
    def __init__(
        self, name: str, step: Callable[[], None], seconds: float, failures: Failures
    ) -> None:
        super().__init__(name=name, daemon=True)
        self.wake = threading.Event()
        self._step = step
        self._seconds = seconds
        self._failures = failures
        self._stopping = False

    def run(self) -> None:
        while not self._stopping:
            with self._failures.caught(self.name):
                self._step()
            self.wake.wait(self._seconds)
            self.wake.clear()

    def stop(self) -> None:
        """It waits for no long merge, since that may be cut off at any point."""
        self._stopping = True
        self.wake.set()
        self.join(1)


class MemoryWatcher:
    """One for a worker, since its endpoints share the tables."""

    def __init__(
        self, store: Store, folder: Path, cache: "RedisCache | None", failures: Failures
    ) -> None:
        """The workers of one replica share their encoded tables through `folder`."""
        self.memory = memory_of(store)
        self.snapshots = Snapshots(folder)
        self.endpoints: list[EndpointMemory] = []  # The default one first
        self._store = store
        self._cache = cache
        self._may_write = not store.is_read_only
        self._swept = self._followed_all = 0.0
        # Calls of equal patience share a wait, so that many of them hold only one thread.
        self._waits: defaultdict[float, SharedWrites[float, str | None]] = defaultdict(
            lambda: SharedWrites(self._wait)
        )
        self._follower = Loop(
            "following tables and counters", self._follow, _FOLLOW_SECONDS, failures
        )
        self.threads = [
            self._follower,
            Loop("saving counters", self._flush, _UPKEEP_SECONDS, failures),
            Loop("merging tables and counters", self._merge, _UPKEEP_SECONDS, failures),
        ]

    def _follow(self) -> None:
        default, *named = self.endpoints
        before = default.revision
        with default.attempting("Reading tables and counters"):
            self.memory.refresh()
            default.revision = self.memory.revision
            if self._cache:
                self._cache.forget(self._store, self.memory)
        is_due = time.monotonic() - self._followed_all > IDLE_POLL_SECONDS
        if is_for_all := is_due or default.revision != before:
            self._followed_all = time.monotonic()
        for each in named:
            if is_for_all or not each.pace.is_idle:
                with each.attempting("Reading the counters"):
                    each.memory.counters.refresh()
        default.watcher.report_memory(default.revision)

    def _flush(self) -> None:
        for each in self.endpoints:
            if self._may_write and each.memory.counters.current:
                with each.attempting("Saving the counters"):
                    each.memory.counters.flush_if_due()

    def _merge(self) -> None:
        if must_sweep := time.monotonic() - self._swept > _SWEEP_SECONDS:
            self._swept = time.monotonic()
        for each in self.endpoints:
            served = each.watcher.served
            for version in served.versions if served else ():
                each.prepare(version)
            if self._may_write and each.memory.counters.current:
                with each.attempting("Merging the counters"):
                    each.memory.counters.merge_if_due()
                    if must_sweep:
                        each.memory.counters.sweep()
        with self.endpoints[0].attempting("Merging tables"):
            if must_sweep:
                self.snapshots.sweep()
            for table in self.memory.stored_tables if self._may_write else ():
                table.fold_if_due()
                if must_sweep:
                    table.sweep()

    def _wait(self, patience: list[float]) -> list[str | None]:
        revision = self.memory.new_revision()
        self._follower.wake.set()
        return [wait_for_memory(self._store, revision, max(patience))] * len(patience)

    async def wait_for_workers(self, seconds: float) -> str | None:
        """Until all have every change made so far. Returns the names of any that have not."""
        (late,) = await self._waits[seconds]([seconds])
        return late


class EndpointMemory:
    """The shared tables, and one endpoint's counters."""

    def __init__(
        self,
        store: Store,
        shared: MemoryWatcher,
        watcher: VersionWatcher,
        tally: Tally,
        failures: Failures,
        pace: Pace,
    ) -> None:
        memory = shared.memory
        self.memory = memory.with_counters(store.paths.counters) if store.endpoint else memory
        self.wait_for_workers = shared.wait_for_workers
        self.watcher = watcher
        self.pace = pace
        self.revision = 0
        self._snapshots = shared.snapshots
        self._tally = tally
        self._failures = failures
        self._store_errors: dict[str, str] = {}

    @contextmanager
    def attempting(self, task: str) -> Iterator[None]:
        """A failure is this endpoint's own. No restart would mend one such as a full disk."""
        with self._failures.caught(task.lower()):
            try:
                yield
            except OSError as error:
                self._store_errors[task] = f"{task} fails: {error.strerror}."
            else:
                self._store_errors.pop(task, None)

    def prepare(self, version: LoadedVersion) -> None:
        if version.recall:
            try:
                version.recall.prepare(self._snapshots, version.scorer.bundle.id)
            except OSError as error:
                log_failure(
                    "a table is encoded for each request, since that failed ahead of time", error
                )

    def feed_status(self) -> FeedStatus | None:
        served = self.watcher.served
        live = served and served.active.schema.live
        return feed_status(live, self.memory, self._tally) if live else None

    @property
    def problems(self) -> list[str]:
        """For the health check, which anyone may read."""
        problems = list(self._store_errors.copy().values())
        if self.memory.damage:
            problems.append("Files of tables or counters are damaged; /admin/tables names them.")
        if (served := self.watcher.served) and not served.active.scorer.bundle.manifest.synthetic:
            active = served.active
            if any(unmet_needs(active.schema, self.memory)):
                problems.append(
                    f"The store lacks a table, column or counter that {active.name} needs."
                )
            if (feed := self.feed_status()) and feed.state == "stopped":
                problems.append(
                    "The feed of events has stopped, so records are scored without counters."
                )
        return problems
