"""FNN (Zhang, Du and Wang, ECIR 2016): tanh layers on a factorization machine's parameters.

    logit = MLP([w_0; e_1; w_1; ...; e_F; w_F])

An FM is trained first, then each hidden layer as an RBM, then everything on the labels.
"""

from typing import TYPE_CHECKING

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from training.fit.strategies.pretraining import pretrain_dense, tanh_layers
from training.models.base import Backbone, Rate, Shape, Widths

if TYPE_CHECKING:
    from training.fit.loop import Fitter
    from training.models.click_model import Architecture, ClickModel

_RBM_ROWS = 50_000


class Model(Backbone):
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

    @classmethod
    def pretrained(cls, architecture: "Architecture", fitter: "Fitter") -> "ClickModel":
        plain = {"model": "fm", "refine": "none", "first_order": True, "network": {}, "frnet": {}}
        machine = fitter.build(architecture.model_copy(update=plain))
        fitter.fit(machine, "FM")
        model = fitter.build(architecture)
        backbone = model.network.backbone
        assert isinstance(backbone, Model)
        with torch.no_grad():
            model.table[:, : machine.table.shape[1]] = machine.table
            backbone.intercept.copy_(machine.network.bias)
            inputs = backbone.inputs(machine.embed_rows(fitter.train.sample(_RBM_ROWS)))
            for layer in list(backbone.mlp)[:-2]:
                if isinstance(layer, nn.Linear) and backbone.rbm_steps:
                    pretrain_dense(layer, inputs, backbone.rbm_steps)
                    inputs = layer(inputs).tanh()
        return model
