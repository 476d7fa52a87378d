"""Layers of explicit interactions. Each maps the first layer's input and its own to (B, F * d)."""

import torch
from torch import Tensor, nn

from training.models.base import Shape
from training.models.layers.basic import Attention, linear


class VectorCross(nn.Module):
    """x_0 * (w . x) + b + x"""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(shape.flat, 1)))
        self.bias = nn.Parameter(torch.zeros(shape.flat))

    def forward(self, first: Tensor, current: Tensor) -> Tensor:
        return first * (current @ self.weight) + (current + self.bias.to(current.dtype))


class MatrixCross(nn.Module):
    """x_0 * (W x + b) + x"""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.mix = linear(shape.flat, shape.flat)

    def forward(self, first: Tensor, current: Tensor) -> Tensor:
        mixed: Tensor = self.mix(current)
        return first * mixed + current


class CompressedCross(nn.Module):
    """X'_h = sum over i, j of W_hij (X_i * e_j), from `inputs` maps to `outputs` maps."""

    def __init__(self, shape: Shape, inputs: int, outputs: int) -> None:
        super().__init__()
        self.shape, self.inputs, self.outputs = shape, inputs, outputs
        # Summing over i first needs no (B, inputs * F, d) tensor of products.
        self.mix = nn.Linear(shape.fields, outputs * inputs, bias=False)
        nn.init.normal_(self.mix.weight, std=(inputs * shape.fields) ** -0.5)

    def forward(self, first: Tensor, current: Tensor) -> Tensor:
        width = self.shape.width
        by_column = first.reshape(-1, self.shape.fields, width).transpose(1, 2)
        mixed: Tensor = self.mix(by_column).reshape(-1, width, self.outputs, self.inputs)
        maps = current.reshape(-1, self.inputs, width).transpose(1, 2)[:, :, None]
        return (mixed * maps).sum(3).transpose(1, 2).flatten(1)


class AttentionCross(nn.Module):
    """ReLU(Attention(X) + X W)"""

    def __init__(self, shape: Shape, heads: int) -> None:
        super().__init__()
        self.split = (-1, shape.fields, shape.width)
        self.attention = Attention(shape, heads, scaled=False)
        self.residual = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, first: Tensor, current: Tensor) -> Tensor:
        fields = current.reshape(self.split)
        return torch.relu(self.attention(fields) + self.residual(fields)).flatten(1)
