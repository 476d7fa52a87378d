import shutil

import numpy as np
import pyarrow.csv
import pytest
import torch

from benchmarks.common.days import replaced, synthetic_day
from model_store.features.requests.json import encode_records
from model_store.recipe import recipe_of
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer
from tests.helpers import prepared, run_here, train, write_parquet
from training.data.division import Retrain
from training.data.intake import Inputs
from training.data.vocabulary import read_vocabulary, values_of
from training.fit.strategies.warm_start import carry_over
from training.models.click_model import load_model
from training.synthetic import shop


def test_a_warm_start_keeps_known_rows_and_knots_and_retires_idle_values(store, tmp_path, records):
    table, parent = shop().sample(5000, seed=2)[0], store.bundle()
    table = table.set_column(
        6,
        "country",
        [["new" if value == "c0" else value for value in table["country"].to_pylist()]],
    )
    pyarrow.csv.write_csv(table, tmp_path / "log.csv")

    def carried(retire_after):
        recipe = recipe_of(parent).updated({"retire_after": retire_after})
        everything = np.ones(5000, bool)
        retrain = Retrain(everything, ~everything, parent.manifest.lineage, None, parent)
        data = prepared(Inputs([tmp_path / "log.csv"], recipe), tmp_path, retrain, parent)
        return data, carry_over(parent, data).model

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


@pytest.mark.parametrize("fit", [{}, {"adapt": True, "lazy": True}, {"adapt": True}])
def test_a_retrain_leaves_the_rows_of_values_that_it_never_meets(store, tmp_path, records, fit):
    shutil.rmtree(store.paths.histories)  # So that nothing is replayed
    table = shop().sample(5000, seed=2)[0]
    pyarrow.csv.write_csv(table.filter(table["item_id"].to_numpy() != "i0"), tmp_path / "log.csv")
    rows = []
    for version in ("v1", run_here(store, tmp_path / "log.csv", fit=fit).version):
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
    assert store.bundle(job.version).details.fits[-1].title == "distilling"
    assert job.gate.figures["logloss_change"] < 0


def test_learning_the_validation_rows_last_leaves_the_other_rows(tmp_path):
    table = synthetic_day(shop(), 20_000, 0)
    items = table["item_id"].to_pylist()
    items[:2000:10] = ["only-at-first"] * 200
    log = write_parquet(tmp_path / "log", replaced(table, "item_id", items))
    rows = []
    for adapt in (False, True):
        settings = {
            "learning_rate": 0.01,
            "embedding_penalty": 1e-3,
            "network_penalty": 0,
            "forgetting": 1,
        }
        version = train(
            log, tmp_path / "store", "--model", "fm", fit={"adapt": adapt, "epochs": 1, **settings}
        )["version"]
        bundle = Store(tmp_path / "store").bundle(version)
        place = (
            read_vocabulary(bundle.path / "vocabulary.arrow")["value"].to_pylist().index(items[0])
        )
        rows.append(load_model(bundle).table[bundle.schema.first_rows[-1] + place])
    assert bundle.details.fits[-1].title == "with the validation rows"
    torch.testing.assert_close(*rows)
