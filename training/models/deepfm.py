"""DeepFM (Guo et al., IJCAI 2017): FM + MLP(e), on one set of embeddings."""

from torch import Tensor

from training.models.base import DEFAULT_HIDDEN, Backbone, Rate, Shape, Widths
from training.models.fm import FactorizationMachine
from training.models.layers.basic import mlp
from training.models.layers.parallel import SideBySide, Temperature


class DeepFM(Backbone):
    first_order = True

    def __init__(
        self,
        shape: Shape,
        /,
        *,
        hidden: Widths = DEFAULT_HIDDEN,
        dropout: Rate = 0.1,
        batch_norm: bool = True,
        regulation: bool = False,
        temperature: Temperature = 1.0,
    ) -> None:
        super().__init__()
        deep = mlp(shape.flat, hidden, dropout, batch_norm)
        self.branches = SideBySide(
            shape, FactorizationMachine(shape), deep, temperature if regulation else None
        )

    def forward(self, embeddings: Tensor) -> Tensor:
        logits: Tensor = self.branches(embeddings.flatten(1))
        return logits
