"""A log often tells of the same impressions as the counters. They must count only once."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import Doubles, Keys
from model_store.entities.counters.bounds import clock_of
from model_store.entities.counters.events import Events
from model_store.entities.counters.fold import AGE, IDLE
from model_store.entities.counters.runs import Run
from model_store.entities.counters.values import Counts, overall_at
from model_store.features.counted import HALF_LIVES

_DECAY_IN_A_SECOND = 0.5 ** (1 / next(iter(HALF_LIVES.values())))


def span_of(counts: Counts) -> tuple[int, int]:
    """The stamps of the first event and the last, leaving out strays from later on."""
    last = clock_of(counts.runs)
    gap = math.ceil(counts.feed.live.longest_gap)
    while (idle := overall_at(counts.runs, [last + gap])[0, IDLE]) < gap:
        last += gap - int(idle)
    return last - int(overall_at(counts.runs, [last])[0, AGE]), last


def _impressions_at(runs: Sequence[Run], stamps: Keys) -> Doubles:
    now, before = (overall_at(runs, each)[:, 0] for each in (stamps, stamps - 1))
    return np.asarray(now - before * _DECAY_IN_A_SECOND)


class Seam(NamedTuple):
    """Where a log's counts join the store's, as stamps."""

    log_after: int
    # The store's events of this moment give way to the log's, which has more of them.
    replaced: int | None = None


def find_seam(stored: Counts, log: Counts) -> Seam | None:
    """None if the log's counts replace the store's: it spans the logs that they came from, or it
    is settled past their end and so cannot be cut there."""
    (first, last), (log_first, log_last) = span_of(stored), span_of(log)
    gap = stored.feed.live.longest_gap
    is_spanned = log_first <= first + gap and log_last >= last - gap
    if not last or last < log.horizon or (is_spanned and not stored.is_fed):
        return None
    if stored.is_fed:
        # The feed may yet bring the log's later rows. Unless it can know them, they are left to it.
        is_known = stored.feed.identity == log.feed.identity and not log.feed.identity.repeats
        return Seam(last if is_known else max(last, log_last))
    # Where times are coarse, one log may end within a moment that the next goes on with.
    if log_first == last:
        return Seam(last - 1)
    ours, theirs = (
        _impressions_at(each.runs, np.array([last], np.uint64))[0] for each in (stored, log)
    )
    return Seam(last - 1, last) if theirs > ours + 0.5 else Seam(last)


class FedRows:
    """Knows a log's rows that the feed has brought under other ids, as feedback does.

    As many of a moment's rows as the counters have impressions for count as brought.
    """

    def __init__(self, counts: Counts) -> None:
        self._runs = counts.runs
        self._matched: defaultdict[int, float] = defaultdict(float)

    def among(self, events: Events, is_known: np.ndarray) -> np.ndarray:
        """Those that are known by their ids are matched first."""
        held = _impressions_at(self._runs, events.stamps)
        rows = np.flatnonzero(held > 0.5)
        is_fed = np.zeros(events.size, bool)
        for row in rows[np.argsort(~is_known[rows], kind="stable")]:
            stamp, impressions = int(events.stamps[row]), events.amounts[row, 0]
            is_fed[row] = self._matched[stamp] + impressions / 2 < held[row]
            self._matched[stamp] += impressions
        is_fed[is_known] = False
        return is_fed
