"""Logistic regression: the sum of one weight for each value."""

from torch import Tensor

from training.models.base import Backbone, Shape


class LogisticRegression(Backbone):
    """Its weights are embeddings of width 1."""

    normalised = False
    refinable = False
    default_width = 1

    def __init__(self, shape: Shape, /) -> None:
        super().__init__()

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings.sum((1, 2))
