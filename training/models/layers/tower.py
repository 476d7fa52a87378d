"""A further outcome's logit, from the click model's embeddings and a few columns of its own.

    logit = b + a * c + sum of w_i + sum of <u_i, u_j> over pairs + MLP([e; u; c])

e are the shared embeddings, c the click's logit, and u and w the tower's own columns.
"""

import torch
from torch import Tensor, nn

from training.models.layers.basic import mlp, pair_sum

OWN_WIDTH = 4 + 1


class Tower(nn.Module):
    def __init__(self, fields: int, shared_width: int) -> None:
        super().__init__()
        inputs = fields * (shared_width + OWN_WIDTH) + 1
        hidden = 128 if inputs > 256 else 64
        # The shared embeddings have whatever scale their own network's batch norm left them.
        self.deep = nn.Sequential(nn.BatchNorm1d(inputs), mlp(inputs, (hidden, 32), 0.1, True))
        self.on_click = nn.Parameter(torch.zeros(()))
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, shared: Tensor, own: Tensor, clicks: Tensor) -> Tensor:
        """(B, F, d), (B, F, OWN_WIDTH) and (B,) to (B,)."""
        deep: Tensor = self.deep(torch.cat([shared.flatten(1), own.flatten(1), clicks[:, None]], 1))
        vectors, weights = own.split([OWN_WIDTH - 1, 1], 2)
        shallow: Tensor = pair_sum(vectors) + weights.flatten(1).sum(1) + self.on_click * clicks
        return deep.float() + shallow + self.bias
