"""The hash table from a vocabulary's keys to rows of the embedding table."""

import numpy as np

from model_store.common.compiled import (
    IdMatrix,
    Int,
    IntMatrix,
    Ints,
    KeyMatrix,
    Keys,
    WritableIds,
    WritableStatus,
    helper,
    kernel,
)
from model_store.features.cells.values import KNOWN, UNSEEN


@helper
def _find(index: KeyMatrix, key: np.uint64, field: int) -> tuple[int, np.uint64]:
    """The index entry that holds a field's key, or the empty one where it belongs."""
    key += np.uint64(field) * np.uint64(0x9E3779B97F4A7C15)
    mask = len(index) - 1
    entry = np.int64(key & np.uint64(mask))
    while index[entry, 1] != 0 and index[entry, 0] != key:
        entry = (entry + 1) & mask
    return entry, key  # type: ignore[return-value]


@kernel
def build_index(keys: Keys, fields: Ints, first_row: Int) -> KeyMatrix:
    """An open-addressing table of (key, row), at most half full, that workers map and share."""
    size = 2
    while size < 2 * len(keys):
        size *= 2
    index = np.zeros((size, 2), np.uint64)
    for position in range(len(keys)):
        entry, key = _find(index, keys[position], fields[position])
        index[entry, 0] = key
        index[entry, 1] = first_row + position
    return index


# For an encoder that only reads and checks values
NO_VOCABULARY = np.zeros((2, 2), np.uint64)


@kernel
def find_rows(index: KeyMatrix, keys: KeyMatrix, field: Int) -> IdMatrix:
    """The row of each key in a field's vocabulary, or 0."""
    rows = np.zeros(keys.shape, np.int32)
    for record in range(keys.shape[0]):
        for item in range(keys.shape[1]):
            if keys[record, item]:
                rows[record, item] = index[_find(index, keys[record, item], field)[0], 1]
    return rows


@kernel
def encode_categories(
    index: KeyMatrix, keys: KeyMatrix, places: IntMatrix, ids: WritableIds, status: WritableStatus
) -> None:
    """`find_rows` for all the category fields of a batch. `places` has a `Place` for each."""
    for column, slot, missing_row, vocabulary in places:
        for record in range(len(keys)):
            if status[record, column] == KNOWN:
                row = np.int64(index[_find(index, keys[record, column], vocabulary)[0], 1])
                ids[record, slot] = row if row else missing_row + 1
                status[record, column] = KNOWN if row else UNSEEN
