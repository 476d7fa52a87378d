"""A table's rows as bytes: each cell's text, then a byte that no text holds."""

from typing import Any

import numpy as np

from model_store.common.compiled import Bytes, Int, IntMatrix, Ints, KeyMatrix, helper, kernel
from model_store.features.cells.values import ARRAY_MARK, ITEM_BREAK, OBJECT_MARK, Cells

CELL_END = 0xFF
NO_ROW = -1


@kernel
def pack_rows(data: Bytes, starts: IntMatrix, ends: IntMatrix) -> tuple[Bytes, Ints]:
    """Also returns where each row begins, then the end."""
    size = starts.size + np.where(starts < 0, 0, ends - starts).sum()
    packed = np.empty(size, np.uint8)
    bounds = np.zeros(len(starts) + 1, np.int64)
    size = 0
    for row in range(starts.shape[0]):
        for column in range(starts.shape[1]):
            if starts[row, column] >= 0:
                for position in range(starts[row, column], ends[row, column]):
                    packed[size] = data[position]
                    size += 1
            packed[size] = CELL_END
            size += 1
        bounds[row + 1] = size
    return packed, bounds


@helper
def _row_end(data: Bytes, position: int, width: int) -> tuple[int, int]:
    """Where a row ends, and how many cells it lacks because the data is cut short."""
    while width and position < len(data):
        width -= int(data[position] == CELL_END)
        position += 1
    return position, width


@kernel
def copy_rows(
    base: Bytes,
    base_index: KeyMatrix,
    changes: Bytes,
    changes_index: KeyMatrix,
    places: Ints,
    width: Int,
) -> tuple[Bytes, Ints]:
    """Entry `n` of the base has the place `n`, and that of the changes `-2 - n`."""
    spans = np.zeros((len(places), 3), np.int64)
    bounds = np.zeros(len(places) + 1, np.int64)
    for row, place in enumerate(places):
        start, end, lacking = 0, 0, width
        if place >= 0:
            start = max(int(np.int64(base_index[place, 2])), 0)
            end, lacking = _row_end(base, start, width)
        elif place != NO_ROW:
            start = int(np.int64(changes_index[-2 - place, 2]))
            end, lacking = _row_end(changes, start, width)
        spans[row, 0], spans[row, 1] = start, end
        bounds[row + 1] = bounds[row] + end - start + lacking
    packed = np.full(bounds[-1], CELL_END, np.uint8)
    for row, place in enumerate(places):
        start, end = spans[row, 0], spans[row, 1]
        source = base if place >= 0 else changes
        for position in range(start, end):
            packed[bounds[row] + position - start] = source[position]
    return packed, bounds


@kernel
def _cut(packed: Bytes, rows: Int, width: Int, columns: Ints) -> tuple[IntMatrix, IntMatrix]:
    starts = np.zeros((rows, len(columns)), np.int64)
    ends = np.zeros_like(starts)
    bounds = np.zeros(width + 1, np.int64)
    for row in range(rows):
        bounds[0] = bounds[width]
        for cell in range(width):
            bounds[cell + 1] = _row_end(packed, bounds[cell], 1)[0]
        for at, column in enumerate(columns):
            if column >= 0:
                starts[row, at], ends[row, at] = bounds[column], bounds[column + 1] - 1
    return starts, ends


def cut_cells(packed: Bytes, rows: int, width: int, columns: Ints) -> Cells:
    """Some columns of packed rows. The column -1 is empty."""
    return Cells(packed, *_cut(packed, rows, width, columns))


def json_value(text: bytes) -> Any:
    """A value that a request could send for this cell."""
    value = text.decode(errors="replace")
    if value.startswith(chr(ARRAY_MARK)):
        return value[1:].split(chr(ITEM_BREAK)) if value[1:] else []
    return {} if value == chr(OBJECT_MARK) else value or None


def json_values(row: bytes) -> list[Any]:
    return list(map(json_value, row.split(bytes([CELL_END]))[:-1]))
