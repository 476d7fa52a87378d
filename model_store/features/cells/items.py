"""The cells of a list or vector field to the cells of their items."""

from typing import NamedTuple

import numpy as np

from model_store.common.compiled import Bytes, Int, IntMatrix, Ints, kernel
from model_store.features.cells.from_json import values_to_cells
from model_store.features.cells.printed_lists import parse_list
from model_store.features.cells.values import (
    ARRAY_MARK,
    ITEM_BREAK,
    MAX_SEQUENCE_BYTES,
    MISSING,
    NOT_TEXT,
    Cells,
)

_OPEN, _CLOSE, _COLON, _SPACE = b"[]: "


@kernel
def _split(
    data: Bytes, starts: IntMatrix, ends: IntMatrix, delimiter: Int, length: Int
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
            if not blank:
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
def _bracketed_rows(data: Bytes, starts: IntMatrix, ends: IntMatrix) -> Ints:
    found = np.zeros(len(starts), np.bool_)
    for row in range(len(starts)):
        start, end = starts[row, 0], ends[row, 0]
        if 0 <= start < end <= start + MAX_SEQUENCE_BYTES:
            found[row] = data[start] == _OPEN and data[end - 1] == _CLOSE
    return np.flatnonzero(found)


def _with_arrays_parsed(column: Cells) -> tuple[Cells, list[int]]:
    """Also returns the rows with an item that is not text."""
    rows = _bracketed_rows(*column)
    if not len(rows):
        return column, []
    distinct: dict[str, int] = {}
    which = [distinct.setdefault(column.text(row, 0), len(distinct)) for row in rows]
    arrays = [parse_list(text) for text in distinct]
    parsed = values_to_cells(arrays)
    starts, ends = column.starts.copy(), column.ends.copy()
    starts[rows] = parsed.starts[which] + len(column.data)
    ends[rows] = parsed.ends[which] + len(column.data)
    bad_rows = [row for row, at in zip(rows, which, strict=True) if arrays[at] is None]
    return Cells(np.concatenate([column.data, parsed.data]), starts, ends), bad_rows


class Items(NamedTuple):
    cells: Cells  # (rows, length): each row's last items, at the right
    counts: Ints  # How many items each row had


def split_items(column: Cells, delimiter: str | None, length: int) -> Items:
    column, bad_rows = _with_arrays_parsed(column)
    starts, ends, counts = _split(*column, ord(delimiter) if delimiter else ITEM_BREAK, length)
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
