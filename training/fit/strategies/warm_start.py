"""Training on from an earlier version's weights, on a new log and the replayed rows."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_store.bundle import file_names
from model_store.bundle.reader import Bundle
from model_store.features.index import find_rows
from model_store.features.schema import Schema
from model_store.scoring.scorer import sigmoid
from training.common.metrics import logit
from training.data.prepare import Prepared
from training.data.rows import Rows, Shards, join_rows
from training.fit.loop import Fitter
from training.fit.strategies.adaptation import (
    Fitted,
    candidate_fitters,
    fit_quick_teachers,
    is_small,
    is_taught,
    teacher_without_counters,
)
from training.fit.strategies.distillation import ByFeed, Ensemble, Family, Teacher, distil
from training.fit.strategies.trees import Trees
from training.models.click_model import ClickModel, load_model
from training.models.outcome_model import take_towers

# How far a row is shrunk if all that it was learned from is learned again.
_SHRINKAGE = 0.5
# Teachers fitted from nothing can stand alone if they get this share of the lineage's rows.
_SHARE_FOR_TEACHERS = 0.7
# The student starts as the parent, so it needs fewer lessons than at a first training.
_MIXED_PER_ROW = 1
_STUDENT_EPOCHS = 1.5
# In the last pass, the other rows that go with each validation row
_COMPANY = 3
_CENTRING_ROWS = 20_000


class Carried(NamedTuple):
    model: ClickModel
    # For each row of the table: itself or, if the parent did not know its value, the unseen row.
    as_parent_saw: np.ndarray


def _own_rows(table: Tensor, before: Schema, schema: Schema) -> Iterator[Tensor]:
    for old, field, first_row in zip(before.fields, schema.fields, before.first_rows, strict=False):
        rows, shares = map(torch.as_tensor, field.rows_from(old))
        below = first_row + rows
        yield table[below].lerp(table[below + (shares > 0)], shares[:, None].float())


def carry_over(parent: Bundle, data: Prepared) -> Carried:
    """The parent's model on the new vocabulary and knots. A new value starts as the unseen row,
    which is how it was scored until now."""
    model = load_model(parent)
    index = np.asarray(np.load(parent.path / file_names.INDEX, mmap_mode="r"))
    owners, keys = data.vocabulary["field"].to_numpy(), data.vocabulary["key"].to_numpy()
    found = np.zeros(len(keys), np.int64)
    for field in np.unique(owners):
        places = np.flatnonzero(owners == field)
        found[places] = find_rows(index, keys[places][None], field)[0]
    sources = np.where(found, found, np.array(parent.schema.first_rows)[owners] + 1)
    own = _own_rows(model.table, parent.schema, data.schema)
    model.table = torch.cat([*own, model.table[torch.as_tensor(sources)]])

    first_rows = np.array(data.schema.first_rows)
    as_parent_saw = np.arange(len(model.table), dtype=np.int32)
    new = np.flatnonzero(found == 0)
    as_parent_saw[first_rows[-1] + new] = first_rows[owners[new]] + 1
    return Carried(model, as_parent_saw)


def _recentre(model: ClickModel, rows: Rows) -> None:
    """Move the bias to these rows' click rate, or the fit would spread the gap over every row."""
    outcomes = rows.outcomes
    predicted = float(np.average(sigmoid(model.logits(rows)), weights=outcomes.weights))
    model.network.bias.data += logit(outcomes.click_rate) - logit(predicted)


def _loosen(model: ClickModel, fitter: Fitter) -> None:
    """Shrink and perturb (Ash and Adams, 2020) the rows that this fit will learn again.

    Otherwise a row overfits a little more with each retrain, and one that the penalty has driven to
    zero stays there, since it gives its partners no gradient.
    """
    counts = fitter.layout.counts
    uses = torch.zeros_like(counts)
    for rows in fitter.train.pools(np.random.default_rng(0)):
        uses += torch.as_tensor(np.bincount(rows.ids.ravel(), minlength=len(counts)))
    overall = min(fitter.train.size / fitter.lineage_rows, 1)
    relearned = torch.where(counts.isfinite(), uses / counts, overall * uses.sign()).clamp(max=1)
    relearned = relearned[:, None].to(model.table)
    noise = fitter.build(model.architecture).table
    model.table.mul_(1 - _SHRINKAGE * relearned).add_(noise * relearned)


def _continued(parent: ClickModel, fitter: Fitter) -> ClickModel:
    model = copy.deepcopy(parent)
    _loosen(model, fitter)
    _recentre(model, fitter.train.sample(_CENTRING_ROWS))
    fitter.fit(model, model.architecture.title)
    return model


def _teach(parent: ClickModel, fitter: Fitter, cold: Fitter, level: str) -> ClickModel:
    """The parent joins a few quick teachers. It carries what the earlier ensembles knew."""
    fitter, cold = (replace(each, uncounted_share=0) for each in (fitter, cold))
    _recentre(parent, fitter.train.sample(_CENTRING_ROWS))
    networks = fit_quick_teachers(cold, level, is_small(parent.architecture, cold))
    teachers: list[Teacher] = [found.model for found in networks]
    teachers += [Trees(fitter), parent]
    if fitter.train.size < _SHARE_FOR_TEACHERS * fitter.lineage_rows:
        teachers.append(_continued(parent, fitter))
    ensemble: Teacher = Ensemble([Family([teacher]) for teacher in teachers], fitter.valid)
    if (schema := fitter.layout.schema).live:
        ensemble = ByFeed(ensemble, teacher_without_counters(cold, False), schema)
    student = copy.deepcopy(parent)
    distil(ensemble, student, join_rows(fitter.train), fitter, _MIXED_PER_ROW, _STUDENT_EPOCHS)
    return student


def _learn_validation_rows(model: ClickModel, fitter: Fitter) -> ClickModel:
    """Among others, since one pass over so few rows alone would pull the model towards them."""
    rows = join_rows([fitter.valid, fitter.train.sample(_COMPANY * fitter.valid.size)])
    rate = (fitter.settings.learning_rate or 0) / 3
    gentle = fitter.varied(batch_size=fitter.batch_size, learning_rate=rate)
    model = copy.deepcopy(model)
    replace(gentle, train=Shards.of(rows)).fit(model, "with the validation rows", 1)
    return model


def fit_onward(parent: Bundle, data: Prepared, fitter: Fitter) -> Fitted:
    carried, as_parent_saw = carry_over(parent, data)
    take_towers(carried.to(fitter.device))  # They are fitted later, on the new click model.
    architecture = carried.architecture
    is_new = torch.as_tensor(as_parent_saw != np.arange(len(as_parent_saw)))
    cold = replace(
        fitter,
        layout=replace(fitter.layout, is_new=is_new),
        lineage_rows=data.division.lineage.rows,
    )
    candidates = candidate_fitters(
        architecture, replace(cold, warm=True), is_small(architecture, cold)
    )
    level = parent.details.penalty_level
    level = level if level in candidates else next(iter(candidates))
    warm = candidates[level]
    if is_taught(architecture, cold):
        model = validated = _teach(carried, warm, cold, level)
    else:
        model = validated = _continued(carried, warm)
        if warm.settings.adapt and data.own_validation:
            model = _learn_validation_rows(validated, warm)
    like_next_log = data.recent and data.recent._replace(ids=as_parent_saw[data.recent.ids])
    return Fitted(model, validated, level, like_next_log=like_next_log)
