"""`ctrserve serve` in a process of its own, with clients for it."""

import time
from pathlib import Path

import httpx

from harness.processes import CTRSERVE, Process, free_port

TOKEN = "test-admin-token"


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

        families = text_string_to_metric_families(self.admin.get(f"{self.url}/metrics").text)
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

    def wait_for_job(self, job_id, states=("succeeded", "failed", "cancelled"), seconds=240):
        def reached():
            time.sleep(0.1)
            job = self.admin.get(f"/jobs/{job_id}").json()
            return job if job["state"] in states else None

        return self.wait_until(reached, seconds)
