"""A Redis, and a Redis Cluster."""

import shutil
import tempfile

import redis

from harness.processes import Process, free_port, wait_for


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
