"""Each field's values in a few buckets, to compare live traffic with the training rows."""

import numpy as np

from model_store.common.compiled import Bytes, DoubleMatrix, Doubles, IdMatrix, Ints
from model_store.features.schema import Schema

BUCKETS = 32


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


def stability_index(expected: DoubleMatrix, seen: DoubleMatrix) -> Doubles:
    """Each field's population stability index, less what samples of these sizes show by chance."""
    used = (expected + seen > 0).astype(float)
    # Half a record is added to each bucket in use, so that no share is zero.
    expected_total = (expected + used / 2).sum(axis=1)
    seen_total = (seen + used / 2).sum(axis=1)
    before = (expected + 0.5) / expected_total[:, None]
    now = (seen + 0.5) / seen_total[:, None]
    index = (used * (now - before) * np.log(now / before)).sum(axis=1)
    chance = (used.sum(axis=1) - 1) * (1 / expected_total + 1 / seen_total)
    return np.asarray(np.maximum(index - chance, 0))
