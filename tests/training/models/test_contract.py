from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder

from model_store.bundle.details import Architecture
from model_store.common.errors import UserError
from model_store.features.requests.json import encode_records
from model_store.recipe import ModelName
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer, to_logits
from tests.helpers import records_of, shape_of, train, write_parquet
from training.data.rows import Rows
from training.models.backbones import BACKBONES
from training.models.click_model import Network, load_model
from training.models.layers.folding import for_inference
from training.synthetic import World

pytestmark = pytest.mark.usefixtures("seeded")


MODELS = get_args(ModelName)


SHORT = {
    "autofm": {"search": {"steps": 60}, "order": 3},
    "autodeepfm": {"search": {"steps": 60}},
    "fnn": {"rbm_steps": 20},
    "snn": {"pretraining_steps": 20},
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A log whose best model needs an interaction, with the best AUCs with and without it."""
    world = World({"a": 6, "b": 5, "c": 20}, ("price",), (("a", "b"),), base=-1)
    folder = tmp_path_factory.mktemp("world")
    test, truth = world.sample(20_000, seed=1)
    columns = [test[name].to_numpy() for name in "abc"]
    columns.append(np.digitize(test["price"].to_numpy(), np.geomspace(0.5, 100, 20)))
    inputs = OneHotEncoder().fit_transform(np.column_stack(columns).astype(str))
    additive = LogisticRegression().fit(inputs, test["click"]).decision_function(inputs)
    return SimpleNamespace(
        log=world.write_csv(folder / "log.csv", 20_000),
        test=write_parquet(folder / "test", test),
        records=records_of(test.slice(0, 300)),
        best_auc=roc_auc_score(test["click"], truth),
        additive_auc=roc_auc_score(test["click"], additive),
    )


def test_each_name_has_its_backbone():
    assert set(MODELS) == BACKBONES.keys()


@pytest.mark.parametrize("name", MODELS)
def test_contract(name, world, tmp_path):
    """It learns all that it can, exports, reloads, and matches PyTorch whatever the batch."""
    arguments = "--model", name, "--test", world.test
    fit = {"epochs": 12, "patience": 12} if name in ("edcn", "snn") else {"epochs": 5}
    result = train(world.log, tmp_path / "store", *arguments, network=SHORT.get(name, {}), fit=fit)
    assert world.best_auc - world.additive_auc > 0.08
    within_reach = world.additive_auc if name == "lr" else world.best_auc
    assert result["metrics"]["test"]["auc"] > within_reach - 0.015
    records = world.records
    bundle = Store(tmp_path / "store").bundle()
    scorer, calibration = Scorer(bundle), bundle.manifest.calibration
    encoded = encode_records(scorer.encoder, records)
    wanted = load_model(bundle).logits(Rows(*encoded[:2], *np.ones((2, len(records)))))
    for size in (1, 2, 33, len(records)):
        found = scorer.score(encoded._make(array[:size] for array in encoded))
        np.testing.assert_allclose(
            to_logits(found), wanted[:size] * calibration.scale + calibration.shift, atol=1e-4
        )


VARIANTS = [
    *[(name, "frnet", {}) for name in MODELS if BACKBONES[name].refinable],
    ("fm", "frnet-vec", {}),
    *[("edcn", "none", {"bridge": bridge}) for bridge in ("add", "concat", "attention")],
    ("edcn", "none", {"batch_norm": False}),
    *[(name, "none", {"regulation": True}) for name in ("deepfm", "xdeepfm", "autoint", "dcnv2")],
    *[
        (name, "none", {"regulation": True, "bridge": "add"})
        for name in ("xdeepfm", "autoint", "dcnv2")
    ],
    ("dcap", "none", {"product": "outer", "heads": 2}),
    ("dcap", "none", {"product": "kernel", "masked": True, "project_values": False}),
    ("autofm", "none", {"interactions": []}),
    ("ipnn", "none", {"interactions": [["f0", "f3"], ["f1", "f2", "f5"]]}),
]


@pytest.mark.parametrize(("name", "refine", "settings"), VARIANTS)
def test_export_rewrites_change_nothing(name, refine, settings):
    from model_store.scoring.runtime import load_graph
    from training.export.graph import export_graph

    architecture = Architecture(
        model=name, refine=refine, width=4, first_order=True, network=settings, frnet={}
    )
    network = Network(architecture, list(shape_of(6, 4).names))
    vectors = torch.randn(64, 6, sum(network.widths))
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.1 * torch.randn_like(weight)
        network(vectors)  # Moves the running statistics
        wanted = network.eval()(vectors)
        torch.testing.assert_close(for_inference(network)(vectors), wanted, atol=1e-4, rtol=1e-4)
    graph = export_graph(network)
    assert not {"BatchNormalization", "Dropout"} & {node.op_type for node in graph.graph.node}
    run = load_graph(graph.SerializeToString(), 1)
    for size in (1, 64):
        np.testing.assert_allclose(run(vectors[:size].numpy()), wanted[:size], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (("--model", "lr", "--refine", "frnet"), {}, "no field embeddings"),
        (("--model", "snn", "--refine", "frnet-vec"), {}, "no field embeddings"),
        ((), {"refine": "vec"}, "refine"),
        ((), {"network": {"brige": "add"}}, "brige: unknown setting. It takes: layers, bridge"),
        (("--model", "deepfm"), {"network": {"bridge": "add"}}, "bridge: unknown setting"),
        ((), {"frnet": {"layers": 0}}, r"\[frnet\].*layers"),
        ((), {"fit": {"epoch": 1}}, "fit.epoch: unknown setting"),
        ((), {"columns": {"prize": "number"}}, "no column 'prize'.*nearest is 'price'"),
    ],
)
def test_bad_settings_are_refused(arguments, config, message, log, tmp_path):
    with pytest.raises(UserError, match=message):
        train(log, tmp_path / "store", *arguments, **config)
