"""What each serving worker reports to the store, and who counts as alive."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from pydantic import ValidationError

from model_store.common.data_models import Stored
from model_store.common.files import is_locked, locked, read_model, write_model
from model_store.registry.paths import created
from model_store.registry.state import Serving
from model_store.registry.store import Store

_INTERVAL_SECONDS = 1.0
_IDLE_INTERVAL_SECONDS = 4.0
FRESH_SECONDS = 10.0
_POLL_SECONDS = 0.01


class Traffic(Stored):
    """A worker's totals for the scoring routes."""

    requests: float = 0
    failures: float = 0
    records: float = 0
    # Requests in each latency bucket
    latency: list[float] = []


class TrialSums(NamedTuple):
    """Two versions' scores of the same records, added up."""

    role: str
    candidate: str
    active: str
    # With a and c for the scores: the records, then the sums of a, c, a*a, c*c, a*c and |a - c|.
    sums: list[float]


class Statistics(Stored):
    traffic: Traffic = Traffic()
    trials: list[TrialSums] = []
    # The active version's drift counts, as little-endian float32 in hexadecimal
    drift: str | None = None
    # For each field, the sum of the squared sizes of the groups of records that vary together
    drift_squares: list[float] = []
    logging_problem: str | None = None
    logged_share: float | None = None


class WorkerState(Stored):
    """How far a worker has followed the store's state."""

    precision: str | None
    serving: Serving
    revision: int
    loaded: list[str]
    # The proposal that `loaded` and `refused` answer.
    proposal: str | None = None
    refused: dict[str, str] = {}
    # The revision of the tables and counters that it has read. None if it knows of no such thing.
    memory_revision: int | None = None
    # In the default endpoint's heartbeat, the folders of the named ones that it serves
    endpoints: list[str] | None = None


class Heartbeat(WorkerState):
    worker: str
    device: str
    time: float
    statistics: Statistics = Statistics()


class Presence:
    """This worker's lock and heartbeat."""

    def __init__(self, store: Store, device: str, statistics: Callable[[], Statistics]) -> None:
        self._name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._paths = store.paths
        self._device = device
        self._statistics = statistics
        self._lock = ExitStack()
        self._is_locked = False
        self._reported: WorkerState | None = None
        self._reported_at = 0.0
        self.is_idle = False

    @property
    def is_due(self) -> bool:
        interval = _IDLE_INTERVAL_SECONDS if self.is_idle else _INTERVAL_SECONDS
        return time.monotonic() - self._reported_at >= interval

    def report(self, state: WorkerState) -> None:
        """Write a heartbeat if one is due, or if the state has changed."""
        if state == self._reported and not self.is_due:
            return
        self._reported = state
        self._reported_at = time.monotonic()
        heartbeat = Heartbeat(
            worker=self._name,
            device=self._device,
            time=time.time(),
            statistics=self._statistics(),
            **dict(state),
        )
        with suppress(OSError):  # A full disk must not stop scoring.
            created(self._paths.workers)
            if not self._is_locked:
                self._lock.enter_context(locked(self._paths.worker_lock(self._name)))
                self._is_locked = True
            write_model(self._paths.heartbeat(self._name), heartbeat, durable=False)

    def close(self) -> None:
        self._lock.close()
        with suppress(OSError):
            self._paths.heartbeat(self._name).unlink()
            self._paths.worker_lock(self._name).unlink()


def live_workers(store: Store) -> list[Heartbeat]:
    """A worker holds its lock while it lives, so nobody waits out a killed one's last heartbeat."""
    workers = []
    for name in store.paths.worker_names():
        try:
            heartbeat = read_model(store.paths.heartbeat(name), Heartbeat)
        except ValidationError:  # Left empty by a power cut.
            continue
        fresh = heartbeat and time.time() - heartbeat.time < FRESH_SECONDS
        if heartbeat and fresh and is_locked(store.paths.worker_lock(name)):
            workers.append(heartbeat)
    return workers


def wait_for_workers(
    store: Store, is_done: Callable[[Heartbeat], bool], seconds: float
) -> str | None:
    """Returns the names of any live workers that ran out of time."""
    deadline = time.monotonic() + seconds
    while late := [worker for worker in live_workers(store) if not is_done(worker)]:
        if time.monotonic() > deadline:
            return ", ".join(worker.worker for worker in late)
        time.sleep(_POLL_SECONDS)
    return None


def wait_for_memory(store: Store, revision: int, seconds: float) -> str | None:
    """Until every worker has the tables and counters of that revision."""

    def has_it(worker: Heartbeat) -> bool:
        return worker.memory_revision is None or worker.memory_revision >= revision

    return wait_for_workers(store.default, has_it, seconds)


def logged_share(workers: list[Heartbeat]) -> float | None:
    """The least that any logging worker now takes of its requests."""
    shares = (worker.statistics.logged_share for worker in workers)
    return min((share for share in shares if share is not None), default=None)
