"""From the counters to the values of a version's counted fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import (
    Bytes,
    DoubleMatrix,
    Doubles,
    Float,
    FloatMatrix,
    Int,
    IntMatrix,
    Ints,
    KeyMatrix,
    KeyPairs,
    Keys,
    helper,
    kernel,
)
from model_store.entities.counters.events import EPOCH, NO_COLUMN, NUMBERS, counter_keys
from model_store.entities.counters.feed import EVERYTHING, Feed
from model_store.entities.counters.fold import AGE, IDLE, SPANS, add_clicks, add_totals
from model_store.entities.counters.runs import Run
from model_store.entities.storage.ordered import triples_of, without_repeats
from model_store.features.counted import LISTED_CLICKS, NUMBER_STATISTICS, Counted, Live
from model_store.features.schema import Schema

# A record has no counters if no event came shortly before it, or if it lies behind the horizon.
COUNTED, FEED_STOPPED, TOO_OLD = range(3)
STATE_NAMES = ("counted", "feed_stopped", "too_old")
_SHOWN, _CLICKED, _RATE, _SINCE = range(4)
# A rate starts from the overall one, which weighs as much as about this many clicks.
_PRIOR_CLICKS = 2.0
_NEGLIGIBLE = 1e-4
# For a key that has never been seen
_NEVER = 30 * 86_400


@dataclass(frozen=True)
class Counts:
    """The counters at one moment."""

    feed: Feed
    runs: Sequence[Run] = ()
    horizon: int = 0
    # Whether any event came through the feed, and not from a log
    is_fed: bool = False

    @property
    def entries(self) -> int:
        return sum(run.size + run.clicks.size for run in self.runs)


class Values(NamedTuple):
    numbers: FloatMatrix  # (records, number fields)
    # For each list field, some lists of keys and which of them each record has
    lists: list[tuple[KeyMatrix, Ints]]
    states: Bytes


@kernel
def _queries(pairs: KeyPairs, cutoffs: Keys) -> KeyMatrix:
    queries = np.empty((pairs.size // 2, 3), np.uint64)
    for counter in range(len(pairs)):
        for row in range(len(cutoffs)):
            at = counter * len(cutoffs) + row
            queries[at, 0], queries[at, 1] = pairs[counter, row, 0], pairs[counter, row, 1]
            queries[at, 2] = cutoffs[row]
    return queries


@helper
def _overall_rate(totals: DoubleMatrix, at: int, span: int) -> float:
    lasting = (totals[at, 2 * SPANS - 1] + 0.5) / (totals[at, SPANS - 1] + 1)
    weight = 10 * _PRIOR_CLICKS / lasting
    return min((totals[at, SPANS + span] + weight * lasting) / (totals[at, span] + weight), 0.99)


@helper
def _unless_negligible(total: float) -> float:
    """A sum that has all but decayed gets no knots of its own. No step, so rounding is harmless."""
    return min(total, max(2 * (total - _NEGLIGIBLE), 0))


@helper
def _statistic(totals: DoubleMatrix, at: int, overall: int, statistic: int) -> float:
    kind, span = divmod(statistic, SPANS)
    if kind == _SINCE:
        return min(totals[at, IDLE if span else AGE], _NEVER)
    shown = _unless_negligible(totals[at, span])
    clicked = _unless_negligible(totals[at, SPANS + span])
    if kind == _SHOWN:
        return shown
    if kind == _CLICKED:
        return clicked
    prior = _overall_rate(totals, overall, span)
    weight = _PRIOR_CLICKS / (prior * (1 - prior))
    return (clicked + weight * prior) / (shown + weight)


@kernel
def _numbers(
    totals: DoubleMatrix,
    wanted: KeyMatrix,
    which: IntMatrix,
    statistics: IntMatrix,
    horizon: Int,
    longest_gap: Float,
) -> tuple[FloatMatrix, Bytes]:
    """`which` is (counters, records), with the overall counter first."""
    numbers = np.full((which.shape[1], len(statistics)), np.nan, np.float32)
    states = np.zeros(len(numbers), np.uint8)
    for row, overall in enumerate(which[0]):
        if np.int64(wanted[overall, 2]) < horizon:
            states[row] = TOO_OLD
        elif totals[overall, IDLE] > longest_gap:
            states[row] = FEED_STOPPED
        else:
            for field, (counter, statistic) in enumerate(statistics):
                at = which[counter, row]
                if wanted[at, 0]:
                    numbers[row, field] = _statistic(totals, at, overall, statistic)
    return numbers, states


def totals_of(runs: Sequence[Run], wanted: KeyMatrix) -> DoubleMatrix:
    totals = np.zeros((len(wanted), IDLE + 1))
    totals[:, IDLE] = np.inf
    for run in runs:
        add_totals(run.counts.index, run.sums, run.counts.find(wanted, 2), wanted, totals)
    return totals


def _lists(runs: Sequence[Run], keys: Keys, cutoffs: Keys) -> tuple[KeyMatrix, Ints]:
    wanted, which = without_repeats(triples_of(keys, cutoffs, 2**64 - 1))
    stamps, items = np.zeros((2, len(wanted), LISTED_CLICKS), np.uint64)
    for run in runs:
        add_clicks(run.clicks.index, run.clicks.find(wanted, 1), stamps, items)
    return items, which


def overall_at(runs: Sequence[Run], stamps: Keys | Sequence[int]) -> DoubleMatrix:
    """The totals of all events up to each stamp."""
    return totals_of(
        runs, triples_of(np.full(len(stamps), NUMBERS, np.uint64), 0, np.array(stamps, np.uint64))
    )


def has_stopped(counts: Counts, live: Live, seconds: float) -> bool:
    """Whether a record of this time would find that the feed has stopped."""
    stamp = int(seconds - live.delay) + EPOCH
    return bool(overall_at(counts.runs, [stamp])[0, IDLE] > live.longest_gap)


class CounterReader:
    def __init__(self, schema: Schema, wanted: Sequence[Counted], feed: Feed) -> None:
        """Keys will have a column for each of the schema's fields."""
        assert schema.live
        self.feed = feed
        self._live = schema.live
        numbers = [each for each in wanted if not each.counter.is_list]
        counters = list(dict.fromkeys([EVERYTHING, *(each.counter for each in numbers)]))
        self._plan = feed.plan(counters, schema)
        statistics = [
            (counters.index(each.counter), NUMBER_STATISTICS.index(each.statistic))
            for each in numbers
        ]
        self._statistics = np.array(statistics, np.int64).reshape(-1, 2)
        self._list_plan = feed.plan(
            [each.counter for each in wanted if each.counter.is_list], schema
        )
        self._list_plan[:, 2] = NO_COLUMN

    def read(self, counts: Counts, keys: KeyMatrix, seconds: Doubles) -> Values:
        # A time that cannot be read is NaN, and its record is refused.
        cutoffs = np.fmax(np.floor(seconds - self._live.delay) + EPOCH, 0).astype(np.uint64)
        wanted, which = without_repeats(_queries(counter_keys(keys, self._plan), cutoffs))
        numbers, states = _numbers(
            totals_of(counts.runs, wanted),
            wanted,
            which.reshape(len(self._plan), -1),
            self._statistics,
            counts.horizon,
            self._live.longest_gap,
        )
        lists = [
            _lists(counts.runs, np.where(states == COUNTED, pairs[:, 0], np.uint64(0)), cutoffs)
            for pairs in (counter_keys(keys, self._list_plan) if len(self._list_plan) else ())
        ]
        return Values(numbers, lists, states)
