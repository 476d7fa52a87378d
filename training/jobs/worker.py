"""`ctrserve worker`: takes queued jobs one at a time, each in a process of its own."""

import os
import signal
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path

import structlog

from model_store.common.errors import NotFound
from model_store.common.failures import Failures
from model_store.common.files import locked
from model_store.common.processes import quick_imports, start_child
from model_store.registry.endpoints import prune_deleted
from model_store.registry.jobs import WORKERS_LOCK, Jobs
from model_store.registry.retention import Retention, prune
from model_store.registry.store import Store
from training.common.allocators import return_freed_memory

# Beside a serving worker that wants a whole core, a job gets about a sixth of it.
JOB_NICENESS = 7
# On macOS, the system's libraries do not survive a fork.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_TASK = "the job worker"
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 5
_PRUNE_SECONDS = 600
_log = structlog.get_logger()


def _job_process(store: Store, job_id: str, data_dir: Path | None, device: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return_freed_memory()
    os.nice(JOB_NICENESS)
    with store.paths.job_log(job_id).open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    from training.jobs.job import run_job

    run_job(store, job_id, data_dir, device)


def _cause_of_death(process: BaseProcess) -> str:
    code = process.exitcode or 0
    if code >= 0:
        return f"The training process exited with status {code}; see the job's log."
    memory = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
    return f"The training process was killed by {signal.Signals(-code).name}{memory}."


@cache
def _load_training_code() -> None:
    """Jobs are forked, so only the first waits for this, and an unused worker stays small."""
    return_freed_memory()
    # The job meets the same failure, and puts it in its log.
    with suppress(Exception), quick_imports():
        import_module("training.jobs.job")


def _run(jobs: Jobs, job_id: str, data_dir: Path | None, device: str) -> None:
    _load_training_code()
    with locked(jobs.store.paths.job_lease(job_id)):
        with jobs.editing(job_id) as job:
            if job.state != "queued":
                return
            job.state = "running"
            job.started = datetime.now(UTC)
        _log.info("job started", job=jobs.store.qualified(job_id))
        process = start_child(
            _job_process, jobs.store, job_id, data_dir, device, method=_START_METHOD
        )
        try:
            while process.is_alive() and jobs.get(job_id).state != "cancelled":
                process.join(_POLL_SECONDS)
        except (KeyboardInterrupt, SystemExit):
            # The worker is being stopped on purpose, so the job waits for the next one.
            with jobs.editing(job_id) as job:
                if job.state == "running" and not job.version:
                    job.state = "queued"
            raise
        finally:
            if process.is_alive():
                process.kill()
                process.join()
        _log.info(
            "job ended", job=job_id, state=jobs.end_abruptly(job_id, _cause_of_death(process)).state
        )


class _Queue:
    """The endpoints take turns, and each runs its own jobs in order."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_turns: dict[Path, float] = {}
        self._empty_at: dict[Path, tuple[int, int]] = {}

    def _first_queued(self, endpoint: Store) -> str | None:
        # Any new job changes the folder, so an idle worker reads nothing else.
        try:
            stamp = endpoint.paths.jobs.stat().st_mtime_ns, int(time.time() / 5)
        except FileNotFoundError:
            return None
        if stamp != self._empty_at.get(endpoint.root):
            for job in Jobs(endpoint).all():
                if job.state == "queued":
                    return job.job_id
            self._empty_at[endpoint.root] = stamp
        return None

    def next(self, failures: Failures) -> tuple[Store, str] | None:
        endpoints = self._store.every_endpoint()
        for endpoint in sorted(endpoints, key=lambda each: self._last_turns.get(each.root, 0)):
            with failures.caught(endpoint.qualified("reading the jobs")):
                if job_id := self._first_queued(endpoint):
                    self._last_turns[endpoint.root] = time.monotonic()
                    return endpoint, job_id
        return None


def _prune(store: Store, endpoints: list[Store], retention: Retention, failures: Failures) -> None:
    for endpoint in endpoints:
        with failures.caught(endpoint.qualified("retention")):
            prune(endpoint, retention)
    prune_deleted(store)


def run_worker(store: Store, retention: Retention, data_dir: Path | None, device: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    queue = _Queue(store)
    failures = Failures()
    pruned = 0.0
    with store.lock(WORKERS_LOCK, shared=True), store.lock("job-runner"):
        while True:
            with failures.caught(_TASK):
                if time.time() - pruned > _PRUNE_SECONDS:
                    pruned = time.time()
                    _prune(store, store.every_endpoint(), retention, failures)
                if turn := queue.next(failures):
                    endpoint, job_id = turn
                    with suppress(NotFound):  # Its endpoint has been deleted.
                        _run(Jobs(endpoint), job_id, data_dir, device)
                        _prune(store, [endpoint], retention, failures)
            time.sleep(_RETRY_SECONDS if _TASK in failures.lasting(0) else _POLL_SECONDS)
