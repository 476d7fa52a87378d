import hashlib
import json
import re

import pyarrow as pa
import pytest

from benchmarks.common import days
from model_store.registry.jobs import Jobs, RetrainRequest
from model_store.registry.retention import Retention, prune
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store
from tests.helpers import ctrserve, evaluate, run_queued, write_parquet
from training.common.progress import Progress
from training.data.prepare import prepare
from training.data.vocabulary import read_vocabulary
from training.history.history import History
from training.synthetic import World


@pytest.mark.parametrize(
    "settings",
    [{"model": "fm"}, {"model": "deepfm", "fit": {"adapt": False}, "network": {"hidden": [32]}}],
)
def test_small_days_add_up_to_what_training_on_everything_gives(daily, tmp_path, settings):
    daily.store = Store(tmp_path / "small")
    tables = [daily.table(day, 2000) for day in range(10)]
    test = write_parquet(tmp_path / "test", daily.table(20, 40_000))
    jobs = [daily.send(tables[0], **settings), *map(daily.send, tables[1:])]
    verdicts = [job.gate.verdict for job in jobs[1:]]
    assert "undecided" in verdicts
    assert verdicts.count("better") >= 3
    assert any("rows that judged the versions before it" in job.reason for job in jobs)
    assert daily.rows_learned(jobs[-1].version) == 20_000

    figures = [evaluate(test, daily.store.root, "--version", job.version) for job in jobs[-5:]]
    assert [each["predicted_over_observed"] for each in figures] == pytest.approx([1] * 5, abs=0.07)
    scratch = daily.send(pa.concat_tables(tables), warm_start=False, activate=False).version
    assert (
        figures[-1]["logloss"]
        < 1.005 * evaluate(test, daily.store.root, "--version", scratch)["logloss"]
    )


def test_reserved_rows_are_learned_by_the_next_job(daily):
    table = daily.table(1)
    items = table["item_id"].to_pylist()
    items[-20:] = ["only-in-the-last-minutes"] * 20

    def knows_it(version):
        path = daily.store.bundle(version).path / "vocabulary.arrow"
        return items[-1] in read_vocabulary(path)["value"].to_pylist()

    assert not knows_it(daily.send(days.replaced(table, "item_id", items)).version)
    assert knows_it(daily.send(2).version)


def test_a_worse_or_rolled_back_version_leaves_nothing_behind(daily):
    broken = daily.send(1, fit={"embedding_penalty": 100.0})
    assert broken.gate.verdict == "worse"
    good = daily.send(daily.table(2, 30_000))
    assert good.activated
    assert daily.rows_learned() == 38_000
    Rollout(daily.store, "test").rollback()
    lineage = daily.store.bundle(daily.send(3).version).manifest.lineage
    assert (lineage.parent, lineage.rows) == ("v1", 16_000)


def test_knots_from_a_small_first_log_are_renewed(daily, tmp_path):
    daily.store = Store(tmp_path / "small")
    versions = [daily.send(daily.table(0, 300), model="lr").version]
    versions += [daily.send(daily.table(day, rows)).version for day, rows in ((1, 8000), (2, 2000))]
    first, second, third = (daily.store.bundle(version) for version in versions)
    assert second.manifest.lineage.parent == "v1"
    assert (
        first.schema.fields[0].knots
        != second.schema.fields[0].knots
        == third.schema.fields[0].knots
    )


def test_the_history_is_bounded_and_goes_with_its_version(daily, monkeypatch):
    monkeypatch.setattr("training.history.history._REMEMBERED_ROWS", 20_000)
    for day in range(1, 6):
        job = daily.send(day, replay_rows=3000)
    history = History.of(daily.store, daily.store.bundle(job.version))
    assert len(history.ids) == 16_000
    assert len(history.facts.ids) == pytest.approx(3000 + 800, rel=0.07)
    assert set(history.facts.log_numbers) == {1, 2, 3, 4, 5, 6}
    assert history.folder.stat().st_mode & 0o777 == 0o700
    whole = daily.send(pa.concat_tables(map(daily.table, range(7))), replay_rows=3000)
    assert daily.rows_learned(whole.version) == 56_000
    prune(daily.store, Retention(keep_versions=1))
    assert len(list(daily.store.paths.histories.iterdir())) == len(daily.store.versions()) < 7


