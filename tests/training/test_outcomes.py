"""Further outcomes: their towers, their labels, and their way through a retrain."""

import csv
import io

import numpy as np
import onnxruntime as ort
import pyarrow as pa
import pytest

from model_store.common.errors import Conflict, UserError
from model_store.features.requests.json import encode_records
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store
from model_store.scoring.bound_graph import BoundGraph
from model_store.scoring.scorer import Scorer
from tests.helpers import LARGE_STEPS, ctrserve, evaluate, run_here, train, write_parquet
from training.common.metrics import auc
from training.common.outcomes import Outcomes
from training.synthetic.market import features_of, market

DAY = 86_400
NEXT, TRUTH = market(8000, seed=50)
ALSO = "--also", "sale", "--also", "save"


def scores_of(bundle, table=NEXT):
    scorer = Scorer(bundle)
    records = [{"timestamp": None} | row for row in features_of(table)]
    return scorer.score_all(encode_records(scorer.encoder, records))


def assert_near_the_truth(bundle, auc_gap=0.04, level=0.12):
    click, *further = scores_of(bundle)
    assert (further[0] <= click).all()
    for name, scores in zip(("sale", "save"), further, strict=True):
        happened = Outcomes(TRUTH[name], np.ones(len(scores)))
        assert auc(scores, happened) > auc(TRUTH[name], happened) - auc_gap
        assert scores.mean() == pytest.approx(TRUTH[name].mean(), rel=level)


def on_day(table, day):
    seconds = 1_700_006_400 + day * DAY + np.arange(len(table)) * DAY // len(table)
    return table.append_column("timestamp", [seconds])


def replaced(table, name, values):
    return table.set_column(table.column_names.index(name), name, [values])


def test_each_outcome_is_learned_and_the_click_model_is_as_without_them(market_store, tmp_path):
    bundle = market_store.bundle()
    assert [(each.name, each.after_click) for each in bundle.schema.outcomes] == [
        ("sale", True),
        ("save", False),
    ]
    assert_near_the_truth(bundle, auc_gap=0.06)
    log = write_parquet(tmp_path / "log.parquet", market(30_000)[0])
    train(
        log,
        market_store.root,
        "--model",
        "fm",
        "--ignore",
        "sale",
        "--ignore",
        "save",
        fit=LARGE_STEPS,
    )
    np.testing.assert_allclose(
        scores_of(market_store.bundle("v2"))[0], scores_of(bundle)[0], rtol=1e-5
    )
    with pytest.raises(Conflict, match="no longer predicts 'sale'"):
        Rollout(market_store, "test").activate("v2")


@pytest.mark.parametrize(
    "settings",
    [
        {
            "model": "dcn",
            "network": {"hidden": [32], "layers": 1},
            "fit": {"adapt": True, "epochs": 2},
        },
        {"precision": "int8"},
        {"model": "fnn", "network": {"rbm_steps": 5}},
    ],
    ids=["taught", "int8", "fnn"],
)
def test_any_backbone_has_towers(tmp_path, settings):
    log = write_parquet(tmp_path / "log.parquet", market(5000)[0])
    result = train(log, tmp_path / "store", *ALSO, **settings)
    assert result["metrics"]["valid"]["outcomes"].keys() == {"sale", "save"}
    assert_near_the_truth(Store(tmp_path / "store").bundle(), auc_gap=0.2, level=0.25)


def test_score_evaluate_and_export_give_every_outcome(market_store, tmp_path):
    bundle, log = market_store.bundle(), write_parquet(tmp_path / "next.parquet", NEXT)
    wanted = scores_of(bundle)
    names = ["probability", "probability_sale", "probability_save"]
    text = ctrserve("score", log, "--store", market_store.root, "--keep", "sale").stdout
    rows = list(csv.DictReader(io.StringIO(text)))
    np.testing.assert_allclose([[float(row[name]) for row in rows] for name in names], wanted)
    figures = evaluate(log, market_store.root)["outcomes"]["sale"]
    assert figures["predicted_over_observed"] == pytest.approx(
        wanted[1].sum() / NEXT["sale"].to_numpy().sum()
    )

    ctrserve("export", "--store", market_store.root, "-o", tmp_path / "model.onnx")
    scorer = Scorer(bundle)
    ids, weights, _ = encode_records(scorer.encoder, features_of(NEXT[:50]))
    found = ort.InferenceSession(tmp_path / "model.onnx").run(
        names, {"ids": ids, "weights": weights}
    )
    np.testing.assert_allclose(found, wanted[:, :50], rtol=1e-4)
    graph = (bundle.path / "model-lookup.onnx").read_bytes()
    assert BoundGraph(graph, scorer.table, ids.shape[1], "cpu")(ids, weights).shape == (50, 3)


