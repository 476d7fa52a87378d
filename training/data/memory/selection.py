"""Proposing counters for a log, and keeping those that lower the loss on later rows.

A quick additive model stands in for the network. It learns on the earliest rows, and is judged on
those after them. The last tenth is left alone, since it validates or gates the real model.
"""

from dataclasses import dataclass

import numpy as np

from model_store.common.compiled import (
    ByteMatrix,
    Bytes,
    DoubleMatrix,
    Doubles,
    Ints,
    KeyMatrix,
    Keys,
    kernel,
)
from model_store.common.hashing import scramble
from model_store.entities.counters.feed import Feed, key_fields
from model_store.entities.counters.runs import run_of, unseen
from model_store.entities.counters.values import CounterReader, Counts, Values
from model_store.features.counted import NUMBER_STATISTICS, RECENT_CLICKS, Counted
from model_store.features.schema import Schema
from model_store.features.types.base import Field
from model_store.features.types.number import quantile_knots
from model_store.scoring.scorer import sigmoid
from training.common.metrics import logit
from training.data.log import map_in_threads

_MOST_SINGLES, _MOST_PAIRS = 12, 8
import os

_MOST_KEPT = int(os.environ.get("XK", 24))
# Of the log loss: what a field must gain, and what the first one of a counter must
_LEAST_GAIN, _LEAST_GAIN_OF_A_COUNTER = eval(os.environ.get("XG", "1e-4, 3e-4"))
_MOST_FAILURES = 12
_JUDGED_ROWS = 200_000
_LEARNING_SHARE, _USED_SHARE = 0.7, 0.9
_BINS = 16
_PENALTY = 30.0
_PAIR_PENALTY = 5.0


@dataclass
class TimedRows:
    """Some consecutive rows of a log, in order of time."""

    schema: Schema
    keys: KeyMatrix
    seconds: Doubles
    amounts: DoubleMatrix

    def distinct(self, field: Field) -> int:
        return len(np.unique(self.keys[:, self.schema.column_of(field.name)]))

    def values(self, wanted: list[Counted], rows: np.ndarray) -> Values:
        feed = Feed.of(self.schema, [wanted[0].counter])
        keys = self.keys.take([self.schema.column_of(f.name) for f in feed.rows.fields], axis=1)
        ids = feed.ids(keys, self.seconds)
        events = feed.events(ids, keys, self.seconds, self.amounts, None)
        counts = Counts(feed, [run_of(unseen(events, ())[0])])
        return CounterReader(self.schema, wanted, feed).read(
            counts, self.keys[rows], self.seconds[rows]
        )


