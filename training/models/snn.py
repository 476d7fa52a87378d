"""SNN (Zhang, Du and Wang, ECIR 2016): a dense layer over the whole one-hot input.

    logit = MLP(sigmoid(the sum of the active rows + b))

The first layer is pre-trained as a sampling-based RBM or denoising autoencoder.
"""

from typing import Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from training.models.base import Backbone, Depth, Rate, Shape, Widths
from training.models.layers.basic import tanh_layers


class SNN(Backbone):
    normalised = False
    refinable = False
    default_width = 200

    def __init__(
        self,
        shape: Shape,
        /,
        *,
        hidden: Widths = (300, 100),
        dropout: Rate = 0.01,
        pretraining: Literal["rbm", "dae"] = "rbm",
        negatives: Depth = 2,
        pretraining_steps: NonNegativeInt = 500,
    ) -> None:
        super().__init__()
        self.pretraining = pretraining
        self.negatives = negatives
        self.pretraining_steps = pretraining_steps
        self.bias = nn.Parameter(torch.zeros(shape.width))
        self.mlp = tanh_layers(shape.width, hidden, dropout)

    def forward(self, embeddings: Tensor) -> Tensor:
        # Centring only moves the next layer's bias, but keeps Adam from saturating its tanh.
        logits: Tensor = self.mlp(torch.sigmoid(embeddings.sum(1) + self.bias) - 0.5)
        return logits
