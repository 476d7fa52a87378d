"""The one set of rules for reading a raw value, whether it came from a file or a request.

Every value arrives as text. A category becomes a 64-bit key, a number a float.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import (
    ByteMatrix,
    Bytes,
    DoubleMatrix,
    IntMatrix,
    KeyMatrix,
    Keys,
    helper,
    kernel,
)

MAX_VALUE_BYTES = 4096
MAX_SEQUENCE_BYTES = 1 << 20

# An array becomes text as ARRAY_MARK, then its items with ITEM_BREAK between them. Anything nested
# deeper, and any object, becomes OBJECT_MARK.
OBJECT_MARK, ARRAY_MARK, ITEM_BREAK = 0x1D, 0x1E, 0x1F

# How to read a column.
AS_CATEGORY, AS_NUMBER, AS_BOOLEAN, AS_SEQUENCE = range(4)

# How a cell was read. From LEFT_OUT on, the record cannot be scored.
KNOWN, MISSING, UNSEEN, LEFT_OUT, NESTED, REPEATED, LOSSY_ID, TOO_LONG = range(8)
NOT_A_NUMBER, NOT_A_BOOLEAN, NOT_A_TIME, AMBIGUOUS_DATE, NOT_A_VECTOR, NOT_TEXT = range(8, 14)
WRONG_UNIT, WRONG_ORDER = range(14, 16)
PROBLEMS = {
    LEFT_OUT: "was left out (send null if it is unknown)",
    NESTED: "holds a list or an object, where a single value is expected",
    REPEATED: "was sent twice, in different spellings",
    LOSSY_ID: "is an id written as a float past 2^53, which has lost digits; write it as text "
    "or as an integer",
    TOO_LONG: f"is longer than the limit of {MAX_VALUE_BYTES} bytes for a value, or "
    f"{MAX_SEQUENCE_BYTES} for a list",
    NOT_A_NUMBER: "is not a number",
    NOT_A_BOOLEAN: "is not true or false, yes or no, 1 or 0",
    NOT_A_TIME: "is not a time; use ISO 8601",
    AMBIGUOUS_DATE: "could have its day or its month first; use ISO 8601 or, in a log that is "
    'trained on, give the column format = "day-first" or "month-first"',
    WRONG_UNIT: "is no likely time in the unit that the column was trained with; use that unit, or "
    "ISO 8601",
    WRONG_ORDER: "has its day and month in the other order than the column was trained with",
    NOT_A_VECTOR: "is not a vector of finite numbers of the trained length",
    NOT_TEXT: "has an item with half of a surrogate pair, which is not text",
}

_PLUS, _MINUS, _DOT, _ZERO, _NINE, _E, _SPACE = b"+-.09e "
_LOWER_CASE = 0x20


def _packed(*words: bytes) -> tuple[int, ...]:
    return tuple(int.from_bytes(bytes(byte | _LOWER_CASE for byte in word)) for word in words)


_BOOLEANS = _packed(b"true", b"false")
_YES = _packed(b"true", b"yes", b"t", b"y")
_NO = _packed(b"false", b"no", b"f", b"n")
_NO_NUMBER = _packed(b"na", b"n/a", b"#n/a", b"<na>", b"nan", b"null", b"none", b"\\n")
(_INFINITY,) = _packed(b"inf")
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(309)])


NO_GAP_KEYS = np.zeros(1, np.uint64)
LONGEST_MARKER = 32


class Readings(NamedTuple):
    """What `read_cells` makes of each cell."""

    keys: KeyMatrix
    numbers: DoubleMatrix
    status: ByteMatrix

    def flat(self) -> "Readings":
        """Of a single column, without that axis."""
        return Readings(self.keys[:, 0], self.numbers[:, 0], self.status[:, 0])


class Cells(NamedTuple):
    """Cell (row, column) is the UTF-8 text `data[starts[row, column] : ends[row, column]]`.

    A cell with no text to read has its status, negated, as its start.
    """

    data: Bytes
    starts: IntMatrix
    ends: IntMatrix

    def text(self, row: int, column: int, most_bytes: int = MAX_SEQUENCE_BYTES) -> str:
        start = self.starts[row, column]
        end = min(self.ends[row, column], start + most_bytes)
        text = self.data[start:end].tobytes().decode(errors="ignore") if start >= 0 else ""
        if text.startswith(chr(ARRAY_MARK)):
            text = f"[{text[1:].replace(chr(ITEM_BREAK), ', ')}]"
        return text.replace(chr(OBJECT_MARK), "{...}")

    def column(self, column: int) -> "Cells":
        only = slice(column, column + 1)
        return Cells(self.data, self.starts[:, only].copy(), self.ends[:, only].copy())

    def read(self, rule: int, gap_keys: Keys = NO_GAP_KEYS) -> Readings:
        """`read_cells` with one rule, and the same markers of a gap, for every column."""
        columns = self.starts.shape[1]
        rules = np.full(columns, rule, np.uint8)
        return Readings(*read_cells(*self, rules, np.tile(gap_keys, (columns, 1))))


def join_cells(pieces: Sequence[Cells]) -> Cells:
    """The pieces' rows, one after another."""
    if len(pieces) == 1:
        return pieces[0]
    starts = []
    ends = []
    shift = 0
    for piece in pieces:
        starts.append(np.where(piece.starts < 0, piece.starts, piece.starts + shift))
        ends.append(piece.ends + shift)
        shift += len(piece.data)
    data = np.concatenate([piece.data for piece in pieces])
    return Cells(data, np.concatenate(starts), np.concatenate(ends))


