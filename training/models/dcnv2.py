"""DCN V2 (Wang et al., WWW 2021): matrix cross layers beside an MLP."""

from torch import nn

from training.models.base import Shape
from training.models.layers.crosses import MatrixCross
from training.models.layers.parallel import Parallel


class DCNv2(Parallel):
    def cross_layer(self, shape: Shape) -> nn.Module:
        return MatrixCross(shape)
