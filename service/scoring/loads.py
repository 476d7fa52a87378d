"""The versions that a worker is loading, has loaded or has refused."""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import structlog

from service.scoring.loaded_version import LoadedVersion
from service.telemetry.tally import Tally

_RETRY_SECONDS = 5.0
_log = structlog.get_logger()


def _yield_to_requests() -> None:
    """Linux keeps a priority for each thread."""
    if sys.platform == "linux":
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 10)


class Loads:
    """Loads on a thread of its own, so that the worker's heartbeat goes on meanwhile."""

    def __init__(
        self, load: Callable[[str], LoadedVersion], tally: Tally, finished: threading.Event
    ) -> None:
        """Sets `finished` whenever a load ends."""
        self._load = load
        self._counters = tally.counters
        self._finished = finished
        self._thread = ThreadPoolExecutor(1, "loader", _yield_to_requests)
        self._attempts: dict[str, Future[LoadedVersion | str]] = {}
        self._retry_at = 0.0

    def want(self, versions: set[str]) -> None:
        """Start loading whichever of these is new, and drop all others."""
        if time.monotonic() > self._retry_at:
            self.forget_refusals()
        for version in set(self._attempts) - versions:
            self._attempts.pop(version).cancel()
        for version in versions - set(self._attempts):
            self._attempts[version] = self._thread.submit(self._try_loading, version)
            self._attempts[version].add_done_callback(lambda _: self._finished.set())

    def forget(self, version: str) -> None:
        """So that it is loaded and verified again."""
        self._attempts.pop(version, None)

    def forget_refusals(self) -> None:
        """So that they are tried again: the bundle may have been repaired."""
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        for version in self.results()[1]:
            del self._attempts[version]

    def results(self) -> tuple[dict[str, LoadedVersion], dict[str, str]]:
        """The loaded versions, and why each refused one was refused."""
        done = {
            name: attempt.result() for name, attempt in self._attempts.items() if attempt.done()
        }
        loaded = {name: result for name, result in done.items() if not isinstance(result, str)}
        refused = {name: result for name, result in done.items() if isinstance(result, str)}
        return loaded, refused

    def stop(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._attempts.clear()

    def _try_loading(self, version: str) -> LoadedVersion | str:
        try:
            return self._load(version)
        except Exception as error:
            self._counters["swaps", "refused"] += 1
            _log.error("refused a version", version=version, cause=str(error))
            return str(error)
