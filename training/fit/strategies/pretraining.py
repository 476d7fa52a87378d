"""Unsupervised pre-training for FNN and SNN (Zhang, Du and Wang, ECIR 2016)."""

from typing import Literal

import torch
from torch import Tensor, nn

from model_store.bundle.details import Architecture
from training.fit.loop import Fitter
from training.models.click_model import ClickModel
from training.models.fnn import FNN
from training.models.snn import SNN

_MOMENTUM = 0.9
_WEIGHT_COST = 2e-4
_DENSE_RATE = 0.002
_SAMPLED_RATE = 0.02
_CORRUPTION = 0.2
_RBM_ROWS = 50_000
_SAMPLED_BATCH_SIZE = 128


@torch.no_grad()
def pretrain_dense(layer: nn.Linear, inputs: Tensor, steps: int, batch_size: int = 256) -> None:
    """One-step contrastive divergence, with Gaussian visible units for the standardised inputs."""
    mean, deviation = inputs.mean(0), inputs.std(0).clamp(min=0.1 * float(inputs.std()) + 1e-6)
    inputs = (inputs - mean) / deviation
    weight, bias, visible_bias = layer.weight.clone(), layer.bias.clone(), torch.zeros_like(mean)
    optimiser = torch.optim.SGD(
        [weight, bias, visible_bias], _DENSE_RATE, _MOMENTUM, weight_decay=_WEIGHT_COST
    )
    for _ in range(steps):
        visible = inputs[torch.randint(len(inputs), (batch_size,))]
        hidden = torch.sigmoid(visible @ weight.T + bias)
        rebuilt = hidden.bernoulli() @ weight + visible_bias
        again = torch.sigmoid(rebuilt @ weight.T + bias)
        weight.grad = (again.T @ rebuilt - hidden.T @ visible) / batch_size
        bias.grad, visible_bias.grad = (again - hidden).mean(0), (rebuilt - visible).mean(0)
        optimiser.step()
    # tanh(x / 2) = 2 * sigmoid(x) - 1, so the layer computes the RBM's hidden units.
    layer.weight.copy_(weight / deviation / 2)
    layer.bias.copy_((bias - weight @ (mean / deviation)) / 2)


class FieldSampler:
    """Draws other rows of the same field."""

    def __init__(self, row_fields: Tensor) -> None:
        self.row_fields = row_fields
        self.rows = row_fields.argsort(stable=True)
        self.places = self.rows.argsort()
        self.sizes = row_fields.bincount()
        self.firsts = self.sizes.cumsum(0) - self.sizes

    def others(self, active: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """(..., count) distinct rows, and which of them count: a small field has too few."""
        fields = self.row_fields[active]
        size, first = self.sizes[fields][..., None], self.firsts[fields][..., None]
        spare = (size - 1).clamp(min=1)
        nth = torch.arange(count, device=active.device)
        start = (torch.rand(size.shape, device=active.device) * spare).long()
        offsets = 1 + (start + nth * (spare // count).clamp(min=1)) % spare
        places = first + (self.places[active][..., None] - first + offsets) % size
        return self.rows[places], nth < size - 1


class SampledLayer:
    """An RBM or denoising autoencoder over the active units and a few others of their fields."""

    def __init__(self, table: Tensor, bias: Tensor, sampler: FieldSampler, negatives: int) -> None:
        self.table, self.bias = table, bias
        self.sampler = sampler
        self.negatives = negatives
        self.visible_bias = table.new_zeros(len(table))
        self.velocity = torch.zeros_like(table)

    @torch.no_grad()
    def step(self, active: Tensor, method: Literal["rbm", "dae"]) -> None:
        """`active` is (B, F). Only the rows sampled here change."""
        others, counted = self.sampler.others(active, self.negatives)
        rows = torch.cat([active, others.flatten(1)], 1)
        used = torch.cat([torch.ones_like(active), counted.flatten(1)], 1).float()
        visible = torch.zeros_like(used)
        visible[:, : active.shape[1]] = 1
        weights = self.table[rows]  # (B, units, width)

        def up(units: Tensor) -> Tensor:
            return torch.sigmoid((units[:, None] @ weights)[:, 0] + self.bias)

        def down(hidden: Tensor) -> Tensor:
            return (
                torch.sigmoid((weights @ hidden[..., None])[..., 0] + self.visible_bias[rows])
                * used
            )

        if method == "rbm":
            hidden = up(visible)
            rebuilt = down(hidden.bernoulli())
            again = up(rebuilt)
            bias_change = hidden - again
            units, signals = (visible, -rebuilt), (hidden, again)
        else:
            corrupted = visible * (torch.rand_like(visible) >= _CORRUPTION)
            hidden = up(corrupted)
            rebuilt = down(hidden)
            bias_change = ((visible - rebuilt)[:, None] @ weights)[:, 0] * hidden * (1 - hidden)
            units, signals = (visible - rebuilt, corrupted), (hidden, bias_change)
        changes = torch.stack(units, 2) @ torch.stack(signals, 1)
        touched, places = rows.flatten().unique(return_inverse=True)
        change = changes.new_zeros(len(touched), len(self.bias)).index_add_(
            0, places, changes.flatten(0, 1)
        )
        rate = _SAMPLED_RATE / len(active)
        velocity = _MOMENTUM * self.velocity[touched] + rate * change
        velocity -= _SAMPLED_RATE * _WEIGHT_COST * self.table[touched]
        self.velocity[touched] = velocity
        self.table[touched] += velocity
        self.visible_bias.index_add_(0, rows.flatten(), (visible - rebuilt).flatten(), alpha=rate)
        self.bias += rate * bias_change.sum(0)


def pretrain_fnn(architecture: Architecture, fitter: Fitter) -> ClickModel:
    """Fit an FM, take its embeddings, then train each hidden layer as an RBM."""
    plain = {"model": "fm", "refine": "none", "first_order": True, "network": {}, "frnet": {}}
    machine = fitter.build(architecture.model_copy(update=plain))
    fitter.fit(machine, "FM")
    model = fitter.build(architecture)
    backbone = model.network.backbone
    assert isinstance(backbone, FNN)
    with torch.no_grad():
        model.table[:, : machine.table.shape[1]] = machine.table
        backbone.intercept.copy_(machine.network.bias)
        inputs = backbone.inputs(machine.embed_rows(fitter.train.sample(_RBM_ROWS)))
        for layer in list(backbone.mlp)[:-2]:
            if isinstance(layer, nn.Linear) and backbone.rbm_steps:
                pretrain_dense(layer, inputs, backbone.rbm_steps)
                inputs = layer(inputs).tanh()
    return model


def pretrain_snn(architecture: Architecture, fitter: Fitter) -> ClickModel:
    """Train the first layer, which is the table, on sampled units."""
    model = fitter.build(architecture)
    backbone = model.network.backbone
    assert isinstance(backbone, SNN)
    table = model.table[:, : len(backbone.bias)].uniform_(-0.1, 0.1)
    sampler = FieldSampler(fitter.layout.row_fields.to(table.device))
    layer = SampledLayer(table, backbone.bias.data, sampler, backbone.negatives)
    steps = backbone.pretraining_steps
    active = model.heaviest_rows(fitter.train.sample(steps * _SAMPLED_BATCH_SIZE + 1))
    for _ in range(steps):
        layer.step(active[torch.randint(len(active), (_SAMPLED_BATCH_SIZE,))], backbone.pretraining)
    return model
