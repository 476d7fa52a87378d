import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from benchmarks.common import days
from model_store.common.errors import Conflict
from model_store.registry.jobs import Jobs
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store
from tests.helpers import ctrserve, evaluate, run_queued, write_parquet
from training.synthetic import shop

DAMAGES = days.DAMAGES | {
    "another unit": (
        lambda day, *_: days.replaced(day, "price", day["price"].to_numpy() * 100),
        "distribution",
    ),
    "a stuck field": (
        lambda day, *_: days.replaced(day, "country", ["c1"] * len(day)),
        "distribution",
    ),
    "no clicks": (lambda day, *_: days.replaced(day, "click", [0] * len(day)), "click_rate"),
}
FIELDS = {
    "ids respelt": "item_id",
    "a field gone empty": "item_id",
    "another unit": "price",
    "a stuck field": "country",
}


def damaged(daily, fault, day):
    return DAMAGES[fault][0](daily.table(day), daily.series, np.random.default_rng(0))


def checks(job):
    return [(finding.check, finding.field) for finding in job.check.findings]


@pytest.mark.parametrize("good_days", [0, 4])
def test_each_fault_is_held_and_named_and_the_next_good_day_passes(daily, good_days):
    for day in range(1, 1 + good_days):
        assert not daily.send(day).is_suspect
    versions, day = daily.store.versions(), 1 + good_days
    for fault, (_, check) in DAMAGES.items():
        job = daily.send(damaged(daily, fault, day))
        assert job.is_suspect, (fault, job.reason)
        assert (check, FIELDS.get(fault)) in checks(job), (fault, job.reason)
        assert FIELDS.get(fault, "") in job.reason
        assert not job.gate.passed
    assert daily.store.versions() == versions
    job = daily.send(day)
    assert (checks(job), job.check.notes) == ([], [])
    assert daily.rows_learned(job.version) == 8000 * (day + 1)


def test_items_that_are_new_every_day_and_changed_tastes_are_no_faults(daily):
    def news(day):
        table = daily.table(day)
        fresh = pc.binary_join_element_wise(f"day{day}-", table["item_id"], "")
        return days.replaced(
            table,
            "item_id",
            pc.if_else(np.arange(8000) % 10 > 0, fresh, table["item_id"]).combine_chunks(),
        )

    assert [checks(daily.send(news(day))) for day in range(1, 6)] == [[]] * 5
    assert checks(daily.send(damaged(daily, "ids respelt", 6))) == [("unseen", "item_id")]
    assert daily.send(daily.table(6, world=shop(shift=0.8))).activated


def test_a_volume_far_from_the_usual_is_suspect_unless_the_span_explains_it(daily):
    for day in range(1, 4):
        daily.send(day)
    assert checks(daily.send(daily.table(4, rows=500))) == [("volume", None)]
    assert checks(daily.send(daily.table(4).slice(0, 700))) == []


@pytest.mark.parametrize("timed", [True, False])
def test_a_suspect_day_stays_out_of_a_later_log_that_contains_it(daily, timed):
    def without_times(table):
        return table if timed else table.drop_columns("timestamp")

    if not timed:
        daily.send(without_times(daily.table(0)), inherit=False, model="fm", activate=False)
        Rollout(daily.store, "test").activate("v2")
    bad = damaged(daily, "half the clicks lost", 1)
    held = daily.send(without_times(bad))
    job = daily.send(without_times(pa.concat_tables([daily.table(0), bad, daily.table(2)])))
    assert f"8,000 rows are left out, since job {held.job_id} held them" in job.reason
    assert daily.rows_learned(job.version) == 16_000
    level = daily.store.bundle(job.version).manifest.metrics["reserved"]["predicted_over_observed"]
    assert level == pytest.approx(1, abs=0.15)


