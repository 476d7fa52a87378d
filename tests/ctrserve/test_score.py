import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from model_store.bundle.manifest import Calibration
from model_store.common.errors import UserError
from model_store.scoring.scorer import to_logits, to_probabilities
from tests.helpers import ctrserve, score, write_json_lines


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
        extremes = to_probabilities(np.array([-1e9, 1e9]), Calibration(scale=1, shift=0)).astype(
            np.float32
        )
        assert np.isfinite(to_logits(extremes)).all()