def test_equal_rows_on_another_day_are_new_impressions(daily, tmp_path):
    daily.store = Store(tmp_path / "untimed")
    world = World({"a": 6, "b": 5})
    daily.send(world.sample(30_000)[0], model="lr")
    assert daily.rows_learned(daily.send(world.sample(5000, seed=1)[0]).version) == 35_000


def test_a_checkpoint_belongs_to_its_rows(daily, monkeypatch):
    monkeypatch.setattr("training.fit.checkpoint._INTERVAL_SECONDS", 0)
    advance = Progress.advance

    def interrupt(progress):
        advance(progress)
        if progress.step > 100:
            raise KeyboardInterrupt

    path = write_parquet(daily.folder / "part-1", daily.table(1))
    queued = Jobs(daily.store).submit(RetrainRequest(files=["part-*"], fit={"patience": 5}))
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "advance", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_queued(daily.store, queued, path.parent)
    assert list(daily.store.paths.work.glob("job-*/checkpoints-*/checkpoint-*"))
    write_parquet(daily.folder / "part-2", daily.table(2))
    job = run_queued(daily.store, queued, path.parent)
    assert job.state == "succeeded", job.reason
    assert daily.store.bundle(job.version).manifest.lineage.sources[-1].file_count == 2


def test_a_version_says_what_it_learned_from(daily):
    version = daily.send(1, "tuesday.parquet").version
    arguments = "inspect", "--version", version, "--store", daily.store.root
    lineage = json.loads(ctrserve(*arguments, "--json").stdout)["lineage"]
    (first, second), table = lineage["sources"], daily.table(1)
    assert [source["files"][0]["name"] for source in (first, second)] == [
        "monday.parquet",
        "tuesday.parquet",
    ]
    assert (
        second["files"][0]["sha256"]
        == hashlib.sha256((daily.folder / "tuesday.parquet").read_bytes()).hexdigest()
    )
    assert (second["rows"], second["clicks"]) == (8000, table["click"].to_numpy().sum())
    assert (second["first_time"], second["last_time"]) == tuple(
        table["timestamp"].to_numpy()[[0, -1]]
    )
    assert lineage["ancestors"] == [{"id": daily.store.bundle("v1").id, "version": "v1"}]
    assert "tuesday.parquet" in ctrserve(*arguments).stdout
    assert "tuesday.parquet" in (daily.store.bundle(version).path / "report.html").read_text()


def test_a_first_upload_can_be_held(daily, tmp_path):
    daily.store = Store(tmp_path / "empty")
    job = daily.send(0, model="lr", activate=False)
    assert (job.version, job.activated, daily.store.state().serving.active) == ("v1", False, None)
    assert daily.send(1, model="lr").activated
    assert Rollout(daily.store, "test").activate("v1").active == "v1"


@pytest.mark.parametrize(("replay_rows", "weekdays"), [(3000, 1), (300_000, 2)])
def test_no_weekday_marks_the_sample_of_a_first_day(
    daily, tmp_path, monkeypatch, replay_rows, weekdays
):
    daily.store = Store(tmp_path / "sampled")
    daily.send(0, model="fm", replay_rows=replay_rows)
    seen = set()

    def noting(*arguments):
        data = prepare(*arguments)
        column = [field.type for field in data.schema.fields].index("time")
        seen.update(data.train.sample(5000).ids[:, data.schema.first_slots[column + 1] - 1])
        return data

    monkeypatch.setattr("training.pipeline.prepare", noting)
    assert daily.send(1).version
    assert len(seen) == weekdays


def test_a_large_log_replays_less_of_the_sample_and_keeps_all_of_it(
    daily, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("training.data.division.FEWEST_REPLAYED", 1000)
    daily.store = Store(tmp_path / "new")
    daily.send(0, model="fm", replay_rows=10_000)
    job = daily.send(daily.table(1, 20_000))
    replayed = re.findall(r"([\d,]+) replayed", capsys.readouterr().err)[-1]
    # The fewest, and the rows that the last version held out.
    assert 1000 < int(replayed.replace(",", "")) < 2200
    facts = History.of(daily.store, daily.store.bundle(job.version)).facts
    assert (facts.log_numbers == 1).sum() > 2500
