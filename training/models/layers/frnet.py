"""FRNet (Wang et al., SIGIR 2022): refines each embedding in the light of the others.

IEU(E) = SelfAttention(E) * CIE(flatten(E))
S = sigmoid(IEU_W(E)), summed over d first at vector level
E_r = E * S + IEU_G(E) * (1 - S)
"""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from training.models.base import Count, Depth, Rate, Shape
from training.models.layers.basic import Dropout
from training.models.layers.folding import linear_from

_SAFE_SCORE = 60.0  # float32 overflows at exp(88).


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

    def weights(self) -> list[Tensor]:
        queries, query_biases, outputs, output_biases = zip(
            *(unit.merged() for unit in self.units), strict=True
        )
        return [
            torch.cat(queries),
            torch.cat(query_biases),
            torch.block_diag(*outputs),
            torch.cat(output_biases),
        ]

    def forward(self, embeddings: Tensor) -> list[Tensor]:
        to_queries, query_bias, to_outputs, output_bias = self.weights()
        queries = nn.functional.linear(embeddings, to_queries, query_bias)
        mixed = _mix(queries, embeddings, lambda scores: scores.softmax(-1))
        outputs = zip(to_outputs.chunk(2), output_bias.chunk(2), strict=True)
        return [nn.functional.linear(mixed, *output).view_as(embeddings) for output in outputs]


def _mix(queries: Tensor, keys: Tensor, weigh: Callable[[Tensor], Tensor]) -> Tensor:
    """Two queries for each key (B, F, width); keys are the values too. Gives (B * F, 2 * width)."""
    fields, width = int(keys.shape[1]), int(keys.shape[2])
    scores = queries.reshape(-1, 2 * fields, width) @ keys.transpose(1, 2)  # (B, 2F, F)
    return (weigh(scores) @ keys).reshape(-1, 2 * width)


class FoldedFRNet(nn.Module):
    """The same function without broadcasts over a short axis, which ONNX Runtime does slowly.

    Each embedding gets a last entry of 1, so its width is e = d + 1. That entry carries the biases,
    and it makes the weighted sum of the values return the softmax's denominator as well. So where
    no score can overflow, a plain exp does for the softmax, at a quarter of its cost.
    """

    def __init__(self, trained: "FRNet", largest_norm: float) -> None:
        super().__init__()
        fields, width = self.shape = trained.shape.fields, trained.shape.width
        identity = torch.eye(width + 1, dtype=torch.float64)  # (e, e)
        pad_with_zero = identity[:, :width]  # (e, d)
        last_entry = identity[width]  # (e,)
        copy_to_each_field = identity[:width, :width].repeat(fields, 1)  # (F * d, d)
        self.extend = linear_from(pad_with_zero, last_entry)
        self.numerators, self.denominators = nn.ModuleList(), nn.ModuleList()
        self.contexts = nn.ModuleList()
        queries = []
        largest_score = 0.0
        for place, unit in enumerate(trained.attention.units):
            to_queries, query_bias, to_outputs, output_bias = unit.merged()  # (d, d) and (d,)
            # A query's last entry is 0, so the keys' last entry adds nothing to a score.
            queries.append(pad_with_zero @ torch.column_stack([to_queries, query_bias]))  # (e, e)
            # The two units' weighted sums lie side by side; each reads only its own half.
            own_half = torch.eye(2, dtype=torch.float64)[place][None]  # (1, 2)
            project = torch.column_stack([to_outputs, output_bias])  # (d, e)
            self.numerators.append(linear_from(torch.kron(own_half, project)))  # (d, 2e)
            total_weight = last_entry.repeat(width, 1)  # (d, e)
            self.denominators.append(linear_from(torch.kron(own_half, total_weight)))  # (d, 2e)
            self.contexts.append(unit.context.append(linear_from(copy_to_each_field)))
            longest_query = (
                torch.linalg.matrix_norm(to_queries, 2) * largest_norm + query_bias.norm()
            )
            score_bound = float((longest_query * largest_norm).nan_to_num(math.inf))
            largest_score = max(largest_score, score_bound)
        self.queries = linear_from(torch.cat(queries))  # (2e, e)
        self.bounded = largest_score < _SAFE_SCORE
        sum_into_each_entry = identity.new_ones(width, width)  # (d, d)
        self.level = linear_from(sum_into_each_entry) if trained.vector_level else nn.Identity()

    def forward(self, embeddings: Tensor) -> Tensor:
        fields, width = self.shape
        rows = embeddings.reshape(-1, width)  # (B * F, d)
        flat = embeddings.reshape(-1, fields * width)  # (B, F * d)
        extended = self.extend(rows)  # (B * F, e)
        queries = self.queries(extended)  # (B * F, 2e)
        keys = extended.reshape(-1, fields, width + 1)  # (B, F, e)
        weigh = torch.exp if self.bounded else lambda scores: scores.softmax(-1)
        mixed = _mix(queries, keys, weigh)  # (B * F, 2e)
        units = zip(self.numerators, self.denominators, self.contexts, strict=True)
        complement, selection = (
            numerator(mixed) / denominator(mixed) * context(flat).reshape(-1, width)  # (B * F, d)
            for numerator, denominator, context in units
        )
        gate = self.level(selection).sigmoid()  # (B * F, d)
        return _blend(rows, complement, gate).reshape(-1, fields, width)  # (B, F, d)


def _blend(embeddings: Tensor, complement: Tensor, gate: Tensor) -> Tensor:
    return complement + gate * (embeddings - complement)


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
        self.shape = shape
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
        if self.vector_level:
            weights = weights.sum(2, keepdim=True)
        return complement, weights.sigmoid()

    def forward(self, embeddings: Tensor) -> Tensor:
        return _blend(embeddings, *self.extract(embeddings))

    def folded(self, largest_norm: float) -> nn.Module:
        return FoldedFRNet(self, largest_norm)
