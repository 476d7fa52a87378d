import json
import shutil

import pytest

from benchmarks.common.days import synthetic_day
from model_store.common.errors import UserError
from model_store.registry.store import Store
from model_store.registry.summaries import summarise_versions
from tests.helpers import ctrserve, evaluate, overwrite, run_here, train, write_parquet
from training.synthetic import shop


def promote(origin, store, *arguments):
    return json.loads(
        ctrserve("promote", *arguments, "--from", origin, "--store", store.root, "--json").stdout
    )


@pytest.fixture(scope="module")
def staging(tmp_path_factory):
    """v1 is a weak model, and v2 a good one that goes on from it."""
    folder = tmp_path_factory.mktemp("staging")
    store = Store(folder / "store")
    train(
        shop().write_csv(folder / "a.csv", 1000, 21), store.root, "--model", "fm", fit={"epochs": 1}
    )
    assert run_here(
        store, shop().write_csv(folder / "b.csv", 60_000, 22), fit={"epochs": 10}
    ).activated
    return store.root


@pytest.fixture
def fresh(tmp_path):
    return shop().write_csv(tmp_path / "fresh.csv", 20_000, 23)


def test_evaluate_owns_up_to_learned_rows_and_compares_on_the_rest(original_store, log, fresh):
    reserved = Store(original_store).bundle().manifest.metrics["reserved"]["rows"]
    assert evaluate(log, original_store)["learned_rows"] == 12_000 - reserved
    assert "which flatters it" in ctrserve("evaluate", log, "--store", original_store).stdout
    both = "--version", "v1", "--version", "v2"
    assert evaluate(log, original_store, *both)["differences"][0]["rows"] == reserved

    found = evaluate(fresh, original_store, *both)
    (first, second), (difference,) = found["versions"], found["differences"]
    assert first["learned_rows"] == second["learned_rows"] == 0
    assert difference["logloss_change"] == pytest.approx(second["logloss"] / first["logloss"] - 1)
    low, high = difference["logloss_change_interval"]
    # Pairing makes it far narrower than either version's own.
    assert 0 < high - low < first["logloss_interval"][1] / first["logloss_interval"][0] - 1
    assert (
        "v2 against v1: log loss"
        in ctrserve("evaluate", fresh, "--store", original_store, *both).stdout
    )


def test_versions_give_clicks_and_intervals_or_say_that_there_are_too_few(staging):
    _, first, second, *_ = ctrserve("versions", "--store", staging).stdout.splitlines()
    assert "too few to tell" in first
    own = Store(staging).bundle("v2").manifest.metrics["reserved"]
    assert "better against v1: -" in second
    assert f"{own['clicks']:,.0f}" in second
    assert "({:.3f} to {:.3f})".format(*own["auc_interval"]) in second


def test_the_figure_of_a_taught_model_is_near_its_true_one(tmp_path, fresh):
    log = write_parquet(tmp_path / "log", synthetic_day(shop(), 8000, 0))
    test = write_parquet(tmp_path / "test", synthetic_day(shop(), 20_000, 1))
    printed = ctrserve("train", log, "--model", "edcn", "--store", tmp_path / "store").stdout
    assert "valid: an estimate" in printed
    low, high = Store(tmp_path / "store").bundle().manifest.metrics["valid"]["auc_interval"]
    assert low < evaluate(test, tmp_path / "store")["auc"] < high


def test_promotion_goes_through_the_gate_and_brings_the_lineage(staging, store, fresh, tmp_path):
    weak = promote(staging, store, "v1", "--gate", fresh)
    assert (weak["version"], weak["activated"], weak["gate"]["verdict"]) == ("v3", False, "worse")
    held = promote(staging, store, "v2")
    assert (held["version"], held["activated"]) == ("v4", False)
    assert "--gate FILE" in held["reason"]
    live = promote(staging, store, "v2", "--gate", fresh)
    assert (live["version"], live["activated"], live["gate"]["verdict"]) == ("v4", True, "better")
    assert [entry["action"] for entry in store.audit_entries(2)] == ["activate", "promote"]
    assert summarise_versions(store)[-1]["parent"] == "v3"
    later = run_here(store, shop().write_csv(tmp_path / "later.csv", 5000, 24))
    assert store.bundle(later.version).manifest.lineage.rows == 66_000


def test_promotion_refuses_a_suspect_log_and_a_damaged_bundle(staging, store, tmp_path):
    table = shop().sample(20_000, 23)[0]
    bad = write_parquet(
        tmp_path / "bad", table.set_column(0, "click", [table["click"].to_numpy()[::-1]])
    )
    with pytest.raises(UserError, match="suspect: the labels look shuffled"):
        promote(staging, store, "v2", "--gate", bad)
    copy = shutil.copytree(staging, tmp_path / "copy")
    overwrite(copy / "versions/v2/embeddings.npy", b"x")
    with pytest.raises(UserError, match="damaged"):
        promote(copy, store, "v2")
    assert store.versions() == ["v1", "v2"]


def test_a_copied_bundle_does_not_claim_another_models_name_as_its_parent(staging, store):
    shutil.copytree(staging / "versions/v2", store.paths.version("v3"))
    assert summarise_versions(store)[-1]["parent"] is None
    assert "once v1; not in this store" in ctrserve("inspect", "v3", "--store", store.root).stdout
