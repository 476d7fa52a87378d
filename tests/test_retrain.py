import gzip
import shutil
import signal

import numpy as np
import pyarrow.csv
import pytest
import torch

from harness.processes import CTRSERVE, Process, Server, wait_for
from model_store.common.errors import UserError
from model_store.common.input_files import files_within
from model_store.recipe import GateSettings
from model_store.registry.jobs import Jobs, RetrainRequest
from model_store.registry.retention import Retention, prune
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer, encode_records
from tests.conftest import QUICK, train
from training.data.inputs import Inputs
from training.data.labels import Outcomes
from training.data.prepare import prepare
from training.data.vocabulary import values_of
from training.evaluate.gate import judge
from training.export.bundling import load_model
from training.fit.strategies.warm_start import carry_over
from training.jobs import job as job_module
from training.starter import train_starter
from training.synthetic import shop


@pytest.fixture(scope="module")
def next_day(tmp_path_factory):
    return shop(shift=0.5).write_csv(tmp_path_factory.mktemp("data") / "next.csv", 30_000, seed=1)


def queue(server, content, **settings):
    dataset = server.admin.post("/datasets", content=content).raise_for_status().json()["dataset"]
    reply = server.admin.post("/retrain", json={"dataset": dataset, **settings})
    assert reply.status_code == 202, reply.text
    return reply.json()


def run_here(store, path, **settings):
    """A job in this process, as the worker's child runs it."""
    from model_store.common.files import locked

    jobs = Jobs(store)
    job_id = jobs.submit(RetrainRequest(files=[path.name], **settings)).job_id
    with locked(jobs.lease_path(job_id)):
        with jobs.editing(job_id) as job:
            job.state = "running"
        job_module.run_job(store, job_id, path.parent, "cpu")
    return jobs.get(job_id)


def test_upload_retrain_gate_swap_and_roll_back_over_http(store, next_day, records, tmp_path):
    with Server(store.root, job_worker=True) as server:
        job = server.wait_for_job(queue(server, gzip.compress(next_day.read_bytes()))["job_id"])
        assert (job["state"], job["version"], job["activated"]) == ("succeeded", "v3", True), job
        assert job["gate"]["figures"]["logloss_change_interval"][1] < 0
        assert job["worker_alive"]
        assert "weights of v1" in job["log"]
        assert job["progress"]["step"] > 0
        assert server.predict(records)["version"] == "v3"

        table = pyarrow.csv.read_csv(next_day)
        shuffled = table.set_column(
            0, "click", [np.random.default_rng(0).permutation(table["click"])]
        )
        pyarrow.csv.write_csv(shuffled, tmp_path / "shuffled.csv")
        job = server.wait_for_job(queue(server, (tmp_path / "shuffled.csv").read_bytes())["job_id"])
        assert (job["state"], job["activated"]) == ("succeeded", False)
        assert "check the labels" in job["reason"]
        assert server.predict(records)["version"] == "v3"

        assert server.admin.post("/models/v4/activate").json()["active"] == "v4"
        assert [server.admin.post("/rollback").json()["active"] for _ in range(2)] == ["v3", "v1"]
        assert server.metric("jobs", state="succeeded") == 2


def test_jobs_wait_for_a_worker_and_end_cleanly_however_it_ends(store, next_day):
    endless = {"fit": {"epochs": 10_000, "patience": 10_000}}

    def training_process(worker):
        return wait_for(lambda: next((p for p in worker.family() if p.nice() == 19), None))

    with Server(store.root) as server:
        dropped, *queued = [queue(server, next_day.read_bytes(), **endless) for _ in range(5)]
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


def test_uploads_are_limited_and_pruned_unless_a_job_needs_them(store):
    with Server(store.root, max_upload_mb=0.001, keep_datasets=1) as server:
        for content in (b"x" * 2000, iter([b"x" * 1000] * 2)):
            assert server.admin.post("/datasets", content=content).status_code == 413
        needed = queue(server, b"click,a")["request"]["dataset"]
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


@pytest.mark.parametrize(
    "name", ["../outside.csv", "{outside}", "link.csv", "*.csv", ".", "absent.csv", "a\0"]
)
def test_a_job_reads_only_inside_the_data_folder(name, tmp_path):
    folder, outside = tmp_path / "data", tmp_path / "outside.csv"
    folder.mkdir()
    outside.touch()
    (folder / "link.csv").symlink_to(outside)
    (folder / "inside.csv").touch()
    assert files_within(folder, ["in*.csv"]) == [folder / "inside.csv"]
    with pytest.raises(UserError, match="no file inside"):
        files_within(folder, [name.format(outside=outside)])


