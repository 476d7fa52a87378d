"""AutoDeepFM, from AutoFIS (Liu et al., KDD 2020): AutoFM + MLP(e)."""

from typing import Literal

from torch import Tensor

from training.models.autofm import AutoFM, Search
from training.models.base import DEFAULT_HIDDEN, Rate, Shape, Widths
from training.models.layers.basic import mlp


class AutoDeepFM(AutoFM):
    normalised = True

    def __init__(
        self,
        shape: Shape,
        /,
        *,
        order: Literal[2, 3] = 2,
        interactions: list[list[str]] | None = None,
        search: Search | None = None,
        hidden: Widths = DEFAULT_HIDDEN,
        dropout: Rate = 0.1,
        batch_norm: bool = True,
    ) -> None:
        super().__init__(shape, order=order, interactions=interactions, search=search)
        self.mlp = mlp(shape.flat, hidden, dropout, batch_norm)

    def forward(self, embeddings: Tensor) -> Tensor:
        deep: Tensor = self.mlp(embeddings[..., : self.width].flatten(1))
        return super().forward(embeddings) + deep
