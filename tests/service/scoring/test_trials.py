import asyncio
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest

from harness import traffic
from harness.processes import wait_for
from harness.server import Server
from model_store.common.failures import Failures
from model_store.features.requests.json import JsonPayload
from service.scoring.batcher import Batcher
from service.scoring.trials import Trials
from service.telemetry.impression_log import Scored
from service.telemetry.tally import Tally


def test_a_canary_is_sticky_and_a_shadow_is_unseen_and_both_are_compared(store, records, expected):
    def comparison(role):
        return next(
            (c for c in server.admin.get("/models").json()["comparisons"] if c["role"] == role),
            None,
        )

    with Server(store.root) as server:
        server.admin.put("/shadow", json={"version": "v2"}).raise_for_status()
        found = wait_for(
            lambda: server.predict(records)["version"] == "v1" and comparison("shadow")
        )
        assert found["mean_absolute_difference"] == pytest.approx(
            np.abs(expected["v1"] - expected["v2"]).mean(), abs=1e-5
        )
        assert found["correlation"] == pytest.approx(
            np.corrcoef(expected["v1"], expected["v2"])[0, 1], abs=1e-4
        )
        server.admin.delete("/shadow").raise_for_status()

        assert (
            server.admin.put(
                "/canary", json={"version": "v2", "share": 0.3, "sticky_field": "no"}
            ).status_code
            == 422
        )
        server.admin.put(
            "/canary", json={"version": "v2", "share": 0.3, "sticky_field": "user_id"}
        ).raise_for_status()
        first, again = (
            [server.predict([record | {"user_id": kind(n)}])["version"] for n in range(300)]
            for record, kind in zip(records, (int, str), strict=False)
        )
        assert first == again
        assert first.count("v2") / 300 == pytest.approx(0.3, abs=0.08)
        assert wait_for(lambda: comparison("canary"))["version"] == "v2"
        assert server.admin.post("/models/v2/activate").json() == {
            "active": "v2",
            "canary": None,
            "shadow": None,
        }


def test_a_shadow_is_shed_while_requests_wait():
    async def compare_while_busy():
        tally, batcher = Tally(Failures()), Batcher()
        batcher.waiting_records = 1
        trials = Trials(batcher, tally, None, 100, Failures())
        for _ in range(2000):
            trials.add(
                Scored(
                    "id",
                    0,
                    "",
                    False,
                    "v1",
                    "active",
                    np.ones(1),
                    JsonPayload(b"{}"),
                    None,
                    (),
                    None,
                ),
                None,
                "shadow",
            )
        with suppress(TimeoutError):
            await asyncio.wait_for(trials.run(), 2)
        return tally.counters

    assert asyncio.run(compare_while_busy()) == {("comparisons", "shed"): 2000}


def test_arrow_sticks_to_the_version_that_json_does(rich_store):
    with Server(rich_store.root) as server:
        canary = {"version": "v2", "share": 0.5, "sticky_field": "history"}
        assert server.admin.put("/canary", json=canary).status_code == 422
        server.admin.put("/canary", json=canary | {"sticky_field": "price"}).raise_for_status()
        headers = {
            "content-type": "application/vnd.apache.arrow.stream",
            "accept": "application/json",
        }
        versions = set()
        for at, record in enumerate(traffic.plain_records(30)):
            table = pa.Table.from_pylist([record := record | {"price": at, "odd": {"a": [{}]}}])
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write(table)
            reply = server.client.post("/predict", content=bytes(sink.getvalue()), headers=headers)
            assert reply.json()["version"] == server.predict([record])["version"]
            versions.add(reply.json()["version"])
        assert versions == {"v1", "v2"}
