"""Knowing a row again, in any file and format."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import Doubles, Ints, Keys
from model_store.common.hashing import scramble
from model_store.common.names import fold_name
from model_store.features.cells.values import AS_CATEGORY, AS_NUMBER, KNOWN, NOT_A_NUMBER
from training.common.keys import are_among
from training.readers.batch import Batch

_MOST_RUNS = 32
_FEWEST_ROWS = 100


def content_hashes(batch: Batch, columns: list[str], labels: Doubles) -> Keys:
    """A hash of each row that ignores the file's format, its column order and spellings.

    Stored versions rely on it to know which rows they never saw, so it never changes.
    """
    cells = batch.cells(columns)
    _, numbers, status = cells.read(AS_NUMBER)
    keys = cells.read(AS_CATEGORY).keys
    keys[status != NOT_A_NUMBER] = 0
    np.copyto(keys, ~(numbers + 0.0).view(np.uint64), where=status == KNOWN)
    salts = b"".join(hashlib.sha256(fold_name(name).encode()).digest()[:8] for name in columns)
    keys ^= np.frombuffer(salts, "<u8")
    return np.asarray(scramble(keys).sum(axis=1, dtype=np.uint64) + labels.view(np.uint64))


def row_hashes(contents: Keys) -> Keys:
    """Number identical rows apart, or a common row would fall wholly on one side of the split."""
    order = np.argsort(contents, kind="stable")
    ordered = contents[order]
    places = np.arange(len(contents), dtype=np.uint64)
    is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    copies = places - np.maximum.accumulate(np.where(is_first, places, 0))
    hashes = np.empty_like(contents)
    hashes[order] = scramble(scramble(ordered) + copies)
    return hashes


def repeat_share(keys: Keys) -> float:
    """The share of rows that are copies of another."""
    return float((np.diff(np.sort(keys)) == 0).sum() / max(len(keys), 1))


def copied_share(keys: Keys) -> float:
    """The share of rows that are copies beyond what chance can explain.

    Rows that repeat by chance, at any mix of rates, leave no peak in how many come once, twice and
    so on. Rows that were logged or sent twice do.
    """
    often = np.bincount(np.unique(keys, return_counts=True)[1], minlength=6)
    times = np.arange(2, 5)
    by_chance = np.sqrt((times + 1) / times * (often[times - 1] + 1) * (often[times + 1] + 1))
    excess = np.maximum(often[times] - by_chance - 3 * np.sqrt(often[times]), 0)
    return float(excess @ (times - 1) / max(len(keys), 1))


class Contents(NamedTuple):
    hashes: Keys  # From `content_hashes`
    # The same without the event time, whose spelling may change
    untimed: Keys

    @classmethod
    def of(cls, batch: Batch, columns: list[str], labels: Doubles, time: str | None) -> "Contents":
        hashes = content_hashes(batch, columns, labels)
        if not time or fold_name(time) not in columns:
            return cls(hashes, hashes)
        return cls(hashes, hashes - content_hashes(batch, [time], np.zeros(len(labels))))

    @classmethod
    def join(cls, pieces: Iterable["Contents"]) -> "Contents":
        return cls._make(map(np.concatenate, zip(*pieces, strict=True)))


class Run(NamedTuple):
    """Consecutive rows of a log, in any order."""

    rows: int
    total: int  # Of their scrambled contents


@dataclass
class HashedRows:
    contents: Contents
    times: Doubles | None
    # The first row of each file after the first
    file_starts: Sequence[int] = ()

    @cached_property
    def hashes(self) -> Keys:
        """These decide the split of a log without times."""
        return row_hashes(self.contents.hashes)

    @cached_property
    def timed_contents(self) -> Keys:
        """With the event time mixed in, which need not be a field."""
        if self.times is None:
            return self.contents.hashes
        return self.contents.untimed + scramble(np.round(self.times, 3).view(np.uint64))

    @cached_property
    def ids(self) -> Keys:
        if self.times is None:
            return self.hashes
        return row_hashes(self.timed_contents)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(np.sort(self.hashes).data).hexdigest()

    @cached_property
    def _moments(self) -> Ints:
        """A number for each row's time. Without times, all rows have the same."""
        if self.times is None:
            return np.zeros(len(self.ids), np.int64)
        return np.unique(self.times, return_inverse=True)[1]

    @cached_property
    def _repeat_shares(self) -> Doubles:
        """For each moment that has many rows, the share that are copies of another."""
        sizes = np.bincount(self._moments)
        if sizes.max() < _FEWEST_ROWS:
            return np.zeros(len(sizes))
        is_first = self.ids == scramble(scramble(self.timed_contents))
        return np.where(sizes >= _FEWEST_ROWS, np.bincount(self._moments, ~is_first) / sizes, 0)

    @cached_property
    def _running_totals(self) -> Keys:
        return np.cumsum(np.insert(scramble(self.timed_contents), 0, 0), dtype=np.uint64)

    def runs(self, chosen: np.ndarray) -> list[Run]:
        """The longest runs of these rows, each within a file unless the files are very many."""
        cuts = [0, len(chosen), *(np.flatnonzero(np.diff(chosen)) + 1)]
        if len(self.file_starts) < _MOST_RUNS:
            cuts += self.file_starts
        bounds = np.unique(cuts)
        sizes = np.diff(bounds) * chosen[bounds[:-1]]
        totals = np.diff(self._running_totals[bounds])
        longest = np.argsort(-sizes, kind="stable")[:_MOST_RUNS]
        return [Run(int(sizes[at]), int(totals[at])) for at in longest if sizes[at] >= _FEWEST_ROWS]

    def rows_of(self, runs: Iterable[Run]) -> np.ndarray:
        """Where these runs come again. It is looked for only if equal rows could be chance."""
        found = np.zeros(len(self.ids), bool)
        totals = self._running_totals
        for rows, total in runs if self._repeat_shares.any() else ():
            if rows <= len(found):
                end = 0
                for start in np.flatnonzero(totals[rows:] - totals[:-rows] == np.uint64(total)):
                    if start >= end:
                        end = int(start) + rows
                        found[start:end] = True
        return found

    def shared_with(self, earlier_ids: Keys) -> np.ndarray:
        """The rows that an earlier log had too.

        Without times, or with only dates, two logs can have equal rows by chance, about as often as
        one repeats its own. Such rows are new impressions, so only an overlap beyond that counts.
        """
        found = are_among(self.ids, earlier_ids)
        shares = np.bincount(self._moments, found) / np.bincount(self._moments)
        if self.times is not None:
            is_real = (shares > 3 * self._repeat_shares) | (shares == 1)
            return np.asarray(found & is_real[self._moments])
        by_chance = 0.01 + 3 * self._repeat_shares[0] * max(len(earlier_ids) / len(found), 1)
        is_whole = found.sum() == len(earlier_ids) and (by_chance < 1 or found.all())
        return found if is_whole or shares[0] > by_chance else np.zeros_like(found)

    def beside(self, chosen: np.ndarray) -> np.ndarray:
        """The rows of each time and file of which a good share is among these."""
        if self.times is None:
            return np.zeros_like(chosen)
        files = np.searchsorted(self.file_starts, np.arange(len(chosen)), "right")
        groups = np.unique(files * len(chosen) + self._moments, return_inverse=True)[1]
        return np.asarray((np.bincount(groups, chosen) / np.bincount(groups) > 0.1)[groups])

    def take(self, rows: np.ndarray) -> "HashedRows":
        contents = Contents._make(each[rows] for each in self.contents)
        return HashedRows(contents, None if self.times is None else self.times[rows])