@helper
def _short_word(data: Bytes, start: int, end: int) -> int:
    """Up to five letters in lower case, packed as `_packed` does."""
    word = 0
    if end - start <= 5:
        for position in range(start, end):
            word = word << 8 | data[position] | _LOWER_CASE
    return word


@helper
def _trimmed(data: Bytes, start: int, end: int) -> tuple[int, int]:
    while start < end and data[start] <= _SPACE:
        start += 1
    while start < end and data[end - 1] <= _SPACE:
        end -= 1
    return start, end


@helper
def _skip_digits(data: Bytes, position: int, end: int) -> int:
    while position < end and _ZERO <= data[position] <= _NINE:
        position += 1
    return position


@helper
def _parse_number(data: Bytes, position: int, end: int) -> float:
    """A decimal number's value, or NaN. Numba has no `float(text)`."""
    sign = -1.0 if data[position] == _MINUS else 1.0
    if data[position] == _MINUS or data[position] == _PLUS:
        position += 1
    mantissa = 0
    power = 0
    digits = 0
    after_dot = False
    first = position
    while position < end:
        byte = data[position]
        if _ZERO <= byte <= _NINE:
            digits += 1
            if mantissa < 10**17:
                mantissa = mantissa * 10 + (byte - _ZERO)
            else:
                power += 1
            if after_dot:
                power -= 1
        elif byte == _DOT and not after_dot:
            after_dot = True
        else:
            break
        position += 1
    if digits == 0:
        return sign * np.inf if _short_word(data, first, end) == _INFINITY else np.nan
    if position < end:
        if data[position] | _LOWER_CASE != _E or position + 1 == end:
            return np.nan
        negative = data[position + 1] == _MINUS
        position += 2 if negative or data[position + 1] == _PLUS else 1
        if position == end or _skip_digits(data, position, end) != end or end - position > 3:
            return np.nan
        exponent = 0
        for digit in range(position, end):
            exponent = exponent * 10 + (data[digit] - _ZERO)
        power += -exponent if negative else exponent
    scale: float = _POWERS_OF_TEN[min(abs(power), 308)]
    return sign * (mantissa / scale if power < 0 else mantissa * scale)


@helper
def _category_end(data: Bytes, start: int, end: int) -> int:
    """Where the text ends once `123.0` is `123`, or -1 for a float too large to be an exact id."""
    first = start + 1 if data[start] == _MINUS else start
    stop = _skip_digits(data, first, end)
    if stop == first or stop >= end - 1 or (data[first] == _ZERO and stop > first + 1):
        return end
    after = _skip_digits(data, stop + 1, end) if data[stop] == _DOT else stop
    # Without its plus sign, an exponent may be part of a hexadecimal id such as 287130e0.
    scientific = after + 2 < end and data[after] | _LOWER_CASE == _E and data[after + 1] == _PLUS
    if (after == end or scientific) and abs(_parse_number(data, start, end)) >= 2.0**53:
        return -1
    if after != end:
        return end
    for position in range(stop + 1, end):
        if data[position] != _ZERO:
            return end
    return stop


