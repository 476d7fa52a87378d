import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from benchmarks.common import days
from model_store.common.errors import Conflict
from model_store.registry.jobs import Jobs, RetrainRequest
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store
from tests.helpers import ctrserve, evaluate, run_queued, write_parquet
from training.history.row_hashes import copied_share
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
    assert f"rows are left out, since job {held.job_id} held them" in job.reason
    # Without times, the few rows that two days have in common cannot be told apart.
    assert daily.rows_learned(job.version) == pytest.approx(16_000, abs=0 if timed else 10)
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


def untimed(table):
    return table.drop_columns("timestamp")


def test_a_day_that_is_included_twice_is_held_and_flatters_no_gate(daily, tmp_path):
    daily.store = Store(tmp_path / "untimed")
    daily.send(untimed(daily.table(0)), model="fm")
    twice = pa.concat_tables([untimed(daily.table(1))] * 2)
    assert checks(daily.send(twice)) == [("copies", None)]
    assert daily.send(twice, accept=True).gate.verdict == "undecided"


def test_rows_that_repeat_by_chance_are_no_copies():
    random = np.random.default_rng(0)
    for kinds in (10, 300, 3000, 30_000):
        keys = random.integers(kinds, size=8000).astype(np.uint64)
        assert copied_share(keys) < 0.02
    assert copied_share(np.tile(np.arange(4000, dtype=np.uint64), 2)) > 0.45


def test_a_bots_row_is_held(daily):
    weights = np.ones(8000)
    weights[np.argmax(daily.table(1)["click"].to_numpy())] = 3000
    job = daily.send(daily.table(1).append_column("w", [weights]), weight="w")
    assert ("outlier", None) in checks(job)


@pytest.mark.parametrize("lost", [0.6, 1])
def test_clicks_lost_late_in_the_day_are_held_with_their_hours(daily, lost):
    table = daily.table(1)
    gone = (np.arange(8000) >= 6400) & (np.random.default_rng(0).random(8000) < lost)
    job = daily.send(days.replaced(table, "click", np.where(gone, 0, table["click"].to_numpy())))
    assert checks(job) == [("click_rate", None)]
    assert "23:59 UTC it has only" in job.reason


def test_accepting_approves_only_the_rows_that_were_held_and_only_once(daily):
    jobs = Jobs(daily.store)
    lossy = damaged(daily, "half the clicks lost", 1)
    held = daily.send(lossy)
    write_parquet(daily.folder / "log.parquet", damaged(daily, "labels shuffled", 2))
    job = run_queued(daily.store, jobs.accept(held.job_id), daily.folder)
    assert (job.state, job.version) == ("failed", None)
    assert "has changed" in job.reason
    grown = pa.concat_tables([lossy, damaged(daily, "labels shuffled", 2)])
    write_parquet(daily.folder / "log.parquet", grown)
    job = run_queued(daily.store, jobs.accept(held.job_id), daily.folder)
    assert daily.rows_learned(job.version) == 16_000
    with pytest.raises(Conflict, match="already"):
        jobs.accept(held.job_id)


def test_a_part_of_a_held_log_stays_out_however_its_times_are_spelt(daily, tmp_path):
    def spelt(table, pattern):
        times = table["timestamp"].cast(pa.timestamp("s"))
        return days.replaced(table, "timestamp", pc.strftime(times, pattern).combine_chunks())

    daily.store = Store(tmp_path / "spelt")
    daily.send(spelt(daily.table(0), "%Y-%m-%dT%H:%M:%S"), model="fm")
    assert checks(daily.send(spelt(daily.table(0), "%Y-%m-%d %H:%M:%SZ"))) == [("overlap", None)]
    bad = damaged(daily, "no clicks", 1)
    assert daily.send(spelt(bad, "%Y-%m-%dT%H:%M:%S")).is_suspect
    job = daily.send(
        spelt(
            pa.concat_tables([bad[:4000], daily.table(2)], promote_options="permissive"),
            "%Y-%m-%d %H:%M:%S",
        )
    )
    assert "4,000 rows are left out" in job.reason
    assert daily.rows_learned(job.version) == 16_000


def test_daily_logs_with_only_a_date_are_ordered_by_it(daily, tmp_path):
    def dated(day):
        return untimed(daily.table(day)).append_column("date", [[f"2026-10-1{day}"] * 8000])

    daily.store = Store(tmp_path / "dated")
    daily.send(dated(0), model="fm")
    assert not daily.send(dated(2)).is_suspect
    assert checks(daily.send(dated(1))) == [("late", None)]


def coarse(daily, seed, date):
    """So few fields that most rows come again by chance."""
    table = daily.table(seed, 4000).select(["category", "country", "click"])
    return table if date is None else table.append_column("date", [[f"2024-03-{date:02}"] * 4000])


def with_clicks_lost(table, share):
    kept = np.random.default_rng(0).random(len(table)) > share
    return days.replaced(table, "click", table["click"].to_numpy() * kept)


def send_all(daily, **settings):
    job = Jobs(daily.store).submit(RetrainRequest(files=["d*"], **settings))
    return run_queued(daily.store, job, daily.folder)


