"""Embedding lookup: each field's vector is the weighted sum of its slots' rows."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from model_store.compiled import FloatMatrix, IdMatrix, Ints, kernel

# Given ids, returns them with each one that it has fetched replaced by ~(its place among the
# fetched rows), and those rows.
RowFetcher = Callable[[IdMatrix], tuple[IdMatrix, FloatMatrix]]


@kernel
def gather(
    table: FloatMatrix, ids: IdMatrix, fetched: FloatMatrix, weights: FloatMatrix, first_slots: Ints
) -> NDArray[np.float32]:
    """Returns (records, fields, width). A negative id names a row of `fetched`."""
    fields, width = len(first_slots) - 1, table.shape[1]
    vectors = np.zeros((len(ids), fields, width), np.float32)
    for record in range(len(ids)):
        for field in range(fields):
            for slot in range(first_slots[field], first_slots[field + 1]):
                row, weight = ids[record, slot], weights[record, slot]
                if row >= 0:
                    for column in range(width):
                        vectors[record, field, column] += weight * table[row, column]
                else:
                    for column in range(width):
                        vectors[record, field, column] += weight * fetched[~row, column]
    return vectors
