"""Fitting without tuning: validation rows choose the regularisation."""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

from model_store.bundle.details import Architecture
from model_store.recipe import Recipe
from training.data.rows import Rows, Shards, before_counted, join_rows
from training.fit.loop import FitProgress, Fitter
from training.fit.strategies.autofis import search_interactions
from training.fit.strategies.distillation import ByFeed, Ensemble, Family, Teacher, distil
from training.fit.strategies.pretraining import pretrain_fnn, pretrain_snn
from training.fit.strategies.trees import Trees
from training.models.architecture import architecture_for
from training.models.backbones import BACKBONES
from training.models.click_model import ClickModel

# Work is counted in rows visited times the network's input width, never in seconds, so that a
# seed gives the same model on a busy machine. A core does about 7 million a second.
_WORK_FOR_TEACHERS = 1e8
_MAX_ROUNDS = 4
_LARGEST_SEARCHED_EPOCH = 4e7
_LARGEST_TAUGHT_EPOCH = 1.6e8
_SEARCHED = ("learning_rate", "embedding_penalty", "network_penalty", "forgetting")
_LARGEST_REFITTED_ROWS = 500_000
# Trees make much more of counters than a network does alone, so larger logs are taught too.
_TAUGHT_ROWS_WITH_COUNTERS = 400_000
# Below either, the right penalties matter too much to be guessed.
_SEARCHED_ROWS_WHEN_QUICK, _SEARCHED_CLICKS_WHEN_QUICK = 50_000, 5000
# The models that search or pre-train before the main fit.
_FIRST_STAGES = {
    "autofm": search_interactions,
    "autodeepfm": search_interactions,
    "fnn": pretrain_fnn,
    "snn": pretrain_snn,
}


@dataclass
class Fitted:
    model: ClickModel
    # The model itself or, if that has learned from the validation rows, its twin that has not.
    validated: ClickModel
    # Which of the candidate penalties were used
    level: str
    # What a distilled model's teachers were before they saw the validation rows.
    teachers: Teacher | None = None
    # In a warm start, the log's own rows with the values that were new in it as unseen ones.
    like_next_log: Rows | None = None

    @property
    def stand_in(self) -> Teacher:
        """What is most like the model, of those that have not learned the validation rows."""
        return self.teachers or self.validated


class Found(NamedTuple):
    model: ClickModel
    fitter: Fitter
    history: FitProgress
    level: str


def _inputs(architecture: Architecture, fitter: Fitter) -> int:
    return len(fitter.layout.schema.fields) * min(architecture.width, 32)


def is_small(architecture: Architecture, fitter: Fitter) -> bool:
    return (
        max(fitter.train.size, fitter.lineage_rows) * _inputs(architecture, fitter)
        <= _LARGEST_SEARCHED_EPOCH
    )


def candidate_fitters(architecture: Architecture, fitter: Fitter, small: bool) -> dict[str, Fitter]:
    """Fitters with every unset setting filled in, the likeliest first."""
    rows = max(fitter.train.size, fitter.lineage_rows)
    if not BACKBONES[architecture.model].normalised:
        levels = {"strong": (1e-2, 20 / rows, 1e-5, 5.0), "light": (1e-2, 2 / rows, 1e-5, 1.0)}
    elif small:
        levels = {"strong": (3e-3, 1e-3, 3e-3, 20.0), "light": (3e-3, 5e-3, 3e-5, 3.0)}
    else:
        levels = {"scaled": (3e-3, min(300 / rows, 3e-3), min(200 / rows, 1e-3), 10.0)}
    given = fitter.settings.model_dump(exclude_none=True)
    order = list(levels) if rows < 100_000 else list(reversed(levels))
    filled = {
        level: fitter.varied(**dict(zip(_SEARCHED, levels[level], strict=True)) | given)
        for level in order
    }
    if not (small and fitter.settings.adapt) or given.keys() >= set(_SEARCHED):
        return {order[0]: filled[order[0]]}
    return filled


