import shutil

import pytest

from model_store.registry.jobs import Jobs, RetrainRequest
from model_store.registry.retention import Retention, prune
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store
from tests.helpers import QUICK, run_here, train
from training.evaluate.gate import Gate
from training.starter import train_starter
from training.synthetic import shop


def test_a_job_never_undoes_a_rollback(store, next_day, monkeypatch):
    rollout, gate = Rollout(store, "test"), Gate.run
    rollout.activate("v2")
    monkeypatch.setattr(Gate, "run", lambda *given: rollout.rollback() and gate(*given))
    job = run_here(store, next_day)
    assert job.gate.passed
    assert (job.activated, store.state().serving.active) == (False, "v1")
    assert "v2 is no longer the active version" in job.reason


def test_too_few_clicks_hold_a_version_and_a_bad_log_fails_the_job(store, tmp_path):
    job = run_here(store, shop().write_csv(tmp_path / "small.csv", 600, seed=5))
    assert (job.state, job.version, job.activated) == ("succeeded", "v3", False)
    assert "too few to tell" in job.reason
    (tmp_path / "bad.csv").write_text("click,other\n1,a\n0,b\n")
    job = run_here(store, tmp_path / "bad.csv")
    assert (job.state, job.version) == ("failed", None)
    assert "no column 'price'" in job.reason


def test_a_sampling_rate_is_never_inherited_silently(tmp_path, log, next_day):
    store = Store(tmp_path / "store")
    train(log, store.root, "--model", "lr", "--negative-rate", 0.1)
    assert "negative_rate = 0.1" in run_here(store, next_day).reason
    # v1 took a whole log for a tenth of one, so this log's click rate is a surprise.
    assert run_here(store, next_day, negative_rate=1).is_suspect
    job = run_here(store, next_day, negative_rate=1, accept=True)
    assert job.activated
    assert job.gate.figures["new"]["predicted_over_observed"] == pytest.approx(1, abs=0.1)


def test_another_model_starts_cold_and_retention_keeps_open_jobs(store, next_day):
    job = run_here(store, next_day, model="fm", activate=False)
    manifest = store.bundle(job.version).manifest
    assert (manifest.model, manifest.lineage.parent, job.activated) == ("fm", None, False)
    waiting = Jobs(store).submit(RetrainRequest(feedback=True))
    latest = run_here(store, next_day, label="nothing")
    prune(store, Retention(keep_jobs=1))
    assert [each.job_id for each in Jobs(store).all()] == [waiting.job_id, latest.job_id]


def test_the_first_real_version_replaces_the_starter_and_inherits_nothing(tmp_path):
    starter = Store(tmp_path / "starter")
    train_starter(starter)
    assert starter.bundle().manifest.synthetic
    path = tmp_path / "real.csv"
    path.write_text("label,colour\n" + "".join(f"{n % 3 // 2},c{n % 7}\n" for n in range(500)))
    for name, publish in (
        ("a", lambda s: train(path, s.root)),
        ("b", lambda s: run_here(s, path, fit=QUICK)),
    ):
        store = Store(shutil.copytree(starter.root, tmp_path / name))
        publish(store)
        active = store.bundle()
        assert (active.version, active.manifest.lineage.parent, store.state().history) == (
            "v2",
            None,
            [],
        )
        assert [field.name for field in active.schema.fields] == ["colour"]
