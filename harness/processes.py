"""Real processes on loopback, for tests, benchmarks and examples."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import redis

CTRSERVE = [sys.executable, "-m", "ctrserve"]
TOKEN = "test-admin-token"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=60):
    """The condition's first true result."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(httpx.TransportError, redis.ConnectionError):
            if result := condition():
                return result
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} did not come true in {seconds} s")
        time.sleep(0.02)


class Process:
    """A command whose output is kept, and whose whole family ends with the block."""

    def __init__(self, command, env=None, cwd=None):
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=self._output,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )

    @property
    def output(self):
        return os.pread(self._output.fileno(), 1 << 24, 0).decode(errors="replace")

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def wait_until(self, condition, seconds=90):
        result = wait_for(lambda: self.process.poll() is not None or condition(), seconds)
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.process.args} ended:\n{self.output}")
        return result

    def kill(self):
        family = self.family() if self.process.poll() is None else []
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for member in family:  # Those that left the process group
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.kill()
        if kind:
            print(self.output[-5000:], file=sys.stderr)


class Server(Process):
    """`ctrserve serve`. Keywords become options; `prefix` goes before the command."""

    def __init__(self, store, prefix=(), env=None, **options):
        defaults = {"port": free_port(), "workers": 1, "job_worker": False, "admin_token": TOKEN}
        options = defaults | options
        flags = []
        for name, value in options.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                flags.append(f"--{flag}" if value else f"--no-{flag}")
            elif value is not None:
                flags += [f"--{flag}", value]
        super().__init__([*prefix, *CTRSERVE, "serve", "--store", store, *flags], env)
        self.store, self.port = Path(store), options["port"]
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.admin = httpx.Client(
            base_url=f"{self.url}/admin", headers=headers, timeout=60, trust_env=False
        )
        try:
            self.wait_until(lambda: self.client.get("/healthz").is_success)
        except BaseException:
            self.kill()
            raise

    def predict(self, records, **more):
        reply = self.client.post("/predict", json={"records": records, **more})
        assert reply.status_code == 200, reply.text
        return reply.json()

    def scores(self, records, **more):
        return self.predict(records, **more)["probabilities"]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.client.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"ctrserve_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for_workers(self, count):
        def serving():
            return [
                w for w in self.admin.get("/models").json()["workers"] if w["serving"]["active"]
            ]

        self.wait_until(lambda: len(serving()) == count)

    def wait_for_job(self, job_id, states=("succeeded", "failed", "cancelled")):
        def reached():
            time.sleep(0.1)
            job = self.admin.get(f"/jobs/{job_id}").json()
            return job if job["state"] in states else None

        return self.wait_until(reached, 240)


class Redis(Process):
    def __init__(self, *options, port=None, prefix=()):
        self.port, self._folder = port or free_port(), tempfile.TemporaryDirectory()
        program = shutil.which("redis-server")
        assert program, "redis-server is not on the PATH; `make test` installs it"
        address = ["--bind", "127.0.0.1", "--port", self.port]
        super().__init__(
            [*prefix, program, *address, "--save", "", *options], cwd=self._folder.name
        )
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self.wait_until(self.client.ping)


class RedisCluster:
    """Three nodes that share the slots."""

    def __init__(self, prefix=()):
        ports = [free_port() for _ in range(3)]
        self.nodes = [
            Redis("--cluster-enabled", "yes", "--cluster-port", bus, prefix=prefix) for bus in ports
        ]
        self.url = self.nodes[0].url
        for place, node in enumerate(self.nodes):
            node.client.execute_command(
                "CLUSTER", "ADDSLOTS", *range(place * 16384 // 3, (place + 1) * 16384 // 3)
            )
            node.client.execute_command(
                "CLUSTER", "MEET", "127.0.0.1", self.nodes[0].port, ports[0]
            )
        wait_for(
            lambda: all(
                "cluster_state:ok" in str(node.client.execute_command("CLUSTER", "INFO"))
                for node in self.nodes
            )
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()


def torchrun(*arguments):
    """A ctrserve command as two nodes on loopback."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2]
    launch += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    first, second = (
        Process([*launch, "--node-rank", rank, "-m", "ctrserve", *arguments], env)
        for rank in (0, 1)
    )
    with first, second:
        assert [node.process.wait(600) for node in (first, second)] == [0, 0]