def test_a_warm_start_keeps_known_rows_and_knots_and_retires_idle_values(store, tmp_path, records):
    table, parent = shop().sample(5000, seed=2)[0], store.bundle()
    table = table.set_column(
        6,
        "country",
        [["new" if value == "c0" else value for value in table["country"].to_pylist()]],
    )
    pyarrow.csv.write_csv(table, tmp_path / "log.csv")

    def carried(retire_after):
        recipe = parent.manifest.recipe.updated({"retire_after": retire_after})
        data = prepare(
            Inputs([tmp_path / "log.csv"], recipe, rival=parent, keep_schema=True, warm_start=True),
            tmp_path,
            print,
        )
        return data, carry_over(parent, data)

    def country_values(data):
        place = [field.name for field in data.schema.fields].index("country")
        return set(values_of(data.vocabulary, place).to_pylist())

    def vectors(model, encoder, rows):
        return model.embed(*map(torch.as_tensor, encode_records(encoder, rows)[:2]))

    data, model = carried(retire_after=30)
    rows = [*records, records[0] | {"country": "new"}]
    torch.testing.assert_close(
        vectors(model, data.encoder, rows),
        vectors(load_model(parent), Scorer(parent).encoder, rows),
    )
    assert {"new", "c0"} <= country_values(data)
    assert "c0" not in country_values(carried(retire_after=1)[0])


def test_a_retrain_leaves_the_rows_of_values_that_its_log_lacks(store, tmp_path, records):
    table = shop().sample(5000, seed=2)[0]
    pyarrow.csv.write_csv(table.filter(table["item_id"].to_numpy() != "i0"), tmp_path / "log.csv")
    rows = []
    for version in ("v1", run_here(store, tmp_path / "log.csv").version):
        scorer = Scorer(store.bundle(version))
        place = [field.name for field in scorer.bundle.schema.fields].index("item_id")
        rows.append(
            scorer.embed(encode_records(scorer.encoder, [records[0] | {"item_id": "i0"}]))[0][
                0, place
            ]
        )
    assert rows[0].any()
    np.testing.assert_array_equal(*rows)


def test_a_warm_start_with_the_default_recipe_improves_on_its_parent(store, tmp_path):
    log = shop().write_csv(tmp_path / "log.csv", 6000, seed=3)
    job = run_here(store, log, fit={"adapt": True, "epochs": 6})
    manifest = store.bundle(job.version).manifest
    assert manifest.lineage.parent == "v1"
    assert manifest.details["fits"][-1]["title"] == "distilling"
    assert job.gate.figures["logloss_change"] < 0


def test_a_job_never_undoes_a_rollback(store, next_day, monkeypatch):
    rollout, gate = Rollout(store, "test"), job_module.run_gate
    rollout.activate("v2")
    monkeypatch.setattr(job_module, "run_gate", lambda *given: rollout.rollback() and gate(*given))
    job = run_here(store, next_day)
    assert job.gate.passed
    assert (job.activated, store.state().serving.active) == (False, "v1")
    assert "v2 is no longer the active version" in job.reason


def test_too_few_clicks_hold_a_version_and_a_bad_log_fails_the_job(store, tmp_path):
    job = run_here(store, shop().write_csv(tmp_path / "small.csv", 600, seed=5))
    assert (job.state, job.version, job.activated) == ("succeeded", "v3", False)
    assert "too few clicks" in job.reason
    (tmp_path / "bad.csv").write_text("click,other\n1,a\n0,b\n")
    job = run_here(store, tmp_path / "bad.csv")
    assert (job.state, job.version) == ("failed", None)
    assert "no column 'price'" in job.reason


def test_a_sampling_rate_is_never_inherited_silently(tmp_path, log, next_day):
    store = Store(tmp_path / "store")
    train(log, store.root, "--model", "lr", "--negative-rate", 0.1)
    assert "negative_rate = 0.1" in run_here(store, next_day).reason
    job = run_here(store, next_day, negative_rate=1)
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


@pytest.mark.parametrize(
    ("new", "active", "reason"),
    [
        (lambda p: p, lambda p: p**1.2, "is calibrated"),
        (lambda p: p, lambda p: p, "is calibrated"),
        (lambda p: (p + p.mean()) / 2, lambda p: p, "beyond the margin"),
        (lambda p: p * 0.8, lambda p: p * 0.5, "not calibrated"),
        (lambda p: p * 0 + p.mean(), lambda p: 1 - p, "check the labels"),
    ],
)
def test_the_gate_rules(new, active, reason):
    table, truth = shop().sample(20_000)
    outcomes = Outcomes(table["click"].to_numpy().astype(float), np.ones(len(truth)))
    verdict = judge(new(truth), active(truth), outcomes, GateSettings())
    assert reason in verdict.reason
    assert verdict.passed == (reason == "is calibrated")
