"""FRNet (Wang et al., SIGIR 2022): refines each embedding in the light of the others.

IEU(E) = SelfAttention(E) * CIE(flatten(E))
S = sigmoid(IEU_W(E)), summed over d first at vector level
E_r = E * S + IEU_G(E) * (1 - S)
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from training.models.base import Count, Depth, Rate, Shape
from training.models.layers import Dropout


class Unit(nn.Module):
    """An information extraction unit: (B, F, d) to (B, F, d)."""

    def __init__(
        self, shape: Shape, attention: int, hidden: int, layers: int, dropout: float
    ) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(shape.width, attention) for _ in range(3))
        self.project = nn.Linear(attention, shape.width)
        self.context = nn.Sequential()
        for before, after in pairwise([shape.flat] + [hidden] * layers):
            layer = nn.Linear(before, after)
            nn.init.xavier_uniform_(layer.weight)
            self.context.extend([layer, nn.BatchNorm1d(after), nn.PReLU(), Dropout(dropout)])
        self.context.extend([nn.Linear(hidden, shape.width), nn.PReLU()])

    def merged(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Weights and biases for Wq.Wk and Wp.Wv, which leave E itself as keys and values.

        The key's bias adds the same to all of a query's scores, so the softmax drops it.
        """
        return (
            self.key.weight.T @ self.query.weight,
            self.key.weight.T @ self.query.bias,
            self.project.weight @ self.value.weight,
            self.project.weight @ self.value.bias + self.project.bias,
        )


class JointAttention(nn.Module):
    """Both units' attention as one: (B, F, d) to two of (B, F, d)."""

    def __init__(self, complement: Unit, selector: Unit) -> None:
        super().__init__()
        self.units = complement, selector  # A tuple, so that they stay FRNet's own modules.

    def weights(self) -> Sequence[Tensor]:
        queries, query_biases, outputs, output_biases = zip(
            *(unit.merged() for unit in self.units), strict=True
        )
        return (
            torch.cat(queries),
            torch.cat(query_biases),
            torch.block_diag(*outputs),
            torch.cat(output_biases),
        )

    def forward(self, embeddings: Tensor) -> Sequence[Tensor]:
        to_queries, query_bias, to_outputs, output_bias = self.weights()
        fields, width = int(embeddings.shape[1]), int(embeddings.shape[2])
        queries = nn.functional.linear(embeddings.reshape(-1, width), to_queries, query_bias)
        scores = queries.reshape(-1, 2 * fields, width) @ embeddings.transpose(1, 2)
        mixed = (scores.softmax(-1) @ embeddings).reshape(-1, 2 * width)
        outputs = zip(to_outputs.split(width), output_bias.split(width), strict=True)
        return [
            nn.functional.linear(mixed, *output).reshape(-1, fields, width) for output in outputs
        ]

    def folded(self) -> nn.Module:
        return FoldedAttention(self)


class FoldedAttention(JointAttention):
    def __init__(self, trained: JointAttention) -> None:
        super().__init__(*trained.units)
        self.fixed = nn.ParameterList(trained.weights())

    def weights(self) -> Sequence[Tensor]:
        return list(self.fixed)


class FRNet(nn.Module):
    def __init__(
        self,
        shape: Shape,
        vector_level: bool,
        /,
        *,
        attention: Count | None = None,
        hidden: Count = 128,
        layers: Depth = 1,
        dropout: Rate = 0.5,
        neutral_start: bool = True,
    ) -> None:
        super().__init__()
        self.vector_level = vector_level
        self.complement, self.selector = (
            Unit(shape, attention or shape.width, hidden, layers, dropout) for _ in range(2)
        )
        self.attention = JointAttention(self.complement, self.selector)
        if neutral_start:
            # As published, E_g starts as noise far larger than E, which takes many epochs to fade.
            for unit in (self.complement, self.selector):
                for weight in (*unit.project.parameters(), unit.value.bias):
                    nn.init.zeros_(weight)

    def extract(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The complementary embeddings E_g and the gate S."""
        attended = self.attention(embeddings)
        complement, weights = (
            vectors * unit.context(embeddings.flatten(1))[:, None]
            for vectors, unit in zip(attended, (self.complement, self.selector), strict=True)
        )
        return complement, (
            weights.sum(2, keepdim=True) if self.vector_level else weights
        ).sigmoid()

    def forward(self, embeddings: Tensor) -> Tensor:
        complement, gate = self.extract(embeddings)
        return complement + gate * (embeddings - complement)