@helper
def _case_bit(data: Bytes, start: int, end: int) -> int:
    """The bit to set in each byte: `TRUE` and `true` are one category, `NA` and `na` two."""
    return _LOWER_CASE if _short_word(data, start, end) in _BOOLEANS else 0


@helper
def _category_key(data: Bytes, start: int, end: int) -> np.uint64:
    """FNV-1a, then the SplitMix64 finaliser. Bundles store these keys, so this never changes."""
    case_bit = _case_bit(data, start, end)
    key = np.uint64(0xCBF29CE484222325)
    for position in range(start, end):
        key = (key ^ np.uint64(data[position] | case_bit)) * np.uint64(0x100000001B3)
    key = (key ^ key >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ key >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return key ^ key >> np.uint64(31)


@helper
def _parse_boolean(data: Bytes, start: int, end: int) -> float:
    word = _short_word(data, start, end)
    if word in _YES or word in _NO:
        return 1.0 if word in _YES else 0.0
    number = _parse_number(data, start, end)
    return number if number in (0.0, 1.0) else np.nan


@helper
def _is_gap(key: np.uint64, gap_keys: KeyMatrix, column: int) -> bool:
    found = False
    for marker in range(gap_keys.shape[1]):
        found |= gap_keys[column, marker] == key
    return found


@helper
def _is_marker(data: Bytes, start: int, end: int, gap_keys: KeyMatrix, column: int) -> bool:
    if not gap_keys[column, 0] or end - start > LONGEST_MARKER:
        return False
    return _is_gap(_category_key(data, start, _category_end(data, start, end)), gap_keys, column)


@kernel
def read_cells(
    data: Bytes, starts: IntMatrix, ends: IntMatrix, rules: Bytes, gap_keys: KeyMatrix
) -> tuple[KeyMatrix, DoubleMatrix, ByteMatrix]:
    """Each cell's category key (or 0), number (or NaN) and status, by its column's rule.

    `gap_keys` has each column's markers of a missing value, as category keys, padded with zeros.
    """
    keys = np.zeros(starts.shape, np.uint64)
    numbers = np.full(starts.shape, np.nan)
    status = np.zeros(starts.shape, np.uint8)
    for row in range(starts.shape[0]):
        for column in range(starts.shape[1]):
            start = starts[row, column]
            end = ends[row, column]
            rule = rules[column]
            if start < 0:
                status[row, column] = -start
                continue
            sequence = rule == AS_SEQUENCE
            if end - start > (MAX_SEQUENCE_BYTES if sequence else MAX_VALUE_BYTES):
                status[row, column] = TOO_LONG
                continue
            mark = data[start] if start < end else 0
            if mark == OBJECT_MARK or (mark == ARRAY_MARK and not sequence):
                status[row, column] = NESTED
                continue
            start, end = _trimmed(data, start, end)
            if start == end:
                status[row, column] = MISSING
            elif rule == AS_CATEGORY:
                end = _category_end(data, start, end)
                if end < 0:
                    status[row, column] = LOSSY_ID
                    continue
                key = _category_key(data, start, end)
                if _is_gap(key, gap_keys, column):
                    status[row, column] = MISSING
                else:
                    keys[row, column] = key
            elif _is_marker(data, start, end, gap_keys, column):
                status[row, column] = MISSING
            elif not sequence:
                if rule == AS_NUMBER:
                    number = _parse_number(data, start, end)
                    problem = NOT_A_NUMBER
                else:
                    number = _parse_boolean(data, start, end)
                    problem = NOT_A_BOOLEAN
                numbers[row, column] = number
                if np.isnan(number):
                    gap = _short_word(data, start, end) in _NO_NUMBER
                    status[row, column] = MISSING if gap else problem
    return keys, numbers, status


@kernel
def spell_categories(
    data: Bytes, starts: IntMatrix, ends: IntMatrix
) -> tuple[Bytes, IntMatrix, IntMatrix]:
    """A column of categories as the cells whose very bytes their keys are the hashes of."""
    spelt, new_starts, new_ends = data.copy(), starts.copy(), ends.copy()
    for row in range(len(starts)):
        start, end = _trimmed(data, starts[row, 0], ends[row, 0])
        end = _category_end(data, start, end)
        spelt[start:end] |= np.uint8(_case_bit(data, start, end))
        new_starts[row, 0], new_ends[row, 0] = start, end
    return spelt, new_starts, new_ends
