"""A request's context supplies whatever a record leaves out."""

import numpy as np

from model_store.common.compiled import IntMatrix, Ints, kernel
from model_store.features.cells.values import LEFT_OUT


@kernel
def merge_context(starts: IntMatrix, ends: IntMatrix, sizes: Ints) -> tuple[IntMatrix, IntMatrix]:
    """The records' cells alone, with each one that was left out taken from their context.

    The rows come in groups: a context, then `sizes[group]` records.
    """
    merged_starts = np.empty((sizes.sum(), starts.shape[1]), np.int64)
    merged_ends = np.empty_like(merged_starts)
    context = record = 0
    for size in sizes:
        for row in range(context + 1, context + 1 + size):
            for column in range(starts.shape[1]):
                source = context if starts[row, column] == -LEFT_OUT else row
                merged_starts[record, column] = starts[source, column]
                merged_ends[record, column] = ends[source, column]
            record += 1
        context += 1 + size
    return merged_starts, merged_ends
