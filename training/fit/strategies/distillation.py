"""On a small log one fit is noisy. An ensemble of several kinds of model teaches the served one."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from model_store.common.compiled import Doubles
from model_store.features.schema import Schema
from model_store.scoring.scorer import sigmoid
from training.common.outcomes import Outcomes, join_outcomes
from training.data.rows import (
    Rows,
    Shards,
    before_counted,
    join_rows,
    lack_counters,
    without_counters,
)
from training.fit import distributed
from training.fit.loop import Fitter
from training.models.click_model import ClickModel
from training.models.layers.basic import Dropout

# A fold is at most a tenth. With fewer clicks than this, chance would decide where a fit stops.
_FOLD_ROWS, _FOLD_CLICKS = 4000, 300
_MIXED_PER_ROW = 4
_FEWEST_MIXED, _MOST_MIXED = 15_000, 500_000
_SWAP_RATE = 0.15
_UNCOUNTED_SHARE = 0.4
_STUDENT_EPOCHS = 2.5
# The prior standard deviation of a family's weight, about an equal share.
_WEIGHT_SPREAD = 0.15
_SMALLEST_WEIGHT = 0.08


class Teacher(Protocol):
    def logits(self, rows: Rows) -> Doubles: ...


@dataclass
class Family:
    """One kind of teacher. `members[0]` has not seen the validation rows."""

    members: list[Teacher]
    # Fits a further member, on training and validation rows.
    fit: Callable[[Shards, Rows], Teacher] | None = None
    weight: float = 0.0


def _mixed_count(rows: int, per_row: float) -> int:
    return min(max(int(per_row * rows), _FEWEST_MIXED), _MOST_MIXED)


def _blend(logits: np.ndarray, outcomes: Outcomes) -> Doubles:
    """Weights of at least zero for logits (families, rows), by coordinate descent on log loss."""
    prior = np.full(len(logits), 1 / len(logits))
    found = prior.copy()
    weights = outcomes.weights / outcomes.weights.mean()
    for _ in range(200):
        for place, own in enumerate(logits):
            predicted = sigmoid(found @ logits)
            slope = (
                own @ (weights * (predicted - outcomes.labels))
                + (found[place] - prior[place]) / _WEIGHT_SPREAD**2
            )
            curve = own**2 @ (weights * predicted * (1 - predicted)) + 1 / _WEIGHT_SPREAD**2
            found[place] = max(found[place] - np.clip(slope / curve, -0.2, 0.2), 0)
    return found if found.any() else prior


class Ensemble:
    def __init__(self, families: list[Family], valid: Rows) -> None:
        self.families = families
        self._valid = valid
        self._held = [valid]  # The rows that each round's members have not seen
        self._weigh()

    def _weigh(self) -> None:
        logits = [
            np.concatenate(
                [
                    member.logits(rows)
                    for member, rows in zip(family.members, self._held, strict=True)
                ]
            )
            for family in self.families
        ]
        weights = _blend(np.array(logits), join_outcomes([rows.outcomes for rows in self._held]))
        weights = distributed.all_gather(weights)[
            0
        ]  # So that every process keeps the same families
        kept = weights >= _SMALLEST_WEIGHT * weights.sum()
        for family, weight in zip(self.families, weights / weights[kept].sum(), strict=True):
            family.weight = weight
        self.families = [family for family, keep in zip(self.families, kept, strict=True) if keep]

    def add_rounds(self, rows: Rows, rounds: int, seed: int) -> None:
        """In each round, every family is fitted on all the rows but one fold."""
        # Dealt in order of label, so that each fold gets its share of rare clicks.
        shuffled = np.random.default_rng(seed).permutation(rows.size)
        dealt = shuffled[np.argsort(-rows.labels[shuffled], kind="stable")]
        folds = min(rows.size // _FOLD_ROWS, min(rows.outcomes.class_rows) // _FOLD_CLICKS)
        for fold in range(rounds):
            held = dealt[fold :: max(folds, 10)]
            rest = np.setdiff1d(dealt, held)
            if all(rows.take(part).outcomes.has_both_classes for part in (held, rest)):
                self._held.append(rows.take(held))
                train = Shards.of(rows.take(rest))
                for family in self.families:
                    assert family.fit
                    family.members.append(family.fit(train, self._held[-1]))
        self._weigh()

    def before_rounds(self) -> "Ensemble":
        """With only the members that have not seen the validation rows."""
        first = copy.copy(self)
        first.families = [replace(family, members=family.members[:1]) for family in self.families]
        return first

    def logits(self, rows: Rows) -> Doubles:
        """Later members have seen more rows, and in a log with times the latest ones."""
        total = np.zeros(rows.size)
        for family in self.families:
            members = family.members[1:] or family.members
            total += family.weight * np.mean([member.logits(rows) for member in members], axis=0)
        return total


def _mixed(rows: Rows, fitter: Fitter, per_row: float) -> Rows:
    """Rows with some fields from another row, on which the teachers show more of what they know."""
    random = np.random.default_rng(fitter.seed)
    schema = fitter.layout.schema
    own, other = (
        rows.take(random.integers(rows.size, size=_mixed_count(rows.size, per_row)))
        for _ in range(2)
    )
    swapped = random.random((own.size, len(schema.fields))) < _SWAP_RATE
    swapped = np.repeat(swapped, np.diff(schema.first_slots), axis=1)
    return own._replace(
        ids=np.where(swapped, other.ids, own.ids),
        slot_weights=np.where(swapped, other.slot_weights, own.slot_weights),
    )


@dataclass
class ByFeed:
    """One teacher for the rows that have their counters, and one that has never seen any."""

    counted: Teacher
    uncounted: Teacher
    schema: Schema

    def logits(self, rows: Rows) -> Doubles:
        logits = np.zeros(rows.size)
        is_stopped = lack_counters(rows, self.schema)
        if is_stopped.any():
            logits[is_stopped] = self.uncounted.logits(
                before_counted(rows.take(is_stopped), self.schema)
            )
        if not is_stopped.all():
            logits[~is_stopped] = self.counted.logits(rows.take(~is_stopped))
        return logits


def distil(
    ensemble: Teacher,
    student: ClickModel,
    rows: Rows,
    fitter: Fitter,
    mixed_per_row: float = _MIXED_PER_ROW,
    epochs: float = _STUDENT_EPOCHS,
) -> None:
    """Fit the student, which may already be trained, to the ensemble's scores."""
    mixed = _mixed(rows, fitter, mixed_per_row)
    # The teachers also show how to score unseen and missing values.
    mixed = fitter.with_values_hidden(mixed)
    if (schema := fitter.layout.schema).live:
        mixed = without_counters(mixed, schema, slice(int(_UNCOUNTED_SHARE * mixed.size)))
    rows = join_rows([rows, mixed])
    rows = rows._replace(labels=sigmoid(ensemble.logits(rows)).astype(np.float32))
    # The targets have no noise, so the student needs next to no regularisation.
    light = fitter.varied(network_penalty=1e-5, embedding_penalty=1e-5, forgetting=0, averaging=1.0)
    light = light.varied(batch_size=max(fitter.batch_size // 2, 256))
    for module in student.modules():
        if isinstance(module, Dropout):
            module.threshold = 0
    replace(light, train=Shards.of(rows), uncounted_share=0).fit(student, "distilling", epochs)
