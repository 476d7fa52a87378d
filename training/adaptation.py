"""Fitting without tuning: validation rows choose the regularisation."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from model_store.recipe import FitSettings, Recipe
from training.data.rows import Shards
from training.distillation import MAX_TEACHERS, distil, fit_teachers, student_passes
from training.fitting import Fitter
from training.model import Architecture, ClickModel, backbone_of, check_architecture

# Work is counted in rows visited times the network's input width, never in seconds, so that a
# seed gives the same model on a busy machine. A core does about 7 million a second.
_WORK_FOR_ENSEMBLES = 3.2e8
_LARGEST_SEARCHED_EPOCH = 6e7
_LARGEST_REFITTED_ROWS = 500_000


@dataclass
class Fitted:
    model: ClickModel
    settings: FitSettings
    # The model itself or, if that has learned from the validation rows, its twin that has not.
    validated: ClickModel


def architecture_for(recipe: Recipe, fields: int) -> Architecture:
    assert recipe.model != "auto"
    backbone = backbone_of(recipe.model or "edcn")
    architecture = Architecture(
        model=recipe.model or "edcn",
        refine=recipe.refine or ("none" if recipe.model else "frnet"),
        # EDCN's cost grows with the square of fields * width.
        width=recipe.width or backbone.default_width or min(max(200 // fields * 2, 4), 16),
        first_order=(backbone.first_order or not recipe.model)
        if recipe.first_order is None
        else recipe.first_order,
        network=recipe.network,
        frnet=recipe.frnet,
    )
    check_architecture(architecture)
    return architecture


def _inputs(architecture: Architecture, fitter: Fitter) -> int:
    return len(fitter.layout.schema.fields) * min(architecture.width, 32)


def _candidates(architecture: Architecture, fitter: Fitter) -> dict[str, Fitter]:
    """Fitters with every unset setting filled in, the likeliest first."""
    rows = fitter.train.size
    searched = rows * _inputs(architecture, fitter) <= _LARGEST_SEARCHED_EPOCH
    # (learning rate, embedding penalty, network penalty, forgetting)
    if not backbone_of(architecture.model).normalised:
        levels = {"strong": (1e-2, 20 / rows, 1e-5, 5.0), "light": (1e-2, 2 / rows, 1e-5, 1.0)}
    elif searched:
        levels = {"strong": (3e-3, 1e-3, 3e-3, 20.0), "light": (3e-3, 5e-3, 3e-5, 3.0)}
    else:
        levels = {"scaled": (3e-3, min(300 / rows, 3e-3), min(200 / rows, 1e-3), 10.0)}
    names = ("learning_rate", "embedding_penalty", "network_penalty", "forgetting")
    given = fitter.settings.model_dump(exclude_none=True)
    order = list(levels)[:: 1 if rows < 100_000 else -1]
    filled = {
        level: fitter.varied(**dict(zip(names, levels[level], strict=True)) | given)
        for level in order
    }
    if not (searched and fitter.settings.adapt) or given.keys() >= set(names):
        return {order[0]: filled[order[0]]}
    return filled


def _start(architecture: Architecture, fitter: Fitter) -> ClickModel:
    return backbone_of(architecture.model).pretrained(architecture, fitter)


def fit_once(architecture: Architecture, fitter: Fitter) -> ClickModel:
    fitter = next(iter(_candidates(architecture, fitter).values()))
    model = _start(architecture, fitter)
    fitter.fit(model, architecture.title)
    return model


def _refit(
    start: Callable[[Fitter], ClickModel], model: ClickModel, epochs: float, fitter: Fitter
) -> ClickModel:
    """Learn from the validation rows too, which in a log with times are the latest."""
    same_steps = fitter.varied(batch_size=fitter.batch_size)
    if epochs <= 1 or fitter.train.size > _LARGEST_REFITTED_ROWS:
        rate = (fitter.settings.learning_rate or 0) / 3
        model, epochs = copy.deepcopy(model), 1
        again = replace(same_steps.varied(learning_rate=rate), train=Shards.of(fitter.valid))
    else:
        again = replace(same_steps, train=fitter.train + Shards.of(fitter.valid))
        model = start(fitter)
    again.fit(model, "with the validation rows", epochs)
    return model


def fit_then_refit(
    start: Callable[[Fitter], ClickModel], fitter: Fitter, own_validation: bool
) -> Fitted:
    model = start(fitter)
    history = fitter.fit(model, "warm start")
    refit = own_validation and fitter.settings.adapt
    return Fitted(
        _refit(start, model, history.best_epoch, fitter) if refit else model, fitter.settings, model
    )


def fit_adaptively(architecture: Architecture, fitter: Fitter, own_validation: bool) -> Fitted:
    """With `own_validation`, the validation rows came out of the log and are learned from last."""
    candidates, tried = _candidates(architecture, fitter), []
    for level, each in candidates.items():
        model = _start(architecture, each)
        architecture = model.architecture  # With what its search has selected
        title = f"{level} regularisation" if len(candidates) > 1 else architecture.title
        tried.append((each.fit(model, title), model, each))
    history, model, fitter = min(tried, key=lambda found: found[0].best_score)
    if not fitter.settings.adapt:
        return Fitted(model, fitter.settings, model)

    everything = (
        replace(fitter, train=fitter.train + Shards.of(fitter.valid)) if own_validation else fitter
    )
    inputs = _inputs(architecture, fitter)
    spent = sum(found.step * each.batch_size for found, _, each in tried) + student_passes(
        everything.train.size
    )
    teachers = int((_WORK_FOR_ENSEMBLES / inputs - spent) / (history.step * fitter.batch_size))
    if teachers >= 2 and backbone_of(architecture.model).normalised:
        start = partial(_start, architecture)
        ensemble = [model, *fit_teachers(start, everything, min(teachers, MAX_TEACHERS))]
        student = distil(ensemble, start, everything)
        return Fitted(student, fitter.settings, model if own_validation else student)
    if own_validation:
        return Fitted(
            _refit(partial(_start, architecture), model, history.best_epoch, fitter),
            fitter.settings,
            model,
        )
    return Fitted(model, fitter.settings, model)
