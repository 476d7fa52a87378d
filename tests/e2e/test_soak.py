from harness.soak import Soak


def test_every_acknowledged_event_is_joined_once_as_it_was_scored(rich_store, tmp_path):
    with Soak(rich_store, seed=0) as soak:
        soak.run(rounds=1)
        assert soak.audit(tmp_path) > 300
        assert soak.clicked
        assert soak.counts["late"]
        server = soak.servers[0]
        job = server.admin.post("/retrain", json={"feedback": True, "accept": True}).json()
        assert server.wait_for_job(job["job_id"])["version"] == "v3"
