"""What happened to some rows: their labels, their sample weights and their groups."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import Doubles


class Outcomes(NamedTuple):
    labels: Doubles  # The share of a row's impressions that were clicked.
    weights: Doubles  # Sample weights
    groups: np.ndarray | None = None
    # The labels of each further outcome. NaN where one is not known, or not yet.
    also: Mapping[str, Doubles] = {}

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
        also = {name: labels[rows] for name, labels in self.also.items()}
        return Outcomes(self.labels[rows], self.weights[rows], groups, also)

    def of(self, name: str, *, given_click: bool = False) -> "Outcomes":
        """A further outcome's, of all impressions or of the clicks. Unknown rows weigh 0."""
        labels = np.nan_to_num(self.also[name])
        weights = np.where(np.isnan(self.also[name]), 0, self.weights)
        if given_click:
            labels = np.minimum(labels / np.where(self.labels > 0, self.labels, np.inf), 1)
            weights = weights * self.labels
        return Outcomes(labels, weights, self.groups)

    def before_sampling(self, negative_rate: float) -> "Outcomes":
        """The rows as they would count had no negatives been dropped."""
        weights = self.weights * (self.labels + (1 - self.labels) / negative_rate)
        clicks = self.weights * self.labels
        labels = np.divide(clicks, weights, out=self.labels.copy(), where=weights > 0)
        return self._replace(labels=labels, weights=weights)


def join_outcomes(pieces: list[Outcomes]) -> Outcomes:
    labels, weights, groups, also = zip(*pieces, strict=True)
    joined = None if groups[0] is None else np.concatenate(groups)
    further = {name: np.concatenate([each[name] for each in also]) for name in also[0]}
    return Outcomes(np.concatenate(labels), np.concatenate(weights), joined, further)