def test_an_outcome_may_be_written_as_people_write_it(tmp_path):
    table = market(3000)[0]
    sold, clicked = (table[name].to_numpy() == 1 for name in ("sale", "click"))
    spellings = {
        "clean": table["sale"],
        "blank for none": pa.array(np.where(sold, "yes", "")),
        "only for clicks": pa.array(np.where(clicked, sold.astype(int).astype(str), "")),
        "its time": pa.array(np.where(sold, "2025-03-01 10:00:00", "")),
        "a month's name": pa.array(np.where(sold, "1 March 2025 10:00 +0000", "01/01/1970")),
    }
    figures = []
    for at, column in enumerate(spellings.values()):
        log = write_parquet(
            tmp_path / f"{at}.parquet",
            table.drop_columns(["sale", "save"]).append_column("Sale", column),
        )
        figures.append(train(log, tmp_path / "store", "--model", "lr", "--also", "sale")["metrics"])
    assert all(each == figures[0] for each in figures)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--also", "sales"], "no column 'sales'.*nearest is 'sale'"),
        (["--also", "click"], "is the label"),
        (["--also", "price"], "column 'price' has the value"),
        (["--also", "sale", "--window", "save=5"], "has a window, but is no outcome"),
        (["--also", "sale", "--window", "sale=soon"], "windows.sale"),
        (["--also", "sale", "--window", f"sale={2 * DAY}"], "Too few rows have 'sale'"),
        ([], "predict it with --also"),
    ],
)
def test_outcomes_that_cannot_be_are_refused(tmp_path, arguments, message):
    log = write_parquet(tmp_path / "log.parquet", on_day(market(3000)[0], 0))
    with pytest.raises(UserError, match=message):
        train(log, tmp_path / "store", "--model", "lr", *arguments)


def exported_on(days, last):
    """The days up to `last`, in which a sale shows only once it is a day old."""
    table = pa.concat_tables(days[: last + 1])
    seconds = table["timestamp"].to_numpy()
    return replaced(table, "sale", table["sale"].to_numpy() * (seconds < seconds.max() - DAY))


def test_open_windows_are_no_negatives_and_are_learned_once_they_close(tmp_path):
    days = [on_day(market(8000, seed=day)[0], day) for day in range(5)]
    store, log = Store(tmp_path / "store"), tmp_path / "log.parquet"
    write_parquet(log, exported_on(days, 2))
    train(
        log,
        store.root,
        "--model",
        "fm",
        *ALSO,
        "--window",
        f"sale={DAY}",
        "--ignore",
        "timestamp",
        time="timestamp",
    )
    assert_near_the_truth(store.bundle(), auc_gap=0.08)
    for last in (3, 4):
        job = run_here(store, write_parquet(log, exported_on(days, last)))
        lineage = store.bundle(job.version).manifest.lineage
        assert lineage.seen_until - lineage.outcomes_seen_until["sale"] == pytest.approx(
            DAY, rel=0.05
        )
        assert job.gate.outcomes["sale"].figures["new"]["rows"] > 50
        assert_near_the_truth(store.bundle(job.version), auc_gap=0.08)


def test_a_window_needs_every_row_s_time(tmp_path):
    table = market(3000)[0]
    seconds = on_day(table, 0)["timestamp"].to_pylist()
    with_a_gap = table.append_column("timestamp", [[None, *seconds[1:]]])
    for log, message in (
        (table, "the log has no event time"),
        (with_a_gap, "needs its event time"),
    ):
        with pytest.raises(UserError, match=message):
            train(
                write_parquet(tmp_path / "log.parquet", log), tmp_path, *ALSO, "--window", "sale=9"
            )


def test_joined_feedback_has_no_open_windows(tmp_path):
    joined = on_day(market(3000)[0], 0).rename_columns({"click": "_clicked", "timestamp": "_time"})
    log = write_parquet(tmp_path / "log.parquet", joined)
    train(log, tmp_path, "--model", "lr", *ALSO, "--window", f"sale={2 * DAY}")
    assert Store(tmp_path).bundle().manifest.outcomes["sale"].metrics["valid"]["auc"] > 0.6


def test_one_more_clicked_row_is_no_change_of_rate(market_store, tmp_path):
    clicked = NEXT.filter(NEXT["click"].to_numpy() == 1)[:1]
    day, log = market(5000, seed=1)[0], tmp_path / "log.parquet"
    run_here(market_store, write_parquet(log, day))
    job = run_here(market_store, write_parquet(log, pa.concat_tables([day, clicked])))
    assert not job.check.findings
    assert "give more rows" in job.reason


