"""What happened to some rows: their labels, their sample weights and their groups."""

from typing import NamedTuple

import numpy as np

from model_store.common.compiled import Doubles


class Outcomes(NamedTuple):
    labels: Doubles  # The share of a row's impressions that were clicked.
    weights: Doubles  # Sample weights
    groups: np.ndarray | None = None

    @property
    def has_both_classes(self) -> bool:
        return bool(self.labels @ self.weights and (1 - self.labels) @ self.weights)

    @property
    def class_rows(self) -> tuple[int, int]:
        """How many rows have a click, and how many an impression without one."""
        counted = self.labels[self.weights > 0]
        return int((counted > 0).sum()), int((counted < 1).sum())

    @property
    def click_rate(self) -> float:
        return float(self.labels @ self.weights / self.weights.sum())

    def take(self, rows: np.ndarray | slice) -> "Outcomes":
        groups = None if self.groups is None else self.groups[rows]
        return Outcomes(self.labels[rows], self.weights[rows], groups)

    def before_sampling(self, negative_rate: float) -> "Outcomes":
        """The rows as they would count had no negatives been dropped."""
        weights = self.weights * (self.labels + (1 - self.labels) / negative_rate)
        clicks = self.weights * self.labels
        labels = np.divide(clicks, weights, out=self.labels.copy(), where=weights > 0)
        return Outcomes(labels, weights, self.groups)


def join_outcomes(pieces: list[Outcomes]) -> Outcomes:
    labels, weights, groups = zip(*pieces, strict=True)
    joined = None if groups[0] is None else np.concatenate(groups)
    return Outcomes(np.concatenate(labels), np.concatenate(weights), joined)
