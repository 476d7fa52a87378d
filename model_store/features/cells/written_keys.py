"""Lists of categories of which only the keys are known, written as `#` and 16 hex digits each."""

import numpy as np

from model_store.common.compiled import Bytes, IntMatrix, KeyMatrix, WritableKeys, kernel
from model_store.features.cells.values import ARRAY_MARK, ITEM_BREAK, Cells

_HASH = ord("#")
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_VALUES = np.frombuffer(bytes(_DIGITS.tobytes().find(byte) % 256 for byte in range(256)), np.uint8)
_WIDTH = 17


@kernel
def _write(keys: KeyMatrix) -> tuple[Bytes, IntMatrix, IntMatrix]:
    data = np.empty(keys.size * (_WIDTH + 1), np.uint8)
    starts = np.empty((len(keys), 1), np.int64)
    ends = np.empty_like(starts)
    size = 0
    for row in range(len(keys)):
        starts[row, 0] = size
        for key in keys[row]:
            if key:
                data[size] = ARRAY_MARK if size == starts[row, 0] else ITEM_BREAK
                data[size + 1] = _HASH
                for digit in range(16):
                    data[size + 2 + digit] = _DIGITS[
                        key >> np.uint64(60 - 4 * digit) & np.uint64(15)
                    ]
                size += _WIDTH + 1
        ends[row, 0] = size
    return data[:size], starts, ends


def write_keys(keys: KeyMatrix) -> Cells:
    """A list for each row, of its keys that are not 0."""
    return Cells(*_write(keys))


@kernel
def read_keys(data: Bytes, starts: IntMatrix, ends: IntMatrix, keys: WritableKeys) -> None:
    """Puts the key of each item that is written as one in place of the key of its text."""
    for row in range(starts.shape[0]):
        for item in range(starts.shape[1]):
            start = starts[row, item]
            if start >= 0 and ends[row, item] - start == _WIDTH and data[start] == _HASH:
                key = np.uint64(0)
                largest = 0
                for position in range(start + 1, start + _WIDTH):
                    largest = max(largest, _VALUES[data[position]])
                    key = key << np.uint64(4) | np.uint64(_VALUES[data[position]])
                if largest < 16:
                    keys[row, item] = key
