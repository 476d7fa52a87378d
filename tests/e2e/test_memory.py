"""Tables, counters and forgetting, on real servers."""

import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.processes import wait_for
from harness.redis_servers import Redis
from harness.server import Server
from model_store.feedback.requests_log import read_streams
from model_store.feedback.settings import set_window
from tests.helpers import (
    COUNTERS,
    LOGGING,
    SHOP,
    ctrserve,
    exported,
    feedback,
    run_here,
    score,
    send_events,
    write_json_lines,
    write_parquet,
)

ROWS = SHOP.log(400, 5, 5.04)
AT_THE_END = {"timestamp": SHOP.start + 5 * 86_400 + 400, "user_id": "u1", "device": "d0"}


def explained(server, record, context=AT_THE_END, client=None):
    body = {"context": context, "records": [record]}
    reply = (client or server.admin).post(f"{server.url}/explain", json=body).raise_for_status()
    return {field["name"]: field for field in reply.json()["records"][0]["fields"]}


def test_a_replayed_log_scores_as_its_file_does_with_redis_without_it_and_across_a_kill(
    living_store, tmp_path
):
    expected = score(write_parquet(tmp_path / "rows", ROWS), living_store.root)
    with ExitStack() as stack:
        cache = stack.enter_context(Redis())
        options = [{}, {"redis_url": cache.url, "redis_deadline_ms": 500, "local_tier_mb": 0.005}]
        replicas = [
            stack.enter_context(Server(living_store.root, feedback_key="key", **each))
            for each in options
        ]
        served = []
        for step, batch in enumerate(ROWS.to_batches(20)):
            rows = batch.to_pylist()
            if step == 10:
                replicas[0].kill()
                replicas[0] = stack.enter_context(Server(living_store.root, feedback_key="key"))
            # The rows' own labels have arrived, and the last batch comes again.
            receipt = send_events(
                replicas[step % 2], ROWS[max(20 * step - 20, 0) : 20 * step + 20].to_pylist()[::-1]
            )
            assert receipt.json() == {"accepted": 20, "repeated": 20 if step else 0}
            columns = batch.drop_columns("click").to_pydict()
            by_columns = replicas[1].client.post("/predict", json={"columns": columns}).json()
            served.append([replicas[0].scores(rows), by_columns["probabilities"]])
        for scores in np.concatenate(served, axis=1):
            np.testing.assert_allclose(scores, expected, atol=1e-5)
        heavy = ROWS.drop_columns("click").to_pydict()
        heavy = {name: values * 3 for name, values in heavy.items()}
        for replica in replicas:
            scores = replica.client.post("/predict", json={"columns": heavy}).json()[
                "probabilities"
            ]
            np.testing.assert_allclose(scores, np.tile(expected, 3), atol=1e-5)
        assert replicas[1].metric("user_rows_total", tier="redis") > 0
        assert replicas[1].metric("embedding_lookups_total", tier="redis") > 0


@pytest.fixture(scope="module")
def living(tmp_path_factory, original_living_store):
    store = shutil.copytree(original_living_store, tmp_path_factory.mktemp("living") / "store")
    with Server(store, workers=2, **LOGGING, attribution_seconds=2, log_keys="page") as running:
        running.wait_for_workers(2)
        yield running


