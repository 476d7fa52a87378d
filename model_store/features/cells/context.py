"""A request's context supplies whatever a record leaves out.

The context is encoded once, as a row of its own before its records.
"""

import numpy as np

from model_store.common.compiled import (
    ByteMatrix,
    DoubleMatrix,
    Doubles,
    FloatMatrix,
    IdMatrix,
    Int,
    IntMatrix,
    Ints,
    KeyMatrix,
    kernel,
)
from model_store.features.cells.values import LEFT_OUT


@kernel
def source_rows(starts: IntMatrix, sizes: Ints) -> IntMatrix:
    """For each record and field, the row that has its value.

    The rows come in groups: a context, then `sizes[group]` records.
    """
    sources = np.empty((sizes.sum(), starts.shape[1]), np.int64)
    context = record = 0
    for size in sizes:
        for row in range(context + 1, context + 1 + size):
            for column in range(starts.shape[1]):
                sources[record, column] = context if starts[row, column] == -LEFT_OUT else row
            record += 1
        context += 1 + size
    return sources


@kernel
def take_encoded(
    ids: IdMatrix,
    slot_weights: FloatMatrix,
    status: ByteMatrix,
    sources: IntMatrix,
    first_slots: Ints,
) -> tuple[IdMatrix, FloatMatrix, ByteMatrix]:
    taken_ids = np.empty((len(sources), ids.shape[1]), np.int32)
    taken_weights = np.empty(taken_ids.shape, np.float32)
    taken_status = np.empty(sources.shape, np.uint8)
    for record in range(len(sources)):
        for field in range(sources.shape[1]):
            row = sources[record, field]
            taken_status[record, field] = status[row, field]
            for slot in range(first_slots[field], first_slots[field + 1]):
                taken_ids[record, slot] = ids[row, slot]
                taken_weights[record, slot] = slot_weights[row, slot]
    return taken_ids, taken_weights, taken_status


@kernel
def take_read(
    starts: IntMatrix, keys: KeyMatrix, numbers: DoubleMatrix, clock: Int, sources: IntMatrix
) -> tuple[ByteMatrix, KeyMatrix, Doubles]:
    """Which fields each record left out, its keys, and its number in the column `clock`."""
    left_out = np.empty(sources.shape, np.uint8)
    taken_keys = np.empty(sources.shape, np.uint64)
    seconds = np.full(len(sources), np.nan)
    for record in range(len(sources)):
        for field in range(sources.shape[1]):
            row = sources[record, field]
            left_out[record, field] = starts[row, field] == -LEFT_OUT
            taken_keys[record, field] = keys[row, field]
        if clock >= 0:
            seconds[record] = numbers[sources[record, clock], clock]
    return left_out, taken_keys, seconds