def _start(architecture: Architecture, fitter: Fitter) -> ClickModel:
    if first_stage := _FIRST_STAGES.get(architecture.model):
        return first_stage(architecture, fitter)
    return fitter.build(architecture)


def fit_once(architecture: Architecture, fitter: Fitter) -> ClickModel:
    fitter = next(
        iter(candidate_fitters(architecture, fitter, is_small(architecture, fitter)).values())
    )
    model = _start(architecture, fitter)
    fitter.fit(model, architecture.title)
    return model


def _refit(best: Found) -> ClickModel:
    """Learn from the validation rows too, which in a log with times are the latest."""
    model, fitter = best.model, best.fitter
    epochs = best.history.best_epoch
    same_steps = fitter.varied(batch_size=fitter.batch_size)
    if epochs <= 1 or fitter.train.size > _LARGEST_REFITTED_ROWS:
        rate = (fitter.settings.learning_rate or 0) / 3
        model = copy.deepcopy(model)
        epochs = 1
        again = replace(
            same_steps.varied(learning_rate=rate), train=Shards.of(fitter.valid), warm=True
        )
    else:
        again = replace(same_steps, train=fitter.train + Shards.of(fitter.valid))
        model = _start(model.architecture, fitter)
    again.fit(model, "with the validation rows", epochs)
    return model


def _search(
    architecture: Architecture, fitter: Fitter, small: bool = True, only: str | None = None
) -> Found:
    """The best of the candidate settings."""
    candidates = candidate_fitters(architecture, fitter, small)
    tried = []
    for level in [only] if only in candidates else candidates:
        model = _start(architecture, candidates[level])
        architecture = model.architecture  # With what its own search has selected
        title = (
            f"{architecture.title}, {level} penalties"
            if len(candidates) > 1
            else architecture.title
        )
        tried.append(Found(model, candidates[level], candidates[level].fit(model, title), level))
    return min(tried, key=lambda found: found.history.best_score)


def family_of(found: Found) -> Family:
    def fit(train: Shards, valid: Rows) -> ClickModel:
        fitter = replace(found.fitter, train=train, valid=valid, histories=[])
        model = _start(found.model.architecture, fitter)
        fitter.fit(model, f"teacher {model.architecture.title}")
        return model

    return Family([found.model], fit)


