import json

import numpy as np
import pytest

from model_store.bundle import file_names
from model_store.bundle.reader import checksum
from model_store.features.requests.json import encode_records
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer
from tests.helpers import train
from training.synthetic import shop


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
        assert quantised.details.int8.auc_loss <= 0.0003
        encoded = encode_records(scorer.encoder, records)
        alone = [
            scorer.score(encoded._make(array[at : at + 1] for array in encoded))[0]
            for at in range(len(records))
        ]
        np.testing.assert_allclose(scorer.score(encoded), alone, atol=1e-5)

    def test_float32_serves_where_the_probes_differ(self, quantised):
        path = quantised.path / file_names.PROBES
        probes = json.loads(path.read_text())
        probes["int8_probabilities"][0] /= 2
        path.write_text(json.dumps(probes))
        quantised.manifest.checksums[file_names.PROBES] = checksum(path)
        assert Scorer(quantised).precision == "float32"
        assert Scorer(quantised).refused_int8

    def test_it_is_dropped_when_it_costs_accuracy(self, log, tmp_path, monkeypatch):
        monkeypatch.setattr("training.export.bundling._INT8_AUC_LOSS", -1)
        train(log, tmp_path / "store", "--precision", "int8", fit={"epochs": 1})
        assert Scorer(Store(tmp_path / "store").bundle()).precision == "float32"
