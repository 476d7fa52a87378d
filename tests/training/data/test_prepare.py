import numpy as np

from model_store.bundle import file_names
from model_store.recipe import Recipe
from model_store.registry.store import Store
from tests.helpers import prepared, train, write_json_lines, write_parquet
from training.data.intake import Inputs
from training.data.vocabulary import read_vocabulary
from training.history.row_hashes import row_hashes
from training.history.split import RESERVED, TRAIN, VALID, split_rows
from training.synthetic import shop


def test_vocabulary_and_knots_come_from_training_rows_alone(log, tmp_path):
    valid = shop().sample(500, seed=1)[0]
    valid = valid.set_column(1, "price", [[1e9] * 500]).set_column(
        2, "user_id", [["only-in-valid"] * 500]
    )
    data = prepared(Inputs([log], Recipe(), [write_parquet(tmp_path / "valid", valid)]), tmp_path)
    assert "only-in-valid" not in data.vocabulary["value"].to_pylist()
    assert data.schema.fields[0].knots[-1] < 1e4


def test_the_vocabulary_can_be_capped(log, tmp_path):
    train(log, tmp_path / "store", "--model", "lr", max_values=20)
    kept = read_vocabulary(Store(tmp_path / "store").bundle().path / file_names.VOCABULARY)
    assert len(kept) == 20
    assert "d0" in kept["value"].to_pylist()


class TestSplit:
    def test_identical_rows_fall_on_every_side(self):
        sides = split_rows(
            row_hashes(np.zeros(10_000, np.uint64)),
            None,
            reserve=True,
            validate=True,
            is_retrain=False,
        ).sides
        np.testing.assert_allclose(np.bincount(sides) / 10_000, [0.8, 0.1, 0.1], atol=0.02)

    def test_reserved_rows_stay_reserved_in_another_file(self, tmp_path):
        table = shop().sample(3000)[0]
        reordered = table.select(table.column_names[::-1]).take(np.arange(3000)[::-1])
        paths = (
            write_parquet(tmp_path / "a", table),
            write_json_lines(tmp_path / "b", reordered.to_pylist()),
        )
        first, second = (prepared(Inputs([path], Recipe()), tmp_path) for path in paths)
        assert first.intake.hashed.fingerprint == second.intake.hashed.fingerprint
        assert first.held["reserved"][0].size == second.held["reserved"][0].size > 200

    def test_with_times_validation_is_latest_and_a_gate_is_later_still(self):
        times = np.random.default_rng(0).permutation(1000).astype(float)
        split = split_rows(
            row_hashes(times.view(np.uint64)), times, reserve=True, validate=True, is_retrain=True
        )
        train_times, valid_times, reserved_times = (
            times[split.sides == side] for side in (TRAIN, VALID, RESERVED)
        )
        assert train_times.max() < valid_times.min() <= valid_times.max() < reserved_times.min()
        assert sorted(reserved_times) == list(range(900, 1000))