def test_an_accepted_change_becomes_the_new_normal(daily):
    held = daily.send(damaged(daily, "half the clicks lost", 1))
    assert "the click rate fell from 2" in held.reason
    jobs = Jobs(daily.store)
    job = run_queued(daily.store, jobs.accept(held.job_id), daily.folder)
    assert job.activated
    assert daily.store.bundle().manifest.lineage.sources[-1].accepted == ["click_rate"]
    later = damaged(daily, "half the clicks lost", 2)
    found = evaluate(write_parquet(daily.folder / "later", later), daily.store.root)
    assert found["predicted_over_observed"] == pytest.approx(1, abs=0.1)
    assert not daily.send(later).is_suspect
    with pytest.raises(Conflict, match="nothing to accept"):
        jobs.accept(job.job_id)


def test_a_file_sent_twice_or_late_is_told_at_once_with_a_way_on(daily):
    newest = daily.send(2).version
    again = daily.send(daily.table(2).take(np.arange(8000)[::-1]))
    assert checks(again) == [("overlap", None)]
    assert "set `warm_start` to false" in again.reason
    assert (
        daily.store.bundle(daily.send(2, seed=1, activate=False).version).manifest.lineage.parent
        is None
    )
    late = daily.send(1)
    assert checks(late) == [("late", None)]
    accepted = daily.send(1, accept=True)
    assert accepted.gate.figures["new"]["rows"] == 800
    assert daily.rows_learned(accepted.version) == daily.rows_learned(newest) + 8000
    assert checks(daily.send(400)) == [("gap", None)]
    assert not daily.send(3).is_suspect


def test_a_row_from_next_year_is_said_and_blocks_no_later_retrain(daily, tmp_path):
    path = write_parquet(tmp_path / "first", days.with_a_row_from_next_year(daily.table(0)))
    daily.store = Store(tmp_path / "other")
    printed = ctrserve("train", path, "--model", "lr", "--store", daily.store.root).stderr
    assert "1 row is dated far ahead of the rest" in printed
    job = daily.send(days.with_a_row_from_next_year(daily.table(1)))
    assert "1 row is dated far ahead of the rest" in job.reason
    assert daily.send(2).gate.figures["new"]["rows"] == 800


def test_a_dropped_column_names_the_way_on_and_can_go_live(daily):
    table = daily.table(1, 30_000).drop_columns("user_id")
    assert 'set it to "ignore" in `columns`' in daily.send(table).reason
    assert daily.send(table, columns={"user_id": "ignore"}).activated


def test_another_label_needs_force_and_taints_nothing(daily):
    table = days.with_conversions(daily.table(1), daily.series, np.random.default_rng(0))
    job = daily.send(table, label="converted")
    assert "it predicts 'converted', and v1 predicts 'click'" in job.reason
    rollout = Rollout(daily.store, "test")
    with pytest.raises(Conflict, match="predicts 'converted'"):
        rollout.activate(job.version)
    renamed = daily.send(daily.table(1).rename_columns({"click": "clicked"}))
    assert daily.store.bundle(renamed.version).manifest.lineage.parent == "v1"
    assert rollout.activate(job.version, force=True).active == job.version


def test_lost_clicks_show_where_every_page_view_had_one(daily, tmp_path):
    def views(day, size):
        """Each has one click among `size` rows."""
        table = daily.table(day, 6000)
        view = np.arange(len(table)) // size
        table = days.replaced(table, "timestamp", days.FIRST_DAY + day * days.DAY + view)
        return days.replaced(table, "click", (np.arange(len(table)) % size == 0).astype(int))

    daily.store = Store(tmp_path / "news")
    assert daily.send(views(0, 10), model="fm").activated
    shorter = views(1, 5)
    job = daily.send(
        DAMAGES["half the clicks lost"][0](shorter, daily.series, np.random.default_rng(0))
    )
    assert checks(job) == [("click_rate", None)]
    assert "page views" in job.reason
    assert not daily.send(views(1, 9)).is_suspect


def test_a_corrected_copy_of_a_learned_log_is_told_the_way_on(daily):
    lossy = damaged(daily, "half the clicks lost", 1)
    assert daily.send(lossy, accept=True).activated
    job = daily.send(1)
    assert job.is_suspect
    assert "roll back to the version before" in job.reason
    Rollout(daily.store, "test").rollback()
    assert not daily.send(1).is_suspect
