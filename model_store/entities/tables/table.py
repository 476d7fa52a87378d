"""A table at one moment: its sorted files, and the changes made since they were written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import pairwise

import numpy as np

from model_store.common.compiled import Bytes, Doubles, Ints, KeyMatrix, Keys, kernel
from model_store.common.names import fold_name, loose_name
from model_store.entities.storage.folder import Contents
from model_store.entities.storage.ordered import Ordered, sort_triples, triples_of, without_repeats
from model_store.entities.tables.rows import NO_ROW, copy_rows, cut_cells
from model_store.entities.tables.segment import (
    EMPTY,
    LATEST,
    Rows,
    Segment,
    replaces_previous,
    stamps_of,
)
from model_store.features.cells.dressed_numbers import DecimalMark
from model_store.features.cells.values import Cells
from model_store.features.types.base import Column, Field

# In place of a row, it removes all of its key's earlier rows.
DELETION = b"\xfe"
(_DELETION,) = DELETION
_SCANNED_CELLS = 1 << 20


class TableManifest(Contents):
    key: str
    columns: list[str]
    # The column from whose time a row holds, and how it is read
    time: str | None = None
    time_column: Column | None = None
    decimals: dict[str, DecimalMark] = {}
    synthetic: bool = False
    replaced: datetime

    def column_of(self, name: str) -> int:
        """-1 if it has none. A later file may spell a name another way."""
        for spelling in (fold_name, loose_name):
            if spelling(name) in (names := list(map(spelling, self.columns))):
                return names.index(spelling(name))
        return -1

    def names_of(self, column: str) -> tuple[str, str]:
        """A field has the second where the first is taken."""
        return column, f"{self.key}.{column}"

    def column_of_field(self, name: str) -> int:
        names = ([*map(loose_name, self.names_of(column))] for column in self.columns)
        return next((at for at, own in enumerate(names) if loose_name(name) in own), -1)


@dataclass(frozen=True)
class Changes:
    segment: Segment = EMPTY
    # For each entry, whether its key has been deleted, so that the base's rows do not count
    hides_base: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    # How many changes there have been, since later ones replace earlier entries
    count: int = 0

    def with_rows(self, rows: Rows) -> "Changes":
        """A later change begins further into the data, which orders them."""
        before = self.segment
        starts = (rows.bounds[:-1] + len(before.data)).astype(np.uint64)
        triples = triples_of(rows.keys, rows.stamps, starts)
        index = sort_triples(np.concatenate([before.entries.index, triples]))[0]
        data = np.concatenate([before.data, rows.data])

        is_first = np.concatenate([[True], index[1:, 0] != index[:-1, 0]])
        key_numbers = np.cumsum(is_first) - 1
        starts = index[:, 2].astype(np.int64)
        is_deletion = data[starts] == DELETION[0]
        deleted_at = np.maximum.reduceat(
            np.where(is_deletion, starts, -1), np.flatnonzero(is_first)
        )
        is_replaced = np.append(replaces_previous(index), False) & ~is_deletion
        kept = (starts >= deleted_at[key_numbers]) & ~is_replaced
        hides_base = deleted_at[key_numbers] >= 0
        return Changes(
            Segment(Ordered.of(index[kept]), data), hides_base[kept], self.count + len(triples)
        )


@kernel
def _choose(
    base: KeyMatrix,
    in_base: Ints,
    changes: KeyMatrix,
    in_changes: Ints,
    data: Bytes,
    hides_base: Bytes,
) -> Ints:
    places = in_base.copy()
    for query, change in enumerate(in_changes):
        if change < 0:
            continue
        is_later = in_base[query] < 0 or changes[change, 1] >= base[in_base[query], 1]
        if is_later or hides_base[change]:
            places[query] = NO_ROW if data[changes[change, 2]] == _DELETION else -2 - change
    return places


@dataclass(frozen=True)
class Table:
    """A row is known by its *place*, as `copy_rows` defines it."""

    manifest: TableManifest
    base: Segment
    changes: Changes = Changes()

    @property
    def width(self) -> int:
        return len(self.manifest.columns)

    def _find(self, wanted: KeyMatrix) -> Ints:
        places = self.base.entries.find(wanted, 1)
        changed = self.changes.segment
        if not changed.entries.size:
            return places
        return _choose(
            self.base.entries.index,
            places,
            changed.entries.index,
            changed.entries.find(wanted, 1),
            changed.data,
            self.changes.hides_base.view(np.uint8),
        )

    def find(self, keys: Keys, seconds: Doubles | None = None) -> tuple[Ints, Ints]:
        """Some places, and which of them each key has: at its time, or else its latest."""
        stamps = stamps_of(seconds) if self.manifest.time and seconds is not None else LATEST
        wanted, which = without_repeats(triples_of(keys, stamps, LATEST))
        return self._find(wanted), which

    def find_at(self, key: int, stamp: int) -> int:
        return int(self._find(np.array([[key, stamp, LATEST]], np.uint64))[0])

    def copy(self, places: Ints) -> tuple[Bytes, Ints]:
        changed = self.changes.segment
        return copy_rows(
            self.base.data,
            self.base.entries.index,
            changed.data,
            changed.entries.index,
            places,
            self.width,
        )

    def rows(self, places: Ints) -> list[bytes]:
        data, bounds = self.copy(places)
        text = data.tobytes()
        return [text[start:end] for start, end in pairwise(bounds.tolist())]

    def cells(self, places: Ints, columns: Ints) -> Cells:
        return cut_cells(self.copy(places)[0], len(places), self.width, columns)

    def columns_of(self, fields: Sequence[Field]) -> Ints:
        return np.array([self.manifest.column_of(each.table_column or "") for each in fields])

    def _places_in_base(self, key: int) -> Ints:
        entries = self.base.entries
        first = last = int(entries.find(np.array([[key, LATEST, LATEST]], np.uint64), 1)[0])
        while first >= 0 and entries.index[first, 0] == key:
            first -= 1
        return np.arange(first + 1, last + 1)

    def rows_in_base(self, key: int) -> list[tuple[int, bytes]]:
        """The stamp and the bytes of each."""
        places = self._places_in_base(key)
        return list(
            zip(self.base.entries.index[places, 1].tolist(), self.rows(places), strict=True)
        )

    @property
    def scan_step(self) -> int:
        """How many rows to take at a time."""
        return _SCANNED_CELLS // self.width + 1

    def scan(self) -> Iterator[tuple[KeyMatrix, Ints]]:
        """The entries and places of all rows that hold at some time, the changed ones first."""
        changed = self.changes.segment.entries.index
        for index, sign, first_place in ((changed, -1, -2), (self.base.entries.index, 1, 0)):
            for first in range(0, len(index), self.scan_step):
                entries = index[first : first + self.scan_step]
                places = first_place + sign * np.arange(first, first + len(entries))
                holds = self._find(triples_of(entries[:, 0], entries[:, 1], LATEST)) == places
                yield entries[holds], places[holds]

    @cached_property
    def size(self) -> int:
        """How many rows it has."""
        (entries, data), base = self.changes.segment, self.base.entries
        keys, stamps, starts = entries.index.T
        is_deletion = data[starts] == _DELETION
        is_in_base = base.find(triples_of(keys, stamps, LATEST), 2) >= 0
        is_added = ~is_deletion & (self.changes.hides_base | ~is_in_base)
        deleted = sum(len(self._places_in_base(key)) for key in keys[is_deletion].tolist())
        return base.size + int(is_added.sum()) - deleted
