import asyncio
import json
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import pytest

from harness.processes import Redis, Server, wait_for
from model_store.bundle import reader as files
from model_store.common.errors import Conflict
from model_store.common.files import locked
from model_store.registry.retention import Retention, prune
from model_store.registry.rollout import Rollout
from service.payloads.json import JsonPayload
from service.scoring.batcher import Batcher
from service.scoring.trials import Trials
from service.telemetry.impression_log import Scored
from service.telemetry.tally import Tally
from tests.conftest import ctrserve, train


@contextmanager
def steady_load(servers, records, expected):
    """Checks every reply against the offline scores of the version that it names."""
    stop, versions = threading.Event(), []

    def send(server, size):
        with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
            for turn in range(1_000_000):
                if stop.wait(0.01):
                    return
                # New connections reach other workers.
                headers = {"Connection": "close"} if turn % 5 == 0 else {}
                reply = (
                    client.post("/predict", json={"records": records[:size]}, headers=headers)
                    .raise_for_status()
                    .json()
                )
                np.testing.assert_allclose(
                    reply["probabilities"], expected[reply["version"]][:size], atol=1e-6
                )
                versions.append(reply["version"])

    with ThreadPoolExecutor(2 * len(servers)) as pool:
        senders = [pool.submit(send, server, size) for server in servers for size in (1, 300)]
        try:
            yield versions
        finally:
            stop.set()
    for sender in senders:
        sender.result()


def copy_version(store, source="v1"):
    with store.workspace() as folder:
        return store.publish(shutil.copytree(store.bundle(source).path, folder / "bundle"))


def test_two_replicas_of_two_workers_go_through_a_hundred_swaps(store, records, expected):
    options = {"workers": 2, "local_tier_mb": 0.01}
    with (
        Redis() as cache,
        Server(store.root, redis_url=cache.url, **options) as first,
        Server(store.root, redis_url=cache.url, **options) as second,
    ):
        first.wait_for_workers(4)
        replicas, memory = (first, second), {}
        with steady_load(replicas, records, expected) as versions:
            for swap in range(1, 101):
                version = f"v{swap % 2 + 1}"
                replicas[swap % 3 % 2].admin.post(f"/models/{version}/activate").raise_for_status()
                assert [replica.predict(records[:1])["version"] for replica in replicas] == [
                    version
                ] * 2
                if swap in (10, 100):
                    memory[swap] = sum(
                        p.memory_info().rss for replica in replicas for p in replica.family()
                    )
        print(f"{len(versions)} replies; memory x{memory[100] / memory[10]:.3f} since swap 10")
        assert set(versions) == {"v1", "v2"}
        assert memory[100] < 1.1 * memory[10]
        assert (
            sum(r.metric("requests_total", route="/predict", status="200") for r in replicas)
            == len(versions) + 200
        )
        assert first.metric("swaps_total", result="done") == 200


def test_the_command_line_reaches_servers_and_the_choice_survives_a_restart(store, records):
    with Server(store.root) as server:
        ctrserve("activate", "v2", "--store", store.root)
        assert server.predict(records)["version"] == "v2"
    with Server(store.root) as server:
        assert server.predict(records)["version"] == "v2"
        ctrserve("rollback", "--store", store.root)
        assert server.predict(records)["version"] == "v1"
        assert [entry["action"] for entry in server.admin.get("/audit").json()["entries"]][:2] == [
            "rollback",
            "activate",
        ]
    assert (
        json.loads(ctrserve("versions", "--store", store.root, "--json").stdout)["active"] == "v1"
    )


def test_damaged_bundles_are_refused_while_the_old_one_serves(store, records):
    def edit_manifest(path, **changes):
        (path / files.MANIFEST).write_text(
            json.dumps(json.loads((path / files.MANIFEST).read_text()) | changes)
        )

    damages = {
        "embeddings.npy is damaged": lambda path: (path / files.EMBEDDINGS).write_bytes(b"x"),
        "model.onnx cannot be read": lambda path: (path / files.GRAPH).unlink(),
        "probe records": lambda path: edit_manifest(path, calibration={"scale": 2, "shift": 0}),
        "format 99": lambda path: edit_manifest(path, format=99),
        "manifest or schema cannot be read": lambda path: (path / files.MANIFEST).write_text("{"),
    }
    with Server(store.root) as server:
        for cause, damage in damages.items():
            version = copy_version(store)
            damage(store.bundle(version).path)
            reply = server.admin.post(f"/models/{version}/activate", json={"force": True})
            assert reply.status_code == 409
            assert cause in reply.json()["error"]
            assert (
                server.predict(records)["version"]
                == server.admin.get("/models").json()["active"]
                == "v1"
            )
    with pytest.raises(Conflict, match="damaged"):
        ctrserve("activate", "v3", "--store", store.root)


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


