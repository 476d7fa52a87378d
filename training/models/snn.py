"""SNN (Zhang, Du and Wang, ECIR 2016): a dense layer over the whole one-hot input.

    logit = MLP(sigmoid(the sum of the active rows + b))

The first layer is pre-trained as a sampling-based RBM or denoising autoencoder.
"""

from typing import TYPE_CHECKING, Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from training.fit.strategies.pretraining import FieldSampler, SampledLayer, tanh_layers
from training.models.base import Backbone, Depth, Rate, Shape, Widths

if TYPE_CHECKING:
    from training.fit.loop import Fitter
    from training.models.click_model import Architecture, ClickModel

_BATCH_SIZE = 128


class Model(Backbone):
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
        self.pretraining, self.negatives, self.steps = pretraining, negatives, pretraining_steps
        self.bias = nn.Parameter(torch.zeros(shape.width))
        self.mlp = tanh_layers(shape.width, hidden, dropout)

    def forward(self, embeddings: Tensor) -> Tensor:
        # Centring only moves the next layer's bias, but keeps Adam from saturating its tanh.
        logits: Tensor = self.mlp(torch.sigmoid(embeddings.sum(1) + self.bias) - 0.5)
        return logits

    @classmethod
    def pretrained(cls, architecture: "Architecture", fitter: "Fitter") -> "ClickModel":
        model = fitter.build(architecture)
        backbone = model.network.backbone
        assert isinstance(backbone, Model)
        table = model.table[:, : len(backbone.bias)].uniform_(-0.1, 0.1)
        sampler = FieldSampler(fitter.layout.row_fields.to(table.device))
        layer = SampledLayer(table, backbone.bias.data, sampler, backbone.negatives)
        active = model.heaviest_rows(fitter.train.sample(backbone.steps * _BATCH_SIZE + 1))
        for _ in range(backbone.steps):
            layer.step(active[torch.randint(len(active), (_BATCH_SIZE,))], backbone.pretraining)
        return model
