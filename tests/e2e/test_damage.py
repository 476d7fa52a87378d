"""A damaged file costs only what it held, and nothing stops in silence."""

import json
import os
import shutil
import signal
import struct
import subprocess
import time

import pytest

from harness.processes import wait_for
from harness.server import Server
from model_store.bundle import file_names
from model_store.feedback.joined import read_joined
from model_store.feedback.settings import LoopSettings, set_window
from model_store.feedback.training_lines import training_lines
from model_store.registry.jobs import Jobs, RetrainRequest
from model_store.registry.paths import Span
from model_store.registry.rollout import Rollout
from tests.helpers import LOGGING, exported, feedback, overwrite
from training.feedback.upkeep import join_closed, prune_log


def test_damaged_files_are_named_and_set_aside(store, records):
    paths = store.paths
    set_window(paths, 1)
    job = Jobs(store).submit(RetrainRequest(feedback=True))
    cut = paths.joined_file(Span(time.time() - 9, time.time() - 8, "0" * 8))
    for path in (paths.job_record(job.job_id), paths.schedule, paths.live_accuracy, cut):
        path.write_bytes(b"")
    with Server(store.root, **LOGGING) as server:
        for route in ("/jobs", "/schedule", "/live", "/feedback/export"):
            server.admin.get(route).raise_for_status()
        names = " ".join(server.admin.get("/live").json()["damaged_files"])
        assert all(name in names for name in ("job.json", "schedule.json", cut.name))
        assert server.metric("damaged_files") >= 3
        wait_for(lambda: server.client.get("/healthz").json()["status"] == "degraded")
        feedback(server, request_id=server.predict(records)["request_id"], shown=[0])
        assert wait_for(lambda: exported(server))


def with_a_score_changed(content, score):
    stored = struct.pack("<d", score)
    assert stored in content
    return content.replace(stored, struct.pack("<d", score / 2), 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, _: b"\x7f" * 200 + content[200:],
        lambda content, _: content[:-200],
        with_a_score_changed,
    ],
    ids=["overwritten", "cut", "changed"],
)
def test_damage_in_the_log_is_said_and_costs_only_the_requests_that_it_hit(store, records, damage):
    with Server(store.root, attribution_seconds=10**6, **LOGGING) as server:
        for _ in range(3):  # Each waits for a flush of its own.
            reply = server.predict(records[:1])
            feedback(server, request_id=reply["request_id"], shown=[0])
    first = store.paths.requests_files()[0]
    first.write_bytes(damage(first.read_bytes(), reply["probabilities"][0]))
    join_closed(store, time.time() + 10**7)
    assert sum(map(len, read_joined(store.paths))) == 2
    (events,) = store.paths.damaged.glob("*.events")
    assert len(events.read_text().splitlines()) == 1


def test_a_join_that_has_stopped_shows(store):
    set_window(store.paths, 1)
    store.paths.requests_file(Span(time.time() - 999, time.time() - 998, "0" * 8)).touch()
    with store.lock("monitor"), Server(store.root, **LOGGING) as server:
        assert server.metric("join_lag_seconds") > 900
        assert "behind" in wait_for(lambda: server.client.get("/healthz").json().get("problems"))[0]


def test_a_table_that_changes_under_a_worker_is_noticed(store, records, expected):
    table = store.bundle().path / file_names.EMBEDDINGS
    content = table.read_bytes()
    assert not table.stat().st_mode & 0o222
    with Server(store.root) as server:
        overwrite(table, content[:200] + bytes(len(content) - 200))
        wait_for(lambda: "embeddings.npy is damaged" in server.client.get("/readyz").text)
        overwrite(table, content)
        wait_for(lambda: server.client.get("/readyz").is_success)
        assert server.scores(records) == pytest.approx(expected["v1"], abs=1e-6)


def test_the_last_good_state_returns(store):
    Rollout(store, "test").activate("v2")
    store.paths.state.write_text("{")
    assert store.state().serving.active == "v2"
    store.paths.state.unlink()
    assert store.state().serving.active == "v2"


def test_a_replica_that_was_frozen_through_a_swap_never_answers_with_the_old_version(
    store, records
):
    with Server(store.root) as server:
        server.predict(records[:1])
        server.process.send_signal(signal.SIGSTOP)
        Rollout(store, "test").activate("v2")
        server.process.send_signal(signal.SIGCONT)
        reply = wait_for(
            lambda: (
                server.client.post("/predict", json={"records": records[:1]}).json().get("version")
            )
        )
        assert reply == "v2"


def test_a_read_only_store_serves(store, records, expected):
    subprocess.run(["chmod", "-R", "a-w", store.root], check=True)
    # Root may write anywhere, unless it gives that up.
    prefix = [] if os.getuid() else ["setpriv", "--bounding-set", "-dac_override"]
    try:
        with Server(store.root, prefix, job_worker=True, admin_token=None) as server:
            assert server.scores(records) == pytest.approx(expected["v1"], abs=1e-6)
            assert server.client.get("/healthz").json() == {"status": "ok"}
            assert "the store is read-only" in server.output
            assert '"error"' not in server.output
    finally:
        subprocess.run(["chmod", "-R", "u+w", store.root], check=True)


def test_the_loop_goes_on_after_its_folder_is_deleted(store, records):
    def send_feedback():
        return feedback(server, request_id=server.predict(records)["request_id"], shown=[0])

    with Server(store.root, attribution_seconds=2, **LOGGING) as server:
        assert send_feedback()["accepted"]
        wait_for(lambda: exported(server))
        store.paths.log.rename(store.root.parent / "log")
        shutil.rmtree(store.root.parent / "log")
        wait_for(store.paths.window.exists)
        assert send_feedback()["accepted"]
        assert len(wait_for(lambda: exported(server))) == 1


def test_no_flipped_bit_stops_the_loop_or_costs_another_request(store, records):
    paths, later = store.paths, time.time() + 10**7
    with Server(store.root, attribution_seconds=10**6, **LOGGING) as server:
        for _ in range(3):
            feedback(server, request_id=server.predict(records[:1])["request_id"], shown=[0])
    requests = paths.requests_files()[0]
    content = requests.read_bytes()
    requests.write_bytes(content.replace(b"request_id", b"request_ie", 1))
    (events, *_) = paths.feedback.glob("*/*")
    events.write_bytes(events.read_bytes() + b'["1a2b')
    join_closed(store, later)
    prune_log(paths, LoopSettings(log_max_days=10**4), later)
    assert sum(map(len, read_joined(paths))) == 2
    assert b'["1a2b' in [path.read_bytes() for path in paths.damaged_files()]

    joined = paths.joined_files()[0]
    content = joined.read_bytes()
    for place in range(len(content) - 1500, len(content), 3):  # Its footer has no checksum.
        joined.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        assert all(json.loads(line) for line in b"".join(training_lines(paths)).splitlines())
