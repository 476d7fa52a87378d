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

from model_store.common.failures import Failures
from model_store.common.files import locked
from model_store.common.processes import quick_imports, start_child
from model_store.registry.jobs import WORKERS_LOCK, Jobs
from model_store.registry.paths import created
from model_store.registry.retention import Retention, prune
from model_store.registry.store import Store
from training.common.allocators import return_freed_memory

# Beside a serving worker that wants a whole core, a job gets about a sixth of it.
JOB_NICENESS = 7
# On macOS, the system's libraries do not survive a fork.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_POLL_SECONDS = 0.2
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
        _log.info("job started", job=job_id)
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


def run_worker(store: Store, retention: Retention, data_dir: Path | None, device: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    jobs = Jobs(store)
    failures = Failures()
    pruned = 0.0
    seen = None
    with store.lock(WORKERS_LOCK, shared=True), store.lock("job-runner"):
        while True:
            with failures.caught("the job worker"):
                # Any new job changes the folder, so an idle worker reads nothing else.
                stamp = created(store.paths.jobs).stat().st_mtime_ns, int(time.time() / 5)
                queued = (
                    [job for job in jobs.all() if job.state == "queued"] if stamp != seen else []
                )
                seen = None if queued else stamp
                if queued:
                    _run(jobs, queued[0].job_id, data_dir, device)
                if queued or time.time() - pruned > _PRUNE_SECONDS:
                    pruned = time.time()
                    prune(store, retention)
            time.sleep(_RETRY_SECONDS if failures.lasting(0) else _POLL_SECONDS)
