import numpy as np
import pyarrow.csv
import torch

from model_store.features.requests import encode_records
from model_store.recipe import recipe_of
from model_store.scoring.scorer import Scorer
from tests.helpers import run_here
from training.data.inputs import Inputs
from training.data.prepare import prepare
from training.data.vocabulary import values_of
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
        data = prepare(
            Inputs(
                [tmp_path / "log.csv"], recipe, baseline=parent, keep_schema=True, warm_start=True
            ),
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
    assert store.bundle(job.version).details.fits[-1].title == "distilling"
    assert job.gate.figures["logloss_change"] < 0
