"""AutoFM, from AutoFIS (Liu et al., KDD 2020): learn which interactions to keep, then retrain.

    logit = lin + sum of alpha_ij * BN(<e_i, e_j>) + sum of alpha_ijk * BN(<t_i, t_j, t_k>)

t is a second set of embeddings. BN has no scale or shift, so alpha alone sets a term's size.
"""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from model_store.features.schema import Strict
from training.fit.grda import GRDA
from training.models.base import Backbone, Shape
from training.models.layers.basic import Products

if TYPE_CHECKING:
    from training.fit.loop import Fitter
    from training.models.click_model import Architecture, ClickModel

_FIRST_ALPHA = 0.6
_SEARCH_STEPS = 3000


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
        self.width = shape.width
        pairs = Products(shape, 2, interactions)
        triples = Products(shape, 3, interactions if order == 3 else interactions or [])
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
        search = Search.model_validate(architecture.network.get("search") or {})
        if architecture.network.get("interactions") is not None:
            return fitter.build(architecture)
        rows, searching, searcher = fitter.train.size, architecture, fitter
        if not search.with_mlp:
            network = {"order": architecture.network.get("order", 2)}
            searching = architecture.model_copy(update={"model": "autofm", "network": network})
            searcher = fitter.varied(
                learning_rate=1e-2, embedding_penalty=2 / rows, network_penalty=0
            )
        model = searcher.build(searching)
        terms = [module for module in model.modules() if isinstance(module, Weighted)]
        per_epoch, labels = fitter.steps_per_epoch, fitter.train.sample().labels
        steps = search.steps or max(_SEARCH_STEPS, per_epoch)
        # The threshold's growth in a step, over the rate, acts as an L1 penalty on alpha.
        penalty = search.strictness * 2 * float(labels.std()) / rows**0.5
        rate = search.rate or (search.threshold or 1) / (penalty * steps)
        alphas = [term.alpha for term in terms]
        searcher.run(
            model, steps, "search", GRDA.reaching(alphas, search.threshold, steps, rate, search.mu)
        )
        found = [
            (names, alpha)
            for term in terms
            for names, alpha in zip(term.names, term.alpha[0].tolist(), strict=True)
        ]
        kept = [names for names, alpha in found if alpha]
        fitter.say(f"The search kept {len(kept)} of {len(found)} interactions.")
        return fitter.build(architecture.with_network(interactions=kept))
