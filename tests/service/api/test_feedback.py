import json
import signal
import time

import numpy as np
import pytest

from harness import traffic
from harness.processes import wait_for
from harness.server import Server
from model_store.feedback.joined import read_joined
from model_store.feedback.request_ids import make_request_id, read_request_id
from model_store.feedback.training_lines import training_lines
from model_store.registry.jobs import Jobs, RetrainRequest
from model_store.registry.store import Store
from tests.helpers import (
    LOGGING,
    exported,
    feedback,
    run_queued,
    send_feedback,
    train,
    write_json_lines,
)
from training.feedback.live_accuracy import measure_accuracy
from training.feedback.upkeep import join_closed

LATER = time.time() + 10**5


def test_nothing_is_logged_unless_asked(server, records):
    request_id = server.predict(records)["request_id"]
    assert server.client.post("/feedback", json={"request_id": request_id}).status_code == 401
    assert not (server.store / "log").exists()


def test_each_event_is_told_what_becomes_of_it(store, records):
    with Server(store.root, **LOGGING) as server, Server(store.root) as unlogged:
        request_id = server.predict(records[:3])["request_id"]
        for event, words in [
            ({"shown": [1, 2, 3], "clicked": [3]}, "has the index 3"),
            ({"slots": [0]}, "unknown field `slots`"),
            ({"shown": [0], "fields": {"slot": [1, 2]}}, "2 values of 'slot', for 1 shown"),
            ({"shown": [0], "fields": {"Price": [1]}}, "comes from the request"),
            ({"request_id": request_id[:-9] + "f" + request_id[-8:]}, "not a request_id"),
            ({"request_id": request_id[:21] + "0"}, "did not give"),
        ]:
            reply = send_feedback(server, **{"request_id": request_id} | event)
            assert reply.status_code == 422
            assert words in reply.json()["error"]
        assert not list(store.paths.feedback.rglob("*.jsonl"))

        request = read_request_id(request_id, None)
        ids = [
            request_id,
            unlogged.predict(records[:3])["request_id"],
            make_request_id(request.tick, "0" * 8, True, 3, None),  # Its worker died at once.
            make_request_id(request.tick // 2, request.writer, True, 3, None),
        ]
        receipt = feedback(server, events=[{"request_id": each, "shown": [0]} for each in ids])
        assert receipt == {"accepted": 1, "not_logged": 1, "lost": 1, "late": 1}
        # As a monitor whose clock is far ahead would.
        store.paths.requests_files()[0].rename(store.paths.log / "taken")
        assert feedback(server, request_id=request_id, clicked=[0]) == {"accepted": 0, "late": 1}


def test_feedback_waits_for_its_request_to_reach_the_disk(store, records):
    with Server(store.root, **LOGGING) as server, Server(store.root, **LOGGING) as other:
        latest = read_request_id(other.predict(records[:1])["request_id"], None)
        other.process.send_signal(signal.SIGSTOP)
        unwritten = make_request_id(latest.tick + 10**7, latest.writer, True, 1, None)
        assert send_feedback(server, request_id=unwritten, shown=[0]).status_code == 503
        other.kill()
        assert feedback(server, request_id=unwritten, shown=[0])["lost"] == 1


def test_the_window_belongs_to_the_store(store):
    with (
        Server(store.root, attribution_seconds=77, **LOGGING),
        Server(store.root, **LOGGING) as other,
    ):
        assert other.admin.get("/live").json()["attribution_seconds"] == 77


def test_traffic_past_the_budget_is_sampled_and_history_stays(store, records):
    with Server(store.root, attribution_seconds=1, log_max_mb=0.3, **LOGGING) as server:
        feedback(server, request_id=server.predict(records[:5])["request_id"], shown=[0, 1])
        wait_for(lambda: exported(server))
        live = wait_for(lambda: (found := server.admin.get("/live").json())["versions"] and found)
        assert live["versions"][0]["too_few"]
        assert live["versions"][0]["logloss"] is None

        def is_sampling():
            logged = [
                read_request_id(server.predict(records)["request_id"], None) for _ in range(50)
            ]
            return 0 < sum(request.is_logged for request in logged) < 50

        wait_for(is_sampling)
        wait_for(lambda: is_sampling() and server.admin.get("/live").json()["logged_share"] < 1)
        assert len(exported(server)) == 2


def test_a_context_is_stored_once_and_huge_records_can_be_trained_on(rich_store, tmp_path):
    records = traffic.plain_records(2000)
    with Server(rich_store.root, **LOGGING) as server:
        noise = np.random.default_rng(0).bytes(200_000).hex()
        odd = [records[0] | {"history": ["\x01" * 4000] * 200}]
        wide = [[records[0] | {f"{name}{n}": 1 for n in range(600)}] for name in "ab"]
        for sent, context in [
            (records, {"big": noise}),
            (odd, {}),
            *zip(wide, [{}] * 2, strict=True),
        ]:
            request_id = server.predict(sent, context=context)["request_id"]
            every = list(range(len(sent)))
            assert feedback(server, request_id=request_id, shown=every, clicked=every[::4])[
                "accepted"
            ]
    join_closed(rich_store, LATER)
    assert sum(path.stat().st_size for path in rich_store.paths.joined_files()) < 10**6
    job = Jobs(rich_store).submit(RetrainRequest(feedback=True, accept=True))
    assert run_queued(rich_store, job, None).version == "v3"
    lines = b"".join(chunk for chunk in training_lines(rich_store.paths) if b'"big"' not in chunk)
    assert 600 < len({key for line in lines.splitlines() for key in json.loads(line)}) <= 1024


def test_live_accuracy_and_retraining_use_where_a_record_was_shown(tmp_path):
    def shown(seed):
        """The second of two slots keeps a quarter of its clicks."""
        random = np.random.default_rng(seed)
        rows = [
            row | {"position": 1 + at % 2}
            for at, row in enumerate(traffic.labelled_records(6000, seed))
        ]
        return [
            row | {"click": row["click"] * int(row["position"] == 1 or random.random() < 0.25)}
            for row in rows
        ]

    def play(with_fields):
        rows = shown(1 + with_fields)
        with Server(store.root, **LOGGING) as server:
            sent = [
                {k: v for k, v in row.items() if k not in ("click", "position")} for row in rows
            ]
            event = {"request_id": server.predict(sent)["request_id"], "shown": list(range(6000))}
            event["clicked"] = [at for at, row in enumerate(rows) if row["click"]]
            bad = send_feedback(server, **event, fields={"position": [[1]] * 6000})
            assert bad.status_code == 422
            fields = {"position": [row["position"] for row in rows]} if with_fields else {}
            assert feedback(server, **event, fields=fields)["accepted"]
            assert feedback(server, **event, fields={"position": [None] * 6000})["accepted"]
        join_closed(store, LATER)
        job = Jobs(store).submit(RetrainRequest(feedback=True, activate=False))
        return measure_accuracy(store, time.time(), 1e9), run_queued(store, job, None)

    store = Store(tmp_path / "store")
    log = write_json_lines(tmp_path / "log.jsonl", shown(0))
    train(log, store.root, **traffic.SETTINGS, training_only={"position": 1})
    live, job = play(with_fields=False)
    assert (live.versions, live.lacking_fields, job.state) == ([], 6000, "failed")
    assert "'position', which no joined row has" in job.reason
    live, job = play(with_fields=True)
    assert live.versions[0].predicted_over_observed.value == pytest.approx(1, abs=0.12)
    assert store.bundle(job.version).manifest.lineage.sources[-1].rows == 6000
    served = [table["probability"].to_numpy() for table in read_joined(store.paths)][-1]
    assert served.sum() > 1.3 * live.versions[0].clicks


def test_the_export_trains_although_no_version_checked_its_other_keys(rich_store, tmp_path):
    rows = traffic.labelled_records(2000)
    clicked = [at for at, row in enumerate(rows) if row.pop("click")]
    sent = [row | {"url": f"/{at % 5}" * (1 if at else 3000)} for at, row in enumerate(rows)]
    with Server(rich_store.root, **LOGGING) as server:
        request_id = server.predict(sent)["request_id"]
        feedback(server, request_id=request_id, shown=list(range(2000)), clicked=clicked)
    join_closed(rich_store, LATER)
    (tmp_path / "export.jsonl").write_bytes(b"".join(training_lines(rich_store.paths)))
    train(tmp_path / "export.jsonl", tmp_path / "new", model="lr")
    names = {field.name for field in Store(tmp_path / "new").bundle().schema.fields}
    assert names == sent[0].keys()


def test_odd_ids_and_objects_stop_no_retrain(rich_store):
    rows = traffic.labelled_records(2000)
    clicked = [at for at, row in enumerate(rows) if row.pop("click")]
    odd = {"item_id": "4.10001E+12", "a": {"b": 1, "B": 2}, "a.b": 3}
    with Server(rich_store.root, **LOGGING) as server:
        request_id = server.predict([row | odd for row in rows[:99]] + rows[99:])["request_id"]
        feedback(server, request_id=request_id, shown=list(range(2000)), clicked=clicked)
    join_closed(rich_store, LATER)
    for inherit in (True, False):
        request = RetrainRequest(feedback=True, accept=True, inherit=inherit, model="lr")
        assert run_queued(rich_store, Jobs(rich_store).submit(request), None).version
