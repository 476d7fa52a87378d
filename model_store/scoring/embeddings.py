"""Embedding lookup: each field's vector is the weighted sum of its slots' rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from model_store.common.compiled import FloatMatrix, IdMatrix, Ints, kernel


class Fetched(NamedTuple):
    """Rows from elsewhere than the table, and the ids with ~(its place) for each of those."""

    ids: IdMatrix
    rows: FloatMatrix


@kernel
def gather(
    table: FloatMatrix,
    ids: IdMatrix,
    fetched: FloatMatrix,
    slot_weights: FloatMatrix,
    first_slots: Ints,
) -> NDArray[np.float32]:
    """Returns (records, fields, width). A negative id names a row of `fetched`."""
    fields, width = len(first_slots) - 1, table.shape[1]
    vectors = np.empty((len(ids), fields, width), np.float32)
    # Field by field, so that the cache misses of a rare field's rows overlap.
    for field in range(fields):
        for slot in range(first_slots[field], first_slots[field + 1]):
            first = slot == first_slots[field]
            for record in range(len(ids)):
                row, weight = ids[record, slot], slot_weights[record, slot]
                for column in range(width):
                    value = weight * (table[row, column] if row >= 0 else fetched[~row, column])
                    vectors[record, field, column] = (
                        value if first else vectors[record, field, column] + value
                    )
    return vectors
