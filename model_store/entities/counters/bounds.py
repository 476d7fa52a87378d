"""What keeps the counters bounded: the horizon, and dropping what has been idle longest."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import KeyMatrix, Keys
from model_store.entities.counters.events import EPOCH, NUMBER, NUMBERS, OVERALL
from model_store.entities.counters.runs import Piece, Run

_DAY = 86_400
# A record may lie this far behind the clock: a day, or the span of this many events if less.
_LOOK_BACK_EVENTS = 1_000_000
_SHORTEST_LOOK_BACK = 120
IDLE_SECONDS = 90 * _DAY
MOST_ENTRIES = 20_000_000  # For each counter
REMEMBERED_IDS = 10_000_000
_SAMPLE = 100_000
_STRAYS = 100


def _sample_ids(runs: Sequence[Run]) -> tuple[KeyMatrix, int]:
    """Some of the ids, and how many each stands for."""
    parts = 1 << (sum(run.ids.size for run in runs) // _SAMPLE).bit_length()
    samples = (run.ids.index[run.ids.share(0, parts)] for run in runs)
    return np.concatenate([np.zeros((0, 3), np.uint64), *samples]), parts


def clock_of(runs: Sequence[Run]) -> int:
    """The stamp that the events have reached. A few strays, and any in the future, do not count."""
    ids, parts = _sample_ids(runs)
    stamps = ids[ids[:, 2] <= int(time.time()) + EPOCH, 2]
    return _nth_largest(stamps, min(max(_STRAYS // parts, 3), len(stamps) // 2 + 1))


def _nth_largest(values: Keys, n: int) -> int:
    """0 if there are fewer."""
    return int(np.partition(values, -n)[-n]) if len(values) > n else 0


class Bounds(NamedTuple):
    """Stamps."""

    horizon: int
    oldest: Keys  # The earliest entry to keep, by its counter's number
    first_arrival: int

    def applied(self, piece: Piece) -> Piece:
        counts, clicks, ids, _ = piece
        return piece.take(
            counts[:, 2] >= self.oldest[counts[:, 0] & NUMBER],
            clicks[:, 1] >= self.oldest[clicks[:, 0] & NUMBER],
            ids[:, 1] >= self.first_arrival,
        )


def _oldest_to_keep(run: Run) -> Keys:
    oldest = np.zeros(NUMBERS, np.uint64)
    for ordered, column in ((run.counts, 2), (run.clicks, 1)):
        if ordered.size > MOST_ENTRIES:
            step = ordered.size // _SAMPLE + 1
            sample = ordered.index[::step]
            numbers = sample[:, 0] & NUMBER
            for number in np.unique(numbers):
                oldest[number] = _nth_largest(
                    sample[numbers == number, column], MOST_ENTRIES // step
                )
    return oldest


def bounds_for(runs: Sequence[Run], horizon: int, delay: float, *, drops: bool) -> Bounds:
    """From all of the runs. `drops` says that all are being merged, so that keys may be dropped."""
    ids, parts = _sample_ids(runs)
    clock = clock_of(runs)
    stamps = ids[ids[:, 2] <= clock, 2]
    recent = max(clock - _DAY, _nth_largest(stamps, _LOOK_BACK_EVENTS // parts))
    horizon = max(horizon, min(recent, clock - _SHORTEST_LOOK_BACK) - math.ceil(delay))
    if not drops:
        return Bounds(horizon, np.zeros(NUMBERS, np.uint64), 0)
    oldest = _oldest_to_keep(max(runs, key=lambda run: run.size))
    oldest = np.maximum(oldest, np.uint64(max(clock - IDLE_SECONDS, 0)))
    oldest[OVERALL] = 0
    return Bounds(horizon, oldest, _nth_largest(ids[:, 1], REMEMBERED_IDS // parts))
