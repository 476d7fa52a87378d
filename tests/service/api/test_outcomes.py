"""Further outcomes in replies and in feedback."""

import time

import numpy as np
import pyarrow as pa
import pytest

from harness import traffic
from harness.processes import wait_for
from harness.server import Server
from tests.helpers import LOGGING, exported, feedback, send_feedback, train, write_parquet
from training.synthetic.market import features_of, market

RECORDS = features_of(market(300, seed=5)[0])


def test_every_form_of_reply_has_every_outcome(original_market_store):
    with Server(original_market_store) as server:
        heavy, light = server.predict(RECORDS), server.predict(RECORDS[:3])
        wanted = {"probability": light["probabilities"]}
        wanted |= {f"probability_{name}": each for name, each in light["outcomes"].items()}
        assert light["outcomes"] == {
            n: pytest.approx(each[:3]) for n, each in heavy["outcomes"].items()
        }
        assert server.predict([])["outcomes"] == {"sale": [], "save": []}
        assert [each["name"] for each in server.client.get("/schema").json()["outcomes"]] == [
            "sale",
            "save",
        ]

        body = traffic.arrow_body(pa.Table.from_pylist(RECORDS[:3]))
        reply = server.client.post(
            "/predict",
            content=body,
            headers={"content-type": "application/vnd.apache.arrow.stream"},
        )
        assert pa.ipc.open_stream(reply.content).read_all().to_pydict() == wanted

        inputs = [
            {
                "name": name,
                "datatype": "BYTES",
                "shape": [3],
                "data": [str(each[name] or "") for each in RECORDS[:3]],
            }
            for name in RECORDS[0]
        ]

        def infer(**more):
            return server.client.post("/v2/models/ctr/infer", json={"inputs": inputs, **more})

        assert {each["name"]: each["data"] for each in infer().json()["outputs"]} == wanted
        one = infer(outputs=[{"name": "probability_save", "parameters": {"binary_data": True}}])
        assert np.frombuffer(one.content[-24:]).tolist() == wanted["probability_save"]
        assert "'probability_sale'" in infer(outputs=[{"name": "sale"}]).json()["error"]


def test_a_late_outcome_is_joined_and_is_no_negative_until_its_window_closes(tmp_path):
    log = write_parquet(tmp_path / "log.parquet", market(3000)[0])
    also = "--also", "sale", "--also", "save", "--window", "sale=9"
    train(log, tmp_path / "store", "--model", "lr", *also, time=False)
    with Server(tmp_path / "store", **LOGGING, attribution_seconds=1, monitor_seconds=10) as server:
        first, second = (server.predict(RECORDS[:4]) for _ in range(2))
        ids = first["request_id"], second["request_id"]
        started = time.time()
        # A sale says that its record was shown and clicked.
        feedback(server, request_id=ids[0], shown=[0, 1], outcomes={"Sale": [2]})
        feedback(server, request_id=ids[1], shown=[0, 1], clicked=[1])
        for outcomes, cause in (
            ({"sales": [0]}, "Outcomes: 'sale', 'save'"),
            ({"sale": [4]}, "the index 4"),
        ):
            assert (
                cause in send_feedback(server, request_id=ids[0], outcomes=outcomes).json()["error"]
            )

        rows = wait_for(lambda: len(found := exported(server)) == 5 and found)
        assert [row["_clicked"] for row in rows] == [0, 0, 1, 0, 1]
        assert time.time() < started + 9
        assert {row["sale"] for row in rows} == {None}
        assert feedback(server, request_id=ids[1], outcomes={"sale": [1]})["accepted"] == 1
        assert feedback(server, request_id=ids[1], outcomes={"save": [1]})["late"] == 1

        live = wait_for(lambda: server.admin.get("/live").json()["outcomes"].get("sale"))
        assert (live[0]["impressions"], live[0]["clicks"]) == (5, 2)
        assert server.metric("live_impressions", outcome="sale") == 5
        rows = exported(server)
        assert [row["sale"] for row in rows] == [0, 0, 1, 0, 1]
        assert {row["save"] for row in rows} == {None}  # Nobody has reported one.
        assert feedback(server, request_id=ids[0], outcomes={"sale": [0]})["late"] == 1
