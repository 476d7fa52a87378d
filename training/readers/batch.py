"""Rows of a log, as columns of text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.errors import UserError, nearest, quoted
from model_store.common.names import fold_name, loose_name
from model_store.features.cells.from_arrow import cells_of
from model_store.features.cells.values import Cells

_LARGE_BYTES = 2 << 20


def column_named(name: str, columns: list[str], purpose: str, holder: object = "The log") -> str:
    """A column's name as the log spells it."""
    for column in columns:
        if fold_name(column) == fold_name(name):
            return column
    similar = quoted(nearest(name, columns) or "")
    raise UserError(f"{holder} has no column {quoted(name)} ({purpose}); the nearest is {similar}.")


def key_named(name: str, columns: list[str], purpose: str, holder: object = "The log") -> str:
    """Tables and logs come from different systems, so `userId` also finds `user_id`."""
    alike = [each for each in columns if loose_name(each) == loose_name(name)]
    return alike[0] if len(alike) == 1 else column_named(name, columns, purpose, holder)


def matching(column: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(column, pattern).fill_null(False))


@dataclass
class Batch:
    """In `table`, an empty text is a missing value and a null is a key that the record left out."""

    path: Path
    table: pa.Table
    # Where a row lies in the file, such as "line 12".
    place: Callable[[int], str]
    # Records of JSON Lines and libsvm may leave columns out.
    ragged: bool = False
    weighted_items: bool = False
    # The columns that the format itself says are numbers
    numbers: frozenset[str] = frozenset()
    # In replayed rows and joined feedback, a value that does not fit its field counts as missing.
    lenient: bool = False
    _positions: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        self._positions = {}
        for position, name in enumerate(self.table.column_names):
            if self._positions.setdefault(fold_name(name), position) != position:
                raise UserError(f"{self.path} has two columns named {quoted(name)}; rename one.")

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def has(self, name: str) -> bool:
        return fold_name(name) in self._positions

    def require(self, name: str) -> None:
        if not self.has(name):
            column_named(name, self.table.column_names, "which is needed", self.path)

    def column(self, name: str) -> pa.Array:
        if not self.has(name):
            return pa.nulls(len(self), pa.string())
        chunks = self.table.column(self._positions[fold_name(name)])
        return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()

    def cells(self, names: Sequence[str]) -> Cells:
        return cells_of([self.column(name) for name in names])

    def take(self, rows: np.ndarray) -> "Batch":
        return replace(self, table=self.table.take(rows), place=lambda row: self.place(rows[row]))

    def with_column(self, name: str, column: pa.Array) -> "Batch":
        """In place of the one with that name."""
        position = self._positions[fold_name(name)]
        table = self.table.set_column(position, self.table.column_names[position], [column])
        return replace(self, table=table)

    def filled(self, name: str, column: pa.Array) -> "Batch":
        """With these values for the rows that leave the column out."""
        if self.has(name):
            return self.with_column(name, pc.coalesce(self.column(name), column))
        return replace(self, table=self.table.append_column(name, column))

    def without(self, rows: np.ndarray) -> "Batch":
        """`rows` is a mask."""
        return self.take(np.flatnonzero(~rows)) if rows.any() else self

    def error(self, row: int, message: str) -> UserError:
        return UserError(f"{self.path}, {self.place(row)}: {message}.")


def in_large_tables(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows, with small tables joined."""
    waiting: list[pa.Table] = []
    size = 0
    for table in tables:
        waiting.append(table)
        size += table.nbytes
        if size >= _LARGE_BYTES:
            yield pa.concat_tables(waiting).combine_chunks()
            waiting = []
            size = 0
    if waiting:
        yield pa.concat_tables(waiting).combine_chunks()
