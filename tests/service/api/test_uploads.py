from harness.server import Server
from tests.helpers import queue_retrain


def test_uploads_are_limited_and_pruned_unless_a_job_needs_them(store):
    with Server(store.root, max_upload_mb=0.001, keep_datasets=1) as server:
        for content in (b"x" * 2000, iter([b"x" * 1000] * 2)):
            assert server.admin.post("/datasets", content=content).status_code == 413
        needed = queue_retrain(server, b"click,a")["request"]["dataset"]
        names = [
            server.admin.post("/datasets", content=b"click,a").json()["dataset"] for _ in range(3)
        ]
        assert sorted(path.name for path in (store.root / "datasets").iterdir()) == [
            needed,
            names[-1],
        ]
        for body, status in [
            ({"dataset": "../state.json"}, 404),
            ({"dataset": needed, "sed": 1}, 422),
            ({"files": ["a"]}, 422),
            ({}, 422),
        ]:
            assert server.admin.post("/retrain", json=body).status_code == status
