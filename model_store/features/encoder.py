"""The encoder that training, batch scoring and requests all go through."""

from typing import NamedTuple

import numpy as np

from model_store.common.compiled import ByteMatrix, DoubleMatrix, FloatMatrix, IdMatrix, KeyMatrix
from model_store.common.errors import quoted
from model_store.features.cells import values
from model_store.features.cells.items import split_items
from model_store.features.cells.times import are_settled, read_times
from model_store.features.cells.values import (
    AS_CATEGORY,
    AS_NUMBER,
    KNOWN,
    LEFT_OUT,
    MISSING,
    UNSEEN,
    Cells,
)
from model_store.features.index import find_rows, look_up, make_plan
from model_store.features.schema import Field, Schema

_RULES = {
    "category": AS_CATEGORY,
    "hashed": AS_CATEGORY,
    "number": AS_NUMBER,
    "time": AS_NUMBER,
    "boolean": values.AS_BOOLEAN,
    "list": values.AS_SEQUENCE,
    "vector": values.AS_SEQUENCE,
}
# A vector's standardised entries and an item's weight stop here, so no outlier can overflow.
_LARGEST_WEIGHT = 10.0


class Encoded(NamedTuple):
    ids: IdMatrix  # (records, slots)
    weights: FloatMatrix  # (records, slots)
    status: ByteMatrix  # (records, fields)


class ValueReader:
    """Reads cells with a column per field; needs no vocabulary."""

    def __init__(self, fields: list[Field]) -> None:
        self._rules = np.array([_RULES[field.type] for field in fields], np.uint8)
        self._times = [(at, field) for at, field in enumerate(fields) if field.type == "time"]

    def read(self, cells: Cells) -> tuple[KeyMatrix, DoubleMatrix, ByteMatrix]:
        keys, numbers, status = values.read_cells(*cells, self._rules)
        if self._times:
            settled = are_settled(numbers, status)
            for column, field in self._times:
                if not settled[column]:
                    read_times(cells, column, numbers[:, column], status[:, column], field.format)
        return keys, numbers, status


class Encoder:
    def __init__(self, schema: Schema, index: KeyMatrix) -> None:
        self.schema = schema
        self.index = index
        self._reader = ValueReader(schema.fields)
        self._plan, self._knots = make_plan(schema)
        self._first_slots, self._first_rows = schema.first_slots, schema.first_rows
        self._owners = schema.vocabulary_owners
        fields = list(enumerate(schema.fields))
        self._sequences = [(at, field) for at, field in fields if field.type in ("list", "vector")]
        self._serving_values = [
            (at, np.frombuffer(field.serving_value.encode(), np.uint8))
            for at, field in fields
            if field.serving_value is not None
        ]

    def encode(self, cells: Cells) -> Encoded:
        """Encode cells with a column per field. Check `first_problem` before trusting a record."""
        for column, text in self._serving_values:
            data, starts, ends = cells
            left_out = starts[:, column] == -LEFT_OUT
            starts[left_out, column], ends[left_out, column] = len(data), len(data) + len(text)
            cells = Cells(np.concatenate([data, text]), starts, ends)
        read = self._reader.read(cells)
        encoded = Encoded(*look_up(*read, self._plan, self._knots, self.index))
        for column, field in self._sequences:
            encode = self._encode_list if field.type == "list" else self._encode_vector
            ids, weights, found = encode(cells.column(column), column, field)
            status = encoded.status[:, column]
            np.copyto(status, found, where=status == KNOWN)
            present = (status != MISSING)[:, None]
            slots = slice(self._first_slots[column], self._first_slots[column + 1])
            np.copyto(encoded.ids[:, slots], ids, where=present)
            np.copyto(encoded.weights[:, slots], weights, where=present)
        return encoded

    def _encode_list(self, cells: Cells, column: int, field: Field) -> Encoded:
        """The mean of the items' rows, or their weighted sum. A list of unseen items is unseen."""
        items, item_weights, counts = split_items(cells, field)
        keys, _, read = items.read(AS_CATEGORY)
        rows = find_rows(self.index, keys, self._owners[column])
        status = np.where(rows.any(axis=1), KNOWN, UNSEEN)
        status[counts == 0] = MISSING
        weights = (read == KNOWN).astype(np.float32)
        if item_weights:
            _, numbers, weights_read = item_weights.read(AS_NUMBER)
            read = np.maximum(read, weights_read)
            damped = np.arcsinh(np.nan_to_num(numbers, nan=1.0)) / np.arcsinh(1.0)
            weights *= np.clip(damped, -_LARGEST_WEIGHT, _LARGEST_WEIGHT)
        else:
            weights /= np.clip(counts, 1, field.slots)[:, None]
        worst = read.max(axis=1)
        status = np.where(worst >= LEFT_OUT, worst, status).astype(np.uint8)
        return Encoded(np.where(rows, rows, self._first_rows[column] + 1), weights, status)

    def _encode_vector(self, cells: Cells, column: int, field: Field) -> Encoded:
        """A learned projection: each entry has a row, which its standardised value weighs."""
        items, _, counts = split_items(cells, field)
        numbers = items.read(AS_NUMBER)[1]
        complete = (counts == field.slots) & np.isfinite(numbers).all(axis=1)
        status = np.where(complete, KNOWN, values.NOT_A_VECTOR).astype(np.uint8)
        status[counts == 0] = MISSING
        with np.errstate(over="ignore"):
            standard = np.nan_to_num((numbers - field.means) / field.deviations)
        weights = np.clip(standard, -_LARGEST_WEIGHT, _LARGEST_WEIGHT) / np.sqrt(field.slots)
        rows = self._first_rows[column] + 1 + np.arange(field.slots, dtype=np.int32)
        return Encoded(rows, weights, status)


def largest_total_weight(field: Field) -> float:
    """The most that the sizes of a value's weights can add up to."""
    if field.weighted or field.type == "vector":
        return _LARGEST_WEIGHT * field.slots
    return 3 if field.type == "time" else 1


def first_problem(status: ByteMatrix) -> tuple[int, int] | None:
    """The record and field of the first cell that cannot be scored."""
    if not status.size or status.max() < LEFT_OUT:
        return None
    record, field = np.argwhere(status >= LEFT_OUT)[0]
    return int(record), int(field)


def describe_problem(name: str, status: int, text: str) -> str:
    value = f": the value {quoted(text)}" if text else ""
    return f"field {quoted(name)}{value} {values.PROBLEMS[status]}"
