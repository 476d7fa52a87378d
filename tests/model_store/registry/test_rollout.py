import pytest

from model_store.common.errors import Conflict
from model_store.registry.retention import Retention, prune
from model_store.registry.rollout import Rollout
from tests.helpers import copy_version, train


def test_a_version_that_breaks_requests_needs_force_but_a_rollback_does_not(store, log):
    train(log, store.root, "--model", "lr", "--ignore", "device")
    train(log, store.root, "--model", "lr", columns={"price": "category"})
    rollout = Rollout(store, "test")
    with pytest.raises(Conflict, match="changes 'price' from number to category"):
        rollout.activate("v4")
    rollout.activate("v3")
    with pytest.raises(Conflict, match="requires the new field 'device'"):
        rollout.activate("v2")
    assert rollout.rollback().active == "v1"
    assert rollout.activate("v4", force=True).active == "v4"


def test_retention_spares_what_serves_and_the_rollback_target(store):
    for _ in range(5):
        copy_version(store)
    rollout = Rollout(store, "test")
    for version in ("v2", "v3"):
        rollout.activate(version)
    rollout.set_shadow("v5")
    with store.lock("v4", shared=True):  # As a job holds the version it starts from
        prune(store, Retention(keep_versions=1))
    assert store.versions() == ["v2", "v3", "v4", "v5", "v7"]
    assert rollout.rollback().active == "v2"
    assert copy_version(store, "v2") == "v8"
