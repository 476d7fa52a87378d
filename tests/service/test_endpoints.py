"""Several endpoints in one service."""

import time

import pytest

from harness import traffic
from harness.processes import CTRSERVE, Process, wait_for
from harness.server import Server
from model_store.common.errors import Conflict, NotFound, UserError
from model_store.registry.endpoints import create_endpoint, open_endpoint
from model_store.registry.jobs import Jobs, RetrainRequest
from model_store.registry.store import Store
from tests.helpers import FEEDBACK_KEY, LOGGING, ctrserve, overwrite

RICH = traffic.plain_records(3)


def promote(origin, store, endpoint):
    ctrserve(
        "promote",
        "v1",
        "--from",
        origin,
        "--from-endpoint",
        "ctr",
        "--store",
        store.root,
        "--endpoint",
        endpoint,
    )


def test_endpoints_come_and_go_with_their_own_versions_feedback_and_metrics(
    store, original_rich_store, records, expected
):
    with Server(store.root, **LOGGING, workers=2, name="Home", attribution_seconds=2) as server:
        server.wait_for_workers(2)

        def predict(prefix, rows):
            return server.client.post(
                f"{prefix}/predict", json={"records": rows}, headers={"connection": "close"}
            )

        assert predict("/endpoints/search", RICH).status_code == 404
        server.admin.put("/endpoints/search").raise_for_status()
        assert {predict("/endpoints/search", RICH).json()["code"] for _ in range(8)} == {
            "not_ready"
        }
        assert server.client.get("/readyz").is_success
        assert server.client.get("/endpoints/search/readyz").status_code == 503

        promote(original_rich_store, store, "search")
        wait_for(
            lambda: (
                [
                    w["serving"]["active"]
                    for w in server.admin.get("/endpoints/search/models").json()["workers"]
                ]
                == ["v1"] * 2
            )
        )
        server.admin.post("/endpoints/Home/models/v2/activate").raise_for_status()
        listed = server.admin.get("/endpoints").json()["endpoints"]
        assert [(each["name"], each["active"]) for each in listed] == [
            ("Home", "v2"),
            ("search", "v1"),
        ]
        for prefix in ("", "/endpoints/Home"):
            assert predict(prefix, records).json()["probabilities"] == pytest.approx(expected["v2"])
        assert predict("/endpoints/search", records).status_code == 422
        assert "history" in {
            each["name"] for each in server.client.get("/v2/models/search").json()["inputs"]
        }
        assert predict("/endpoints/search", RICH * 100).status_code == 200
        assert server.client.post("/endpoints/search/predict/", json={}).status_code == 404

        event = {
            "request_id": predict("/endpoints/search", RICH).json()["request_id"],
            "shown": [0, 1],
        }
        elsewhere = server.client.post("/feedback", json=event, headers=FEEDBACK_KEY)
        assert "on this endpoint" in elsewhere.json()["error"]
        assert server.client.post("/endpoints/search/feedback", json=event).status_code == 401
        assert server.client.get("/admin/endpoints/search/models").status_code == 401
        assert server.client.get("/endpoints/search/admin/models").status_code == 401
        own = server.client.post("/endpoints/search/feedback", json=event, headers=FEEDBACK_KEY)
        assert own.json()["accepted"] == 1
        wait_for(
            lambda: (
                len(server.admin.get("/endpoints/search/feedback/export").text.splitlines()) == 2
            )
        )
        assert not server.admin.get("/feedback/export").text
        assert (
            server.metric("requests_total", endpoint="search", route="/predict", status="200") == 2
        )
        assert "\nctrserve_ready 1.0" in server.client.get("/metrics").text

        assert server.admin.delete("/endpoints/Home").status_code == 409
        assert "1 versions" in server.admin.delete("/endpoints/search").json()["error"]
        server.admin.delete("/endpoints/search?force=true").raise_for_status()
        assert {predict("/endpoints/search", RICH).status_code for _ in range(8)} == {404}
        server.admin.put("/endpoints/search").raise_for_status()
        assert not server.admin.get("/endpoints/search/models").json()["versions"]
        assert not server.admin.get("/endpoints/search/feedback/export").text


