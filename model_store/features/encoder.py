"""The encoder that training, batch scoring and requests all go through."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import (
    ByteMatrix,
    Bytes,
    DoubleMatrix,
    FloatMatrix,
    IdMatrix,
    Ints,
    KeyMatrix,
    WritableStatus,
    kernel,
)
from model_store.common.errors import quoted
from model_store.features.cells.values import (
    LEFT_OUT,
    MISSING,
    PROBLEMS,
    Cells,
    read_cells,
)
from model_store.features.schema import Schema
from model_store.features.types.base import Encoding, Field

_NO_KEYS = np.zeros((0, 0), np.uint64)
_NO_CELLS = Cells(np.zeros(0, np.uint8), *np.zeros((2, 0, 0), np.int64))


class Encoded(NamedTuple):
    ids: IdMatrix  # (records, slots)
    slot_weights: FloatMatrix  # (records, slots)
    status: ByteMatrix  # (records, fields)


@kernel
def _all_missing(
    status: WritableStatus, optional: Bytes, missing_ids: Ints, first_slots: Ints
) -> tuple[IdMatrix, FloatMatrix]:
    """Ids and slot weights as if each value were missing, which a left-out optional one now is."""
    ids = np.empty((len(status), len(missing_ids)), np.int32)
    slot_weights = np.zeros(ids.shape, np.float32)
    for record in range(len(status)):
        for slot in range(len(missing_ids)):
            ids[record, slot] = missing_ids[slot]
        for field in range(len(optional)):
            slot_weights[record, first_slots[field]] = 1
            if optional[field] and status[record, field] == LEFT_OUT:
                status[record, field] = MISSING
    return ids, slot_weights


class Encoder:
    def __init__(self, schema: Schema, index: KeyMatrix, only: list[int] | None = None) -> None:
        """With `only`, it takes and gives just these columns of the schema."""
        self.schema = schema
        self.index = index
        self.columns = np.array(range(len(schema.fields)) if only is None else only, np.int64)
        fields = [schema.fields[column] for column in self.columns]
        self.first_slots = np.cumsum([0, *(field.slots for field in fields)])
        in_schema = schema.places
        places = [
            in_schema[column]._replace(column=at, first_slot=int(self.first_slots[at]))
            for at, column in enumerate(self.columns)
        ]
        self._rules = np.array([field.rule for field in fields], np.uint8)
        self._gap_keys = np.zeros((len(fields), max(len(f.gap_keys) for f in fields)), np.uint64)
        for keys, field in zip(self._gap_keys, fields, strict=True):
            keys[: len(field.gap_keys)] = field.gap_keys
        self._optional = np.array(list(map(schema.may_be_left_out, fields)), np.uint8)
        missing_rows = [place.missing_row for place in places]
        self._missing_ids = np.repeat(missing_rows, np.diff(self.first_slots))
        self._serving_values = [
            (column, np.frombuffer(field.serving_value.encode(), np.uint8))
            for column, field in enumerate(fields)
            if field.serving_value is not None
        ]
        self._steps = []
        for field_type in dict.fromkeys(type(field) for field in fields):
            own = [place for place in places if type(fields[place.column]) is field_type]
            self._steps.append(field_type.encoder([fields[p.column] for p in own], own, index))

    def of_fields(self, fields: Iterable[Field]) -> "Encoder":
        return Encoder(self.schema, self.index, [self.schema.column_of(f.name) for f in fields])

    def encode(self, cells: Cells) -> Encoded:
        """Encode cells with a column per field. Check `first_problem` before trusting a record."""
        batch = self.run(cells)
        return Encoded(batch.ids, batch.slot_weights, batch.status)

    def run(self, cells: Cells) -> Encoding:
        """`encode`, with the keys and numbers that it read on the way."""
        for column, text in self._serving_values:
            data, starts, ends = cells.data, cells.starts.copy(), cells.ends.copy()
            left_out = starts[:, column] == -LEFT_OUT
            starts[left_out, column], ends[left_out, column] = len(data), len(data) + len(text)
            cells = Cells(np.concatenate([data, text]), starts, ends)
        return self._finish(cells, *read_cells(*cells, self._rules, self._gap_keys))

    def run_on_numbers(self, numbers: DoubleMatrix) -> Encoding:
        """For number fields whose values were never text. NaN is missing."""
        status = np.isnan(numbers).view(np.uint8)  # KNOWN is 0, and MISSING 1.
        return self._finish(_NO_CELLS, _NO_KEYS, numbers, status)

    def _finish(
        self, cells: Cells, keys: KeyMatrix, numbers: DoubleMatrix, status: ByteMatrix
    ) -> Encoding:
        ids, slot_weights = _all_missing(
            status, self._optional, self._missing_ids, self.first_slots
        )
        batch = Encoding(cells, keys, numbers, status, ids, slot_weights)
        for step in self._steps:
            step(batch)
        return batch


@kernel
def first_problem(status: ByteMatrix) -> tuple[int, int] | None:
    """The record and field of the first cell that cannot be scored."""
    for record in range(len(status)):
        for field in range(status.shape[1]):
            if status[record, field] >= LEFT_OUT:
                return record, field
    return None


def describe_problem(name: str, status: int, text: str) -> str:
    value = f": the value {quoted(text)}" if text else ""
    return f"field {quoted(name)}{value} {PROBLEMS[status]}"
