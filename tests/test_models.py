"""One contract for every model, then each model's own invariants."""

from typing import get_args

import numpy as np
import pytest
import torch
from torch import nn

from model_store.common.errors import UserError
from model_store.recipe import ModelName
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer, encode_records, to_logits
from tests.conftest import train
from training.data.rows import Rows
from training.export.bundling import load_model
from training.fit.grda import GRDA
from training.fit.strategies.pretraining import FieldSampler, SampledLayer
from training.models import autofm, dcap, edcn, fnn
from training.models.base import Shape
from training.models.click_model import Architecture, Network, backbone_of
from training.models.layers.basic import Dropout, Products, pair_sum
from training.models.layers.crosses import CompressedCross, VectorCross
from training.models.layers.folding import for_inference
from training.models.layers.frnet import FRNet
from training.models.layers.parallel import FieldGates

MODELS = get_args(ModelName)
SHORT = {
    "autofm": {"search": {"steps": 60}, "order": 3},
    "autodeepfm": {"search": {"steps": 60}},
    "fnn": {"rbm_steps": 20},
    "snn": {"pretraining_steps": 20},
}


def shape(fields, width):
    return Shape(tuple(f"f{n}" for n in range(fields)), width)


def parameters(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", MODELS)
def test_contract(name, log, records, tmp_path):
    """It learns, exports, reloads, and matches PyTorch whatever the batch."""
    result = train(
        log, tmp_path / "store", "--model", name, network=SHORT.get(name, {}), fit={"epochs": 4}
    )
    assert result["metrics"]["valid"]["auc"] > 0.62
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
    *[(name, "frnet", {}) for name in MODELS if backbone_of(name).refinable],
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
    network = Network(architecture, list(shape(6, 4).names))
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


def test_dropout_keeps_the_mean():
    dropped = Dropout(0.25)(torch.ones(1000, 100))
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)


def test_both_forms_of_the_fm_term_agree():
    embeddings = torch.randn(5, 7, 3)
    few = Products(shape(7, 3), 2, [["f1", "f4"]])(embeddings)
    torch.testing.assert_close(few[:, 0], (embeddings[:, 1] * embeddings[:, 4]).sum(1))
    torch.testing.assert_close(
        Products(shape(7, 3), 2, None)(embeddings).sum(1), pair_sum(embeddings)
    )


def test_cin_follows_its_definition():
    layer, first, maps = (
        CompressedCross(shape(5, 3), 4, 2),
        torch.randn(6, 5, 3),
        torch.randn(6, 4, 3),
    )
    wanted = torch.einsum("hij,bid,bjd->bhd", layer.mix.weight.reshape(2, 4, 5), maps, first)
    torch.testing.assert_close(layer(first.flatten(1), maps.flatten(1)), wanted.flatten(1))


class TestFRNet:
    @pytest.mark.parametrize(("size", "bounded"), [(1, True), (100, False)])
    def test_the_softmax_is_dropped_only_where_exp_cannot_overflow(self, size, bounded):
        net, embeddings = (
            FRNet(shape(5, 4), False, neutral_start=False).eval(),
            size * torch.randn(3, 5, 4),
        )
        folded = for_inference(net, float(embeddings.norm(dim=2).max()))
        assert folded.bounded == bounded
        torch.testing.assert_close(
            folded(embeddings), net(embeddings), atol=1e-5 * size**2, rtol=1e-3
        )

    def test_parameter_count(self):
        assert parameters(FRNet(shape(39, 10), False)) == 104_072

    @pytest.mark.parametrize("vector_level", [False, True])
    def test_it_follows_the_paper(self, vector_level):
        net, embeddings = (
            FRNet(shape(5, 4), vector_level, attention=6, neutral_start=False).eval(),
            torch.randn(3, 5, 4),
        )

        def unit(u):
            attended = (u.query(embeddings) @ u.key(embeddings).mT).softmax(-1) @ u.value(
                embeddings
            )
            return u.project(attended) * u.context(embeddings.flatten(1))[:, None]

        weights = unit(net.selector)
        gate = (weights.sum(2, keepdim=True) if vector_level else weights).sigmoid()
        complement, refined = unit(net.complement), net(embeddings)
        torch.testing.assert_close(refined, embeddings * gate + complement * (1 - gate))
        assert (refined >= torch.minimum(embeddings, complement) - 1e-6).all()
        assert (refined <= torch.maximum(embeddings, complement) + 1e-6).all()

    @pytest.mark.parametrize("sign", [1, -1])
    def test_an_open_gate_passes_e_and_a_closed_one_the_complement(self, sign):
        net, embeddings = (
            FRNet(shape(5, 4), False, neutral_start=False).eval(),
            torch.randn(3, 5, 4),
        )
        nn.init.constant_(net.selector.project.bias, sign * 1e3)
        nn.init.constant_(net.selector.context[-2].bias, 1e3)
        torch.testing.assert_close(
            net(embeddings), embeddings if sign > 0 else net.extract(embeddings)[0]
        )