def with_fewer_sales(table):
    return replaced(table, "sale", table["sale"].to_numpy() * (np.arange(len(table)) % 2))


def test_a_log_is_learned_again_once_its_outcome_is_mended(market_store, tmp_path):
    day, log = market(20_000, seed=1)[0], tmp_path / "log.parquet"
    assert "left out" in run_here(market_store, write_parquet(log, with_fewer_sales(day))).reason
    assert "nothing new" in run_here(market_store, log).reason
    job = run_here(market_store, write_parquet(log, day.rename_columns({"sale": "(Sale)"})))
    assert_near_the_truth(market_store.bundle(job.version))


def test_an_outcome_s_accepted_rate_is_the_usual_one_from_then_on(market_store, tmp_path):
    def retrain(seed, **request):
        day = with_fewer_sales(market(20_000, seed=seed)[0])
        return run_here(market_store, write_parquet(tmp_path / "log.parquet", day), **request)

    assert "left out" in retrain(1).reason
    assert retrain(1, accept=True).version
    job = retrain(2)
    assert "left out" not in job.reason
    sales = scores_of(market_store.bundle(job.version))[1]
    assert sales.mean() == pytest.approx(TRUTH["sale"].mean() / 2, rel=0.15)


def test_accepting_another_finding_accepts_no_outcome(market_store, tmp_path):
    day = replaced(market(8000, seed=1)[0], "price", pa.nulls(8000, pa.float64()))
    log = write_parquet(tmp_path / "log.parquet", replaced(day, "sale", np.zeros(8000, int)))
    assert "labels are left out" in run_here(market_store, log, accept=True).reason


def test_in_a_growing_log_a_broken_day_and_a_change_each_concern_their_own_rows(tmp_path):
    days = [
        on_day(market(6000, seed=day, sale_base=-1.5 + 2 * (day > 3))[0], day) for day in range(8)
    ]
    days[2] = replaced(days[2], "sale", np.zeros(6000, days[2]["sale"].type.to_pandas_dtype()))
    store, log = Store(tmp_path / "store"), tmp_path / "log.parquet"
    settings = {"fit": LARGE_STEPS, "gate": {"margin": 0.05}, "windows": {"sale": DAY}}
    train(write_parquet(log, exported_on(days, 1)), store.root, "--model", "fm", *ALSO, **settings)
    jobs = [
        run_here(store, write_parquet(log, exported_on(days, last)), accept=last == 5)
        for last in range(2, 8)
    ]
    assert ["labels are left out" in job.reason for job in jobs] == [0, 1, 1, 0, 0, 0]
    assert "nothing new" not in jobs[2].gate.outcomes["sale"].reason
    assert "is accepted" in jobs[3].reason
    truth = market(8000, seed=50, sale_base=0.5)[1]
    for day, job in enumerate(jobs[3:], 6):
        click, sale, _ = scores_of(store.bundle(job.version), on_day(NEXT, day))
        share = truth["sale"].sum() / truth["click"].sum()
        assert sale.sum() / click.sum() == pytest.approx(share, rel=0.1)


def test_a_broken_or_absent_outcome_costs_only_its_own_rows(market_store, tmp_path):
    day, absent = market(20_000, seed=1)[0], market(20_000, seed=2)[0].drop_columns("sale")
    halved = with_fewer_sales(day)
    before = scores_of(market_store.bundle())
    for name, table in (("halved", halved), ("absent", absent)):
        job = run_here(market_store, write_parquet(tmp_path / f"{name}.parquet", table))
        assert job.activated
        assert ("labels are left out" in job.reason) == (name == "halved")
        assert ("has no column 'sale'" in job.reason) == (name == "absent")
        assert "nothing new" in job.gate.outcomes["sale"].reason
        after = scores_of(market_store.bundle())
        shares = [each[1] / each[0] for each in (before, after)]
        assert shares[1].mean() == pytest.approx(shares[0].mean(), rel=0.05)
        assert np.corrcoef(shares)[0, 1] > 0.95


def test_an_outcome_that_is_worse_holds_a_version_whose_clicks_are_fine(market_store, tmp_path):
    table = market(30_000)[0]
    shuffled = replaced(table, "save", np.random.default_rng(0).permutation(table["save"]))
    train(
        write_parquet(tmp_path / "log.parquet", shuffled),
        tmp_path / "other",
        "--model",
        "fm",
        *ALSO,
    )
    gate = write_parquet(tmp_path / "next.parquet", NEXT)
    done = ctrserve(
        "promote", "v1", "--from", tmp_path / "other", "--gate", gate, "--store", market_store.root
    )
    assert "Worse for 'save'" in done.stdout
    assert "For the clicks it is better" in done.stdout
    assert market_store.state().serving.active == "v1"
