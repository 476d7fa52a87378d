"""Runs the compose file's service and worker in their built images, without a container engine.

Each gets its image's user, entry point and environment, the compose file's command, environment
and health check, a read-only root and a fresh /tmp. They share the host's loopback, so port 8000
must be free. Needs root, buildah, docker-compose, redis-server, and the images ctrserve-serve and
ctrserve-train:

    python -m scripts.rehearse_compose
"""

import json
import os
import shlex
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx

from harness.processes import Process, wait_for
from harness.redis_servers import Redis
from training.synthetic import shop


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


class Container:
    def __init__(self, service, store, overrides, stack):
        image = f"ctrserve-{service['build']['target']}"
        self.service, self.store = service, store
        self.config = json.loads(output("buildah", "inspect", "--type", "image", image))["OCIv1"][
            "config"
        ]
        name = output("buildah", "from", "--pull=false", image)
        stack.callback(output, "buildah", "rm", name)
        self.root = output("buildah", "mount", name)
        self.env = (
            dict(each.split("=", 1) for each in self.config["Env"])
            | service.get("environment", {})
            | overrides
        )

    def command(self, arguments):
        mounts = [
            f"mount --bind {self.root} {self.root} && mount -o remount,bind,ro {self.root}",
            f"mount --bind {self.store} {self.root}/store && mount -t tmpfs tmpfs {self.root}/tmp",
            f"mount --rbind /dev {self.root}/dev && mount -t proc proc {self.root}/proc",
        ]
        user, env = self.config["User"], [f"{name}={value}" for name, value in self.env.items()]
        inside = ["chroot", f"--userspec={user}:{user}", self.root, "env", "-i", *env, *arguments]
        return [
            "unshare",
            "--mount",
            "sh",
            "-c",
            " && ".join([*mounts, f"exec {shlex.join(inside)}"]),
        ]

    def succeeds(self, *arguments):
        return not subprocess.run(self.command(arguments), capture_output=True).returncode

    def start(self):
        return Process(self.command([*self.config["Entrypoint"], *self.service["command"]]))

    def is_healthy(self):
        kind, *test = self.service["healthcheck"]["test"]
        return self.succeeds(*(["sh", "-c", *test] if kind == "CMD-SHELL" else test))


def main():
    services = json.loads(output("docker-compose", "config", "--format", "json"))["services"]
    with ExitStack() as stack:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cache = stack.enter_context(Redis(*services["redis"]["command"][1:]))
        overrides = {"CTRSERVE_HOST": "127.0.0.1", "CTRSERVE_REDIS_URL": cache.url}
        server, worker = (
            Container(services[name], store, overrides, stack) for name in ("ctrserve", "worker")
        )
        os.chown(store, *[int(server.config["User"])] * 2)
        assert not server.succeeds("python", "-c", "import torch")
        assert not any(container.is_healthy() for container in (server, worker))
        processes = [stack.enter_context(container.start()) for container in (server, worker)]
        for container, process in zip((server, worker), processes, strict=True):
            process.wait_until(container.is_healthy, 300)
            assert process.family()[0].uids().real == int(container.config["User"]) != 0

        headers = {"Authorization": f"Bearer {(store / 'admin-token').read_text()}"}
        client = httpx.Client(
            base_url="http://127.0.0.1:8000", headers=headers, timeout=60, trust_env=False
        )

        def predict():
            return (
                client.post("/predict", json=client.get("/schema").json()["example"])
                .raise_for_status()
                .json()
            )

        print("Starter:", predict())
        for seed, shift in ((1, 0), (2, 0.5)):
            log = shop(shift).write_csv(store / "upload.csv", 30_000, seed)
            dataset = client.post("/admin/datasets", content=log.read_bytes()).json()["dataset"]
            job = client.post(
                "/admin/retrain", json={"dataset": dataset, "fit": {"adapt": False}}
            ).json()
            path = f"/admin/jobs/{job['job_id']}"
            wait_for(lambda path=path: client.get(path).json()["finished"], 600)
            job = client.get(path).json()
            print(job["reason"], reply := predict())
            assert reply["version"] == job["version"]
        for process in processes:
            process.process.terminate()
            assert process.process.wait(30) == 0


if __name__ == "__main__":
    main()