class TestEDCN:
    def test_parameter_count(self):
        assert parameters(edcn.Model(shape(10, 10))) == 32_461

    def test_gates_sum_to_one_over_fields_and_learn(self):
        model = edcn.Model(shape(5, 4), batch_norm=False, bridge="add")
        model(torch.randn(8, 5, 4)).sum().backward()
        gates = [module for module in model.modules() if isinstance(module, FieldGates)]
        assert len(gates) == 6
        for each in gates:
            assert each.gates()[::4].sum().item() == pytest.approx(1)
            assert each.logits.grad.abs().max() > 0

    def test_a_zero_cross_layer_passes_its_input(self):
        layer, (first, current) = VectorCross(shape(5, 4)), torch.randn(2, 3, 20)
        nn.init.zeros_(layer.weight)
        torch.testing.assert_close(layer(first, current), current)

    def test_it_follows_the_equations(self):
        model, embeddings = edcn.Model(shape(5, 4), layers=2).eval(), torch.randn(3, 5, 4)
        parts, mixed = model.branches, embeddings.flatten(1)
        first = parts.regulations[0](mixed)
        for regulate, cross, deep in zip(
            parts.regulations, parts.crosses, parts.deeps, strict=True
        ):
            crossed = first * (regulate(mixed) @ cross.weight) + cross.bias + regulate(mixed)
            hidden = deep[1](deep[0](mixed)).relu()
            mixed = crossed * hidden
        torch.testing.assert_close(
            model(embeddings), parts.output(torch.cat([crossed, hidden, mixed], 1))[:, 0]
        )


class TestDCAP:
    @pytest.mark.parametrize("fields", [2, 4, 5, 10])
    @pytest.mark.parametrize("product", ["inner", "outer", "kernel"])
    def test_pooling_follows_the_definition(self, fields, product):
        layer, (attended, embeddings) = (
            dcap.PairLayer(shape(fields, 3), product, True),
            torch.randn(2, 6, fields, 3),
        )
        left, right = attended[:, layer.left], embeddings[:, layer.right]
        if product == "kernel":
            left = torch.einsum("pij,bpj->bpi", layer.kernels, left)
        products = (left.sum(2, keepdim=True) if product == "outer" else left) * right
        sums, pooled = layer(attended, embeddings)
        torch.testing.assert_close(sums, products.sum(2))
        torch.testing.assert_close(
            pooled, nn.functional.adaptive_avg_pool1d(products.mT, fields).mT
        )

    def test_without_attention_the_inner_form_is_fm(self):
        embeddings = torch.randn(4, 6, 3)
        sums, _ = dcap.PairLayer(shape(6, 3), "inner", False)(embeddings, embeddings)
        torch.testing.assert_close(sums.sum(1), pair_sum(embeddings))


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
        full, embeddings = autofm.Model(shape(6, 3)).eval(), torch.randn(5, 6, 3)
        pruned = autofm.Model(shape(6, 3), interactions=full.pairs.names[::4]).eval()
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
            Network(plain, list(shape(5, 3).names)),
            fnn.Model(shape(5, 3)),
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
