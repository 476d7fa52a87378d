"""A run: some events folded into sorted entries, in memory or in files. Runs add up."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import (
    Doubles,
    FloatMatrix,
    Ints,
    KeyMatrix,
    KeyPairs,
    Keys,
    kernel,
)
from model_store.entities.counters.events import EPOCH, FIRST_LIST, NUMBER, Events
from model_store.entities.counters.fold import AGE, SPANS, SUMS, fold, unfold
from model_store.entities.storage.ordered import (
    Ordered,
    map_file,
    sort_triples,
    triples_of,
    without_repeats,
    writing_ordered,
)
from model_store.features.counted import LISTED_CLICKS

_INDEXES = ("counts.index", "clicks.index", "ids.index")
_SUMS = "counts.sums"
_GAP = "ids.gap"
_ENTRIES_AT_A_TIME = 1 << 17
# Runs are merged until each is this many times as large as all smaller ones together.
_GROWTH = 4


class Piece(NamedTuple):
    """A run's arrays, or those for a range of its keys."""

    counts: KeyMatrix  # (key, other key, stamp)
    clicks: KeyMatrix  # (key, stamp, item)
    ids: KeyMatrix  # (id, arrival, stamp)
    sums: FloatMatrix  # A row for each of `counts`

    def take(self, counts: np.ndarray, clicks: np.ndarray, ids: np.ndarray) -> "Piece":
        return Piece(self.counts[counts], self.clicks[clicks], self.ids[ids], self.sums[counts])


def _gap_in(stamps: Keys) -> Keys:
    """The latest stamp so far, and the first that lies in the future."""
    is_past = stamps <= int(time.time()) + EPOCH
    bounds = stamps[is_past].max(initial=0), stamps[~is_past].min(initial=2**63)
    return np.array(bounds, np.uint64)


class Run(NamedTuple):
    counts: Ordered
    clicks: Ordered
    ids: Ordered
    sums: FloatMatrix
    # No id has a stamp between these two. New events do, so they need not be looked up.
    gap: Keys

    @classmethod
    def open(cls, part: Path, *, for_lookups: bool = True) -> "Run":
        counts, clicks, ids = (
            Ordered.open(part / name, for_lookups=for_lookups) for name in _INDEXES
        )
        sums = map_file(part / _SUMS, np.float32, for_lookups=for_lookups)
        gap = np.fromfile(part / _GAP, np.uint64).reshape(2)
        return cls(counts, clicks, ids, sums.reshape(counts.size, SUMS), gap)

    @classmethod
    def of(cls, piece: Piece) -> "Run":
        counts, clicks, ids = map(Ordered.of, piece[:3])
        return cls(counts, clicks, ids, piece.sums, _gap_in(piece.ids[:, 2]))

    @property
    def size(self) -> int:
        return self.counts.size

    def piece(self, part: int, parts: int) -> Piece:
        counts, clicks, ids = (each.share(part, parts) for each in self[:3])
        return Piece(
            self.counts.index[counts],
            self.clicks.index[clicks],
            self.ids.index[ids],
            self.sums[counts],
        )


