"""Removing old versions, jobs, uploads and leftovers, and nothing that is in use."""

import shutil
import time
from pathlib import Path

from pydantic import Field

from model_store.common.files import is_locked
from model_store.features.schema import Strict
from model_store.registry.heartbeats import live_workers
from model_store.registry.jobs import Jobs
from model_store.registry.store import Store

_DAY = 86400
_AUDIT_BYTES = 16 << 20


class Retention(Strict):
    keep_versions: int = Field(30, ge=1, description="Newest versions to keep")
    keep_jobs: int = Field(100, ge=1, description="Newest finished jobs to keep")
    keep_datasets: int = Field(10, ge=1, description="Newest uploads to keep")


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return 0.0


def _prune_versions(store: Store, keep: int) -> None:
    with store.lock("rollout"), store.workspace() as trash:
        state, versions = store.state(), store.versions()
        store.write_state(state)
        spared = {*versions[-keep:], *state.serving.versions, store.rollback_target(state)}
        spared.update(version for worker in live_workers(store) for version in worker.loaded)
        for version in set(versions) - spared:
            if not is_locked(store.lock_path(version)):
                (store.root / "versions" / version).rename(trash / version)
                store.lock_path(version).unlink(missing_ok=True)


def prune_jobs(store: Store, retention: Retention) -> None:
    jobs = Jobs(store)
    finished = [job for job in jobs.all() if not job.is_open]
    for job in finished[: -retention.keep_jobs]:
        shutil.rmtree(jobs.folder(job.job_id), ignore_errors=True)
    with store.lock("jobs"):
        needed = {job.request.get("dataset") for job in jobs.read_all() if job.is_open}
        for path in sorted(store.root.glob("datasets/[0-9]*"))[: -retention.keep_datasets]:
            if path.name not in needed:
                path.unlink(missing_ok=True)


def prune_leftovers(store: Store) -> None:
    """What killed processes left behind. Interrupted training may resume for a week."""
    for lock in [*store.root.glob("work/*.lock"), *store.root.glob("workers/*.lock")]:
        resumable = lock.name.startswith("train-") and lock.with_suffix("").exists()
        if _age(lock) > (7 * _DAY if resumable else 60) and not is_locked(lock):
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
            lock.with_suffix(".json").unlink(missing_ok=True)
            lock.unlink(missing_ok=True)
    for partial in [*store.root.glob(".*.partial"), *store.root.glob("*/.*.partial")]:
        if _age(partial) > _DAY:
            partial.unlink(missing_ok=True)
    with store.lock("audit"):
        audit = store.root / "audit.jsonl"
        if audit.exists() and audit.stat().st_size > _AUDIT_BYTES:
            audit.replace(audit.with_suffix(".1.jsonl"))


def prune(store: Store, retention: Retention) -> None:
    prune_leftovers(store)
    prune_jobs(store, retention)
    if len(store.versions()) > retention.keep_versions:
        _prune_versions(store, retention.keep_versions)
