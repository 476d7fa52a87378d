import json

import numpy as np
import pyarrow as pa
import pytest

from model_store.features.requests.json import encode_records
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer
from tests.helpers import (
    ctrserve,
    run_here,
    score,
    train,
    weights_of,
    write_json_lines,
    write_parquet,
)
from training.common import metrics
from training.common.outcomes import Outcomes
from training.synthetic import World, shop


def test_the_default_recipe_nears_the_true_probabilities(tmp_path):
    world = World({"a": 6, "b": 5, "c": 40}, ("price",), (("a", "b"),))
    (test, truth), store = world.sample(20_000, seed=1), tmp_path / "store"
    log, test_file = (
        world.write_csv(tmp_path / "log.csv", 5000),
        write_parquet(tmp_path / "test", test),
    )
    result = json.loads(
        ctrserve("train", log, "--test", test_file, "--store", store, "--json").stdout
    )
    best = metrics.summarise(
        truth, Outcomes(test["click"].to_numpy().astype(float), np.ones(len(truth)))
    )
    assert result["model"] == "edcn+frnet"
    assert result["metrics"]["test"]["auc"] > best["auc"] - 0.03
    assert result["metrics"]["test"]["predicted_over_observed"] == pytest.approx(1, abs=0.08)
    evaluated = json.loads(ctrserve("evaluate", test_file, "--store", store, "--json").stdout)
    assert evaluated["logloss"] == pytest.approx(result["metrics"]["test"]["logloss"], abs=1e-6)


def test_the_seed_decides_the_model(log, store):
    train(log, store.root)
    train(log, store.root, "--seed", 1)
    assert (
        weights_of(store.root, "v1") == weights_of(store.root, "v3") != weights_of(store.root, "v4")
    )
    assert store.state().serving.active == "v1"


def test_the_order_of_columns_does_not(log, store, tmp_path):
    table = pa.csv.read_csv(log)
    train(write_parquet(tmp_path / "reversed", table.select(table.column_names[::-1])), store.root)
    assert weights_of(store.root, "v3") == weights_of(store.root, "v1")


class TestSampling:
    world = World({"a": 6, "b": 5}, base=-3.0)

    def ratio(self, store, tmp_path):
        test, truth = self.world.sample(5000, seed=1)
        return score(write_parquet(tmp_path / "test", test), store).mean() / truth.mean()

    @pytest.mark.parametrize("how", ["rate", "weight"])
    def test_down_sampling_is_undone(self, how, tmp_path):
        table = self.world.sample(100_000)[0]
        table = table.filter((table["click"].to_numpy() == 1) | (np.arange(100_000) % 10 == 0))
        weighted = table.append_column("w", [10.0 - 9 * table["click"].to_numpy()])
        table, flags = (
            (table, ("--negative-rate", 0.1)) if how == "rate" else (weighted, ("--weight", "w"))
        )
        result = train(
            write_parquet(tmp_path / "log", table), tmp_path / "store", "--model", "lr", *flags
        )
        assert self.ratio(tmp_path / "store", tmp_path) == pytest.approx(1, abs=0.08)
        assert result["metrics"]["valid"]["predicted_over_observed"] == pytest.approx(1, abs=0.1)

    def test_clicks_and_impressions(self, tmp_path):
        table, truth = self.world.sample(5000)
        random = np.random.default_rng(0)
        shown = random.integers(1, 200, len(truth))
        table = table.drop_columns("click").append_column("impressions", [shown])
        table = table.append_column("clicks", [random.binomial(shown, truth)])
        train(
            write_parquet(tmp_path / "log", table),
            tmp_path / "store",
            "--model",
            "lr",
            fit={"epochs": 10},
        )
        assert self.ratio(tmp_path / "store", tmp_path) == pytest.approx(1, abs=0.05)


def test_a_training_only_field_takes_its_serving_value(log, records, tmp_path):
    store = tmp_path / "store"
    train(log, store, "--model", "lr", training_only={"device": "d1"})
    scorer = Scorer(Store(store).bundle())
    assert "device" not in [field.name for field in scorer.bundle.schema.request_fields]
    variants = [records[0] | {"device": device} for device in ("d0", "d1", "d2")]
    served = scorer.score(encode_records(scorer.encoder, variants))
    np.testing.assert_allclose(
        [*served, *score(write_json_lines(tmp_path / "r", variants), store)], served[1], atol=1e-7
    )


def test_a_weekday_that_the_log_never_reached_scores_like_those_that_it_did(tmp_path):
    day = 86400
    table = shop().sample(2000)[0]
    table = table.append_column("timestamp", [20_000 * day + np.arange(2000) * 43])
    log = write_parquet(tmp_path / "log.parquet", table)
    run_here(store := Store(tmp_path / "store"), log, model="edcn", fit={"adapt": False})
    scorer = Scorer(store.bundle())
    records = table.slice(0, 100).to_pylist()
    later = [record | {"timestamp": record["timestamp"] + 2 * day} for record in records]
    scores = [scorer.score(encode_records(scorer.encoder, each)) for each in (records, later)]
    np.testing.assert_allclose(*scores, atol=1e-5)
