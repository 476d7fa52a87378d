"""Rows that are sorted by key and time, in files or in memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import Bytes, Doubles, Ints, KeyMatrix, Keys
from model_store.entities.storage.ordered import (
    Ordered,
    map_file,
    sort_triples,
    triples_of,
    writing_ordered,
)
from model_store.entities.tables.rows import CELL_END

_INDEX, _ROWS = "keys.index", "rows.bin"
# A stamp is a time in milliseconds, moved so that it is never negative.
ALWAYS, LATEST = 0, 2**64 - 1
_EPOCH = 2**52


def stamps_of(seconds: Doubles) -> Keys:
    return (np.rint(seconds * 1000) + _EPOCH).astype(np.uint64)


class Rows(NamedTuple):
    """In any order."""

    keys: Keys
    stamps: Keys
    data: Bytes
    bounds: Ints


class Segment(NamedTuple):
    entries: Ordered  # Of each row's key, its stamp and its start in `data`
    data: Bytes

    @classmethod
    def open(cls, part: Path, *, for_lookups: bool = True) -> "Segment":
        entries = Ordered.open(part / _INDEX, for_lookups=for_lookups)
        data = map_file(part / _ROWS, np.uint8, for_lookups=for_lookups)
        if entries.size and (not len(data) or data[-1] != CELL_END):
            raise ValueError(f"{_ROWS} is not whole")
        return cls(entries, data)

    @classmethod
    def of(cls, rows: Iterable[tuple[int, int, bytes]]) -> "Segment":
        """From each row's key, stamp and bytes."""
        triples, data = [], bytearray()
        for key, stamp, row in rows:
            triples.append((key, stamp, len(data)))
            data += row
        index = np.array(sorted(triples), np.uint64).reshape(-1, 3)
        return cls(Ordered.of(index), np.frombuffer(bytes(data), np.uint8))


EMPTY = Segment.of([])


def replaces_previous(index: KeyMatrix) -> np.ndarray:
    """For each entry after the first, whether the one before has the same key and stamp."""
    return np.asarray((index[1:, 0] == index[:-1, 0]) & (index[1:, 1] == index[:-1, 1]))


def write_rows(part: Path, pieces: Iterable[Rows]) -> KeyMatrix:
    """Only the entries are held in memory. Returns them in order, for `write_entries`."""
    triples = [np.zeros((0, 3), np.uint64)]
    with (part / _ROWS).open("wb") as file:
        for rows in pieces:
            starts = (rows.bounds[:-1] + file.tell()).astype(np.uint64)
            triples.append(triples_of(rows.keys, rows.stamps, starts))
            file.write(rows.data.data)
    triples = [np.concatenate(triples)]
    return sort_triples(triples[0])[0]


def write_entries(part: Path, index: KeyMatrix) -> Segment:
    with writing_ordered(part / _INDEX) as file:
        file.write(index.data)
    return Segment.open(part, for_lookups=False)
