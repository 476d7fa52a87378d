"""Proposing counters for a log, and keeping those that lower the loss on later rows.

Quick boosted trees stand in for the network. They learn on the earliest rows, and are judged on
those after them. The last tenth is left alone, since it validates or gates the real model.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from model_store.common.compiled import Bytes, DoubleMatrix, Doubles, KeyMatrix, Keys
from model_store.common.errors import UserError
from model_store.common.hashing import scramble
from model_store.entities.counters.feed import Feed, key_fields
from model_store.entities.counters.runs import run_of, unseen
from model_store.entities.counters.values import CounterReader, Counts, Values
from model_store.features.counted import NUMBER_STATISTICS, RECENT_CLICKS, Counted, Counter
from model_store.features.schema import Schema
from model_store.features.types.base import Field
from training.data.log import map_in_threads
from training.data.memory.boosting import Boosted, binned

_MOST_SINGLES, _MOST_PAIRS, _MOST_ITEM_PAIRS = 10, 8, 4
_MOST_KEPT = 32
# Of the log loss: what a field must be worth, and what all of a counter's must
_LEAST_GAIN, _LEAST_GAIN_OF_A_COUNTER = 5e-5, 2e-4
_JUDGED_ROWS = 200_000
_LEARNING_SHARE, _USED_SHARE = 0.7, 0.9
# The network learns a category with so few values well enough by itself.
_FEW_VALUES = 100
_PAIR_PENALTY = 5.0
_FEWEST_ROWS = 50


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


def _largest_and_smallest(names: list[str], count: int) -> list[str]:
    return names if len(names) <= count else names[: count // 2] + names[-count // 2 :]


def propose(timed: TimedRows) -> tuple[list[list[str]], Counted | None]:
    """The fields and pairs to count by, and the list of recent clicks."""
    schema, user = timed.schema, timed.schema.user
    sizes = {field.name: timed.distinct(field) for field in key_fields(schema)}
    names = sorted(sizes, key=lambda name: -sizes[name])
    names = [name for name in names if sizes[name] > 1] or names
    others = [name for name in names if not user or user not in (name, schema.field(name).table)]
    keys = [[name] for name in [*filter(None, [user]), *others][:_MOST_SINGLES]]
    if user:
        keys += [[user, name] for name in _largest_and_smallest(others, _MOST_PAIRS)]
    sent = [name for name in others if not schema.field(name).table]
    if not sent:
        return keys, None
    item, *contexts = sent
    keys += [[item, name] for name in _largest_and_smallest(contexts, _MOST_ITEM_PAIRS)]
    can_list = schema.field(item).has_vocabulary and not schema.field(item).is_only_a_key
    return keys, Counted(statistic=RECENT_CLICKS, by=[user, item]) if user and can_list else None


def _known_without_counters(timed: TimedRows, rows: np.ndarray, learning: int) -> Iterator[Bytes]:
    """Each small category, as its values' click rates. A counter must add to those."""
    shown, clicked = timed.amounts[rows[:learning]].T
    for field in key_fields(timed.schema):
        keys = timed.keys[rows, timed.schema.column_of(field.name)]
        values, codes = np.unique(keys, return_inverse=True)
        if len(values) <= _FEW_VALUES:
            clicks, counts = (
                np.bincount(codes[:learning], each, len(values)) for each in (clicked, shown)
            )
            yield binned(((clicks + 20 * clicked.sum() / shown.sum()) / (counts + 20))[codes])


def _worth_keeping(model: Boosted, candidates: list[Counted]) -> list[Counted]:
    found = {at: each for at, each in model.importances().items() if at < len(candidates)}
    gains = {at: gain for at, (gain, error) in found.items() if gain > max(_LEAST_GAIN, error)}
    by_counter: defaultdict[Counter, float] = defaultdict(float)
    for at, gain in gains.items():
        by_counter[candidates[at].counter] += gain
    kept = [at for at in gains if by_counter[candidates[at].counter] > _LEAST_GAIN_OF_A_COUNTER]
    kept = sorted(kept, key=lambda at: -gains[at])[:_MOST_KEPT]
    # Counters were asked for, so the feed must have something to count.
    return [candidates[at] for at in sorted(kept) or [max(found, key=found.__getitem__, default=0)]]


def _do_clicks_help(model: Boosted, clicks: KeyMatrix, items: Keys) -> bool:
    """Going by how each item has done among the users who had lately clicked another."""
    rows, places = np.nonzero(clicks)
    pairs = np.unique(scramble(clicks[rows, places]) + items[rows], return_inverse=True)[1]
    gradients = model.gradients(model.logits, slice(None))[rows]
    is_learned = rows < model.learning.stop
    slopes, curves = (np.bincount(pairs, each * is_learned) for each in gradients.T)
    effects = np.bincount(rows, (slopes / (curves + _PAIR_PENALTY))[pairs], len(items))
    scores = effects / np.maximum(np.bincount(rows, minlength=len(items)), 1)
    rise, error = model.rise((model.logits + scores)[model.judging])
    return -rise > max(_LEAST_GAIN_OF_A_COUNTER, 2 * error)


def select_counters(timed: TimedRows) -> list[Counted]:
    keys, clicks = propose(timed)
    used = int(len(timed.seconds) * _USED_SHARE)
    rows = np.arange(0, used, used // _JUDGED_ROWS + 1)
    learning = int(len(rows) * _LEARNING_SHARE / _USED_SHARE)
    if learning < _FEWEST_ROWS:
        raise UserError(
            f"The log has only {len(timed.seconds)} rows, too few to choose counters by."
        )

    def columns_of(by: list[str]) -> list[Bytes]:
        wanted = [Counted(statistic=each, by=by) for each in NUMBER_STATISTICS]
        return list(map(binned, np.ascontiguousarray(timed.values(wanted, rows).numbers.T)))

    candidates = [Counted(statistic=each, by=by) for by in keys for each in NUMBER_STATISTICS]
    counted = chain.from_iterable(map_in_threads(columns_of, keys))
    bins = np.array([*counted, *_known_without_counters(timed, rows, learning)])
    model = Boosted(bins, timed.amounts[rows], learning)
    kept = _worth_keeping(model, candidates)
    if clicks:
        ((lists, which),) = timed.values([clicks], rows).lists
        items = timed.keys[rows, timed.schema.column_of(clicks.by[1])]
        if lists.any() and _do_clicks_help(model, lists[which], items):
            kept.append(clicks)
    return kept
