import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

from harness.processes import wait_for
from harness.redis_servers import Redis
from harness.server import Server
from model_store.bundle import file_names
from model_store.common.errors import Conflict
from tests.helpers import copy_version, ctrserve, overwrite, request_bytes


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
        overwrite(
            path / file_names.MANIFEST,
            json.dumps(json.loads((path / file_names.MANIFEST).read_text()) | changes),
        )

    damages = {
        "embeddings.npy is damaged": lambda path: overwrite(path / file_names.EMBEDDINGS, b"x"),
        "model.onnx cannot be read": lambda path: (path / file_names.GRAPH).unlink(),
        "probe records": lambda path: edit_manifest(path, calibration={"scale": 2, "shift": 0}),
        "format 99": lambda path: edit_manifest(path, format=99),
        "manifest or schema cannot be read": lambda path: overwrite(
            path / file_names.MANIFEST, "{"
        ),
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
        assert list(both) == [[200] * 10] * 2
        state = store.state()
        assert state.proposal is None
        assert [server.predict(records)["version"] for server in (first, second)] == [
            state.serving.active
        ] * 2
    # Each call took effect on the state that the one before it had left.
    active, history = "v1", []
    entries = [entry for entry in reversed(store.audit_entries(50)) if "serving" in entry]
    for entry in entries:
        if entry["action"] == "rollback":
            while (target := history.pop()) == active:
                pass
            active = target
        elif entry["version"] != active:
            history.append(active)
            active = entry["version"]
        assert entry["serving"]["active"] == active
    assert len(entries) == 20
    assert (state.serving.active, state.history) == (active, history)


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
