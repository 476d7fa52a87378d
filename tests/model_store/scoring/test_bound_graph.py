import numpy as np

from model_store.bundle import file_names
from model_store.features.requests.json import encode_records
from model_store.registry.store import Store
from model_store.scoring.bound_graph import BoundGraph
from model_store.scoring.scorer import Scorer, to_probabilities


def test_the_bound_graph_of_the_cuda_path_on_the_cpu(original_store, records, expected):
    scorer = Scorer(bundle := Store(original_store).bundle())
    ids, weights, _ = encode_records(scorer.encoder, records)
    graph = BoundGraph(
        (bundle.path / file_names.LOOKUP_GRAPH).read_bytes(),
        scorer.table,
        ids.shape[1],
        "cpu",
        (8, 512),
    )
    for size in (300, 1, 8, 9):
        found = to_probabilities(graph(ids[:size], weights[:size]), bundle.manifest.calibration)
        np.testing.assert_allclose(found, expected["v1"][:size], atol=1e-5)
