"""kill -9 at every step, and a disk that takes no more writes."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from harness.processes import wait_for
from harness.server import Server
from model_store.scoring.scorer import Scorer

# Publishes and activates, and kills itself before the given file operation.
DIE_AT_STEP = """
import os, shutil, sys
from pathlib import Path
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store

store, left = Store(Path(sys.argv[1])), [int(sys.argv[2])]

def count(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    writes = writes and "workers" not in str(arguments[0])  # Those are only looked at.
    if writes or event in ("os.rename", "os.remove", "os.rmdir"):
        left[0] -= 1
        if left[0] < 0:
            os.kill(os.getpid(), 9)

with store.workspace() as folder:
    shutil.copytree(store.bundle("v2").path, folder / "bundle")
    sys.addaudithook(count)
    version = store.publish(folder / "bundle")
Rollout(store, "test").activate(version)
"""


def test_a_kill_at_any_step_of_publishing_or_activating(store, records):
    with Server(store.root) as server:
        for step in range(100):
            status = subprocess.run(
                [sys.executable, "-c", DIE_AT_STEP, store.root, str(step)], timeout=60
            ).returncode
            active = Scorer(store.bundle()).version
            wait_for(lambda: server.predict(records[:1])["version"] == active)  # noqa: B023
            if status != -signal.SIGKILL:
                break
    assert status == 0
    assert step > 10
    for version in store.versions():
        store.bundle(version).verify()


def test_a_server_killed_between_preparing_and_committing(store, records):
    # The last is killed first. If the stalled one died before it, it would rightly commit.
    with Server(store.root) as stalled, Server(store.root) as doomed:
        doomed.wait_for_workers(2)
        stalled.process.send_signal(signal.SIGSTOP)
        with pytest.raises(Exception, match="timed out"):
            doomed.admin.post("/models/v2/activate", timeout=0.5)
        wait_for(lambda: store.state().proposal)
    with Server(store.root) as server:
        assert server.predict(records)["version"] == "v1"
        assert server.admin.post("/models/v2/activate").json()["active"] == "v2"


def test_workers_do_not_outlive_a_killed_supervisor(store):
    with Server(store.root, workers=2, job_worker=True) as server:
        server.wait_for_workers(2)
        family = server.family()
        os.kill(server.process.pid, signal.SIGKILL)
        wait_for(
            lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family)
        )


def test_a_full_disk_stops_writes_but_not_scoring(store, records):
    """A file size limit of zero fails every write, as a full disk does, and needs no privilege."""
    with Server(store.root, log_impressions=True, feedback_key="key") as server:
        process, unlimited = psutil.Process(server.process.pid), (psutil.RLIM_INFINITY,) * 2
        process.rlimit(psutil.RLIMIT_FSIZE, (0, psutil.RLIM_INFINITY))
        request_id = server.predict(records)["request_id"]
        wait_for(lambda: server.metric("logging_stopped"))
        assert server.admin.get("/live").json()["logging_problem"]
        refused = [
            server.admin.post("/models/v2/activate"),
            server.admin.post("/datasets", content=b"click,a"),
            server.client.post(
                "/feedback",
                json={"request_id": request_id},
                headers={"Authorization": "Bearer key"},
            ),
        ]
        assert [reply.status_code for reply in refused] == [503] * 3
        assert server.predict(records)["version"] == "v1"
        process.rlimit(psutil.RLIMIT_FSIZE, unlimited)
        wait_for(lambda: server.scores(records) and not server.metric("logging_stopped"))
        assert server.admin.post("/models/v2/activate").is_success
    assert not list(store.root.glob("datasets/*"))


def test_a_damaged_active_version_can_be_rolled_back(store, records):
    with Server(store.root) as server:
        server.admin.post("/models/v2/activate").raise_for_status()
    shutil.copy(store.bundle("v1").path / "model.onnx", store.bundle("v2").path)
    with Server(store.root) as server:
        assert "model.onnx is damaged" in server.client.get("/readyz").json()["error"]
        server.admin.post("/rollback").raise_for_status()
        assert server.predict(records)["version"] == "v1"
