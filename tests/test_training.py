import json
from itertools import combinations

import numpy as np
import onnx
import onnxruntime as ort
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn import metrics as reference

from harness.processes import torchrun
from model_store.bundle import reader as files
from model_store.common.errors import UserError
from model_store.recipe import Recipe
from model_store.registry.store import Store
from model_store.scoring.bound_graph import BoundGraph
from model_store.scoring.scorer import Scorer, encode_records, to_logits, to_probabilities
from tests.conftest import ctrserve, score, train, write_json_lines
from training.common import metrics
from training.common.progress import Progress
from training.data import rows as encoded_rows
from training.data.inputs import Inputs
from training.data.labels import Outcomes
from training.data.prepare import prepare
from training.data.split import RESERVED, TRAIN, VALID, row_hashes, split_rows
from training.data.vocabulary import read_vocabulary
from training.fit import checkpoint
from training.fit.table_optimiser import TableOptimiser
from training.synthetic import World, shop


def parquet(path, table):
    pq.write_table(table, path)
    return path


def weights_of(store, version):
    checksums = Store(store).bundle(version).manifest.checksums
    return checksums[files.EMBEDDINGS], checksums[files.WEIGHTS]


def test_the_default_recipe_nears_the_true_probabilities(tmp_path):
    world = World({"a": 6, "b": 5, "c": 40}, ("price",), (("a", "b"),))
    (test, truth), store = world.sample(20_000, seed=1), tmp_path / "store"
    log, test_file = world.write_csv(tmp_path / "log.csv", 5000), parquet(tmp_path / "test", test)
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
    train(parquet(tmp_path / "reversed", table.select(table.column_names[::-1])), store.root)
    assert weights_of(store.root, "v3") == weights_of(store.root, "v1")


