"""AutoFM, from AutoFIS (Liu et al., KDD 2020): learn which interactions to keep, then retrain.

    logit = lin + sum of alpha_ij * BN(<e_i, e_j>) + sum of alpha_ijk * BN(<t_i, t_j, t_k>)

t is a second set of embeddings. BN has no scale or shift, so alpha alone sets a term's size.
"""

from typing import TYPE_CHECKING, Annotated, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from model_store.schema import Strict
from training.models.base import Backbone, Shape
from training.models.grda import GRDA
from training.models.layers import Products

if TYPE_CHECKING:
    from training.fitting import Fitter
    from training.model import Architecture, ClickModel

_FIRST_ALPHA = 0.6


class Search(Strict):
    steps: PositiveInt | None = None
    # GRDA's threshold at the last step. An alpha survives if its gradients outgrow it.
    threshold: Annotated[float, Field(ge=0)] = 2.0
    rate: PositiveFloat = 1.0
    mu: PositiveFloat = 0.8


class Weighted(nn.Sequential):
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


class Model(Backbone):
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
        self.width, self.search = shape.width, search or Search()
        self.selected = interactions is not None
        pairs = Products(shape, 2, interactions)
        triples = Products(shape, 3, interactions if self.selected or order == 3 else [])
        self.pairs: nn.Module | None = Weighted(pairs) if len(pairs) else None
        self.triples: nn.Module | None = Weighted(triples) if len(triples) else None
        self.extra_width = shape.width if len(triples) else 0

    def forward(self, embeddings: Tensor) -> Tensor:
        logits: Tensor = embeddings[:, 0, 0] * 0  # The selection may be empty.
        if self.pairs is not None:
            logits = logits + self.pairs(embeddings[..., : self.width])
        if self.triples is not None:
            logits = logits + self.triples(embeddings[..., self.width :])
        return logits

    @classmethod
    def pretrained(cls, architecture: "Architecture", fitter: "Fitter") -> "ClickModel":
        model = fitter.build(architecture)
        backbone = model.network.backbone
        assert isinstance(backbone, Model)
        terms = [term for term in (backbone.pairs, backbone.triples) if isinstance(term, Weighted)]
        if backbone.selected or not terms:
            return model
        search = backbone.search
        steps = search.steps or min(
            max(6 * fitter.steps_per_epoch, 1000), max(4000, fitter.steps_per_epoch)
        )
        alphas = [term.alpha for term in terms]
        grda = GRDA.reaching(alphas, search.threshold, steps, search.rate, search.mu)
        fitter.run(model, steps, "search", grda)
        kept = [
            term.names[place]
            for term in terms
            for place in torch.nonzero(term.alpha[0])[:, 0].tolist()
        ]
        fitter.say(
            f"The search kept {len(kept)} of {sum(len(term.names) for term in terms)} interactions."
        )
        return fitter.build(architecture.with_network(interactions=kept))