def test_a_stalled_worker_is_named_and_nothing_changes(store, records):
    with Server(store.root, swap_timeout_seconds=1) as server, Server(store.root) as stalled:
        server.wait_for_workers(2)
        stalled.process.send_signal(signal.SIGSTOP)
        reply = server.admin.post("/models/v2/activate")
        assert reply.status_code == 409
        assert f"-{stalled.process.pid}-" in reply.json()["error"]
        assert server.predict(records)["version"] == "v1"


def test_two_admins_at_once_leave_one_consistent_state(store, records):
    copy_version(store)
    with Server(store.root) as first, Server(store.root) as second, ThreadPoolExecutor(2) as pool:
        first.wait_for_workers(2)

        def act(server, paths):
            return [server.admin.post(path).status_code for path in paths * 5]

        both = pool.map(
            act,
            (first, second),
            (["/models/v2/activate", "/rollback"], ["/models/v3/activate"] * 2),
        )
        assert {status for statuses in both for status in statuses} <= {200, 409}
        state = store.state()
        assert state.proposal is None
        assert [server.predict(records)["version"] for server in (first, second)] == [
            state.serving.active
        ] * 2
        last = next(entry for entry in store.audit_entries(50) if "serving" in entry)
        assert last["serving"]["active"] == state.serving.active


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


def test_retention_spares_what_serves_and_the_rollback_target(store):
    for _ in range(5):
        copy_version(store)
    rollout = Rollout(store, "test")
    for version in ("v2", "v3"):
        rollout.activate(version)
    rollout.set_shadow("v5")
    with locked(store.lock_path("v4"), shared=True):  # As a job holds the version it starts from
        prune(store, Retention(keep_versions=1))
    assert store.versions() == ["v2", "v3", "v4", "v5", "v7"]
    assert rollout.rollback().active == "v2"
    assert copy_version(store, "v2") == "v8"


def request_bytes(records):
    body = json.dumps({"records": records}).encode()
    return (
        b"POST /predict HTTP/1.1\r\nHost: test\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b"
        % (len(body), body)
    )


def test_sigterm_lets_an_open_request_finish(store, records):
    with (
        Server(store.root) as server,
        socket.create_connection(("127.0.0.1", server.port)) as connection,
    ):
        request = request_bytes(records)
        connection.sendall(request[:-10])
        server.client.get("/healthz")
        server.process.terminate()

        def refuses_connections():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port))

        wait_for(refuses_connections)
        connection.sendall(request[-10:])
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")
        assert server.process.wait(30) == 0


def test_a_shadow_is_shed_while_requests_wait():
    async def compare_while_busy():
        tally, batcher = Tally(), Batcher()
        batcher.waiting_records = 1
        trials = Trials(batcher, tally, None, 100)
        for _ in range(2000):
            trials.add(
                Scored("id", 0, "v1", "active", np.ones(1), JsonPayload(b"{}")), None, "shadow"
            )
        with suppress(TimeoutError):
            await asyncio.wait_for(trials.run(), 2)
        return tally.counters

    assert asyncio.run(compare_while_busy()) == {("comparisons", "shed"): 2000}


def test_a_full_queue_sheds_with_503(store, records):
    with Server(store.root, max_queue=100) as server:
        connections = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(50)]
        server.client.get("/healthz")
        server.process.send_signal(signal.SIGSTOP)  # So that all the requests are there at once.
        for connection in connections:
            connection.sendall(request_bytes(records[:20]))
        server.process.send_signal(signal.SIGCONT)
        replies = [connection.makefile("rb").read() for connection in connections]
        assert {reply[9:12] for reply in replies} == {b"200", b"503"}
        assert all(b"retry-after: 1" in reply for reply in replies if reply[9:12] == b"503")
        assert server.scores(records)
