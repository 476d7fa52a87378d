"""Replicas one release apart share a store: keys that this one does not know harm nothing."""

import json

import pytest

from harness.server import Server
from model_store.bundle import file_names
from model_store.bundle.reader import checksum
from model_store.common.errors import Conflict, UserError
from model_store.common.files import locked, write_model
from model_store.feedback.accuracy import LiveAccuracy
from model_store.registry.heartbeats import live_workers
from model_store.registry.jobs import Jobs, RetrainRequest
from model_store.registry.rollout import Rollout
from model_store.registry.schedule import Schedule
from tests.helpers import ctrserve, overwrite, run_here

NEW = {"from_a_later_release": {"nested": [1, "two"]}}
# Their keys are users' names, or a network's own settings.
NOT_RECORDS = {
    "checksums",
    "columns",
    "training_only",
    "table_times",
    "windows",
    "outcomes",
    "outcomes_seen_until",
    "outcomes_changed_in",
    "metrics",
    "importance",
    "network",
    "frnet",
    "refused",
    "request",
}


def with_new_keys(value, name=""):
    if isinstance(value, list):
        return [with_new_keys(each) for each in value]
    if not isinstance(value, dict) or name in {"network", "frnet", "request"}:
        return value
    members = {key: with_new_keys(each, key) for key, each in value.items()}
    return members if name in NOT_RECORDS else members | NEW


def extend(path):
    overwrite(path, json.dumps(with_new_keys(json.loads(path.read_text()))))


def extend_bundle(path):
    extend(path / file_names.SCHEMA)
    extend(path / file_names.MANIFEST)
    manifest = json.loads((path / file_names.MANIFEST).read_text())
    manifest["checksums"][file_names.SCHEMA] = checksum(path / file_names.SCHEMA)
    overwrite(path / file_names.MANIFEST, json.dumps(manifest))


def test_a_store_with_new_keys_serves_swaps_and_retrains(store, records, expected, next_day):
    Rollout(store, "test").activate("v2")
    job = Jobs(store).submit(RetrainRequest(feedback=True))
    write_model(store.paths.schedule, Schedule(every_seconds=1e6))
    write_model(store.paths.live_accuracy, LiveAccuracy())
    for version in store.versions():
        extend_bundle(store.paths.version(version))
    paths = store.paths
    for path in (paths.state, paths.schedule, paths.live_accuracy, paths.job_record(job.job_id)):
        extend(path)

    with Server(store.root) as server:
        assert server.scores(records) == pytest.approx(expected["v2"], abs=1e-6)
        assert server.admin.post("/rollback").json()["active"] == "v1"
        assert server.scores(records) == pytest.approx(expected["v1"], abs=1e-6)
        assert server.admin.delete(f"/jobs/{job.job_id}").json()["state"] == "cancelled"
        assert server.admin.get("/schedule").json()["every_seconds"] == 1e6
        assert server.admin.get("/live").is_success
        assert server.metric("jobs", state="cancelled") == 1
    for rewritten in (paths.state, paths.job_record(job.job_id)):
        assert NEW.items() <= json.loads(rewritten.read_text()).items()
    assert "importance" in ctrserve("inspect", "v1", "--store", store.root).stdout
    assert store.bundle(run_here(store, next_day).version).manifest.lineage.parent == "v1"


def test_a_model_that_only_a_later_release_can_train_still_serves(
    store, records, expected, next_day
):
    path = store.paths.version("v1") / file_names.MANIFEST
    manifest = json.loads(path.read_text())
    manifest["recipe"]["model"] = "of_the_future"
    manifest["details"] = {"in": "another form"}
    overwrite(path, json.dumps(manifest))
    with Server(store.root) as server:
        assert server.scores(records) == pytest.approx(expected["v1"], abs=1e-6)
        assert "damaged" not in server.admin.get("/models").text
    assert "need a later ctrserve: model" in run_here(store, next_day).reason


def test_a_swap_waits_for_a_worker_whose_heartbeat_has_new_keys(store):
    with Server(store.root) as server:
        server.wait_for_workers(1)
        (heartbeat,) = live_workers(store)
        later = with_new_keys(heartbeat.model_dump(mode="json") | {"worker": "later"})
        store.paths.heartbeat("later").write_text(json.dumps(later))
        with locked(store.paths.worker_lock("later")):
            assert len(server.admin.get("/traffic").json()["workers"]) == 2
            with pytest.raises(Conflict, match=r"later.* did not load v2"):
                Rollout(store, "test", timeout=1).activate("v2")


def test_a_request_that_this_worker_cannot_honour_says_so():
    with pytest.raises(
        UserError, match="needs a later ctrserve in the worker: from_a_later_release"
    ):
        RetrainRequest.stored({"feedback": True} | NEW)
