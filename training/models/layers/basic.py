"""Layers that several models share."""

from collections.abc import Iterable, Sequence
from itertools import combinations, pairwise

import torch
from torch import Tensor, nn

from model_store.common.errors import UserError
from model_store.common.names import fold_name
from training.models.base import Shape


class Dropout(nn.Module):
    """Dropout from a random byte for each unit.

    PyTorch's draws a float for each, which on a CPU makes training EDCN + FRNet on Frappe take
    23.6 s from file to model against 19.3 s (four epochs, two Zen 3 cores).
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.threshold = min(round(rate * 256), 255)

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.threshold):
            return values
        words = torch.empty(values.numel() // 8 + 1, dtype=torch.int64, device=values.device)
        draws = words.random_(-(2**63), None).view(torch.uint8)[: values.numel()]
        kept = (draws >= self.threshold).view(torch.uint8).to(values.dtype)
        return values * kept.mul_(256 / (256 - self.threshold)).view(values.shape)


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def hidden_layers(inputs: int, widths: Sequence[int], dropout: float, norm: bool) -> nn.Sequential:
    layers = nn.Sequential()
    for before, after in pairwise([inputs, *widths]):
        layers.append(linear(before, after))
        if norm:
            layers.append(nn.BatchNorm1d(after))
        layers.extend([nn.ReLU(), Dropout(dropout)])
    return layers


def mlp(inputs: int, widths: Sequence[int], dropout: float, norm: bool) -> nn.Sequential:
    """(B, inputs) to (B,)."""
    return hidden_layers(inputs, widths, dropout, norm).extend(
        [linear(widths[-1], 1), nn.Flatten(0)]
    )


def pair_sum(embeddings: Tensor) -> Tensor:
    """The sum of <e_i, e_j> over pairs i < j, in time linear in F."""
    return (embeddings.sum(1).square() - embeddings.square().sum(1)).sum(1) / 2


class Products(nn.Module):
    """The inner products of chosen pairs or triples of fields: (B, F, d) to (B, chosen)."""

    members: Tensor

    def __init__(self, shape: Shape, order: int, chosen: Sequence[Sequence[str]] | None) -> None:
        super().__init__()
        places = {fold_name(name): place for place, name in enumerate(shape.names)}
        if chosen is None:
            groups = list(combinations(range(shape.fields), order))
        else:
            for group in chosen:
                if len(group) not in (2, 3) or not places.keys() >= set(map(fold_name, group)):
                    raise UserError(f"The interaction {list(group)} is not of two or three fields.")
            named = (group for group in chosen if len(group) == order)
            groups = [tuple(places[fold_name(name)] for name in group) for group in named]
        self.names = [[shape.names[place] for place in group] for group in groups]
        self.fields = shape.fields
        members = torch.tensor(groups, dtype=torch.int64).reshape(-1, order).T
        self.register_buffer("members", members.contiguous(), persistent=False)

    def __len__(self) -> int:
        return len(self.names)

    def forward(self, embeddings: Tensor) -> Tensor:
        if len(self.names[0]) == 2 and len(self) > 2 * self.fields:
            # For this many pairs, one matrix product is cheaper than gathering them.
            products = (embeddings @ embeddings.transpose(1, 2)).flatten(1)
            return products.index_select(1, self.members[0] * self.fields + self.members[1])
        product = embeddings.index_select(1, self.members[0])
        for place in range(1, len(self.names[0])):
            product = product * embeddings.index_select(1, self.members[place])
        return product.sum(2)


class Attention(nn.Module):
    """Multi-head self-attention over fields, without an output projection."""

    mask: Tensor | None

    def __init__(
        self,
        shape: Shape,
        heads: int,
        *,
        scaled: bool,
        dropout: float = 0.0,
        project_values: bool = True,
        masked: bool = False,
    ) -> None:
        super().__init__()
        if shape.width % heads:
            raise UserError(f"The width {shape.width} does not divide into {heads} heads.")
        self.split = (-1, shape.fields, heads, shape.width // heads)
        self.scale = (shape.width / heads) ** -0.5 if scaled else 1.0
        self.query, self.key = linear(shape.width, shape.width), linear(shape.width, shape.width)
        self.value = linear(shape.width, shape.width) if project_values else nn.Identity()
        self.dropout = Dropout(dropout)
        mask = torch.full((shape.fields, shape.fields), -1e9).tril(-1) if masked else None
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, fields: Tensor) -> Tensor:
        queries = (self.query(fields) * self.scale).reshape(self.split).transpose(1, 2)
        scores = queries @ self.key(fields).reshape(self.split).permute(0, 2, 3, 1)
        weights = self.dropout((scores if self.mask is None else scores + self.mask).softmax(-1))
        mixed: Tensor = weights @ self.value(fields).reshape(self.split).transpose(1, 2)
        return mixed.transpose(1, 2).flatten(2)


def tanh_layers(inputs: int, widths: Iterable[int], dropout: float) -> nn.Sequential:
    """(B, inputs) to (B,), with output weights that start at zero."""
    sizes = [inputs, *widths]
    layers = nn.Sequential()
    for before, after in pairwise(sizes):
        layers.extend([linear(before, after), nn.Tanh(), Dropout(dropout)])
    output = linear(sizes[-1], 1)
    nn.init.zeros_(output.weight)
    return layers.extend([output, nn.Flatten(0)])
