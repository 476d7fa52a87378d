import json
from itertools import combinations

import pytest
import torch
from torch import nn

from model_store.bundle.details import Architecture
from model_store.features.requests.json import encode_records
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer
from tests.helpers import ctrserve, shape_of, train
from training.fit.grda import GRDA
from training.fit.strategies.pretraining import FieldSampler, SampledLayer
from training.models.autofm import AutoFM
from training.models.click_model import Network, load_model
from training.models.fnn import FNN
from training.models.layers.basic import pair_sum
from training.synthetic import World

pytestmark = pytest.mark.usefixtures("seeded")


class TestAutoFIS:
    def test_grda_without_a_threshold_is_sgd(self):
        weight = torch.tensor([0.6, -0.2], requires_grad=True)
        GRDA([weight], rate=0.5, c=0, mu=0.6).step([torch.tensor([1.0, 2.0])])
        assert weight.tolist() == pytest.approx([0.1, -1.2])

    def test_without_gradients_alpha_falls_to_exactly_zero(self):
        weight = torch.tensor([0.6], requires_grad=True)
        optimiser = GRDA.reaching([weight], threshold=0.7, steps=50, rate=1, mu=0.8)
        for step in range(1, 51):
            optimiser.step([torch.zeros(1)])
            assert weight.item() == pytest.approx(max(0.6 - 0.7 * (step / 50) ** 0.8, 0), abs=1e-6)
        assert weight.item() == 0

    def test_dropping_pairs_with_zero_alpha_changes_no_logit(self):
        full, embeddings = AutoFM(shape_of(6, 3)).eval(), torch.randn(5, 6, 3)
        pruned = AutoFM(shape_of(6, 3), interactions=full.pairs.names[::4]).eval()
        with torch.no_grad():
            pruned.pairs.alpha.copy_(full.pairs.alpha[:, ::4])
            full.pairs.alpha.zero_()[:, ::4] = pruned.pairs.alpha
        torch.testing.assert_close(pruned(embeddings), full(embeddings))


class TestPretraining:
    def test_the_fm_logit_can_be_rebuilt_from_fnn_inputs(self):
        plain = Architecture(
            model="fm", refine="none", width=3, first_order=True, network={}, frnet={}
        )
        machine, model, vectors = (
            Network(plain, list(shape_of(5, 3).names)),
            FNN(shape_of(5, 3)),
            torch.randn(4, 5, 4),
        )
        nn.init.constant_(machine.bias, 0.3)
        model.intercept.data.copy_(machine.bias)
        inputs = model.inputs(vectors)
        fields = inputs[:, 1:].reshape(4, 5, 4)
        torch.testing.assert_close(
            inputs[:, 0] + fields[..., 3].sum(1) + pair_sum(fields[..., :3]), machine(vectors)
        )

    def test_summed_rows_equal_the_dense_product(self, original_store, records):
        bundle = Store(original_store).bundle()
        model, (ids, weights, _) = (
            load_model(bundle),
            encode_records(Scorer(bundle).encoder, records),
        )
        ids, weights = torch.as_tensor(ids), torch.as_tensor(weights)
        dense = torch.zeros(len(ids), len(model.table)).scatter_add_(1, ids.long(), weights)
        torch.testing.assert_close(model.embed(ids, weights).sum(1), dense @ model.table)

    def test_negatives_are_other_rows_of_the_same_field(self):
        fields = torch.tensor([0, 0, 1, 2, 1, 2, 2, 2, 1, 2])
        active = torch.randint(10, (500, 1))
        others, counted = FieldSampler(fields).others(active, 2)
        assert (fields[others] == fields[active][..., None]).all()
        assert (others != active[..., None]).all()
        assert (counted.sum(2) == torch.tensor([1, 2, 2])[fields[active]]).all()
        assert (others[..., 0] != others[..., 1])[counted.all(2)].all()

    @pytest.mark.parametrize("method", ["rbm", "dae"])
    def test_only_sampled_rows_change(self, method):
        table = torch.randn(100, 8)
        layer = SampledLayer(table, torch.zeros(8), FieldSampler(torch.arange(100) // 50), 2)
        layer.step(torch.tensor([[1, 51]]), method)
        before = table.clone()
        layer.step(torch.tensor([[7, 70]]), method)
        changed = (table != before).any(1).nonzero().flatten().tolist()
        assert len(changed) == 6
        assert {7, 70} <= set(changed)


def test_autofis_keeps_what_was_planted_and_transfers_it(tmp_path):
    planted = (("a", "b"), ("c", "f"), ("b", "d", "e"))
    world = World(
        dict(zip("abcdef", (8, 6, 10, 5, 7, 9), strict=True)), (), planted, skew=0.5, base=-1
    )
    log, store = world.write_csv(tmp_path / "log.csv", 30_000), tmp_path / "store"
    train(log, store, "--model", "autofm", network={"order": 3}, width=8)
    train(log, store, "--model", "ipnn", "--interactions-from", "v1", fit={"epochs": 1})
    kept, transferred = (
        json.loads(ctrserve("inspect", v, "--store", store, "--json").stdout)["interactions"]
        for v in ("v1", "v2")
    )
    candidates = len([*combinations("abcdef", 2), *combinations("abcdef", 3)])
    assert set(planted) <= set(map(tuple, kept))
    assert len(kept) - len(planted) <= 0.2 * (candidates - len(planted))
    assert transferred == kept
    assert "b × d × e" in (store / "versions/v1/report.html").read_text()  # noqa: RUF001
