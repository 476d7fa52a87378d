"""Several models on one log within a time budget: accuracy against scoring cost and size."""

import time
from dataclasses import replace
from timeit import repeat
from typing import Any, get_args

import numpy as np

from model_store.common.errors import UserError
from model_store.recipe import ModelName, Recipe
from model_store.scoring.runtime import load_graph
from model_store.scoring.scorer import sigmoid
from training.common import metrics
from training.export.graph import export_graph
from training.fit.loop import Fitter
from training.fit.strategies.adaptation import architecture_for, fit_once

_DEFAULT = "edcn+frnet"
# A model this close to the best log loss is picked instead if it costs at most half as much.
_NEGLIGIBLE_LOSS = 0.001


def with_model(recipe: Recipe, name: str) -> Recipe:
    model, _, refine = name.partition("+")
    return recipe.updated({"model": model, "refine": refine or "none"})


def _trial(recipe: Recipe, fitter: Fitter) -> dict[str, Any]:
    model = fit_once(architecture_for(recipe, len(fitter.layout.schema.fields)), fitter)
    cut_short, valid = time.monotonic() > fitter.deadline, fitter.valid.outcomes
    probabilities = sigmoid(model.logits(fitter.valid))
    graph = export_graph(
        model.cpu().network, model.largest_norm(fitter.layout.schema)
    ).SerializeToString()
    run, batch = (
        load_graph(graph, threads=1),
        model.embed_rows(fitter.valid.take(np.arange(100) % fitter.valid.size)).numpy(),
    )
    return {
        "model": model.architecture.title,
        "auc": metrics.auc(probabilities, valid),
        "auc_interval": metrics.auc_interval(probabilities, valid),
        "logloss": metrics.log_loss(probabilities, valid),
        "logloss_interval": metrics.ratio_interval(
            metrics.losses(probabilities, valid.labels) * valid.weights, valid.weights
        ),
        "microseconds_per_record": min(repeat(lambda: run(batch), number=1, repeat=20))
        * 1e6
        / len(batch),
        "megabytes": (len(graph) + model.table.nbytes) / 2**20,
        "cut_short": cut_short,
    }


def _mark(trials: list[dict[str, Any]]) -> None:
    """A best trade-off is a model that no other beats in both log loss and cost."""
    cheapest, best = np.inf, trials[0]
    pick = best
    for trial in trials:
        cost = trial["microseconds_per_record"]
        trial["best_trade_off"], cheapest = bool(cost < cheapest), min(cost, cheapest)
        if (
            trial["logloss"] <= best["logloss"] * (1 + _NEGLIGIBLE_LOSS)
            and 2 * cost <= pick["microseconds_per_record"]
        ):
            pick = trial
    for trial in trials:
        trial["pick"] = trial is pick


def compare_models(recipe: Recipe, fitter: Fitter, names: list[str] | None) -> list[dict[str, Any]]:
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
    trials: list[dict[str, Any]] = []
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
    trials.sort(key=lambda trial: trial["logloss"])
    _mark(trials)
    return trials