def propose(timed: TimedRows) -> tuple[list[list[str]], Counted | None]:
    """The fields and pairs to count by, and the list of recent clicks."""
    schema = timed.schema
    sizes = {field.name: timed.distinct(field) for field in key_fields(schema)}
    names = [name for name in sorted(sizes, key=lambda name: -sizes[name]) if sizes[name] > 1]
    if not (user := schema.user):
        return [[name] for name in names[:_MOST_SINGLES]], None
    others = [name for name in names if user not in (name, schema.field(name).table)]
    # The user's own counters say more than those of the groups that the user is in.
    singles = [user, *others, *(name for name in names if schema.field(name).table == user)]
    pairs = others[: _MOST_PAIRS // 2] + others[_MOST_PAIRS // 2 :][-_MOST_PAIRS // 2 :]
    fields = map(schema.field, others)
    item = next(
        (f.name for f in fields if f.has_vocabulary and not (f.table or f.is_only_a_key)), None
    )
    clicks = Counted(statistic=RECENT_CLICKS, by=[user, item]) if item else None
    return [[name] for name in singles[:_MOST_SINGLES]] + [[user, name] for name in pairs], clicks


def _binned(numbers: np.ndarray) -> Bytes:
    some = numbers[:: len(numbers) // 20_000 + 1]
    edges = np.array(quantile_knots(some, _BINS + 1)[1:], np.float32)
    return np.where(np.isnan(numbers), _BINS + 1, np.searchsorted(edges, numbers, "right")).astype(
        np.uint8
    )


@kernel
def _sums(bins: ByteMatrix, slopes: Doubles, curves: Doubles) -> tuple[DoubleMatrix, DoubleMatrix]:
    """For each candidate and bin, over the first rows: as many as there are slopes."""
    by_slope, by_curve = np.zeros((len(bins), _BINS + 2)), np.zeros((len(bins), _BINS + 2))
    for candidate in range(len(bins)):
        for row in range(len(slopes)):
            by_slope[candidate, bins[candidate, row]] += slopes[row]
            by_curve[candidate, bins[candidate, row]] += curves[row]
    return by_slope, by_curve


class _Additive:
    """An effect for each bin of each kept candidate. The first rows teach, and the rest judge."""

    def __init__(self, amounts: DoubleMatrix, learning: int) -> None:
        self._shown, self._clicked = (amounts / amounts[:, 0].mean()).T
        self.learning, self.judging = slice(learning), slice(learning, None)
        rate = self._clicked[self.learning].sum() / self._shown[self.learning].sum()
        self.logits = np.full(len(amounts), logit(rate))

    def gradients(self, logits: Doubles, rows: slice) -> tuple[Doubles, Doubles]:
        predicted = sigmoid(logits[rows])
        expected = self._shown[rows] * predicted
        return self._clicked[rows] - expected, expected * (1 - predicted)

    def loss(self, logits: Doubles) -> float:
        """At the best level, so that a drift of the click rate decides nothing."""
        slopes, curves = self.gradients(logits, self.judging)
        own = logits[self.judging] + slopes.sum() / curves.sum()
        return float(
            self._shown[self.judging] @ np.logaddexp(0, own) - self._clicked[self.judging] @ own
        )

    def ranked(self, bins: ByteMatrix) -> Ints:
        slopes, curves = _sums(bins, *self.gradients(self.logits, self.learning))
        return np.argsort(-(slopes**2 / (curves + _PENALTY)).sum(axis=1), kind="stable")

    def fitted(self, logits: Doubles, bins: Bytes) -> Doubles:
        slopes, curves = _sums(bins[None], *self.gradients(logits, self.learning))
        return np.asarray(logits + np.clip(slopes / (curves + _PENALTY), -1, 1)[0, bins])

    def gain(self, logits: Doubles) -> float:
        return 1 - self.loss(logits) / self.loss(self.logits)


def _select(model: _Additive, candidates: list[Counted], bins: ByteMatrix) -> list[Counted]:
    kept: list[int] = []
    tried: set[int] = set()
    while len(kept) < _MOST_KEPT:
        counters = {candidates[at].counter for at in kept}
        for at in [at for at in model.ranked(bins).tolist() if at not in tried][:_MOST_FAILURES]:
            tried.add(at)
            logits = model.fitted(model.logits, bins[at])
            is_known = candidates[at].counter in counters
            if model.gain(logits) > (_LEAST_GAIN if is_known else _LEAST_GAIN_OF_A_COUNTER):
                kept.append(at)
                break
        else:
            break
        for at in kept:
            logits = model.fitted(logits, bins[at])
        model.logits = logits
    return [candidates[at] for at in sorted(kept)]


def _gain_of_clicks(model: _Additive, clicks: KeyMatrix, items: Keys) -> float:
    """From how each item has done among the users who had just clicked another."""
    rows, places = np.nonzero(clicks)
    pairs = np.unique(scramble(clicks[rows, places]) + items[rows], return_inverse=True)[1]
    slopes, curves = model.gradients(model.logits, slice(None))
    is_learned = rows < model.learning.stop
    by_slope, by_curve = (np.bincount(pairs, each[rows] * is_learned) for each in (slopes, curves))
    effects = (by_slope / (by_curve + _PAIR_PENALTY))[pairs]
    scores = np.bincount(rows, effects, len(items)) / np.maximum(
        np.bincount(rows, minlength=len(items)), 1
    )
    return model.gain(model.logits + scores)


def select_counters(timed: TimedRows) -> list[Counted]:
    keys, clicks = propose(timed)
    used = int(len(timed.seconds) * _USED_SHARE)
    rows = np.arange(0, used, used // _JUDGED_ROWS + 1)
    model = _Additive(timed.amounts[rows], int(len(rows) * _LEARNING_SHARE / _USED_SHARE))

    def binned(by: list[str]) -> list[Bytes]:
        numbers = timed.values(
            [Counted(statistic=s, by=by) for s in NUMBER_STATISTICS], rows
        ).numbers
        return list(map(_binned, np.ascontiguousarray(numbers.T)))

    candidates = [Counted(statistic=each, by=by) for by in keys for each in NUMBER_STATISTICS]
    X = os.environ.get("XN", "none").split(",")
    bins = np.array([column for columns in map_in_threads(binned, keys) for column in columns])
    bins[[c.statistic.split("_")[0] in X for c in candidates]] = 0
    kept = _select(model, candidates, bins) or [candidates[model.ranked(bins)[0]]]
    if clicks:
        ((lists, which),) = timed.values([clicks], rows).lists
        items = timed.keys[rows, timed.schema.column_of(clicks.by[1])]
        if lists.any() and _gain_of_clicks(model, lists[which], items) > _LEAST_GAIN_OF_A_COUNTER:
            kept.append(clicks)
    return kept
