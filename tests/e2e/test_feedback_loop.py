import time

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from harness.processes import wait_for
from harness.server import Server
from model_store.feedback.joined import read_joined
from model_store.feedback.settings import LoopSettings
from tests.helpers import FEEDBACK_KEY, LOGGING, exported, feedback, records_of
from training.feedback.upkeep import join_closed, prune_log
from training.synthetic import shop


def test_labels_are_right_in_any_order_on_any_replica_and_after_a_kill(store, records):
    candidates = [record | {"slot": at} for at, record in enumerate(records[:5])]
    with Server(store.root, **LOGGING) as first, Server(store.root, **LOGGING) as second:
        one, two, _ = (
            first.predict(candidates, context={"page": name})["request_id"] for name in "abc"
        )
        assert (
            first.admin.post(f"{first.url}/feedback", json={"request_id": one}).status_code == 401
        )
        assert (
            first.client.post(
                "/feedback", json={"request_id": "../x"}, headers=FEEDBACK_KEY
            ).status_code
            == 422
        )
        feedback(second, request_id=one, clicked=[1])
        feedback(first, request_id=one, shown=[0, 1, 2])
        assert (
            feedback(
                second,
                events=[
                    {"request_id": one, "shown": [1]},
                    {"request_id": two, "clicked": [4, 4]},
                ],
            )["accepted"]
            == 2
        )
    files, settings = store.paths, LoopSettings()
    for path in [*files.requests.iterdir(), *files.feedback.glob("*/*")]:
        path.write_bytes(
            path.read_bytes() + path.read_bytes()[:40]
        )  # A write that the kill cut short
    assert not join_closed(store, time.time() + 1790)
    assert join_closed(store, time.time() + 3600)
    with Server(store.root) as server:
        rows = exported(server)
    assert [(row["page"], row["slot"], row["_clicked"]) for row in rows] == [
        ("a", 0, 0),
        ("a", 1, 1),
        ("a", 2, 0),
        ("b", 4, 1),
    ]
    assert rows[0].keys() == {*candidates[0], "page", "_clicked", "_time", "_request_id"}
    assert files.log.stat().st_mode & 0o777 == 0o700

    prune_log(files, LoopSettings(log_max_mb=1e-6), time.time() + 7200)
    assert not files.requests_files() + files.closed_files()
    assert sum(map(len, read_joined(files))) == 4
    prune_log(files, settings, time.time() + 31 * 86400)
    assert [path for path in files.log.rglob("*") if path.is_file()] == [files.append_lock]


def test_the_loop_from_drift_to_a_scheduled_retrain(store):
    served, labels = [], []

    def traffic(world, rows, seed):
        table = world.sample(rows, seed)[0]
        for batch in table.to_batches(500):
            reply = server.predict(records_of(batch))
            clicked = [at for at, click in enumerate(batch["click"].to_pylist()) if click]
            served.extend(reply["probabilities"])
            labels.extend(batch["click"].to_pylist())
            feedback(
                server,
                request_id=reply["request_id"],
                shown=list(range(len(batch))),
                clicked=clicked,
            )
        return reply["request_id"]

    def live(count):
        found = {(v["version"], v["role"]): v for v in server.admin.get("/live").json()["versions"]}
        return found if found.get(("v1", "active"), {}).get("impressions") == count else None

    with Server(store.root, job_worker=True, attribution_seconds=2, **LOGGING) as server:
        server.admin.put("/shadow", json={"version": "v2"}).raise_for_status()
        request_id = traffic(shop(), 3000, 7)
        before = wait_for(lambda: live(3000))
        assert before.keys() == {("v1", "active"), ("v2", "shadow")}
        loss = before["v1", "active"]["logloss"]
        assert loss["value"] == pytest.approx(log_loss(labels, served), abs=1e-9)
        assert before["v1", "active"]["auc"]["value"] == pytest.approx(
            roc_auc_score(labels, served)
        )
        errors = np.log(np.where(labels, served, 1 - np.array(served))).std() / len(labels) ** 0.5
        assert loss["high"] - loss["low"] == pytest.approx(2 * 1.96 * errors, rel=0.15)
        assert server.metric("live_logloss", version="v1", bound="value") == pytest.approx(
            loss["value"]
        )
        assert max(field["psi"] for field in server.admin.get("/drift").json()["fields"]) < 0.1
        assert feedback(server, request_id=request_id, clicked=[0]) == {"accepted": 0, "late": 1}

        traffic(shop(shift=1), 12_000, 8)
        assert wait_for(lambda: live(15_000))["v1", "active"]["logloss"]["low"] > loss["high"]
        assert server.metric("drift_psi", field="price") > 0.25
        assert (
            server.admin.put(
                "/schedule", json={"every_seconds": 1, "settings": {"sed": 1}}
            ).status_code
            == 422
        )
        server.admin.put("/schedule", json={"every_seconds": 1}).raise_for_status()
        job = server.wait_for_job(
            wait_for(lambda: server.admin.get("/jobs").json()["jobs"])[0]["job_id"]
        )
        assert job["activated"], job
        assert [f.name for f in store.bundle().schema.fields] == [
            f.name for f in store.bundle("v1").schema.fields
        ]
        assert len(server.admin.get("/jobs").json()["jobs"]) == 1
