"""AutoInt+ (Song et al., CIKM 2019): self-attention over fields beside an MLP."""

from torch import nn

from training.models.base import Shape
from training.models.layers.crosses import AttentionCross
from training.models.layers.parallel import Parallel


class AutoInt(Parallel):
    def cross_layer(self, shape: Shape) -> nn.Module:
        return AttentionCross(shape, heads=1 if shape.width % 2 else 2)
