import gzip
import signal

import numpy as np

from harness.processes import CTRSERVE, Process, wait_for
from harness.server import Server
from tests.helpers import queue_retrain, write_parquet
from training.jobs.worker import JOB_NICENESS
from training.synthetic import shop


def test_upload_retrain_gate_swap_and_roll_back_over_http(store, next_day, records, tmp_path):
    with Server(store.root, job_worker=True) as server:
        job = server.wait_for_job(
            queue_retrain(server, gzip.compress(next_day.read_bytes()))["job_id"]
        )
        assert (job["state"], job["version"], job["activated"]) == ("succeeded", "v3", True), job
        assert job["gate"]["figures"]["logloss_change_interval"][1] < 0
        assert job["worker_alive"]
        assert "weights of v1" in job["log"]
        assert job["progress"]["step"] > 0
        assert server.predict(records)["version"] == "v3"

        table = shop(shift=0.5).sample(30_000, seed=2)[0]
        shuffled = table.set_column(
            0, "click", [np.random.default_rng(0).permutation(table["click"])]
        )
        content = write_parquet(tmp_path / "shuffled", shuffled).read_bytes()
        job = server.wait_for_job(queue_retrain(server, content)["job_id"])
        assert (job["state"], job["suspect"], job["version"]) == ("succeeded", True, None)
        assert "the labels look shuffled" in job["reason"]
        assert server.metric("suspect_logs") == 1
        accepted = server.admin.post(f"/jobs/{job['job_id']}/accept").raise_for_status().json()
        job = server.wait_for_job(accepted["job_id"])
        assert (job["version"], job["activated"]) == ("v4", False)
        assert "check the labels" in job["reason"]
        assert server.predict(records)["version"] == "v3"
        assert (server.metric("suspect_logs"), server.metric("jobs_since_activation")) == (0, 2)

        assert server.admin.post("/models/v4/activate").json()["active"] == "v4"
        assert [server.admin.post("/rollback").json()["active"] for _ in range(2)] == ["v3", "v1"]
        assert server.metric("jobs", state="succeeded") == 3


def test_jobs_wait_for_a_worker_and_end_cleanly_however_it_ends(store, next_day):
    endless = {"fit": {"epochs": 10_000, "patience": 10_000}}

    def training_process(worker):
        return wait_for(
            lambda: next((p for p in worker.family() if p.nice() == JOB_NICENESS), None)
        )

    with Server(store.root) as server:
        dropped, *queued = [
            queue_retrain(server, next_day.read_bytes(), **endless) for _ in range(5)
        ]
        assert "No worker is alive" in dropped["reason"]
        assert server.admin.delete(f"/jobs/{dropped['job_id']}").json()["state"] == "cancelled"
    stopped, killed, orphaned, last = (job["job_id"] for job in queued)
    command = [*CTRSERVE, "worker", "--store", store.root]
    with Server(store.root) as server:
        with Process(command) as worker:
            training_process(worker)
            worker.process.terminate()
            assert worker.process.wait(30) == 0
            assert server.admin.get(f"/jobs/{stopped}").json()["state"] == "queued"
        with Process(command) as worker:
            cancelled = training_process(worker)
            server.admin.delete(f"/jobs/{stopped}").raise_for_status()
            wait_for(lambda: not cancelled.is_running())
            training_process(worker).kill()
            assert "killed by SIGKILL" in server.wait_for_job(killed, ["failed"])["reason"]
            orphan = training_process(worker)
            worker.process.send_signal(signal.SIGKILL)
            assert "worker stopped" in server.wait_for_job(orphaned, ["failed"])["reason"]
            wait_for(lambda: not orphan.is_running() or orphan.status() == "zombie")
        assert server.admin.get(f"/jobs/{last}").json()["state"] == "queued"
    assert store.versions() == ["v1", "v2"]
