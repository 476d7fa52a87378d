"""xDeepFM (Lian et al., KDD 2018): a compressed interaction network beside an MLP."""

import torch
from torch import Tensor, nn

from training.models.base import Shape
from training.models.layers.basic import linear
from training.models.layers.crosses import CompressedCross
from training.models.layers.parallel import Parallel

_MAPS = 16


class CompressedNetwork(nn.Module):
    """Linear(every layer's maps, each summed over d)"""

    def __init__(self, shape: Shape, layers: int) -> None:
        super().__init__()
        self.split = (-1, _MAPS, shape.width)
        inputs = [shape.fields] + [_MAPS] * (layers - 1)
        self.layers = nn.ModuleList(CompressedCross(shape, maps, _MAPS) for maps in inputs)
        self.output = nn.Sequential(linear(layers * _MAPS, 1), nn.Flatten(0))

    def forward(self, first: Tensor) -> Tensor:
        current = first
        pooled = []
        for layer in self.layers:
            current = layer(first, current)
            pooled.append(current.reshape(self.split).sum(2))
        logits: Tensor = self.output(torch.cat(pooled, 1))
        return logits


class XDeepFM(Parallel):
    first_order = True

    def cross_layer(self, shape: Shape) -> nn.Module:
        return CompressedCross(shape, shape.fields, shape.fields)

    def cross_branch(self, shape: Shape, layers: int) -> nn.Module:
        return CompressedNetwork(shape, layers)
