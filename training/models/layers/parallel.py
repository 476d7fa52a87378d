"""EDCN's regulation and bridges, for any model with a cross branch beside a deep one."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from model_store.common.errors import UserError
from training.models.base import DEFAULT_HIDDEN, Backbone, Depth, Rate, Shape, Widths
from training.models.layers.basic import Dropout, linear, mlp
from training.models.layers.folding import Affine

BridgeName = Literal["hadamard", "add", "concat", "attention"]
Temperature = Annotated[float, Field(gt=0)]


class FieldGates(nn.Module):
    """Multiplies the d entries of field i by softmax(g / temperature)_i."""

    def __init__(self, shape: Shape, temperature: float) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.ones(shape.fields))
        self.temperature = temperature
        self.width = shape.width

    def gates(self) -> Tensor:
        return (self.logits / self.temperature).softmax(0).repeat_interleave(self.width)

    def forward(self, values: Tensor) -> Tensor:
        return values * self.gates().to(values.dtype)

    def folded(self, largest_norm: float) -> nn.Module:
        return Affine(self.gates(), torch.zeros_like(self.gates()))


def regulation(shape: Shape, temperature: float | None, norm: bool = True) -> nn.Module:
    """(B, D) to (B, D). With no temperature there is no regulation."""
    if temperature is None:
        return nn.Identity()
    gates = FieldGates(shape, temperature)
    return nn.Sequential(gates, nn.BatchNorm1d(shape.flat)) if norm else gates


class Bridge(nn.Module):
    def __init__(self, kind: BridgeName, size: int) -> None:
        super().__init__()
        self.kind = kind
        if kind == "concat":
            self.mix = nn.Sequential(linear(2 * size, size), nn.ReLU())
        elif kind == "attention":
            self.attend_cross, self.attend_deep = (
                nn.Sequential(
                    linear(size, size), nn.ReLU(), nn.Linear(size, size, bias=False), nn.Softmax(1)
                )
                for _ in range(2)
            )

    def forward(self, cross: Tensor, deep: Tensor) -> Tensor:
        joined: Tensor
        if self.kind == "concat":
            joined = self.mix(torch.cat([cross, deep], 1))
        elif self.kind == "attention":
            joined = self.attend_cross(cross) * cross + self.attend_deep(deep) * deep
        else:
            joined = cross * deep if self.kind == "hadamard" else cross + deep
        return joined


class Bridged(nn.Module):
    """Branches that exchange what they have learned after every layer: (B, D) to (B,).

    c = R_cross(f), u = R_deep(f)
    x = cross(x_0, c), h = dropout(ReLU(W u + b)), f = bridge(x, h)
    logit = Linear([x; h; f]) after the last layer; x_0 is the first layer's c.
    """

    def __init__(
        self,
        shape: Shape,
        cross: Callable[[], nn.Module],
        layers: int,
        bridge: BridgeName,
        temperature: float | None,
        dropout: float,
        norm: bool,
    ) -> None:
        super().__init__()
        size = shape.flat
        self.regulations = nn.ModuleList(
            regulation(shape, temperature, norm) for _ in range(layers)
        )
        self.crosses = nn.ModuleList(cross() for _ in range(layers))
        self.deeps = nn.ModuleList(
            nn.Sequential(
                regulation(shape, temperature, norm),
                linear(size, size),
                nn.ReLU(),
                Dropout(dropout),
            )
            for _ in range(layers)
        )
        self.bridges = nn.ModuleList(Bridge(bridge, size) for _ in range(layers))
        self.output = linear(3 * size, 1)

    def forward(self, flat: Tensor) -> Tensor:
        if torch.is_autocast_enabled(flat.device.type):
            # Otherwise x_0 stays float32, and drags every layer's products back to it.
            flat = flat.bfloat16()
        first = None
        layers = zip(self.regulations, self.crosses, self.deeps, self.bridges, strict=True)
        for regulate, cross, deep, bridge in layers:
            regulated = regulate(flat)
            first = regulated if first is None else first
            crossed, hidden = cross(first, regulated), deep(flat)
            flat = bridge(crossed, hidden)
        # Three products, where one would need a copy of all three inputs.
        on_crossed, on_hidden, on_flat = self.output.weight.reshape(3, -1, 1).unbind()
        logits = crossed @ on_crossed + hidden @ on_hidden + flat @ on_flat
        return (logits + self.output.bias).flatten()  # type: ignore[no-any-return]


class SideBySide(nn.Module):
    """Branches that meet only in the logit: (B, D) to (B,)."""

    def __init__(
        self, shape: Shape, cross: nn.Module, deep: nn.Module, temperature: float | None
    ) -> None:
        super().__init__()
        self.cross = nn.Sequential(regulation(shape, temperature), cross)
        self.deep = nn.Sequential(regulation(shape, temperature), deep)

    def forward(self, flat: Tensor) -> Tensor:
        logits: Tensor = self.cross(flat) + self.deep(flat)
        return logits


class CrossStack(nn.Module):
    """Cross layers in turn, then a linear map to the logit."""

    def __init__(self, shape: Shape, cross: Callable[[], nn.Module], layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(cross() for _ in range(layers))
        self.output = nn.Sequential(linear(shape.flat, 1), nn.Flatten(0))

    def forward(self, first: Tensor) -> Tensor:
        current = first
        for layer in self.layers:
            current = layer(first, current)
        logits: Tensor = self.output(current)
        return logits


class Parallel(Backbone):
    """A cross branch beside a deep one. A subclass supplies the cross layer."""

    def __init__(
        self,
        shape: Shape,
        /,
        *,
        layers: Depth = 3,
        hidden: Widths | None = None,
        dropout: Rate = 0.1,
        batch_norm: bool = True,
        regulation: bool = False,
        temperature: Temperature = 1.0,
        bridge: BridgeName | None = None,
    ) -> None:
        super().__init__()
        gating = temperature if regulation else None
        self.branches: nn.Module
        if bridge:
            if hidden:
                raise UserError(
                    "With a bridge every layer is as wide as the input; unset `hidden`."
                )
            layer = partial(self.cross_layer, shape)
            self.branches = Bridged(shape, layer, layers, bridge, gating, dropout, batch_norm)
        else:
            deep = mlp(shape.flat, hidden or DEFAULT_HIDDEN, dropout, batch_norm)
            self.branches = SideBySide(shape, self.cross_branch(shape, layers), deep, gating)

    def cross_layer(self, shape: Shape) -> nn.Module:
        raise NotImplementedError

    def cross_branch(self, shape: Shape, layers: int) -> nn.Module:
        return CrossStack(shape, partial(self.cross_layer, shape), layers)

    def forward(self, embeddings: Tensor) -> Tensor:
        logits: Tensor = self.branches(embeddings.flatten(1))
        return logits
