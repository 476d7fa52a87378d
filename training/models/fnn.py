"""FNN (Zhang, Du and Wang, ECIR 2016): tanh layers on a factorization machine's parameters.

    logit = MLP([w_0; e_1; w_1; ...; e_F; w_F])

An FM is trained first, then each hidden layer as an RBM, then everything on the labels.
"""

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from training.models.base import Backbone, Rate, Shape, Widths
from training.models.layers.basic import tanh_layers


class FNN(Backbone):
    normalised = False
    extra_width = 1

    def __init__(
        self,
        shape: Shape,
        /,
        *,
        hidden: Widths = (300, 100),
        dropout: Rate = 0.2,
        rbm_steps: NonNegativeInt = 600,
    ) -> None:
        super().__init__()
        self.rbm_steps = rbm_steps
        self.intercept = nn.Parameter(torch.zeros(1))
        self.mlp = tanh_layers(1 + shape.flat + shape.fields, hidden, dropout)

    def inputs(self, embeddings: Tensor) -> Tensor:
        flat = embeddings.flatten(1)
        return torch.cat([flat[:, :1] * 0 + self.intercept, flat], 1)

    def forward(self, embeddings: Tensor) -> Tensor:
        logits: Tensor = self.mlp(self.inputs(embeddings))
        return logits