def test_tables_change_while_serving(living):
    def scores():
        """On new connections, which reach both workers."""
        body = {
            "context": AT_THE_END,
            "records": [{"item_id": "new/1"}, {"item_id": "new/1", "category": "c3", "price": 80}],
        }
        replies = [
            living.client.post("/predict", json=body, headers={"Connection": "close"})
            for _ in range(6)
        ]
        (found,) = {tuple(np.round(reply.json()["probabilities"], 6)) for reply in replies}
        return found

    unknown, as_sent = scores()
    assert unknown != as_sent
    assert living.metric("table_lookups_total", table="item_id", result="absent") == 12
    record = {"item_id": "new/1", "category": "c3", "price": 80}
    assert living.admin.post("/tables/item_id", json={"records": [record]}).json() == {"rows": 1}
    assert scores() == (as_sent, as_sent)
    assert living.admin.get("/tables/item_id/new/1").json() == record | {"price": "80"}
    refused = living.admin.post("/tables/item_id", json={"records": [record | {"price": "dear"}]})
    assert "'dear' is not a number" in refused.json()["error"]
    living.admin.delete("/tables/item_id/new/1").raise_for_status()
    assert scores() == (unknown, as_sent)
    assert living.admin.get("/tables/item_id/new/1").status_code == 404

    refused = living.admin.put(
        "/tables/item_id", content=b"item_id,category,price\nnew/1,c3,dear\n"
    )
    assert (refused.status_code, scores()[0]) == (409, unknown)
    rows = "".join(
        f"{row['item_id']};{row['category']};{row['price']}\n"
        for row in [*SHOP.item_table().to_pylist(), record]
    )
    replaced = living.admin.put(
        "/tables/item_id", content=f"Item ID;Category;Price\n{rows}"
    ).raise_for_status()
    assert replaced.json()["rows"] == SHOP.items + 1
    assert scores() == (as_sent, as_sent)


def test_explanations_cover_stored_and_counted_fields_but_show_no_stranger_a_user(living):
    fields = explained(living, {"item_id": "i130"})
    assert {name: fields[name].get("source") for name in ("price", COUNTERS[0], "device")} == {
        "price": "table",
        COUNTERS[0]: "counter",
        "device": None,
    }
    assert fields["country"]["value"] == SHOP.user_table()["country"][1].as_py()
    assert fields[COUNTERS[5]]["items"] == 20
    public = explained(living, {"item_id": "i130"}, client=living.client)
    assert {name for name, field in public.items() if field.get("hidden")} == {
        "country",
        *COUNTERS[3:],
    }
    schema = living.client.get("/schema").json()
    assert [field["name"] for field in schema["fields"] if not field["optional"]] == [
        "user_id",
        "item_id",
        "device",
    ]
    assert living.client.post("/predict", json=schema["example"]).status_code == 200


def test_a_stopped_feed_is_said_until_events_come(living):
    context = {"user_id": "u1", "device": "d0"}
    assert living.predict([{"item_id": "i1"}], context=context)["counters"] == "feed_stopped"
    wait_for(lambda: "feed of events has stopped" in living.client.get("/healthz").text)
    send_events(
        living, [context | {"item_id": "i1", "click": 1, "timestamp": time.time() - 310}]
    ).raise_for_status()
    assert "counters" not in living.predict([{"item_id": "i1"}], context=context)
    assert (
        living.predict([{"item_id": "i1"}], context=context | {"timestamp": SHOP.start})["counters"]
        == "too_old"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"click": 2}, "records[1]: 'click' is its label"),
        ({"timestamp": None}, "records[1]: an event needs its time"),
        ({"item_id": ["a"]}, "records[1]: field 'item_id'"),
    ],
)
def test_one_bad_event_refuses_its_batch(living, change, message):
    good = AT_THE_END | {"item_id": "refused", "click": 1}
    assert message in send_events(living, [good, good | change]).json()["error"]
    assert living.client.post("/events", json={"records": [good]}).status_code == 401
    later = AT_THE_END | {"timestamp": AT_THE_END["timestamp"] + 400}
    assert float(explained(living, {"item_id": "refused"}, later)[COUNTERS[1]]["value"]) < 0.01


def test_feedback_counts_once_and_joined_rows_hold_what_was_served(living, tmp_path):
    records = [
        {"item_id": "fed", "page": 1, "email": "a@example.org"},
        {"item_id": "i131", "price": 3},
        {"item_id": "i132"},
    ]
    reply = living.predict(records, context=AT_THE_END)
    for clicked in ([], [0], [0]):
        assert feedback(living, request_id=reply["request_id"], shown=[0, 1], clicked=clicked)[
            "accepted"
        ]
    later = AT_THE_END | {"timestamp": AT_THE_END["timestamp"] + 300}
    wait_for(
        lambda: (
            float(explained(living, {"item_id": "fed"}, later)[COUNTERS[0]]["value"])
            > explained_rate(living, later)
        )
    )
    living.admin.post(
        "/tables/user_id", json={"records": [{"user_id": "u1", "country": "moved"}]}
    ).raise_for_status()
    rows = wait_for(lambda: exported(living))
    assert float(explained(living, {"item_id": "fed"}, later)[COUNTERS[1]]["value"]) == 1
    assert ["page" in rows[0], "email" in rows[0], rows[1]["price"]] == [True, False, 3]
    rescored = score(write_json_lines(tmp_path / "rows.jsonl", rows), living.store)
    np.testing.assert_allclose(rescored, reply["probabilities"][:2], atol=1e-6)


