"""No process leaves a device id behind or opens a connection that nobody asked for."""

import re
import subprocess
import sys

import pytest

from harness.processes import CTRSERVE
from harness.redis_servers import Redis
from harness.server import Server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="strace needs Linux")

# Stops the process before ONNX Runtime loads with telemetry on, so a failure calls nobody either.
GUARD = """
import os, sys

def check(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        if os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
            sys.exit("ONNX Runtime would load with telemetry on")
        os.mkdir(os.path.join(os.path.dirname(__file__), f"loaded-{os.getpid()}"))

sys.addaudithook(check)
"""


class Watch:
    """Runs commands with an empty home and a bare environment, and notes whom they address."""

    def __init__(self, folder):
        self.home, self.hooks, self.trace = folder / "home", folder / "hooks", folder / "trace"
        self.home.mkdir()
        self.hooks.mkdir()
        (self.hooks / "sitecustomize.py").write_text(GUARD)
        self.prefix = [
            *("strace", "-f", "--seccomp-bpf", "-A", "-o", self.trace),
            *("-e", "trace=connect,sendto,sendmsg,sendmmsg"),
            *("env", "-i", f"HOME={self.home}", f"PYTHONPATH={self.hooks}", "OMP_NUM_THREADS=1"),
        ]

    def ports(self):
        return set(map(int, re.findall(r"sin6?_port=htons\((\d+)\)", self.trace.read_text())))

    def runtimes_loaded(self):
        return len(list(self.hooks.glob("loaded-*")))


@pytest.fixture
def watch(tmp_path):
    watching = Watch(tmp_path)
    yield watching
    assert list(watching.home.rglob("*")) == []


def test_train_and_score_call_nobody(watch, log, tmp_path):
    for command in (["train", log, "--model", "lr"], ["score", log]):
        arguments = [*watch.prefix, *CTRSERVE, *command, "--store", tmp_path / "store"]
        done = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
    assert watch.runtimes_loaded() == 2
    assert watch.ports() == set()


def test_the_service_and_its_jobs_call_only_the_redis_they_were_given(watch, store, log, records):
    options = {"workers": 2, "job_worker": True, "log_impressions": True, "local_tier_mb": 0}
    with (
        Redis() as cache,
        Server(store.root, prefix=watch.prefix, redis_url=cache.url, **options) as server,
    ):
        server.wait_for_workers(2)
        assert server.scores(records)
        upload = server.admin.post("/datasets", content=log.read_bytes()).json()
        job = server.admin.post("/retrain", json={"dataset": upload["dataset"], "model": "lr"})
        assert server.wait_for_job(job.json()["job_id"])["state"] == "succeeded"
    assert watch.runtimes_loaded() >= 3
    assert watch.ports() == {cache.port}
