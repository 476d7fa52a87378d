import numpy as np
import pytest
import torch

from model_store.bundle import file_names
from model_store.registry.store import Store
from tests.helpers import train, weights_of, write_parquet
from training.common.progress import Progress
from training.data import rows as encoded_rows
from training.fit import checkpoint
from training.fit.table_optimiser import TableOptimiser
from training.synthetic import shop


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
    own = np.load(bundle.path / file_names.EMBEDDINGS)[: bundle.schema.first_rows[-1]]
    assert np.abs(own).max(axis=1).min() > 1e-4


def test_lazy_updates_touch_only_the_batch_and_match_dense_ones_there():
    torch.manual_seed(0)
    start, ids = torch.randn(50, 4), torch.tensor([[3, 7], [3, 9]], dtype=torch.int32)
    gradients, tables = torch.randn(2, 2, 4), {lazy: start.clone() for lazy in (False, True)}
    for lazy, table in tables.items():
        optimiser = TableOptimiser(table, torch.arange(2), 0.1, lazy)
        for _ in range(3):
            optimiser.step(
                *optimiser.gradient(ids, torch.ones(2, 2), gradients), torch.tensor(0.01)
            )
    assert (tables[True] != start).any(1).nonzero().flatten().tolist() == [3, 7, 9]
    torch.testing.assert_close(tables[True][[3, 7, 9]], tables[False][[3, 7, 9]])


def test_a_sorted_log_in_many_pools_trains_as_well(tmp_path, monkeypatch):
    table = shop().sample(20_000)[0].sort_by("country")
    for part in range(20):
        write_parquet(tmp_path / f"part-{part:02}", table.slice(1000 * part, 1000))
    whole = train(tmp_path / "part-*", tmp_path / "store", "--model", "fm")
    monkeypatch.setattr(encoded_rows, "POOL_BYTES", 300_000)
    pooled = train(tmp_path / "part-*", tmp_path / "store", "--model", "fm")
    assert weights_of(tmp_path / "store", "v1") != weights_of(tmp_path / "store", "v2")
    assert pooled["metrics"]["valid"]["auc"] == pytest.approx(
        whole["metrics"]["valid"]["auc"], abs=0.01
    )
