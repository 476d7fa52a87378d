"""IPNN (Qu et al., ICDM 2016): MLP([e; <e_i, e_j> for every pair, or for the chosen ones])."""

import torch
from torch import Tensor, nn

from training.models.base import DEFAULT_HIDDEN, Backbone, Rate, Shape, Widths
from training.models.layers.basic import Products, mlp


class IPNN(Backbone):
    def __init__(
        self,
        shape: Shape,
        /,
        *,
        hidden: Widths = DEFAULT_HIDDEN,
        dropout: Rate = 0.1,
        batch_norm: bool = True,
        interactions: list[list[str]] | None = None,
    ) -> None:
        super().__init__()
        orders = Products(shape, 2, interactions), Products(shape, 3, interactions or [])
        self.products = nn.ModuleList(products for products in orders if len(products))
        self.mlp = mlp(shape.flat + sum(map(len, orders)), hidden, dropout, batch_norm)

    def forward(self, embeddings: Tensor) -> Tensor:
        inputs = [embeddings.flatten(1), *(products(embeddings) for products in self.products)]
        logits: Tensor = self.mlp(torch.cat(inputs, 1))
        return logits
