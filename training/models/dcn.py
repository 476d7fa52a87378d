"""DCN (Wang et al., 2017): vector cross layers beside an MLP."""

from torch import nn

from training.models.base import Shape
from training.models.layers.crosses import VectorCross
from training.models.layers.parallel import Parallel


class DCN(Parallel):
    def cross_layer(self, shape: Shape) -> nn.Module:
        return VectorCross(shape)
