"""Several models on one log within a time budget: accuracy against scoring cost and size."""

import time
from dataclasses import dataclass, replace
from timeit import repeat
from typing import get_args

import numpy as np

from model_store.common.errors import UserError
from model_store.recipe import ModelName, Recipe
from model_store.scoring.runtime import load_graph
from model_store.scoring.scorer import sigmoid
from training.common import metrics
from training.export.graph import export_graph
from training.fit.loop import Fitter
from training.fit.strategies.adaptation import fit_once
from training.models.architecture import architecture_for

_DEFAULT = "edcn+frnet"
# A model this close to the best log loss is picked instead if it costs at most half as much.
_NEGLIGIBLE_LOSS = 0.001


@dataclass
class Trial:
    model: str
    auc: float | None
    auc_interval: tuple[float, float] | None
    logloss: float
    logloss_interval: tuple[float, float]
    microseconds_per_record: float
    megabytes: float
    cut_short: bool
    # No other model beats it in both log loss and cost.
    best_trade_off: bool = False
    pick: bool = False


def with_model(recipe: Recipe, name: str) -> Recipe:
    model, _, refine = name.partition("+")
    return recipe.updated({"model": model, "refine": refine or "none"})


def _trial(recipe: Recipe, fitter: Fitter) -> Trial:
    schema = fitter.layout.schema
    valid = fitter.valid
    model = fit_once(architecture_for(recipe, len(schema.fields)), fitter)
    cut_short = time.monotonic() > fitter.deadline
    probabilities = sigmoid(model.logits(valid))
    outcomes = valid.outcomes
    losses = metrics.losses(probabilities, outcomes.labels) * outcomes.weights
    graph = export_graph(model.cpu().network, model.largest_norm(schema)).SerializeToString()
    run = load_graph(graph, threads=1)
    batch = model.embed_rows(valid.take(np.arange(100) % valid.size)).numpy()
    seconds = min(repeat(lambda: run(batch), number=1, repeat=20))
    return Trial(
        model=model.architecture.title,
        auc=metrics.auc(probabilities, outcomes),
        auc_interval=metrics.auc_interval(probabilities, outcomes),
        logloss=metrics.log_loss(probabilities, outcomes),
        logloss_interval=metrics.ratio_interval(losses, outcomes.weights),
        microseconds_per_record=seconds * 1e6 / len(batch),
        megabytes=(len(graph) + model.table.nbytes) / 2**20,
        cut_short=cut_short,
    )


def _mark(trials: list[Trial]) -> None:
    """`trials` has the best log loss first."""
    cheapest = np.inf
    best = pick = trials[0]
    for trial in trials:
        cost = trial.microseconds_per_record
        trial.best_trade_off = cost < cheapest
        cheapest = min(cost, cheapest)
        as_good = trial.logloss <= best.logloss * (1 + _NEGLIGIBLE_LOSS)
        if as_good and 2 * cost <= pick.microseconds_per_record:
            pick = trial
    pick.pick = True


def compare_models(recipe: Recipe, fitter: Fitter, names: list[str] | None) -> list[Trial]:
    """Best log loss first. Each model gets one fit, and a share of the time that is left."""
    if names is None:
        first = ["lr", "fm", "ipnn", "deepfm", _DEFAULT, "dcnv2"]
        names = first + [name for name in get_args(ModelName) if name not in first]
        if len(fitter.layout.schema.fields) < 2:
            names.remove("dcap")
    recipes = [with_model(recipe, name) for name in names]
    for each in recipes:
        architecture_for(each, len(fitter.layout.schema.fields))
    end = time.monotonic() + recipe.budget
    trials: list[Trial] = []
    for place, each in enumerate(recipes):
        left = end - time.monotonic()
        if left <= 0 and trials:
            fitter.say(f"The budget is spent; not tried: {', '.join(names[place:])}.")
            break
        deadline = time.monotonic() + left / min(len(recipes) - place, 6)
        try:
            trials.append(
                _trial(each, replace(fitter, deadline=deadline, histories=[], checkpoints=None))
            )
        except UserError as error:
            if len(recipes) == 1 or (place == len(recipes) - 1 and not trials):
                raise
            fitter.say(f"{names[place]} is left out: {error}")
    trials.sort(key=lambda trial: trial.logloss)
    _mark(trials)
    return trials
