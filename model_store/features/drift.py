"""Each field's values in a few buckets, to compare live traffic with the training rows."""

import numpy as np

from model_store.common.compiled import Bytes, DoubleMatrix, Doubles, IdMatrix, Ints
from model_store.features.schema import Schema

BUCKETS = 32
# Only a field with a vocabulary has the second.
MISSING_BUCKET, UNSEEN_BUCKET = 0, 1


def bucket_rows(schema: Schema, vocabulary_fields: Ints, counts: Ints) -> Bytes:
    """Each table row's bucket: missing, unseen, then knots or values in groups of equal mass."""
    first_rows = schema.first_rows
    buckets = np.zeros(first_rows[-1] + len(counts), np.uint8)
    for position, field in enumerate(schema.fields):
        own = np.arange(field.own_rows - 1)
        spread = max(field.ordered_rows or len(own), BUCKETS - 1)
        groups = 1 + np.minimum(own * (BUCKETS - 1) // spread, BUCKETS - 2)
        buckets[first_rows[position] + 1 : first_rows[position + 1]] = groups
        if len(rows := np.flatnonzero(vocabulary_fields == position)):
            before = np.cumsum(counts[rows]) - counts[rows]
            buckets[first_rows[-1] + rows] = 2 + before * (BUCKETS - 2) // counts[rows].sum()
    return buckets


def count_buckets(ids: IdMatrix, slots: Ints, buckets: Bytes) -> DoubleMatrix:
    """(fields, BUCKETS)"""
    places = buckets[ids[:, slots]] + np.arange(len(slots)) * BUCKETS
    counts = np.bincount(places.ravel(), minlength=len(slots) * BUCKETS)
    return counts.reshape(len(slots), BUCKETS).astype(np.float64)


def stability_index(expected: Doubles, seen: Doubles) -> tuple[float, float]:
    """A field's population stability index, less what samples of these sizes show by chance.

    Also returns three standard deviations of that chance.
    """
    used = expected + seen > 0
    # Half a record is added to each bucket in use, so that no share is zero.
    before, now = expected[used] + 0.5, seen[used] + 0.5
    chance = 1 / before.sum() + 1 / now.sum()
    before, now = before / before.sum(), now / now.sum()
    freedom = used.sum() - 1
    index = (now - before) @ np.log(now / before) - freedom * chance
    return max(float(index), 0.0), float(3 * (2 * freedom) ** 0.5 * chance)
