"""AutoFM, from AutoFIS (Liu et al., KDD 2020): learn which interactions to keep, then retrain.

    logit = lin + sum of alpha_ij * BN(<e_i, e_j>) + sum of alpha_ijk * BN(<t_i, t_j, t_k>)

t is a second set of embeddings. BN has no scale or shift, so alpha alone sets a term's size.
"""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from model_store.common.data_models import Strict
from training.models.base import Backbone, Shape
from training.models.layers.basic import Products

_FIRST_ALPHA = 0.6


class Search(Strict):
    steps: PositiveInt | None = None
    # How far above the noise of the training rows a term's gradient must stay to survive.
    strictness: PositiveFloat = 1.5
    # GRDA's threshold at the last step. Its rate follows from this, unless it is given.
    threshold: Annotated[float, Field(ge=0)] = 4.0
    rate: PositiveFloat | None = None
    mu: PositiveFloat = 0.8
    # Search with AutoDeepFM's MLP in place, as published. It can then hide a real interaction.
    with_mlp: bool = False


class WeightedProducts(nn.Sequential):
    def __init__(self, products: Products) -> None:
        alpha = nn.Linear(len(products), 1)
        nn.init.uniform_(alpha.weight, _FIRST_ALPHA - 0.001, _FIRST_ALPHA + 0.001)
        nn.init.zeros_(alpha.bias)
        norm = nn.BatchNorm1d(len(products), eps=1e-3, affine=False)
        super().__init__(products, norm, alpha, nn.Flatten(0))
        self.names = products.names

    @property
    def alpha(self) -> Tensor:
        weight: Tensor = self[2].weight  # type: ignore[assignment]
        return weight


class AutoFM(Backbone):
    normalised = False
    first_order = True

    def __init__(
        self,
        shape: Shape,
        /,
        *,
        order: Literal[2, 3] = 2,
        interactions: list[list[str]] | None = None,
        search: Search | None = None,
    ) -> None:
        super().__init__()
        self.width = shape.width
        pairs = Products(shape, 2, interactions)
        triples = Products(shape, 3, interactions if order == 3 else interactions or [])
        self.pairs: nn.Module | None = WeightedProducts(pairs) if len(pairs) else None
        self.triples: nn.Module | None = WeightedProducts(triples) if len(triples) else None
        self.extra_width = shape.width if len(triples) else 0

    def forward(self, embeddings: Tensor) -> Tensor:
        logits: Tensor = embeddings[:, 0, 0] * 0  # The selection may be empty.
        if self.pairs is not None:
            logits = logits + self.pairs(embeddings[..., : self.width])
        if self.triples is not None:
            logits = logits + self.triples(embeddings[..., self.width :])
        return logits
