"""A store that release 0.1.0 made and used opens whole. `make_store.py` says what is in it."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from harness.processes import wait_for
from harness.server import Server
from harness.traffic import labelled_records
from model_store.features.requests.json import encode_records
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer, to_probabilities
from tests.helpers import ctrserve, score, write_json_lines
from tests.released.make_store import as_json_lines
from training.data.rows import Rows
from training.models.click_model import load_model

# The log grows older than any default retention.
LOGGING = {"log_impressions": True, "log_max_days": 10**5}


@pytest.fixture
def store(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return Store(tmp_path / "store")


@pytest.fixture
def released(store):
    return json.loads((store.root.parent / "expected.json").read_text())


def holds(found, wanted):
    """Whether a reply says all that the release's said. It may say more."""
    if isinstance(wanted, dict):
        return all(key in found and holds(found[key], value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(holds, found, wanted))
    return found == wanted


def test_every_version_scores_the_same_and_its_weights_load(store, released, tmp_path):
    path = write_json_lines(tmp_path / "records.jsonl", released["records"])
    assert set(store.versions()) == released["scores"].keys()
    assert len({field.type for field in store.bundle().schema.fields}) == 7
    for version, wanted in released["scores"].items():
        np.testing.assert_allclose(score(path, store.root, "--version", version), wanted, atol=1e-6)
        bundle = store.bundle(version)
        ids, weights, _ = encode_records(Scorer(bundle).encoder, released["records"])
        logits = load_model(bundle).logits(Rows(ids, weights, *np.ones((2, len(ids)))))
        found = to_probabilities(logits, bundle.manifest.calibration)
        np.testing.assert_allclose(found, wanted, atol=1e-5, err_msg=version)
        assert version in ctrserve("inspect", version, "--store", store.root).stdout
    ctrserve("export", "--store", store.root, "-o", tmp_path / "model.onnx")


def test_it_serves_and_joins_its_pending_feedback(store, released):
    def exported():
        lines = server.admin.get("/feedback/export").text.splitlines()
        return [json.loads(line) for line in lines] if len(lines) == len(wanted) else None

    wanted = released["joined"] + released["pending"]
    with Server(store.root, attribution_seconds=2, **LOGGING) as server:
        for path, reply in released["replies"].items():
            reply.pop("worker_alive", None)
            reply.pop("comparisons", None)
            assert holds(server.admin.get(path).json(), reply), path
        assert server.scores(released["records"]) == pytest.approx(released["scores"]["v15"])
        rows = sorted(wait_for(exported), key=lambda row: row["_time"])
        assert server.client.get("/metrics").is_success
    for row, record in zip(rows, wanted, strict=True):
        assert row.pop("_time")
        assert row.pop("_request_id")
        assert row.pop("_clicked") == record.pop("click")
        assert row == record | {"site": "shop"}


def test_it_retrains_from_the_released_weights_and_rolls_back(store, released):
    with Server(store.root, job_worker=True) as server:
        content = as_json_lines(labelled_records(20_000, 4))
        upload = server.admin.post("/datasets", content=content).json()
        job = server.admin.post("/retrain", json={"dataset": upload["dataset"]}).json()
        job = server.wait_for_job(job["job_id"])
        assert (job["version"], job["activated"]) == ("v16", True), job
        assert store.bundle("v16").manifest.lineage.parent == "v15"
        for version in ("v15", "v1"):
            assert server.admin.post("/rollback").json()["active"] == version
            assert server.scores(released["records"]) == pytest.approx(released["scores"][version])
