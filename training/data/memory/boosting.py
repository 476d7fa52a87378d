"""Small boosted trees on binned columns, to find out which of hundreds matter within seconds.

scikit-learn's would hold the columns as float64, and cannot prefer one that is in use already.
"""

from typing import NamedTuple

import numpy as np

from model_store.common.compiled import ByteMatrix, Bytes, DoubleMatrix, Doubles, Ints, kernel
from model_store.features.types.number import quantile_knots
from model_store.scoring.scorer import sigmoid
from training.common.metrics import logit

BINS = 16  # The last is for missing values.
_DEPTH = 4
_RATE = 0.2
_PENALTY = 20.0
_MOST_TREES, _PATIENCE = 150, 15
_SHARE_OF_COLUMNS = 0.25
# A split on a column that no tree has used counts for this much of its gain.
_NEW_COLUMN = 0.8


def binned(numbers: np.ndarray) -> Bytes:
    edges = np.array(
        quantile_knots(numbers[:: len(numbers) // 20_000 + 1], BINS - 1)[1:], numbers.dtype
    )
    return np.where(np.isnan(numbers), BINS - 1, np.searchsorted(edges, numbers, "right")).astype(
        np.uint8
    )


@kernel
def _sums(bins: ByteMatrix, columns: Ints, leaves: Bytes, gradients: DoubleMatrix) -> np.ndarray:
    """Of the slopes and the curvatures, by column, leaf and bin."""
    sums = np.zeros((len(columns), (leaves.max() + 1) * BINS, 2))
    for at, column in enumerate(columns):
        own, own_bins = sums[at], bins[column]
        for row in range(len(leaves)):
            cell = np.uint32(leaves[row] * BINS + own_bins[row])
            own[cell, 0] += gradients[row, 0]
            own[cell, 1] += gradients[row, 1]
    return sums.reshape(len(columns), -1, BINS, 2)


class _Tree(NamedTuple):
    """Each level splits all of its nodes alike."""

    columns: list[int]
    last_bins: list[int]  # On the left
    effects: Doubles

    def scores(self, bins: ByteMatrix, shuffled: int = -1, order: Ints | None = None) -> Doubles:
        leaves = np.zeros(bins.shape[1], np.uint8)
        for column, last in zip(self.columns, self.last_bins, strict=True):
            own = bins[column][order] if column == shuffled else bins[column]
            leaves = 2 * leaves + (own > last)
        return self.effects[leaves]


class Boosted:
    """It learns on the first rows, and is judged on the rest."""

    def __init__(self, bins: ByteMatrix, amounts: DoubleMatrix, learning: int) -> None:
        """`bins` is (columns, rows), and `amounts` has each row's impressions and clicks."""
        self._bins = bins
        self._shown, self._clicked = (amounts / amounts[:, 0].mean()).T
        self.learning, self.judging = slice(learning), slice(learning, None)
        rate = self._clicked[self.learning].sum() / self._shown[self.learning].sum()
        self.logits = np.full(len(amounts), logit(rate))
        self._trees: list[_Tree] = []
        self._random = np.random.default_rng(0)
        self._fit()

    def gradients(self, logits: Doubles, rows: slice) -> DoubleMatrix:
        predicted = sigmoid(logits)
        expected = self._shown[rows] * predicted
        return np.stack([self._clicked[rows] - expected, expected * (1 - predicted)], axis=1)

    def losses(self, logits: Doubles) -> Doubles:
        """Of the judging rows. At the best level, so that a drift of the rate decides nothing."""
        slope, curve = self.gradients(logits, self.judging).sum(axis=0)
        logits = logits + np.clip(slope / curve, -1, 1)
        return np.asarray(
            self._shown[self.judging] * np.logaddexp(0, logits)
            - self._clicked[self.judging] * logits
        )

    def _grow(self, preferences: Doubles) -> _Tree:
        gradients = self.gradients(self.logits[self.learning], self.learning)
        count = max(round(_SHARE_OF_COLUMNS * len(self._bins)), min(len(self._bins), 20))
        columns = self._random.choice(len(self._bins), count, replace=False)
        leaves = np.zeros(len(gradients), np.uint8)
        chosen, last_bins = [], []
        for _ in range(_DEPTH):
            left = _sums(self._bins, columns, leaves, gradients).cumsum(axis=2)
            sides = np.stack([left, left[:, :, -1:] - left])
            scores = (sides[..., 0] ** 2 / (sides[..., 1] + _PENALTY)).sum(axis=(0, 2))
            gains = (scores - scores[:, -1:]) * preferences[columns, None]
            at, last = divmod(int(gains.argmax()), BINS)
            chosen.append(int(columns[at]))
            last_bins.append(last)
            leaves = 2 * leaves + (self._bins[chosen[-1], self.learning] > last)
        slopes, curves = (np.bincount(leaves, each, 2**_DEPTH) for each in gradients.T)
        return _Tree(chosen, last_bins, _RATE * slopes / (curves + _PENALTY))

    def _fit(self) -> None:
        preferences = np.full(len(self._bins), _NEW_COLUMN)
        best_loss, best_count, best_logits = np.inf, 0, self.logits
        while len(self._trees) < min(_MOST_TREES, best_count + _PATIENCE):
            self._trees.append(tree := self._grow(preferences))
            preferences[tree.columns] = 1
            self.logits = self.logits + tree.scores(self._bins)
            if (loss := self.losses(self.logits[self.judging]).sum()) < best_loss:
                best_loss, best_count, best_logits = loss, len(self._trees), self.logits
        self._trees, self.logits = self._trees[:best_count], best_logits

    def rise(self, changed: Doubles) -> tuple[float, float]:
        """Of the loss with these logits for the judging rows, as a share; and its error."""
        before = self.losses(self.logits[self.judging])
        rises = self.losses(changed) - before
        return rises.sum() / before.sum(), rises.std() * len(rises) ** 0.5 / before.sum()

    def importances(self) -> dict[int, tuple[float, float]]:
        """The `rise` when a column is shuffled, for each that is in use."""
        bins = self._bins[:, self.judging]
        order = self._random.permutation(bins.shape[1])
        found = {}
        for column in sorted({column for tree in self._trees for column in tree.columns}):
            trees = (tree for tree in self._trees if column in tree.columns)
            changes = (tree.scores(bins, column, order) - tree.scores(bins) for tree in trees)
            found[column] = self.rise(sum(changes, self.logits[self.judging]))
        return found