def explained_rate(server, context):
    """That of an item which has never been shown."""
    return float(explained(server, {"item_id": "never shown"}, context)[COUNTERS[0]]["value"])


def test_a_forgotten_user_is_gone_from_all_but_what_is_named(living_store, tmp_path):
    user = "u107"
    context = AT_THE_END | {"user_id": user}

    def holders():
        """The store's files that hold the id, with packed ones unpacked."""
        found = set()
        for path in filter(Path.is_file, living_store.root.rglob("*")):
            content = path.read_bytes()
            if path.suffix == ".arrows":
                content = repr([stream.table.to_pylist() for stream in read_streams(path)]).encode()
            elif path.suffix == ".parquet":
                content = repr(pq.read_table(path).to_pylist()).encode()
            elif path.name == "sample.arrow":
                content = repr(pa.ipc.open_file(path).read_all()["user_id"].to_pylist()).encode()
            if user.encode() in content:
                found.add(path.relative_to(living_store.root).parts[0])
        return found

    with (
        Redis() as cache,
        Server(
            living_store.root,
            **LOGGING,
            attribution_seconds=1,
            redis_url=cache.url,
            redis_deadline_ms=500,
        ) as server,
    ):

        def visit():
            for own in ({}, {"user_id": "u1"}):  # The second request's records are another's.
                reply = server.predict(
                    [{"item_id": "i130"} | own, {"item_id": "i131"} | own], context=context
                )
                assert feedback(server, request_id=reply["request_id"], shown=[0, 1])["accepted"]

        visit()
        wait_for(lambda: len(exported(server)) == 4)
        upload = server.admin.post("/datasets", content=f"click,user_id\n1,{user}\n").json()[
            "dataset"
        ]
        server.admin.post("/datasets", content=b"click,user_id\n1,u2\n")
        set_window(living_store.paths, 60)
        visit()
        wait_for(lambda: cache.client.dbsize() == 2)
        assert holders() == {"memory", "log", "history", "versions", "datasets"}
        assert explained(server, {"item_id": "i130"}, context)[COUNTERS[5]]["items"]

        done = (
            server.admin.post("/forget", json={"field": "User ID", "value": user})
            .raise_for_status()
            .json()
        )
        assert (done["versions"], done["uploads"], done["joined_rows"]) == (["v1"], [upload], 2)
        assert holders() == {"versions", "datasets"}
        send_events(
            server,
            [context | {"item_id": "i130", "click": 1, "timestamp": context["timestamp"] - 350}],
        )
        fields = explained(server, {"item_id": "i130"}, context)
        assert [fields[name]["read_as"] for name in ("country", COUNTERS[5])] == ["missing"] * 2
        assert (
            fields[COUNTERS[3]]["value"]
            == explained(server, {"item_id": "i130"}, context | {"user_id": "x"})[COUNTERS[3]][
                "value"
            ]
        )
        assert cache.client.dbsize() == 1
        set_window(living_store.paths, 1)
        wait_for(lambda: len(exported(server)) == 4)
        assert {row["user_id"] for row in exported(server)} == {"u1"}

    ctrserve(
        "tables",
        "put",
        write_parquet(tmp_path / "users", SHOP.user_table()),
        "--store",
        living_store.root,
    )
    job = run_here(living_store, write_parquet(tmp_path / "day", SHOP.log(1500, 5, 6)))
    assert living_store.bundle(job.version).manifest.lineage.parent == "v1"
    assert holders() == {"versions", "datasets"}
    assert (
        "still hold it, until they are removed: v1."
        in ctrserve("forget", f"user_id={user}", "--store", living_store.root).stdout
    )