@pytest.mark.parametrize("has_dates", [False, True])
def test_rows_that_repeat_by_chance_are_neither_dropped_nor_let_back_in(daily, tmp_path, has_dates):
    daily.store = Store(tmp_path / "coarse")
    tables = [coarse(daily, seed, 1 + seed // 2 if has_dates else None) for seed in range(5)]
    for at in range(3):
        job = daily.send(tables[at], f"d{at}", model="lr")
    assert daily.rows_learned(job.version) == 12_000
    assert daily.send(with_clicks_lost(tables[3], 0.8), "d3").is_suspect
    write_parquet(daily.folder / "d4", tables[4])
    job = send_all(daily)
    assert "4,000 rows are left out" in job.reason
    assert daily.rows_learned(job.version) == 16_000


def test_a_broken_day_among_good_ones_is_set_aside_alone(daily):
    for day in range(1, 5):
        table = damaged(daily, "labels shuffled", day) if day == 2 else daily.table(day)
        write_parquet(daily.folder / f"d{day}", table)
    job = send_all(daily)
    assert checks(job) == [("signal", None)]
    assert "in its rows from 2023-11-17 00:00" in job.reason
    assert daily.rows_learned(send_all(daily).version) == 4 * 8000


def test_one_late_click_does_not_mend_a_log_and_a_rollback_undoes_an_accept(daily):
    table = with_clicks_lost(daily.table(1), 0.6)
    held = daily.send(table, "d1")
    accepted = run_queued(daily.store, Jobs(daily.store).accept(held.job_id), daily.folder)
    Rollout(daily.store, "test").activate(accepted.version)
    Rollout(daily.store, "test").rollback()
    labels = table["click"].to_numpy().copy()
    labels[np.argmin(labels)] = 1
    write_parquet(daily.folder / "d1", days.replaced(table, "click", labels))
    write_parquet(daily.folder / "d2", daily.table(2))
    assert daily.rows_learned(send_all(daily).version) == 2 * 8000


def test_hours_with_a_wrong_year_are_held(daily):
    table = daily.table(1)
    seconds = table["timestamp"].to_numpy() + (np.arange(8000) > 6000) * 365 * days.DAY
    assert checks(daily.send(days.replaced(table, "timestamp", seconds))) == [("gap", None)]
    assert checks(daily.send(1)) == []


def test_a_day_inside_a_log_is_found_after_a_long_first_log_and_can_follow_mended(daily, tmp_path):
    daily.store = Store(tmp_path / "week")
    daily.send(pa.concat_tables(daily.table(day, 3000) for day in range(7)), model="lr")
    later = [daily.table(day, 3000) for day in range(7, 10)]
    log = pa.concat_tables([later[0], with_clicks_lost(later[1], 0.6), later[2]])
    assert checks(daily.send(log)) == [("click_rate", None)]
    assert daily.rows_learned(daily.send(log).version) == 27_000
    assert daily.rows_learned(daily.send(later[1]).version) == 30_000


def test_accepting_a_log_learns_its_good_days_too(daily):
    held = daily.send(pa.concat_tables([daily.table(1), with_clicks_lost(daily.table(2), 0.6)]))
    job = run_queued(daily.store, Jobs(daily.store).accept(held.job_id), daily.folder)
    assert daily.rows_learned(job.version) == 3 * 8000


def test_an_export_of_everything_in_another_order_adds_only_its_new_rows(daily, tmp_path):
    daily.store = Store(tmp_path / "coarse")
    tables = [coarse(daily, seed, None) for seed in range(3)]
    for table in tables[:2]:
        daily.send(table, model="lr")
    job = daily.send(pa.concat_tables(tables).sort_by("category"))
    assert daily.rows_learned(job.version) == 12_000


def test_a_report_with_a_few_huge_rows_is_checked_and_may_restate_a_day(daily, tmp_path):
    keywords = np.random.default_rng(0)
    sizes, rates = keywords.lognormal(4, 1.8, 2000), keywords.uniform(0.01, 0.06, 2000)

    def report(day, share=1.0):
        random = np.random.default_rng(day)
        shown = random.poisson(sizes) + 1
        counts = {"impressions": shown, "clicks": random.binomial(shown, rates * share)}
        names = {"keyword": [f"k{n % 700}" for n in range(2000)], "device": list("abcd") * 500}
        return pa.table(names | {"date": [f"2024-03-{day:02}"] * 2000} | counts)

    daily.store = Store(tmp_path / "reports")
    assert not any(daily.send(report(day), model="lr").is_suspect for day in range(1, 4))
    assert checks(daily.send(report(4, 0.4))) == [("click_rate", None)]
    restated = report(3)
    more = (restated["impressions"].to_numpy() > 200) * 1
    restated = days.replaced(restated, "clicks", restated["clicks"].to_numpy() + more)
    job = daily.send(pa.concat_tables([restated, report(4)]))
    assert "restate" in job.reason
    assert daily.rows_learned(job.version) == 8000
