"""Decoded JSON values to cells, without a Python step for each value.

msgspec writes the values back as one compact, valid JSON text, which a kernel cuts into cells.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from model_store.common.compiled import Bytes, Int, IntMatrix, Ints, Keys, helper, kernel
from model_store.features.cells.normalising import normalised
from model_store.features.cells.values import (
    ARRAY_MARK,
    AS_CATEGORY,
    ITEM_BREAK,
    LEFT_OUT,
    NO_GAP_KEYS,
    OBJECT_MARK,
    REPEATED,
    Cells,
)

# Stands for a key that the record does not have.
ABSENT = msgspec.Raw(b"?")
UNUSED = -1
MAX_NESTING = 16

_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE, _OPEN_OBJECT, _CLOSE_OBJECT = b'"\\,[]{}'
_ABSENT, _N, _U, _E, _PLUS, _ZERO, _NINE = b"?nue+09"
_UNESCAPED = np.frombuffer(bytes.maketrans(b"bfnrt", b"\b\f\n\r\t"), np.uint8)
_HEX_DIGITS = np.frombuffer(bytes.maketrans(b"0123456789abcdef", bytes(range(16))), np.uint8)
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
                byte = np.uint8(16 * _HEX_DIGITS[text[position - 1]] + _HEX_DIGITS[text[position]])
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
    """Where a nested value ends, and its depth. Only a flat array has depth 1; an object has 2."""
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


@helper
def _copy_value(text: Bytes, position: int, data: Bytes, size: int) -> tuple[int, int, int]:
    """Copy the value at `position` to `data[size:]`. Returns where both end, and its depth."""
    if text[position] == _OPEN or text[position] == _OPEN_OBJECT:
        return _copy_nested(text, position, data, size)
    position, size = _copy_scalar(text, position, data, size)
    return position, size, 0


@kernel
def _split(
    text: Bytes, rows: Int, field_of_key: Ints, fields: Int
) -> tuple[Bytes, IntMatrix, IntMatrix, Ints, Ints]:
    """`text` is an array of rows, such as `[[1,?,"a"],[2,3,?]]`, in which `?` is `ABSENT`."""
    data = np.empty(len(text) + len(text) // 4, np.uint8)  # Room for added plus signs.
    starts = np.full((rows, fields), -LEFT_OUT, np.int64)
    ends = np.empty_like(starts)
    times_sent = np.zeros(len(field_of_key), np.int64)
    too_deep = np.zeros(rows, np.bool_)
    position = len("[")
    size = 0
    for row in range(rows):
        position += len("[")
        key = 0
        while text[position] != _CLOSE:
            if text[position] == _ABSENT:
                position += 1
            else:
                start = size
                position, size, depth = _copy_value(text, position, data, size)
                too_deep[row] |= depth > MAX_NESTING
                times_sent[key] += 1
                field = field_of_key[key]
                if field != UNUSED:
                    starts[row, field] = start if starts[row, field] == -LEFT_OUT else -REPEATED
                    ends[row, field] = size
            if text[position] == _COMMA:
                position += 1
            key += 1
        position += len("],")
    return data[:size], starts, ends, times_sent, np.flatnonzero(too_deep)


def to_cells(
    rows: Sequence[tuple[Any, ...]], field_of_key: Ints, fields: int
) -> tuple[Cells, Ints, Ints]:
    """Cut rows, each with a value for each key or with none, into a column for each field.

    Also returns how often each key was sent, and the rows that are nested too deeply.
    """
    text = np.frombuffer(_encode(rows), np.uint8)
    data, starts, ends, times_sent, too_deep = _split(text, len(rows), field_of_key, fields)
    return normalised(Cells(data, starts, ends)), times_sent, too_deep


def values_to_cells(values: Sequence[Any]) -> Cells:
    """One column of cells."""
    return to_cells(list(zip(values, strict=True)), np.zeros(1, np.int64), 1)[0]


@lru_cache(maxsize=256)
def keys_of_markers(markers: tuple[str, ...]) -> Keys:
    """For `Cells.read`."""
    return values_to_cells(markers).read(AS_CATEGORY).keys[:, 0] if markers else NO_GAP_KEYS
