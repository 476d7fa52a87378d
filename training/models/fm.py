"""Factorization machine (Rendle, 2010): lin + the sum of <e_i, e_j> over pairs i < j."""

from torch import Tensor

from training.models.base import Backbone, Shape
from training.models.layers.basic import pair_sum


class FactorizationMachine(Backbone):
    normalised = False
    first_order = True

    def __init__(self, shape: Shape, /) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, embeddings: Tensor) -> Tensor:
        return pair_sum(embeddings.reshape(-1, self.shape.fields, self.shape.width))