def fit_quick_teachers(
    fitter: Fitter, level: str | None = None, small: bool = True
) -> tuple[Found, Found]:
    """A wide IPNN, with the penalties of `level` if that is given, and a logistic regression."""
    fields = len(fitter.layout.schema.fields)
    plain = fitter.varied(**dict.fromkeys(_SEARCHED))
    wide = Recipe(model="ipnn", width=min(max(320 // fields, 4), 32), network={"dropout": 0.2})
    products = _search(architecture_for(wide, fields), plain, small, only=level)
    return products, _search(architecture_for(Recipe(model="lr"), fields), plain, small)


def _family_of_trees(fitter: Fitter) -> Family:
    return Family(
        [Trees(fitter)], lambda train, valid: Trees(replace(fitter, train=train, valid=valid))
    )


def _quick_ensemble(fitter: Fitter, learns_validation: bool) -> Ensemble:
    rows, sample = fitter.train.size, fitter.train.sample()
    clicks = min(sample.outcomes.class_rows) * rows / sample.size
    is_scarce = rows < _SEARCHED_ROWS_WHEN_QUICK or clicks < _SEARCHED_CLICKS_WHEN_QUICK
    networks = fit_quick_teachers(fitter, small=is_scarce)
    ensemble = Ensemble([*map(family_of, networks), _family_of_trees(fitter)], fitter.valid)
    if learns_validation:
        ensemble.add_rounds(join_rows([*fitter.train, fitter.valid]), 1, fitter.seed)
    return ensemble


def teacher_without_counters(fitter: Fitter, learns_validation: bool) -> Ensemble:
    """A model that learns from counters stops too early to learn what stands in for them."""
    schema = fitter.layout.schema
    fewer = schema.model_copy(
        update={"fields": schema.fields[: -len(schema.counted_fields)], "live": None}
    )
    train, valid = (
        before_counted(rows, schema) for rows in (join_rows(fitter.train), fitter.valid)
    )
    layout = replace(fitter.layout, schema=fewer)
    plain = replace(fitter, layout=layout, train=Shards.of(train), valid=valid, histories=[])
    return _quick_ensemble(plain, learns_validation)


def quick_teacher(fitter: Fitter, own_validation: bool) -> tuple[Teacher, Teacher]:
    """And what is most like it, of those that have not learned the validation rows."""
    if not (schema := fitter.layout.schema).live:
        ensemble = _quick_ensemble(fitter, own_validation)
        return ensemble, ensemble.before_rounds()
    fitter = replace(fitter, uncounted_share=0)
    # The counters carry what the latest rows say, and those rows judge better than a fold.
    counted = _quick_ensemble(fitter, learns_validation=False)
    return ByFeed(counted, teacher_without_counters(fitter, own_validation), schema), counted


def _taught_quickly(architecture: Architecture, fitter: Fitter, own_validation: bool) -> Fitted:
    teacher, stand_in = quick_teacher(fitter, own_validation)
    fitter = replace(fitter, uncounted_share=0)
    candidates = candidate_fitters(architecture, fitter, is_small(architecture, fitter))
    level, served = next(iter(candidates.items()))
    student = _start(architecture, served)
    rows = join_rows([*fitter.train, fitter.valid] if own_validation else fitter.train)

    distil(teacher, student, rows, served, mixed_per_row=2, epochs=2)
    return Fitted(student, student, level, stand_in if own_validation else None)


def _taught(architecture: Architecture, fitter: Fitter, own_validation: bool) -> Fitted:
    products, linear = fit_quick_teachers(fitter)
    # The quicker network has shown how much regularisation this log needs.
    served = _search(architecture, fitter, only=products.level)

    work = served.history.step * served.fitter.batch_size * _inputs(architecture, fitter)
    rounds = min(int(_WORK_FOR_TEACHERS / work), _MAX_ROUNDS)
    networks = [products, linear, served] if rounds else [products, linear]
    families = [*map(family_of, networks), _family_of_trees(fitter)]
    ensemble = Ensemble(families, fitter.valid)
    rows = join_rows([*fitter.train, fitter.valid] if own_validation else fitter.train)
    ensemble.add_rounds(rows, max(rounds, 1), fitter.seed)
    student = copy.deepcopy(served.model)
    distil(ensemble, student, rows, served.fitter)
    if own_validation:
        return Fitted(student, served.model, served.level, ensemble.before_rounds())
    return Fitted(student, student, served.level)


def is_taught(architecture: Architecture, fitter: Fitter) -> bool:
    is_deep = BACKBONES[architecture.model].normalised
    rows = max(fitter.train.size, fitter.lineage_rows)
    has_counters = bool(fitter.layout.schema.live) and rows <= _TAUGHT_ROWS_WITH_COUNTERS
    is_modest = rows * _inputs(architecture, fitter) <= _LARGEST_TAUGHT_EPOCH
    return fitter.settings.adapt and is_deep and (has_counters or is_modest)


def fit_adaptively(architecture: Architecture, fitter: Fitter, own_validation: bool) -> Fitted:
    """With `own_validation`, the validation rows came out of the log and are learned from last."""
    if is_taught(architecture, fitter):
        is_thorough = is_small(architecture, fitter) and not fitter.layout.schema.live
        return (_taught if is_thorough else _taught_quickly)(architecture, fitter, own_validation)
    best = _search(architecture, fitter, is_small(architecture, fitter))
    learns_validation = fitter.settings.adapt and own_validation
    return Fitted(_refit(best) if learns_validation else best.model, best.model, best.level)
