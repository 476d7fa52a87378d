"""Sorted triples of 64-bit integers. The first is a hash, whose top bits say where to look."""

import mmap
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from model_store.common.compiled import Int, Ints, KeyMatrix, Keys, helper, kernel

_ENTRIES_A_BUCKET = 4
# Ciura's gaps for Shell's sort
_GAPS = np.array([*(int(701 * 2.25**n) for n in range(20, 0, -1)), 701, 301, 132, 57, 23, 10, 4, 1])
_LARGE_FILE = 32 << 20


@helper
def _is_after(index: KeyMatrix, at: int, a: np.uint64, b: np.uint64, c: np.uint64) -> bool:
    if index[at, 0] != a:
        return bool(index[at, 0] > a)
    return bool(index[at, 1] > b if index[at, 1] != b else index[at, 2] > c)


@helper
def _sort_bucket(index: KeyMatrix, order: Ints, first: int, stop: int) -> None:
    for step in range(len(_GAPS) - 1 if stop - first < 16 else 0, len(_GAPS)):
        gap = _GAPS[step]
        for start in range(first + gap, stop):
            a, b, c = index[start, 0], index[start, 1], index[start, 2]
            source = order[start]
            at = start
            while at - gap >= first and _is_after(index, at - gap, a, b, c):
                for column in range(3):
                    index[at, column] = index[at - gap, column]
                order[at] = order[at - gap]
                at -= gap
            index[at, 0], index[at, 1], index[at, 2] = a, b, c
            order[at] = source


@kernel
def sort_triples(triples: KeyMatrix) -> tuple[KeyMatrix, Ints]:
    """The triples in order, and where each came from. They are dealt into buckets first."""
    index = np.empty(triples.shape, np.uint64)
    order = np.empty(len(triples), np.int64)
    if not len(triples):
        return index, order
    lowest, highest = triples[:, 0].min(), triples[:, 0].max()
    shift = np.uint64(0)
    while (highest - lowest) >> shift > np.uint64(len(triples)):
        shift += np.uint64(1)
    ends = np.zeros(np.int64((highest - lowest) >> shift) + 2, np.int64)
    for at in range(len(triples)):
        ends[np.int64((triples[at, 0] - lowest) >> shift) + 1] += 1
    ends = np.cumsum(ends)
    for at in range(len(triples)):
        bucket = np.int64((triples[at, 0] - lowest) >> shift)
        for column in range(3):
            index[ends[bucket], column] = triples[at, column]
        order[ends[bucket]] = at
        ends[bucket] += 1
    first = 0
    for bucket_end in ends:
        stop = int(bucket_end)
        if stop - first > 1:
            _sort_bucket(index, order, first, stop)
        first = stop
    return index, order


@helper
def _bucket(key: np.uint64, buckets: int) -> int:
    return np.int64((key >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32))  # type: ignore[return-value]


@kernel
def _directory(index: KeyMatrix) -> Ints:
    buckets = len(index) // _ENTRIES_A_BUCKET + 1
    directory = np.zeros(buckets + 1, np.int64)
    for at in range(len(index)):
        directory[_bucket(index[at, 0], buckets) + 1] += 1
    return np.cumsum(directory)


@kernel
def _find(index: KeyMatrix, directory: Ints, wanted: KeyMatrix, equal: Int) -> Ints:
    # Two passes, so that the cache misses of the first overlap.
    found = np.empty(len(wanted), np.int64)
    stops = np.empty(len(wanted), np.int64)
    for query in range(len(wanted)):
        bucket = _bucket(wanted[query, 0], len(directory) - 1)
        found[query] = max(directory[bucket], 0)
        stops[query] = min(directory[bucket + 1], len(index))
    for query in range(len(wanted)):
        a, b, c = wanted[query, 0], wanted[query, 1], wanted[query, 2]
        first = low = found[query]
        high = stops[query]
        while low < high:
            middle = (low + high) // 2
            if _is_after(index, middle, a, b, c):
                high = middle
            else:
                low = middle + 1
        is_hit = low > first and index[low - 1, 0] == a and (equal == 1 or index[low - 1, 1] == b)
        found[query] = low - 1 if is_hit else -1
    return found


@kernel
def without_repeats(triples: KeyMatrix) -> tuple[KeyMatrix, Ints]:
    """Less each triple that equals the one before, as a context's do; and where each now is."""
    kept = np.empty(triples.shape, np.uint64)
    which = np.empty(len(triples), np.int64)
    size = 0
    for at in range(len(triples)):
        is_new = size == 0
        for column in range(3):
            kept[size, column] = triples[at, column]
            is_new = is_new or kept[size, column] != kept[size - 1, column]
        size += is_new
        which[at] = size - 1
    return kept[:size], which


def triples_of(first: Keys, second: Keys | int, third: Keys | int) -> KeyMatrix:
    triples = np.empty((len(first), 3), np.uint64)
    triples[:, 0], triples[:, 1], triples[:, 2] = first, second, third
    return triples


def map_file(path: Path, dtype: Any, *, for_lookups: bool = True) -> np.ndarray:
    """In memory that every process shares."""
    with path.open("rb") as file:
        if not path.stat().st_size:  # An empty file cannot be mapped.
            return np.zeros(0, dtype)
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if for_lookups and len(content) > _LARGE_FILE:
        content.madvise(mmap.MADV_RANDOM)  # Reading ahead would push out the pages in use.
    return np.frombuffer(content, dtype)


class Ordered(NamedTuple):
    index: KeyMatrix  # type: ignore[assignment]
    directory: Ints  # Where each bucket of first members begins

    @classmethod
    def of(cls, index: KeyMatrix) -> "Ordered":
        """From triples that are in order."""
        return cls(index, _directory(index))

    @classmethod
    def open(cls, path: Path, *, for_lookups: bool = True) -> "Ordered":
        index = map_file(path, np.uint64, for_lookups=for_lookups).reshape(-1, 3)
        directory = map_file(path.with_suffix(".directory"), np.int64, for_lookups=for_lookups)
        if len(directory) < 2 or directory[-1] != len(index):
            raise ValueError(f"{path.name} is not whole")
        return cls(index, directory)

    @property
    def size(self) -> int:
        return len(self.index)

    def find(self, wanted: KeyMatrix, equal: int) -> Ints:
        """The last entry at or before each triple that shares its first `equal` members, or -1."""
        return _find(self.index, self.directory, wanted, equal)

    def share(self, part: int, parts: int) -> slice:
        """The entries in one of some equal ranges of hashes. `parts` is a power of two."""
        firsts = self.index[:, 0]
        start, stop = (
            bisect_left(firsts, np.uint64(n * 2**64 // parts)) if n < parts else self.size
            for n in (part, part + 1)
        )
        return slice(start, stop)


@contextmanager
def writing_ordered(path: Path) -> Iterator[IO[bytes]]:
    """For triples that come in order."""
    with path.open("wb") as file:
        yield file
    index = map_file(path, np.uint64, for_lookups=False).reshape(-1, 3)
    path.with_suffix(".directory").write_bytes(_directory(index).data)
