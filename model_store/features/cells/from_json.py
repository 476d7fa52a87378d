"""Decoded JSON values to cells, without a Python step for each value.

msgspec writes the values back as one compact, valid JSON text, which a kernel cuts into cells.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from model_store.common.compiled import Bytes, Int, IntMatrix, Ints, helper, kernel
from model_store.features.cells.normalising import normalised
from model_store.features.cells.values import (
    ARRAY_MARK,
    ITEM_BREAK,
    LEFT_OUT,
    OBJECT_MARK,
    REPEATED,
    Cells,
)

# Stands for a key that the record does not have.
ABSENT = msgspec.Raw(b"?")
UNUSED = -1

_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE, _OPEN_OBJECT, _CLOSE_OBJECT = b'"\\,[]{}'
_ABSENT, _N, _U, _E, _PLUS, _ZERO, _NINE = b"?nue+09"
_UNESCAPED = np.frombuffer(bytes.maketrans(b"bfnrt", b"\b\f\n\r\t"), np.uint8)
_encode = msgspec.json.Encoder().encode


@helper
def _copy_string(text: Bytes, position: int, data: Bytes, size: int) -> tuple[int, int]:
    position += 1
    while text[position] != _QUOTE:
        byte = text[position]
        if byte == _BACKSLASH:
            position += 1
            byte = _UNESCAPED[text[position]]
            if byte == _U:  # msgspec writes only control characters as \u00XX.
                position += 4
                low = text[position]
                byte = np.uint8((text[position - 1] & 1) * 16 + (low & 15) + (low > _NINE) * 9)
        data[size] = byte
        size += 1
        position += 1
    return position + 1, size


@helper
def _copy_literal(text: Bytes, position: int, data: Bytes, size: int) -> tuple[int, int]:
    while text[position] != _COMMA and text[position] != _CLOSE:
        data[size] = text[position]
        size += 1
        position += 1
        # 1e+16 is a float to the rules for categories; 1e16 could be a hexadecimal id.
        if text[position - 1] == _E and _ZERO <= text[position] <= _NINE:
            data[size] = _PLUS
            size += 1
    return position, size


@helper
def _copy_scalar(text: Bytes, position: int, data: Bytes, size: int) -> tuple[int, int]:
    if text[position] == _QUOTE:
        return _copy_string(text, position, data, size)
    if text[position] == _N:
        return position + len("null"), size
    return _copy_literal(text, position, data, size)


@helper
def _skip_nested(text: Bytes, position: int, scratch: Bytes, size: int) -> tuple[int, int]:
    """Where a nested value ends, and its depth, in which an object counts as no flat array."""
    depth = deepest = 0
    while True:
        byte = text[position]
        if byte == _QUOTE:
            position = _copy_string(text, position, scratch, size)[0]
            continue
        position += 1
        if byte in (_OPEN, _OPEN_OBJECT):
            depth += 1
            deepest = max(deepest, depth, 2 if byte == _OPEN_OBJECT else 1)
        elif byte in (_CLOSE, _CLOSE_OBJECT):
            depth -= 1
            if depth == 0:
                return position, deepest


@helper
def _copy_nested(text: Bytes, position: int, data: Bytes, size: int) -> tuple[int, int, int]:
    end, depth = _skip_nested(text, position, data, size)
    data[size] = ARRAY_MARK if depth == 1 else OBJECT_MARK
    size += 1
    position += 1
    while depth == 1 and position < end - 1:
        position, size = _copy_scalar(text, position, data, size)
        if text[position] == _COMMA:
            data[size] = ITEM_BREAK
            size += 1
            position += 1
    return end, size, depth


@kernel
def _split(
    text: Bytes, sizes: Ints, field_of_key: Ints, fields: Int
) -> tuple[Bytes, IntMatrix, IntMatrix, Ints, Ints]:
    data = np.empty(len(text) + len(text) // 4, np.uint8)  # Room for added plus signs.
    starts = np.empty((sizes.sum() + 1, fields), np.int64)  # The last row holds the context.
    ends = np.empty_like(starts)
    sent = np.zeros(len(field_of_key), np.int64)
    depths = np.zeros(len(sizes), np.int64)
    context = len(starts) - 1
    position, size, first = 1, 0, 0
    for group in range(len(sizes)):
        for member in range(-1, sizes[group]):
            row = context if member < 0 else first + member
            for field in range(fields):
                starts[row, field] = -LEFT_OUT
            position += 1
            key = 0
            while text[position] != _CLOSE:
                byte, start = text[position], size
                if byte == _ABSENT:
                    position += 1
                elif byte in (_OPEN, _OPEN_OBJECT):
                    position, size, depth = _copy_nested(text, position, data, size)
                    depths[group] = max(depths[group], depth)
                else:
                    position, size = _copy_scalar(text, position, data, size)
                if byte != _ABSENT:
                    sent[key] += 1
                    field = field_of_key[key]
                    if field != UNUSED:
                        repeated = starts[row, field] != -LEFT_OUT
                        starts[row, field] = -REPEATED if repeated else start
                        ends[row, field] = size
                position += text[position] == _COMMA
                key += 1
            position += 2
            for field in range(fields):
                if starts[row, field] == -LEFT_OUT:
                    starts[row, field] = starts[context, field]
                    ends[row, field] = ends[context, field]
        first += sizes[group]
    return data[:size], starts[:context], ends[:context], sent, depths


def to_cells(
    rows: Sequence[tuple[Any, ...]], sizes: Sequence[int], field_of_key: Ints, fields: int
) -> tuple[Cells, Ints, Ints]:
    """Cut groups of records into cells.

    `rows` holds, for each group, its context (which may be empty) and then its `sizes[group]`
    records, with a value for each key. Also returns how often each key was sent, and how deeply
    each group's values are nested.
    """
    text = np.frombuffer(_encode(rows), np.uint8)
    data, starts, ends, sent, depths = _split(text, np.array(sizes), field_of_key, fields)
    return normalised(Cells(data, starts, ends)), sent, depths


def values_to_cells(values: Sequence[Any]) -> Cells:
    """One column of cells."""
    return to_cells([(), *zip(values, strict=True)], [len(values)], np.zeros(1, np.int64), 1)[0]
