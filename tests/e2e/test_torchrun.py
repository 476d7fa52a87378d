import pytest

from harness.processes import torchrun
from model_store.registry.store import Store
from tests.helpers import train
from training.synthetic import World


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
