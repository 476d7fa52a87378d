"""Which rows an outcome learns from. Its labels come later than the clicks', so it has its own."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from model_store.features.outcomes import Outcome
from model_store.recipe import Recipe
from training.common.keys import are_among
from training.common.outcomes import Outcomes
from training.data.division import Retrain, validate_on_both_classes
from training.data.prepare import Prepared, encode_log
from training.data.rows import Rows, Shards
from training.history.split import RESERVED, SKIPPED, TRAIN, VALID, split_rows

# A tenth of fewer new positives than this is too few to validate a warm start.
_FEWEST_POSITIVES = 100


def with_labels(rows: Rows, found: Outcomes) -> Rows:
    """Less those that weigh nothing."""
    labels, weights = found.labels.astype(np.float32), found.weights.astype(np.float32)
    return rows._replace(labels=labels, sample_weights=weights).take(weights > 0)


class OutcomeRows:
    """They count as they would had no unclicked rows been dropped."""

    def __init__(
        self, outcome: Outcome, data: Prepared, recipe: Recipe, retrain: Retrain | None
    ) -> None:
        self.outcome = outcome
        self._data = data
        self._recipe = recipe
        self._own = len(data.intake.outcomes.labels)  # The replayed rows follow those.
        self._found = data.division.outcomes.before_sampling(recipe.negative_rate)
        new = data.division.new[: self._own] & ~np.isnan(data.intake.outcomes.also[outcome.name])
        if retrain and outcome.name in retrain.vetted:
            new |= retrain.vetted[outcome.name].rows
        self.new = np.pad(new, (0, len(self._found.labels) - self._own))
        self.sides = self._earlier_sides()
        # Otherwise validation draws on earlier rows too, which the parent's tower has learned.
        self.validates_on_new = not (self.sides == TRAIN).any() or (
            min(self._for_tower(self._found.take(self.new)).class_rows) >= _FEWEST_POSITIVES
        )
        if new.any():
            self.sides[self.new] = self._new_sides(new, is_retrain=retrain is not None)
        if data.own_validation:
            self._choose_validation()

    def _for_tower(self, found: Outcomes) -> Outcomes:
        return found.of(self.outcome.name, given_click=self.outcome.after_click)

    def _earlier_sides(self) -> np.ndarray:
        division = self._data.division
        is_used = (division.sides != SKIPPED) & (self._found.of(self.outcome.name).weights > 0)
        is_used &= ~are_among(division.ids, division.ids[self.new])
        return np.where(is_used, TRAIN, SKIPPED).astype(np.uint8)

    def _new_sides(self, new: np.ndarray, is_retrain: bool) -> np.ndarray:
        data = self._data
        if (self.new == data.division.new).all():
            return np.asarray(data.division.sides[self.new])
        times = None if data.intake.times is None else data.intake.times[new]
        return split_rows(
            data.intake.hashed.hashes[new],
            times,
            reserve=self._recipe.reserve,
            validate=data.own_validation,
            is_retrain=is_retrain,
        ).sides

    def _choose_validation(self) -> None:
        ids = self._data.division.ids
        if not self.validates_on_new:
            is_free = np.isin(self.sides, (TRAIN, VALID))
            self.sides[is_free] = np.where(ids[is_free] % 10 == 0, VALID, TRAIN)
        validate_on_both_classes(self.sides, self._for_tower(self._found), ids)

    @property
    def are_enough(self) -> bool:
        """Whether the training and the validation rows each have both classes."""
        data = self._data
        valid = (
            self._found.take(self.sides == VALID)
            if data.own_validation
            else self._from_files["valid"][1]
        )
        parts = self._found.take(self.sides == TRAIN), valid
        return all(self._for_tower(part).has_both_classes for part in parts)

    @property
    def reserved(self) -> np.ndarray:
        """A mask of the log's own rows."""
        return np.asarray(self.sides[: self._own] == RESERVED)

    @property
    def seen_until(self) -> float | None:
        span = self._data.intake.time_range(self.new[: self._own] & ~self.reserved)
        return span[1] if span else None

    @property
    def _from_files(self) -> dict[str, tuple[Rows, Outcomes]]:
        names = ["test"] if self._data.own_validation else ["valid", "test"]
        return {
            name: (rows, found.before_sampling(self._recipe.negative_rate))
            for name, (rows, found) in self._data.held.items()
            if name in names
        }

    def _encode(
        self, labels: Outcomes, sides: np.ndarray, folder: Path
    ) -> tuple[Shards, dict[str, tuple[Rows, Outcomes]]]:
        data = self._data
        new = self.new & (sides != SKIPPED)
        division = replace(data.division, outcomes=self._found, sides=sides, new=new)
        return encode_log(data.intake.log, data.encoder, division, labels, folder)

    def encode(self, folder: Path) -> tuple[Shards, dict[str, tuple[Rows, Outcomes]]]:
        """The training rows; and the held ones, with all that happened to them."""
        train, held = self._encode(self._found.of(self.outcome.name), self.sides, folder)
        return train, held | self._from_files

    def encode_clicked(self, folder: Path) -> Shards:
        """The training rows that had a click."""
        labels = self._found.of(self.outcome.name, given_click=True)
        sides = np.where((self.sides == TRAIN) & (labels.weights > 0), TRAIN, SKIPPED)
        return self._encode(labels, sides, folder)[0]
