"""Keeps a worker serving what the store says, and tells the store what it serves."""

import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import structlog

from model_store.common.errors import NotReady, UserError
from model_store.common.files import locked
from model_store.registry.heartbeats import (
    INTERVAL_SECONDS,
    Heartbeat,
    presence_lock,
    write_heartbeat,
)
from model_store.registry.store import Serving, State, Store
from service.scoring.loaded_version import Model, Routes
from service.telemetry.tally import Tally

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 5.0
_log = structlog.get_logger()


def _yield_to_requests() -> None:
    """Linux keeps a priority for each thread."""
    if sys.platform == "linux":
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 10)


class Follower(threading.Thread):
    def __init__(
        self,
        store: Store,
        device: str,
        load: Callable[[str], Model],
        tally: Tally,
        statistics: Callable[[], dict[str, Any]],
    ) -> None:
        super().__init__(name="follower", daemon=True)
        self.worker = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self.routes: Routes | None = None
        self.settled = threading.Event()  # The first attempt to load has ended.
        self._store, self._device, self._load, self._tally = store, device, load, tally
        self._statistics = statistics
        # Loading has its own thread, so that the heartbeat goes on meanwhile.
        self._loader = ThreadPoolExecutor(1, "loader", _yield_to_requests)
        self._loads: dict[str, Future[Model | str]] = {}
        self._retry_at = 0.0
        self._problem = "The model is loading."
        self._revision, self._proposal = -1, ""
        self._wake, self._stopping = threading.Event(), False

    def ready_routes(self) -> Routes:
        if self.routes is None:
            raise NotReady(self._problem)
        return self.routes

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self.join()
        self._loader.shutdown(cancel_futures=True)

    def run(self) -> None:
        with ExitStack() as presence:
            present, reported_at = False, 0.0
            report: dict[str, Any] | None = None
            reported = report
            state, seen = State(), None
            while not self._stopping:
                due = time.monotonic() - reported_at >= INTERVAL_SECONDS
                try:
                    stamp = self._stamp()
                    if due or stamp != seen or not self.routes:
                        state, seen = self._store.state(), stamp
                    report = self._converge(state)
                except (OSError, UserError) as error:
                    self._problem, report = f"The store cannot be read: {error}", reported
                    self.settled.set()
                if report and (due or report != reported):
                    reported, reported_at = report, time.monotonic()
                    with suppress(OSError):  # A full disk must not stop scoring.
                        if not present:
                            presence.enter_context(locked(presence_lock(self._store, self.worker)))
                            present = True
                        self._beat(report)
                self._wake.wait(_POLL_SECONDS)
                self._wake.clear()
        with suppress(OSError):
            for suffix in (".json", ".lock"):
                (self._store.root / "workers" / (self.worker + suffix)).unlink()

    def _stamp(self) -> tuple[int, int] | None:
        with suppress(FileNotFoundError):
            status = self._store.state_path.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def _beat(self, report: dict[str, Any]) -> None:
        identity = {"worker": self.worker, "device": self._device, "time": time.time()}
        write_heartbeat(self._store, Heartbeat(**identity, **report, statistics=self._statistics()))

    def _try_loading(self, version: str) -> Model | str:
        """The model, or why it was refused."""
        try:
            return self._load(version)
        except (UserError, OSError, ValueError, MemoryError) as error:
            self._tally.counters["swaps", "refused"] += 1
            _log.error("refused a version", version=version, cause=str(error))
            return str(error)

    def _converge(self, state: State) -> dict[str, Any]:
        proposal = (
            state.proposal if state.proposal and state.proposal.expires > time.time() else None
        )
        wanted = state.serving.versions | set(proposal.versions if proposal else ())
        # A new proposal always gets a fresh attempt; the bundle may have been repaired.
        retry = time.monotonic() > self._retry_at or bool(
            proposal and proposal.id != self._proposal
        )
        if retry:
            self._retry_at, self._proposal = (
                time.monotonic() + _RETRY_SECONDS,
                proposal.id if proposal else "",
            )
        for version, load in list(self._loads.items()):
            if version not in wanted or (retry and load.done() and isinstance(load.result(), str)):
                self._loads.pop(version).cancel()
        for version in wanted - set(self._loads):
            self._loads[version] = self._loader.submit(self._try_loading, version)
            self._loads[version].add_done_callback(lambda _: self._wake.set())

        done = {version: load.result() for version, load in self._loads.items() if load.done()}
        models = {version: model for version, model in done.items() if isinstance(model, Model)}
        refused = {version: cause for version, cause in done.items() if isinstance(cause, str)}
        if state.serving.versions <= set(done):
            if state.serving.active in models:
                self._switch(state.serving, models)
                self._revision = state.revision
            else:
                no_model = (
                    "There is no model yet; train one with `ctrserve train` or /admin/retrain."
                )
                self._problem = refused.get(state.serving.active or "", no_model)
            self.settled.set()
        serving = self.routes.serving if self.routes else Serving()
        return {
            "serving": serving,
            "revision": self._revision,
            "loaded": sorted({*models, *serving.versions}),
            "proposal": proposal.id if proposal and set(proposal.versions) <= set(done) else None,
            "refused": refused,
            "precision": self.routes.active.scorer.precision if self.routes else None,
        }

    def _switch(self, wanted: Serving, models: dict[str, Model]) -> None:
        """A canary or shadow that cannot load is left out."""
        if self.routes and self.routes.serving == wanted:
            return
        canary = models.get(wanted.canary.version) if wanted.canary else None
        shadow = models.get(wanted.shadow or "")
        serving = Serving(
            active=wanted.active, canary=canary and wanted.canary, shadow=shadow and wanted.shadow
        )
        if self.routes and self.routes.serving == serving:
            return
        self._tally.counters["swaps", "done"] += self.routes is not None
        self.routes = Routes(serving, models[wanted.active or ""], canary, shadow)
        _log.info("serving", **serving.model_dump(exclude_none=True))
