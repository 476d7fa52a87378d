"""Keys and numbers to rows of the embedding table, with a weight for each."""

import numpy as np

from model_store.common.compiled import (
    ByteMatrix,
    DoubleMatrix,
    FloatMatrix,
    IdMatrix,
    Int,
    IntMatrix,
    Ints,
    KeyMatrix,
    Keys,
    helper,
    kernel,
)
from model_store.features.cells.values import KNOWN, LEFT_OUT, MISSING, UNSEEN
from model_store.features.schema import HOURS, WEEKDAYS, Schema

_SLOT, _ROW, _KNOTS, _OPTIONAL, _BUCKETS, _CATEGORY = range(6)
_EPOCH_WEEKDAY = 3  # 1970 began on a Thursday, and Monday is 0.


def make_plan(schema: Schema) -> tuple[IntMatrix, DoubleMatrix]:
    """The schema as arrays for `look_up`: a line per field and a closing one, and the knots."""
    first_rows = schema.first_rows
    plan = np.zeros((len(schema.fields) + 1, 6), np.int64)
    plan[:, _SLOT], plan[:, _ROW] = schema.first_slots, first_rows
    knots = np.zeros(first_rows[-1])
    for position, field in enumerate(schema.fields):
        is_category = field.type == "category"
        plan[position, _KNOTS:] = len(field.knots), field.optional, field.buckets or 0, is_category
        first = first_rows[position] + 1
        knots[first : first + len(field.knots)] = field.knots
    return plan, np.stack([knots, np.arcsinh(knots)])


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


@kernel
def find_rows(index: KeyMatrix, keys: KeyMatrix, field: Int) -> IdMatrix:
    """The row of each key in a field's vocabulary, or 0."""
    rows = np.zeros(keys.shape, np.int32)
    for record in range(keys.shape[0]):
        for item in range(keys.shape[1]):
            if keys[record, item]:
                rows[record, item] = index[_find(index, keys[record, item], field)[0], 1]
    return rows


@helper
def _blend(knots: DoubleMatrix, first: int, last: int, value: float) -> tuple[int, float]:
    """The knot at or below a value, and the next one's share.

    Blending on an asinh scale keeps a long tail from swamping the outer bins.
    """
    row = first
    for above in range(first + 1, last + 1):
        row += knots[0, above] <= value
    if row == last or value <= knots[0, row]:
        return row, 0.0
    span = knots[1, row + 1] - knots[1, row]
    return row, (np.arcsinh(value) - knots[1, row]) / span if span > 0 else 0.0


@kernel
def look_up(
    keys: KeyMatrix,
    numbers: DoubleMatrix,
    read: ByteMatrix,
    plan: IntMatrix,
    knots: DoubleMatrix,
    index: KeyMatrix,
) -> tuple[IdMatrix, FloatMatrix, ByteMatrix]:
    """Fill the slots of single values. Lists and vectors are left as if they were missing."""
    ids = np.empty((len(keys), plan[-1, _SLOT]), np.int32)
    weights = np.zeros(ids.shape, np.float32)
    status = read.copy()
    for field in range(len(plan) - 1):
        slot, stop, missing_row = plan[field, _SLOT], plan[field + 1, _SLOT], plan[field, _ROW]
        last_knot = missing_row + plan[field, _KNOTS]
        for record in range(len(keys)):
            for each in range(slot, stop):
                ids[record, each] = missing_row
            weights[record, slot] = 1
            if status[record, field] != KNOWN:
                if status[record, field] == LEFT_OUT and plan[field, _OPTIONAL]:
                    status[record, field] = MISSING
            elif plan[field, _CATEGORY]:
                found = np.int64(index[_find(index, keys[record, field], field)[0], 1])
                ids[record, slot] = found if found else missing_row + 1
                status[record, field] = KNOWN if found else UNSEEN
            elif plan[field, _BUCKETS]:
                bucket = keys[record, field] % np.uint64(plan[field, _BUCKETS])
                ids[record, slot] = missing_row + 1 + np.int64(bucket)
            elif plan[field, _KNOTS]:
                row, share = _blend(knots, missing_row + 1, last_knot, numbers[record, field])
                ids[record, slot], ids[record, slot + 1] = row, min(row + 1, last_knot)
                weights[record, slot], weights[record, slot + 1] = 1 - share, share
                if stop - slot == 4:  # A time
                    hours = np.int64(np.floor(numbers[record, field] / 3600))
                    weekday = (hours // HOURS + _EPOCH_WEEKDAY) % WEEKDAYS
                    ids[record, slot + 2] = last_knot + 1 + hours % HOURS
                    ids[record, slot + 3] = last_knot + 1 + HOURS + weekday
                    weights[record, slot + 2] = weights[record, slot + 3] = 1
    return ids, weights, status
