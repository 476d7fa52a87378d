import pytest
import torch
from torch import nn

from tests.helpers import shape_of
from training.models import dcap
from training.models.edcn import EDCN
from training.models.layers.basic import Dropout, Products, pair_sum
from training.models.layers.crosses import CompressedCross, VectorCross
from training.models.layers.folding import for_inference
from training.models.layers.frnet import FRNet
from training.models.layers.parallel import FieldGates

pytestmark = pytest.mark.usefixtures("seeded")


def parameters(module):
    return sum(weight.numel() for weight in module.parameters())


def test_dropout_keeps_the_mean():
    dropped = Dropout(0.25)(torch.ones(1000, 100))
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)


def test_both_forms_of_the_fm_term_agree():
    embeddings = torch.randn(5, 7, 3)
    few = Products(shape_of(7, 3), 2, [["f1", "f4"]])(embeddings)
    torch.testing.assert_close(few[:, 0], (embeddings[:, 1] * embeddings[:, 4]).sum(1))
    torch.testing.assert_close(
        Products(shape_of(7, 3), 2, None)(embeddings).sum(1), pair_sum(embeddings)
    )


def test_cin_follows_its_definition():
    layer, first, maps = (
        CompressedCross(shape_of(5, 3), 4, 2),
        torch.randn(6, 5, 3),
        torch.randn(6, 4, 3),
    )
    wanted = torch.einsum("hij,bid,bjd->bhd", layer.mix.weight.reshape(2, 4, 5), maps, first)
    torch.testing.assert_close(layer(first.flatten(1), maps.flatten(1)), wanted.flatten(1))


class TestFRNet:
    @pytest.mark.parametrize(("size", "bounded"), [(1, True), (100, False)])
    def test_the_softmax_is_dropped_only_where_exp_cannot_overflow(self, size, bounded):
        net, embeddings = (
            FRNet(shape_of(5, 4), False, neutral_start=False).eval(),
            size * torch.randn(3, 5, 4),
        )
        folded = for_inference(net, float(embeddings.norm(dim=2).max()))
        assert folded.bounded == bounded
        torch.testing.assert_close(
            folded(embeddings), net(embeddings), atol=1e-5 * size**2, rtol=1e-3
        )

    def test_parameter_count(self):
        assert parameters(FRNet(shape_of(39, 10), False)) == 104_072

    @pytest.mark.parametrize("vector_level", [False, True])
    def test_it_follows_the_paper(self, vector_level):
        net, embeddings = (
            FRNet(shape_of(5, 4), vector_level, attention=6, neutral_start=False).eval(),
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
            FRNet(shape_of(5, 4), False, neutral_start=False).eval(),
            torch.randn(3, 5, 4),
        )
        nn.init.constant_(net.selector.project.bias, sign * 1e3)
        nn.init.constant_(net.selector.context[-2].bias, 1e3)
        torch.testing.assert_close(
            net(embeddings), embeddings if sign > 0 else net.extract(embeddings)[0]
        )


class TestEDCN:
    def test_parameter_count(self):
        assert parameters(EDCN(shape_of(10, 10))) == 32_461

    def test_gates_sum_to_one_over_fields_and_learn(self):
        model = EDCN(shape_of(5, 4), batch_norm=False, bridge="add")
        model(torch.randn(8, 5, 4)).sum().backward()
        gates = [module for module in model.modules() if isinstance(module, FieldGates)]
        assert len(gates) == 6
        for each in gates:
            assert each.gates()[::4].sum().item() == pytest.approx(1)
            assert each.logits.grad.abs().max() > 0

    def test_a_zero_cross_layer_passes_its_input(self):
        layer, (first, current) = VectorCross(shape_of(5, 4)), torch.randn(2, 3, 20)
        nn.init.zeros_(layer.weight)
        torch.testing.assert_close(layer(first, current), current)

    def test_it_follows_the_equations(self):
        model, embeddings = EDCN(shape_of(5, 4), layers=2).eval(), torch.randn(3, 5, 4)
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
            dcap.PairLayer(shape_of(fields, 3), product, True),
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
        sums, _ = dcap.PairLayer(shape_of(6, 3), "inner", False)(embeddings, embeddings)
        torch.testing.assert_close(sums.sum(1), pair_sum(embeddings))