@kernel
def _triples(keys: KeyPairs, stamps: Keys, clicks: Doubles) -> tuple[KeyMatrix, Ints, KeyMatrix]:
    """Those to count, each one's event, and those to list."""
    counted = np.empty((keys.size // 2, 3), np.uint64)
    sources = np.empty(len(counted), np.int64)
    listed = np.empty((len(keys) * (clicks > 0).sum(), 3), np.uint64)
    size = lists = 0
    for counter in range(len(keys)):
        for event in range(len(stamps)):
            key, other = keys[counter, event, 0], keys[counter, event, 1]
            if key & NUMBER >= FIRST_LIST:
                if clicks[event] > 0:
                    listed[lists, 0], listed[lists, 1], listed[lists, 2] = key, stamps[event], other
                    lists += 1
            elif key:
                counted[size, 0], counted[size, 1], counted[size, 2] = key, other, stamps[event]
                sources[size] = event
                size += 1
    return counted[:size], sources[:size], listed[:lists]


def _distinct(triples: KeyMatrix) -> KeyMatrix:
    return without_repeats(sort_triples(triples)[0])[0]


def run_of(events: Events) -> Run:
    counted, sources, listed = _triples(events.keys, events.stamps, events.amounts[:, 1].copy())
    amounts = np.zeros((events.size, SUMS))
    amounts[:, :AGE] = events.amounts.repeat(SPANS, axis=1)
    index, order = sort_triples(counted)
    counts, sums = fold(index, sources[order], amounts, 0)
    rows, kinds = np.nonzero(events.amounts)
    ids = triples_of(
        events.ids[rows] + kinds.astype(np.uint64), events.arrivals[rows], events.stamps[rows]
    )
    return Run.of(Piece(counts.copy(), _distinct(listed), _distinct(ids), sums.copy()))


_NO_TRIPLES = np.zeros((0, 3), np.uint64)
NO_EVENTS = Run.of(Piece(_NO_TRIPLES, _NO_TRIPLES, _NO_TRIPLES, np.zeros((0, SUMS), np.float32)))


def unseen(events: Events, runs: Iterable[Run]) -> tuple[Events, np.ndarray]:
    """Less the impressions and clicks that a run or an earlier event has. Also, which are left."""
    rows, kinds = np.nonzero(events.amounts)
    ids = events.ids[rows] + kinds.astype(np.uint64)
    index, order = sort_triples(triples_of(ids, np.arange(len(ids), dtype=np.uint64), 0))
    is_seen = np.zeros(len(ids), bool)
    is_seen[1:] = index[1:, 0] == index[:-1, 0]
    index[:, 1:] = np.iinfo(np.uint64).max
    stamps = events.stamps[rows[order]]
    for run in runs:
        if (may_have := (stamps <= run.gap[0]) | (stamps >= run.gap[1])).any():
            is_seen[may_have] |= run.ids.find(index[may_have], 1) >= 0
    amounts = events.amounts.copy()
    amounts[rows[order[is_seen]], kinds[order[is_seen]]] = 0
    is_left = np.asarray(amounts.any(axis=1))
    events = events._replace(amounts=amounts)
    return events if is_left.all() else events.take(is_left), is_left


def _recent_clicks(clicks: KeyMatrix, horizon: int) -> KeyMatrix:
    """Less each click that a whole list of later, settled clicks has pushed out."""
    later = clicks[LISTED_CLICKS:]
    is_out = np.zeros(len(clicks), bool)
    is_out[: len(later)] = (later[:, 0] == clicks[: len(later), 0]) & (later[:, 1] <= horizon)
    return np.asarray(clicks[~is_out])


def merge_pieces(pieces: Sequence[Piece], horizon: int) -> Piece:
    index, order = sort_triples(np.concatenate([piece.counts for piece in pieces]))
    amounts = np.concatenate([unfold(piece.counts, piece.sums) for piece in pieces])
    counts, sums = fold(index, order, amounts, horizon)
    clicks = _distinct(np.concatenate([piece.clicks for piece in pieces]))
    ids = _distinct(np.concatenate([piece.ids for piece in pieces]))
    return Piece(counts, _recent_clicks(clicks, horizon), ids, sums)


def in_pieces(runs: Sequence[Run]) -> Iterator[list[Piece]]:
    """Each run's piece of one range of keys after another, so that merging needs little memory."""
    entries = sum(each.size for run in runs for each in run[:3])
    parts = 1 << (entries // _ENTRIES_AT_A_TIME).bit_length()
    for part in range(parts):
        yield [run.piece(part, parts) for run in runs]


def merge_in_memory(runs: Sequence[Run]) -> Run:
    merged = (merge_pieces(pieces, 0) for pieces in in_pieces(runs))
    return Run.of(Piece._make(map(np.concatenate, zip(*merged, strict=True))))


def write_run(part: Path, pieces: Iterable[Piece]) -> Run:
    gaps = []
    with ExitStack() as stack:
        files = [stack.enter_context(writing_ordered(part / name)) for name in _INDEXES]
        files.append(stack.enter_context((part / _SUMS).open("wb")))
        for piece in pieces:
            for file, array in zip(files, piece, strict=True):
                file.write(np.asarray(array).ravel().data)
            gaps.append(_gap_in(piece.ids[:, 2]))
    lasts, firsts = np.array(gaps).T
    np.array([lasts.max(), firsts.min()]).tofile(part / _GAP)
    return Run.open(part, for_lookups=False)


def due_for_merging(sizes: Sequence[int]) -> list[int]:
    """Which runs to merge, so that they stay few and each entry is rewritten only a few times."""
    order = sorted(range(len(sizes)), key=sizes.__getitem__)
    due = total = 0
    for count, at in enumerate(order, 1):
        if count > 2 and sizes[at] < _GROWTH * total:
            due = count
        total += sizes[at]
    return order[:due]
