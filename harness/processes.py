"""Starting processes, waiting for them, and ending all that they started."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import httpx
import psutil
import redis

CTRSERVE = [sys.executable, "-m", "ctrserve"]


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