def test_a_broken_endpoint_takes_no_other_down(store, original_store, records):
    for name in ("bad-state", "bad-bundle", "good"):
        promote(original_store, store, name)
    overwrite(store.bundle("v1").path / "model.onnx", b"")
    overwrite(open_endpoint(store, "bad-bundle").bundle().path / "model.onnx", b"")
    paths = open_endpoint(store, "bad-state").paths
    for path in (paths.state, paths.state_copy):
        path.write_text("{")
    with Server(store.root) as server:
        statuses = {
            name: server.client.post(
                f"/endpoints/{name}/predict", json={"records": records}
            ).status_code
            for name in ("ctr", "bad-state", "bad-bundle", "good")
        }
        assert statuses == {"ctr": 503, "bad-state": 503, "bad-bundle": 503, "good": 200}
        for name, status in statuses.items():
            assert server.client.get(f"/endpoints/{name}/readyz").status_code == status
        assert server.client.get("/readyz").is_success
        problems = server.client.get("/healthz").json()["problems"]
        assert [each.split(":")[0] for each in problems] == [
            "Endpoint bad-bundle",
            "Endpoint bad-state",
        ]
        assert server.metric("ready") == 1
        assert "damaged" in server.admin.get("/endpoints").json()["endpoints"][2]


@pytest.mark.parametrize("name", ["", "..", "../x", "a/b", "A", "a.b", "-a", "a" * 64, "a\n", "é"])
def test_a_name_is_checked_before_it_touches_a_path(tmp_path, name):
    with pytest.raises(UserError, match="cannot name an endpoint"):
        create_endpoint(Store(tmp_path / "store"), name, "test")
    assert not list(tmp_path.iterdir())


def test_only_training_and_promoting_create_an_endpoint(store):
    with pytest.raises(NotFound, match="The store has: ctr"):
        ctrserve("versions", "--store", store.root, "--endpoint", "serch")
    assert "search" in ctrserve("endpoints", "create", "search", "--store", store.root).stdout
    with open_endpoint(store, "search").workspace(), pytest.raises(Conflict, match="being trained"):
        ctrserve("endpoints", "delete", "search", "--store", store.root)
    assert "search" not in ctrserve("endpoints", "delete", "search", "--store", store.root).stdout
    with pytest.raises(UserError):
        ctrserve("train", store.paths.state, "--store", store.root, "--endpoint", "search")
    assert not store.named_endpoints()


def test_endpoints_take_turns_in_the_job_queue(store, tmp_path):
    (tmp_path / "empty.csv").touch()
    busy, other = (Jobs(create_endpoint(store, name, "test")) for name in ("busy", "other"))
    for jobs in (busy, busy, busy, other):
        jobs.submit(RetrainRequest(files=["empty.csv"]))
    with Process([*CTRSERVE, "worker", "--store", store.root, "--data-dir", tmp_path]):
        wait_for(lambda: not any(job.is_open for job in busy.all() + other.all()))
    assert busy.all()[0].started < other.all()[0].started < busy.all()[1].started


def test_tables_and_forgetting_are_shared_and_counters_are_not(original_living_store, tmp_path):
    store = Store(tmp_path / "store")
    for name in ("one", "two"):
        promote(original_living_store, store, name)
    (tmp_path / "items.csv").write_text("item_id,colour\ni1,red\n")
    with pytest.raises(Conflict, match="would break one/v1"):
        ctrserve("tables", "put", f"{tmp_path}/items.csv:item_id", "--store", store.root)
    with Server(store.root, feedback_key="key") as server:
        record = {"user_id": "u1", "item_id": "new", "device": "d0"}
        event = record | {"click": 1, "timestamp": int(time.time()) - 400}
        server.client.post(
            "/endpoints/one/events?wait=true", json={"records": [event]}, headers=FEEDBACK_KEY
        ).raise_for_status()
        replies = (
            server.client.post(f"/endpoints/{name}/predict", json={"records": [record]})
            for name in ("one", "two")
        )
        assert [reply.json().get("counters") for reply in replies] == [None, "feed_stopped"]
        done = server.admin.post("/forget", json={"field": "user_id", "value": "u1"}).json()
        assert (done["versions"], done["counters"]) == (["one/v1", "two/v1"], True)
