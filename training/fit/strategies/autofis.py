"""AutoFIS's search stage, which chooses the interactions that the main fit then learns."""

from model_store.bundle.details import Architecture
from training.fit.grda import GRDA
from training.fit.loop import Fitter
from training.models.autofm import Search, WeightedProducts
from training.models.click_model import ClickModel

_SEARCH_STEPS = 3000


def search_interactions(architecture: Architecture, fitter: Fitter) -> ClickModel:
    """A fresh model with only the interactions that survive GRDA."""
    if architecture.interactions is not None:
        return fitter.build(architecture)
    search = Search.model_validate(architecture.network.get("search") or {})
    rows = fitter.train.size
    if search.with_mlp:
        searcher = fitter
        model = searcher.build(architecture)
    else:
        searcher = fitter.varied(learning_rate=1e-2, embedding_penalty=2 / rows, network_penalty=0)
        network = {"order": architecture.network.get("order", 2)}
        model = searcher.build(
            architecture.model_copy(update={"model": "autofm", "network": network})
        )
    terms = [module for module in model.modules() if isinstance(module, WeightedProducts)]
    steps = search.steps or max(_SEARCH_STEPS, fitter.steps_per_epoch)
    # The threshold's growth in a step, over the rate, acts as an L1 penalty on alpha.
    penalty = search.strictness * 2 * float(fitter.train.sample().labels.std()) / rows**0.5
    rate = search.rate or (search.threshold or 1) / (penalty * steps)
    grda = GRDA.reaching([term.alpha for term in terms], search.threshold, steps, rate, search.mu)
    searcher.run(model, steps, "search", grda)
    found = [
        (names, alpha)
        for term in terms
        for names, alpha in zip(term.names, term.alpha[0].tolist(), strict=True)
    ]
    kept = [names for names, alpha in found if alpha]
    fitter.say(f"The search kept {len(kept)} of {len(found)} interactions.")
    return fitter.build(architecture.with_network(interactions=kept))
