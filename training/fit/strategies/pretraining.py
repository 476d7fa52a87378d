"""Unsupervised pre-training for FNN and SNN (Zhang, Du and Wang, ECIR 2016)."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from training.models.layers.basic import Dropout, linear

_MOMENTUM = 0.9
_WEIGHT_COST = 2e-4
_DENSE_RATE = 0.002
_SAMPLED_RATE = 0.02
_CORRUPTION = 0.2


def tanh_layers(inputs: int, widths: Iterable[int], dropout: float) -> nn.Sequential:
    """(B, inputs) to (B,), with output weights that start at zero."""
    layers, sizes = nn.Sequential(), [inputs, *widths]
    for before, after in pairwise(sizes):
        layers.extend([linear(before, after), nn.Tanh(), Dropout(dropout)])
    output = linear(sizes[-1], 1)
    nn.init.zeros_(output.weight)
    return layers.extend([output, nn.Flatten(0)])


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
        return self.rows[
            first + (self.places[active][..., None] - first + offsets) % size
        ], nth < size - 1


class SampledLayer:
    """An RBM or denoising autoencoder over the active units and a few others of their fields."""

    def __init__(self, table: Tensor, bias: Tensor, sampler: FieldSampler, negatives: int) -> None:
        self.table, self.bias, self.sampler, self.negatives = table, bias, sampler, negatives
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
            units, signals, bias_change = (visible, -rebuilt), (hidden, again), hidden - again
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
