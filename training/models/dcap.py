"""DCAP (Chen et al., CIKM 2021): attention, products with the embeddings, and pooling.

    Z = MultiHeadAttention(X), T_ij = product(z_i, e_j) for i < j: (B, P, d)
    y = T summed over d, X' = adaptive average pooling of T over pairs, to (B, F, d)
    logit = MLP([e; y of every layer])

T is never built for the inner and outer products: y is a part of Z E^T, and X' a sum of a few
shifted products.
"""

from typing import Literal

import torch
from torch import Tensor, nn

from model_store.common.errors import UserError
from training.models.base import DEFAULT_HIDDEN, Backbone, Count, Depth, Rate, Shape, Widths
from training.models.layers.basic import Attention, linear, mlp

Product = Literal["inner", "outer", "kernel"]


def pooling_matrix(pairs: int, fields: int) -> Tensor:
    """(F, P). ONNX has no adaptive pooling whose windows differ in size."""
    matrix = torch.zeros(fields, pairs)
    for row in range(fields):
        start, stop = row * pairs // fields, -(-(row + 1) * pairs // fields)
        matrix[row, start:stop] = 1 / (stop - start)
    return matrix


class PairLayer(nn.Module):
    """From Z and E to y (B, P) and, if `pooled`, X' (B, F, d)."""

    left: Tensor
    right: Tensor
    pooling: Tensor
    run_fields: Tensor
    run_sums: Tensor
    run_rows: Tensor

    def __init__(self, shape: Shape, product: Product, pooled: bool) -> None:
        super().__init__()
        self.product = product
        self.pooled = pooled
        self.fields = shape.fields
        left, right = torch.triu_indices(shape.fields, shape.fields, 1)
        pooling = pooling_matrix(len(left), shape.fields)
        # A run is the pairs of one window that share their z_i: z_i * (a sum of e_j).
        rows, pairs = pooling.nonzero().T
        runs, run_of = torch.unique(rows * shape.fields + left[pairs], return_inverse=True)
        run_sums = torch.zeros(len(runs), shape.fields)
        run_sums[run_of, right[pairs]] = pooling[rows, pairs]
        run_rows = nn.functional.one_hot(runs // shape.fields, shape.fields).T.float()
        constants = {"left": left, "right": right, "pooling": pooling, "run_sums": run_sums}
        for name, value in (
            constants | {"run_fields": runs % shape.fields, "run_rows": run_rows}
        ).items():
            self.register_buffer(name, value, persistent=False)
        if product == "kernel":
            bound = (6 / (len(left) * shape.width + shape.width**2)) ** 0.5
            kernels = torch.empty(len(left), shape.width, shape.width).uniform_(-bound, bound)
            self.kernels = nn.Parameter(kernels)

    def forward(self, attended: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        if self.product == "kernel":
            mapped = attended.transpose(0, 1).index_select(0, self.left) @ self.kernels.transpose(
                1, 2
            )
            products = mapped.transpose(0, 1) * embeddings.index_select(1, self.right)
            return products.sum(2), self.pooling @ products if self.pooled else attended
        others = embeddings
        if self.product == "outer":
            attended, others = attended.sum(2, keepdim=True), embeddings.sum(2, keepdim=True)
        every_pair = (attended @ others.transpose(1, 2)).flatten(1)
        sums = every_pair.index_select(1, self.left * self.fields + self.right)
        if not self.pooled:
            return sums, attended
        runs = attended.index_select(1, self.run_fields) * (self.run_sums @ embeddings)
        return sums, self.run_rows @ runs


class DCAP(Backbone):
    def __init__(
        self,
        shape: Shape,
        /,
        *,
        layers: Depth = 2,
        heads: Count = 1,
        product: Product = "inner",
        project_values: bool = True,
        masked: bool = False,
        attention_dropout: Rate = 0.0,
        hidden: Widths = DEFAULT_HIDDEN,
        dropout: Rate = 0.1,
        batch_norm: bool = True,
    ) -> None:
        super().__init__()
        if shape.fields < 2:
            raise UserError("dcap needs at least two fields.")
        self.attentions = nn.ModuleList(
            nn.Sequential(
                Attention(
                    shape,
                    heads,
                    scaled=True,
                    dropout=attention_dropout,
                    project_values=project_values,
                    masked=masked,
                ),
                linear(shape.width, shape.width),
            )
            for _ in range(layers)
        )
        self.pairings = nn.ModuleList(
            PairLayer(shape, product, pooled=layer < layers - 1) for layer in range(layers)
        )
        pairs = shape.fields * (shape.fields - 1) // 2
        self.mlp = mlp(shape.flat + layers * pairs, hidden, dropout, batch_norm)

    def forward(self, embeddings: Tensor) -> Tensor:
        current = embeddings
        inputs = [embeddings.flatten(1)]
        for attend, pair in zip(self.attentions, self.pairings, strict=True):
            sums, current = pair(attend(current), embeddings)
            inputs.append(sums)
        logits: Tensor = self.mlp(torch.cat(inputs, 1))
        return logits
