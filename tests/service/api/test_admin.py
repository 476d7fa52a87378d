from harness.server import Server
from model_store.registry.rollout import Rollout
from model_store.registry.state import Canary
from tests.helpers import copy_version, ctrserve


def test_calls_can_name_the_state_that_they_expect(store):
    copy_version(store)
    with Server(store.root) as server:
        for version in ("v2", "v3"):
            server.admin.post(f"/models/{version}/activate").raise_for_status()
        for body in ({"to": "v2"}, {"expect_active": "v3"}):
            first, second = (server.admin.post("/rollback", json=body) for _ in range(2))
            assert (first.json()["active"], second.status_code) == ("v2", 409)
            server.admin.post(
                "/models/v3/activate", json={"expect_active": "v2"}
            ).raise_for_status()
        stale = {"expect_active": "v1"}
        refused = [
            server.admin.post("/models/v2/activate", json=stale),
            server.admin.put("/shadow", json={"version": "v2", **stale}),
            server.admin.put("/canary", json={"version": "v2", "share": 0.5, **stale}),
            server.admin.delete("/canary", params=stale),
        ]
        assert {reply.json()["error"] for reply in refused} == {
            "v1 is no longer the active version; v3 is."
        }


def test_activating_another_version_ends_the_canary(store):
    Rollout(store, "test").set_canary(Canary(version=copy_version(store), share=0.5))
    assert ctrserve("activate", "v1", "--store", store.root).stdout == "v1 is active.\n"
    assert "The canary v3 has ended." in ctrserve("activate", "v2", "--store", store.root).stdout
    assert store.state().serving.canary is None


def test_a_schedule_takes_whatever_a_retrain_takes(store):
    with Server(store.root, log_impressions=True) as server:

        def status(**settings):
            return server.admin.put(
                "/schedule", json={"every_seconds": 1e6, "settings": settings}
            ).status_code

        assert status(activate=False, warm_start=False, model="fm") == 200
        assert status(dataset="x") == status(activat=False) == 422
