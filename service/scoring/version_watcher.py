"""Keeps a worker serving what the store says, and tells the store what it serves."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

import structlog

from model_store.common.errors import NotReady, UserError
from model_store.common.failures import Failures
from model_store.registry.heartbeats import FRESH_SECONDS, Presence, WorkerState
from model_store.registry.state import Serving, State
from model_store.registry.store import Store
from service.pace import Pace
from service.scoring.loaded_version import LoadedVersion
from service.scoring.loads import Loads
from service.scoring.served_versions import ServedVersions
from service.telemetry.tally import Tally

_POLL_SECONDS = 0.05
_NO_MODEL = "No version is active yet; activate one, or train one with `ctrserve train`."
_log = structlog.get_logger()


class VersionWatcher(threading.Thread):
    def __init__(
        self,
        store: Store,
        load: Callable[[str], LoadedVersion],
        presence: Presence,
        tally: Tally,
        failures: Failures,
        pace: Pace,
    ) -> None:
        super().__init__(name="version-watcher", daemon=True)
        self.served: ServedVersions | None = None
        self.first_load_ended = threading.Event()
        self._store = store
        self._named = {"endpoint": store.endpoint} if store.endpoint else {}
        self._presence = presence
        self._counters = tally.counters
        for result in ("done", "refused"):  # Prometheus sees no increase in a series' first value.
            self._counters["swaps", result] += 0
        self._wake = threading.Event()
        self._loads = Loads(load, tally, self._wake)
        self._stopping = False
        self._why_not_ready = "The model is loading."
        self._state = State()
        self._state_stamp: tuple[int, int] | None = None
        self._served_revision = -1
        self._last_proposal = ""
        self._failures = failures
        self._awake_at = math.inf
        self._pauses = self._pauses_caught_up = 0
        self._memory_revision = 0
        self._endpoints: list[str] | None = None
        self._pace = pace
        self.has_reported = threading.Event()

    def report_memory(self, revision: int) -> None:
        if revision != self._memory_revision:
            self._memory_revision = revision
            self._wake.set()

    def report_endpoints(self, folders: list[str]) -> None:
        self._endpoints = folders
        self._wake.set()

    def stir(self) -> None:
        """For a request that does not score."""
        was_idle = self._pace.is_idle
        self._pace.asked_at = time.time()
        if was_idle:
            self._wake.set()

    @property
    def is_catching_up(self) -> bool:
        return self._pauses != self._pauses_caught_up

    @property
    def problem(self) -> str | None:
        """Why nothing serves, although a version is active."""
        is_waiting = self._why_not_ready == _NO_MODEL or not self.first_load_ended.is_set()
        return None if self.served or is_waiting else self._why_not_ready

    def notice_pause(self) -> None:
        """The event loop calls this often. Swaps go on without a process that has been frozen."""
        now = time.time()
        if now - self._awake_at > FRESH_SECONDS / 2:
            self._pauses += 1
            self._wake.set()
        self._awake_at = now

    def require_served(self) -> ServedVersions:
        self.notice_pause()
        self._pace.asked_at = self._awake_at
        if self._pauses != self._pauses_caught_up:
            raise NotReady("The worker was paused, and is catching up with the store.")
        if (served := self.served) is None:
            raise NotReady(self._why_not_ready)
        return served

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self.join()
        self._loads.stop()
        self.served = None

    def run(self) -> None:
        progress = WorkerState(precision=None, serving=Serving(), revision=-1, loaded=[])
        with closing(self._presence):
            while not self._stopping:
                with self._failures.caught("following the store"):
                    progress = self._look() or progress
                    self._presence.is_idle = self._pace.is_idle
                    self._presence.report(self._with_shared(progress))
                self.has_reported.set()
                self._wake.wait(self._pace.pause(_POLL_SECONDS))
                self._wake.clear()

    def _with_shared(self, progress: WorkerState) -> WorkerState:
        """It holds even while this endpoint's own state cannot be read."""
        shared = {"memory_revision": self._memory_revision, "endpoints": self._endpoints}
        return progress.model_copy(update=shared)

    def _look(self) -> WorkerState | None:
        pauses = self._pauses
        self._drop_changed()
        try:
            state = self._read_state()
            progress = self._follow(state)
        except (OSError, UserError) as error:
            self._why_not_ready = f"The store cannot be read: {error}"
            self.first_load_ended.set()
            self._pauses_caught_up = pauses
            return None
        if state.serving.versions <= {*progress.loaded, *progress.refused}:
            self._pauses_caught_up = pauses
        return progress

    def _drop_changed(self) -> None:
        """A mapped file that has been written to would give wrong scores."""
        if not (served := self.served):
            return
        for version in served.versions:
            if name := version.scorer.changed_file():
                _log.error("a file in use has changed", version=version.name, file=name)
                self._why_not_ready = f"{version.name}'s {name} has changed, and is being checked."
                self._loads.forget(version.name)
                if version is served.active:
                    self.served = None
                    return
                self.served = ServedVersions(Serving(active=served.active.name), served.active)

    def _read_state(self) -> State:
        """From memory, unless the file has changed, a heartbeat is due or nothing serves yet."""
        stamp = None
        with suppress(FileNotFoundError):
            status = self._store.paths.state.stat()
            stamp = status.st_ino, status.st_mtime_ns
        if stamp != self._state_stamp or self._presence.is_due or not self.served:
            self._state = self._store.state()
            self._state_stamp = stamp
        return self._state

    def _follow(self, state: State) -> WorkerState:
        """Load what serves and what is proposed, and switch once the former has loaded."""
        proposal = state.proposal
        if proposal and proposal.expires <= time.time():
            proposal = None
        if proposal and proposal.id != self._last_proposal:
            self._last_proposal = proposal.id
            self._loads.forget_refusals()
        proposed = set(proposal.versions if proposal else ())
        self._loads.want(state.serving.versions | proposed)

        loaded, refused = self._loads.results()
        ended = {*loaded, *refused}
        if state.serving.versions <= ended:
            if state.serving.active in loaded:
                self._switch(state.serving, loaded)
                self._served_revision = state.revision
            else:
                self._why_not_ready = refused.get(state.serving.active or "", _NO_MODEL)
            self.first_load_ended.set()

        serving = self.served.serving if self.served else Serving()
        return WorkerState(
            precision=self.served.active.scorer.precision if self.served else None,
            serving=serving,
            revision=self._served_revision,
            loaded=sorted({*loaded, *serving.versions}),
            proposal=proposal.id if proposal and proposed <= ended else None,
            refused=refused,
        )

    def _switch(self, wanted: Serving, loaded: dict[str, LoadedVersion]) -> None:
        """A canary or shadow that cannot load is left out."""
        canary = loaded.get(wanted.canary.version) if wanted.canary else None
        shadow = loaded.get(wanted.shadow or "")
        serving = Serving(
            active=wanted.active,
            canary=wanted.canary if canary else None,
            shadow=wanted.shadow if shadow else None,
        )
        if self.served:
            if self.served.serving == serving:
                return
            self._counters["swaps", "done"] += 1
        self.served = ServedVersions(serving, loaded[wanted.active or ""], canary, shadow)
        _log.info("serving", **self._named, **serving.model_dump(exclude_none=True))
