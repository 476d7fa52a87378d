"""The cells of a list or vector field to the cells of their items."""

from functools import cache
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import Bytes, Int, IntMatrix, Ints, helper, kernel
from model_store.features.cells.from_json import values_to_cells
from model_store.features.cells.printed_lists import Brackets, parse_list
from model_store.features.cells.values import (
    ARRAY_MARK,
    ITEM_BREAK,
    MAX_SEQUENCE_BYTES,
    MISSING,
    NOT_TEXT,
    Cells,
)

_OPEN, _CLOSE, _COLON, _SPACE, _DOT, _ZERO = b"[]: .0"


class Syntax(NamedTuple):
    """How a column writes its items in text. JSON's way is always read too."""

    delimiter: str | None = None
    brackets: Brackets | None = None
    padding: str | None = None


@helper
def _is_padding(data: Bytes, start: int, end: int, padding: Bytes) -> bool:
    while data[start] <= _SPACE:
        start += 1
    while data[end - 1] <= _SPACE:
        end -= 1
    if end - start == len(padding) + 2 and data[end - 2] == _DOT and data[end - 1] == _ZERO:
        end -= 2
    same = end - start == len(padding)
    for position in range(len(padding) if same else 0):
        same &= data[start + position] == padding[position]
    return same


@kernel
def _split(
    data: Bytes, starts: IntMatrix, ends: IntMatrix, delimiter: Int, padding: Bytes, length: Int
) -> tuple[IntMatrix, IntMatrix, Ints]:
    item_starts = np.full((len(starts), length), -MISSING, np.int64)
    item_ends = np.zeros_like(item_starts)
    counts = np.zeros(len(starts), np.int64)
    for row in range(len(starts)):
        start = starts[row, 0]
        end = ends[row, 0]
        separator = delimiter
        if start < 0:
            continue
        if start < end and data[start] == ARRAY_MARK:
            start = start + 1
            separator = ITEM_BREAK
        blank = True
        for position in range(end - 1, start - 2, -1):
            if position >= start and data[position] != separator:
                blank = blank and data[position] <= _SPACE
                continue
            if not blank and not (len(padding) and _is_padding(data, position + 1, end, padding)):
                counts[row] += 1
                if counts[row] <= length:
                    item_starts[row, length - counts[row]] = position + 1
                    item_ends[row, length - counts[row]] = end
            end = position
            blank = True
    return item_starts, item_ends, counts


@kernel
def _weight_starts(data: Bytes, starts: IntMatrix, ends: IntMatrix) -> IntMatrix:
    after_colon = np.full(starts.shape, -MISSING, np.int64)
    for row in range(starts.shape[0]):
        for item in range(starts.shape[1]):
            for position in range(max(starts[row, item], 0), ends[row, item]):
                if data[position] == _COLON:
                    after_colon[row, item] = position + 1
    return after_colon


@kernel
def _bracketed_rows(data: Bytes, starts: IntMatrix, ends: IntMatrix, brackets: Bytes) -> Ints:
    found = np.zeros(len(starts), np.bool_)
    for row in range(len(starts)):
        start, end = starts[row, 0], ends[row, 0]
        if 0 <= start < end <= start + MAX_SEQUENCE_BYTES:
            first, last = data[start], data[end - 1]
            found[row] = (first == _OPEN and last == _CLOSE) or (
                first == brackets[0] and last == brackets[1]
            )
    return np.flatnonzero(found)


@cache
def _bytes_of(text: str) -> Bytes:
    return np.frombuffer(text.encode(), np.uint8)


def _with_arrays_parsed(column: Cells, syntax: Syntax) -> tuple[Cells, list[int]]:
    """Also returns the rows with an item that is not text."""
    rows = _bracketed_rows(*column, _bytes_of(syntax.brackets or "[]"))
    if not len(rows):
        return column, []
    distinct: dict[str, int] = {}
    which = [distinct.setdefault(column.text(row, 0), len(distinct)) for row in rows]
    delimiter = syntax.brackets and (syntax.delimiter or ",")
    arrays = [parse_list(text, delimiter) for text in distinct]
    parsed = values_to_cells(arrays)
    starts, ends = column.starts.copy(), column.ends.copy()
    starts[rows] = parsed.starts[which] + len(column.data)
    ends[rows] = parsed.ends[which] + len(column.data)
    bad_rows = [row for row, at in zip(rows, which, strict=True) if arrays[at] is None]
    return Cells(np.concatenate([column.data, parsed.data]), starts, ends), bad_rows


class Items(NamedTuple):
    cells: Cells  # (rows, length): each row's last items, at the right
    counts: Ints  # How many items each row had


def split_items(column: Cells, syntax: Syntax, length: int) -> Items:
    column, bad_rows = _with_arrays_parsed(column, syntax)
    delimiter = ord(syntax.delimiter) if syntax.delimiter else ITEM_BREAK
    starts, ends, counts = _split(*column, delimiter, _bytes_of(syntax.padding or ""), length)
    if bad_rows:
        starts[bad_rows, -1] = -NOT_TEXT
        counts[bad_rows] = 1
    return Items(Cells(column.data, starts, ends), counts)


def split_weights(items: Cells) -> tuple[Cells, Cells]:
    """Items written `id:weight` as their ids and their weights."""
    data, starts, ends = items
    weight_starts = _weight_starts(data, starts, ends)
    id_ends = np.where(weight_starts < 0, ends, weight_starts - 1)
    return Cells(data, starts, id_ends), Cells(data, weight_starts, ends)
