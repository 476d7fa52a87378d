"""Removing old versions, jobs, uploads and leftovers, and nothing that is in use."""

import shutil
import time
from pathlib import Path

from pydantic import Field

from model_store.common.data_models import Strict
from model_store.common.files import is_locked
from model_store.registry.heartbeats import live_workers
from model_store.registry.jobs import Jobs
from model_store.registry.paths import counters_in
from model_store.registry.store import Store

# The start of the names of workspaces in which an interrupted command can resume.
RESUMABLE = "train-"
_DAY = 86400
_AUDIT_BYTES = 16 << 20
_SUSPECT_BYTES = 512 << 20
_LATEST_WITH_COUNTERS = 3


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
        state = store.state()
        store.write_state(state)  # Or the oldest version, which may go now, would count as active.
        versions = store.versions()
        spared = {*versions[-keep:], *state.serving.versions, store.rollback_target(state)}
        spared.update(version for worker in live_workers(store) for version in worker.loaded)
        for version in set(versions) - spared:
            if not is_locked(store.paths.lock(version)):
                store.paths.version(version).rename(trash / version)
                store.paths.lock(version).unlink(missing_ok=True)


def prune_jobs(store: Store, retention: Retention) -> None:
    jobs = Jobs(store)
    finished = [job for job in jobs.all() if not job.is_open]
    for job in finished[: -retention.keep_jobs]:
        shutil.rmtree(store.paths.job(job.job_id), ignore_errors=True)
    with store.default.lock("jobs"):
        every_job = (job for each in store.every_endpoint() for job in Jobs(each).read_all())
        needed = {job.request.get("dataset") for job in every_job if job.is_open}
        for path in sorted(store.paths.datasets.glob("[0-9]*"))[: -retention.keep_datasets]:
            if path.name not in needed:
                path.unlink(missing_ok=True)


def _is_abandoned(lock: Path, seconds: float) -> bool:
    return _age(lock) > seconds and not is_locked(lock)


def prune_leftovers(store: Store) -> None:
    """What killed processes left behind. Interrupted training may resume for a week."""
    paths = store.paths
    for name in paths.workspace_names():
        resumable = name.startswith(RESUMABLE) and paths.workspace(name).exists()
        if _is_abandoned(paths.workspace_lock(name), 7 * _DAY if resumable else 60):
            shutil.rmtree(paths.workspace(name), ignore_errors=True)
            paths.workspace_lock(name).unlink(missing_ok=True)
    for name in paths.worker_names():
        if _is_abandoned(paths.worker_lock(name), 60):
            paths.heartbeat(name).unlink(missing_ok=True)
            paths.worker_lock(name).unlink(missing_ok=True)
    for partial in paths.partial_files():
        if _age(partial) > _DAY:
            partial.unlink(missing_ok=True)
    with store.lock("audit"):
        if paths.audit.exists() and paths.audit.stat().st_size > _AUDIT_BYTES:
            paths.audit.replace(paths.older_audit)


def _prune_histories(store: Store) -> None:
    with store.lock("publish"):  # A history arrives just before its version.
        bundles = list(store.bundles())
        if len(bundles) == len(store.versions()):  # One that cannot be read may yet be repaired.
            needed = {store.paths.history(bundle.id) for bundle in bundles}
            for folder in set(store.paths.histories.glob("*")) - needed:
                shutil.rmtree(folder, ignore_errors=True)


def _prune_lineage_counters(store: Store) -> None:
    """They are large, and only a version that a retrain may go on from needs them."""
    state = store.state()
    spared = {
        *store.versions()[-_LATEST_WITH_COUNTERS:],
        *state.serving.versions,
        store.rollback_target(state),
    }
    bundles = list(store.bundles())
    needed = {bundle.id for bundle in bundles if bundle.version in spared}
    for bundle_id in {bundle.id for bundle in bundles} - needed:
        shutil.rmtree(counters_in(store.paths.history(bundle_id)), ignore_errors=True)


def _prune_suspects(store: Store) -> None:
    size = 0
    for path in reversed(store.paths.suspect_files()):
        if size > _SUSPECT_BYTES:
            path.unlink()
        else:
            size += path.stat().st_size


def prune(store: Store, retention: Retention) -> None:
    prune_leftovers(store)
    prune_jobs(store, retention)
    if len(store.versions()) > retention.keep_versions:
        _prune_versions(store, retention.keep_versions)
    _prune_histories(store)
    _prune_lineage_counters(store)
    _prune_suspects(store)