def test_an_interrupted_run_resumes_to_the_same_model(log, store, monkeypatch):
    monkeypatch.setattr(checkpoint, "_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "_TIME_SHARE", 1e9)
    advance, steps = Progress.advance, []

    def interrupt_once(progress):
        advance(progress)
        steps.append(progress.step)
        if len(steps) == 90:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", interrupt_once)
    with pytest.raises(AssertionError, match="Aborted"):
        train(log, store.root)
    train(log, store.root)
    assert 1 < steps[90] < 90
    assert weights_of(store.root, "v3") == weights_of(store.root, "v1")


def test_vocabulary_and_knots_come_from_training_rows_alone(log, tmp_path):
    valid = shop().sample(500, seed=1)[0]
    valid = valid.set_column(1, "price", [[1e9] * 500]).set_column(
        2, "user_id", [["only-in-valid"] * 500]
    )
    data = prepare(Inputs([log], Recipe(), [parquet(tmp_path / "valid", valid)]), tmp_path, print)
    assert "only-in-valid" not in data.vocabulary["value"].to_pylist()
    assert data.schema.fields[0].knots[-1] < 1e4


def test_missing_and_unseen_rows_are_trained(log, tmp_path):
    """With no penalty, a row that no step has touched keeps its first, tiny values."""
    train(
        log,
        tmp_path / "store",
        "--model",
        "fm",
        fit={"embedding_penalty": 0, "embedding_std": 1e-6},
    )
    bundle = Store(tmp_path / "store").bundle()
    own = np.load(bundle.path / files.EMBEDDINGS)[: bundle.schema.first_rows[-1]]
    assert np.abs(own).max(axis=1).min() > 1e-4


def test_the_vocabulary_can_be_capped(log, tmp_path):
    train(log, tmp_path / "store", "--model", "lr", max_values=20)
    kept = read_vocabulary(Store(tmp_path / "store").bundle().path / files.VOCABULARY)
    assert len(kept) == 20
    assert "d0" in kept["value"].to_pylist()


class TestSplit:
    def test_identical_rows_fall_on_every_side(self):
        sides = split_rows(
            row_hashes(np.zeros(10_000, np.uint64)), None, reserve=True, validate=True, rival=None
        ).sides
        np.testing.assert_allclose(np.bincount(sides) / 10_000, [0.8, 0.1, 0.1], atol=0.02)

    def test_reserved_rows_stay_reserved_in_another_file(self, tmp_path):
        table = shop().sample(3000)[0]
        reordered = table.select(table.column_names[::-1]).take(np.arange(3000)[::-1])
        paths = (
            parquet(tmp_path / "a", table),
            write_json_lines(tmp_path / "b", reordered.to_pylist()),
        )
        first, second = (prepare(Inputs([path], Recipe()), tmp_path, print) for path in paths)
        assert first.fingerprint == second.fingerprint
        assert first.held["reserved"][0].size == second.held["reserved"][0].size > 200

    def test_with_times_validation_is_latest_and_a_gate_is_later_still(self):
        times = np.random.default_rng(0).permutation(1000).astype(float)
        rival = files.Lineage(hashed_columns=[], reserved=False, seen_until=949)
        split = split_rows(
            row_hashes(times.view(np.uint64)), times, reserve=True, validate=True, rival=rival
        )
        train_times, valid_times, reserved_times = (
            times[split.sides == side] for side in (TRAIN, VALID, RESERVED)
        )
        assert train_times.max() < valid_times.min() <= valid_times.max() < reserved_times.min()
        assert sorted(times[split.fair]) == list(range(950, 1000))


class TestSampling:
    world = World({"a": 6, "b": 5}, base=-3.0)

    def ratio(self, store, tmp_path):
        test, truth = self.world.sample(5000, seed=1)
        return score(parquet(tmp_path / "test", test), store).mean() / truth.mean()

    @pytest.mark.parametrize("how", ["rate", "weight"])
    def test_down_sampling_is_undone(self, how, tmp_path):
        table = self.world.sample(100_000)[0]
        table = table.filter((table["click"].to_numpy() == 1) | (np.arange(100_000) % 10 == 0))
        weighted = table.append_column("w", [10.0 - 9 * table["click"].to_numpy()])
        table, flags = (
            (table, ("--negative-rate", 0.1)) if how == "rate" else (weighted, ("--weight", "w"))
        )
        result = train(
            parquet(tmp_path / "log", table), tmp_path / "store", "--model", "lr", *flags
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
            parquet(tmp_path / "log", table),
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


def test_metrics_match_scikit_learn():
    random = np.random.default_rng(0)
    scores, weights, groups = (
        random.integers(1, 20, 600) / 20,
        random.random(600),
        random.integers(4, size=600),
    )
    labels = (random.random(600) < scores).astype(float)
    found = metrics.summarise(scores, Outcomes(labels, weights, groups))
    assert found["auc"] == pytest.approx(
        reference.roc_auc_score(labels, scores, sample_weight=weights)
    )
    assert found["logloss"] == pytest.approx(
        reference.log_loss(labels, scores, sample_weight=weights)
    )
    members = [groups == group for group in range(4)]
    each = [
        reference.roc_auc_score(labels[m], scores[m], sample_weight=weights[m]) for m in members
    ]
    assert found["grouped_auc"] == pytest.approx(
        np.average(each, weights=[weights[m].sum() for m in members])
    )


def test_autofis_keeps_what_was_planted_and_transfers_it(tmp_path):
    planted = (("a", "b"), ("c", "f"), ("b", "d", "e"))
    world = World(
        dict(zip("abcdef", (8, 6, 10, 5, 7, 9), strict=True)), (), planted, skew=0.5, base=-1
    )
    log, store = world.write_csv(tmp_path / "log.csv", 30_000), tmp_path / "store"
    train(log, store, "--model", "autofm", network={"order": 3}, width=8)
    train(log, store, "--model", "ipnn", "--interactions-from", "v1", fit={"epochs": 1})
    kept, transferred = (
        json.loads(ctrserve("inspect", v, "--store", store, "--json").stdout)["interactions"]
        for v in ("v1", "v2")
    )
    candidates = len([*combinations("abcdef", 2), *combinations("abcdef", 3)])
    assert set(planted) <= set(map(tuple, kept))
    assert len(kept) - len(planted) <= 0.2 * (candidates - len(planted))
    assert transferred == kept
    assert "b × d × e" in (store / "versions/v1/report.html").read_text()  # noqa: RUF001


def test_compare_marks_trade_offs_and_auto_publishes_a_pick(log, tmp_path):
    arguments = "--store", tmp_path / "store", "--json"
    trials = json.loads(
        ctrserve("compare", log, "--models", "lr,fm,deepfm+frnet", "--budget", 6, *arguments).stdout
    )["models"]
    assert {trial["model"] for trial in trials} == {"lr", "fm", "deepfm+frnet"}
    assert sum(trial["pick"] for trial in trials) == 1
    assert trials[0]["best_trade_off"]
    assert all(
        trial["auc_interval"][0] < trial["auc"] < trial["auc_interval"][1] for trial in trials
    )
    picked = train(log, tmp_path / "store", "--model", "auto", "--budget", 2)["model"]
    assert (
        Store(tmp_path / "store").bundle().manifest.recipe.model == picked.split("+")[0] != "auto"
    )


class TestInt8:
    @pytest.fixture(scope="class")
    @classmethod
    def quantised(cls, log, tmp_path_factory):
        store = tmp_path_factory.mktemp("int8") / "store"
        train(
            log,
            store,
            "--precision",
            "int8",
            "--valid",
            shop().write_csv(store.parent / "valid.csv", 20_000, 1),
        )
        return Store(store).bundle()

    def test_scores_are_near_float32_and_free_of_their_batch(self, quantised, records):
        scorer = Scorer(quantised)
        assert scorer.precision == "int8"
        assert quantised.manifest.details["int8"]["auc_loss"] <= 0.0003
        encoded = encode_records(scorer.encoder, records)
        alone = [
            scorer.score(encoded._make(array[at : at + 1] for array in encoded))[0]
            for at in range(len(records))
        ]
        np.testing.assert_allclose(scorer.score(encoded), alone, atol=1e-5)

    def test_float32_serves_where_the_probes_differ(self, quantised):
        path = quantised.path / files.PROBES
        probes = json.loads(path.read_text())
        probes["int8_probabilities"][0] /= 2
        path.write_text(json.dumps(probes))
        quantised.manifest.checksums[files.PROBES] = files.checksum(path)
        assert Scorer(quantised).precision == "float32"

    def test_it_is_dropped_when_it_costs_accuracy(self, log, tmp_path, monkeypatch):
        monkeypatch.setattr("training.export.bundling._INT8_AUC_LOSS", -1)
        train(log, tmp_path / "store", "--precision", "int8", fit={"epochs": 1})
        assert Scorer(Store(tmp_path / "store").bundle()).precision == "float32"


def test_the_bound_graph_of_the_cuda_path_on_the_cpu(original_store, records, expected):
    scorer = Scorer(bundle := Store(original_store).bundle())
    ids, weights, _ = encode_records(scorer.encoder, records)
    graph = BoundGraph(
        (bundle.path / files.LOOKUP_GRAPH).read_bytes(), scorer.table, ids.shape[1], "cpu", (8, 512)
    )
    for size in (300, 1, 8, 9):
        found = to_probabilities(graph(ids[:size], weights[:size]), bundle.manifest.calibration)
        np.testing.assert_allclose(found, expected["v1"][:size], atol=1e-5)


def test_the_exported_model_stands_alone(original_store, records, expected, tmp_path):
    """Encodes as docs/bundle.md tells other runtimes to."""
    ctrserve("export", "--store", original_store, "-o", tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx")
    session = ort.InferenceSession(tmp_path / "model.onnx")
    fields = json.loads(session.get_modelmeta().custom_metadata_map["fields"])
    slots = sum(field["slots"] for field in fields)
    ids, weights = (
        np.zeros((len(records), slots), np.int32),
        np.zeros((len(records), slots), np.float32),
    )
    for row, record in enumerate(records):
        for field in fields:
            value, slot, first = record[field["name"]], field["first_slot"], field["first_row"]
            ids[row, slot], weights[row, slot] = first, 1
            if value is not None and field["type"] == "category":
                ids[row, slot] = field["vocabulary"].get(value, first + 1)
            elif value is not None:
                place = np.interp(
                    np.arcsinh(value), np.arcsinh(field["knots"]), range(len(field["knots"]))
                )
                ids[row, slot : slot + 2] = first + 1 + np.floor(place), first + 1 + np.ceil(place)
                weights[row, slot : slot + 2] = 1 - place % 1, place % 1
    np.testing.assert_allclose(
        session.run(None, {"ids": ids, "weights": weights})[0], expected["v1"], atol=1e-5
    )


def test_lazy_updates_touch_only_the_batch_and_match_dense_ones_there():
    torch.manual_seed(0)
    start, ids = torch.randn(50, 4), torch.tensor([[3, 7], [3, 9]], dtype=torch.int32)
    gradients, tables = torch.randn(2, 2, 4), {lazy: start.clone() for lazy in (False, True)}
    for lazy, table in tables.items():
        optimiser = TableOptimiser(table, torch.arange(2), 0.1, lazy)
        for steps in torch.arange(1.0, 4):
            optimiser.step(
                *optimiser.gradient(ids, torch.ones(2, 2), gradients), steps, torch.tensor(0.01)
            )
    assert (tables[True] != start).any(1).nonzero().flatten().tolist() == [3, 7, 9]
    torch.testing.assert_close(tables[True][[3, 7, 9]], tables[False][[3, 7, 9]])


def test_a_sorted_log_in_many_pools_trains_as_well(tmp_path, monkeypatch):
    table = shop().sample(20_000)[0].sort_by("country")
    for part in range(20):
        parquet(tmp_path / f"part-{part:02}", table.slice(1000 * part, 1000))
    whole = train(tmp_path / "part-*", tmp_path / "store", "--model", "fm")
    monkeypatch.setattr(encoded_rows, "POOL_BYTES", 300_000)
    pooled = train(tmp_path / "part-*", tmp_path / "store", "--model", "fm")
    assert weights_of(tmp_path / "store", "v1") != weights_of(tmp_path / "store", "v2")
    assert pooled["metrics"]["valid"]["auc"] == pytest.approx(
        whole["metrics"]["valid"]["auc"], abs=0.01
    )


def test_two_nodes_publish_one_version_as_good_as_one_process(tmp_path):
    world = World({"a": 6, "b": 5, "c": 20}, ("price",), (("a", "b"),))
    log, test = (world.write_csv(tmp_path / f"{seed}.csv", 40_000, seed) for seed in (0, 1))
    alone = train(
        log, tmp_path / "alone", "--test", test, fit={"batch_size": 512, "epochs": 12}, model="edcn"
    )
    torchrun(
        "train",
        log,
        "--store",
        tmp_path / "shared",
        "--config",
        tmp_path / "config.toml",
        "--test",
        test,
    )
    (bundle,) = Store(tmp_path / "shared").bundles()
    assert bundle.manifest.metrics["test"]["auc"] == pytest.approx(
        alone["metrics"]["test"]["auc"], abs=0.003
    )


class TestScore:
    def test_kept_text_stays_text_in_a_spreadsheet(self, original_store, records, tmp_path):
        notes = ["=1+1", "@x", "-2+3", "-5", 'a,"b"']
        path = write_json_lines(tmp_path / "r", [records[0] | {"note": note} for note in notes])
        ctrserve(
            "score", path, "--store", original_store, "--keep", "note", "-o", tmp_path / "out.csv"
        )
        ctrserve(
            "score",
            path,
            "--store",
            original_store,
            "--keep",
            "note",
            "-o",
            tmp_path / "out.parquet",
        )
        assert pa.csv.read_csv(tmp_path / "out.csv")["note"].to_pylist() == [
            "'=1+1",
            "'@x",
            "'-2+3",
            "-5",
            'a,"b"',
        ]
        assert pq.read_table(tmp_path / "out.parquet")["note"].to_pylist() == notes

    def test_a_failure_loses_nothing(self, original_store, records, tmp_path):
        path, output = (
            write_json_lines(tmp_path / "r", [records[0], records[1] | {"price": "free"}]),
            tmp_path / "out.csv",
        )
        output.write_text("earlier")
        with pytest.raises(UserError, match="line 2: field 'price'"):
            score(path, original_store, "-o", output)
        with pytest.raises(UserError, match="overwrite the input"):
            score(path, original_store, "-o", path)
        assert output.read_text() == "earlier"

    def test_probabilities_stay_inside_zero_and_one(self):
        extremes = to_probabilities(
            np.array([-1e9, 1e9]), files.Calibration(scale=1, shift=0)
        ).astype(np.float32)
        assert np.isfinite(to_logits(extremes)).all()
