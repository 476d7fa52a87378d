"""The encoder that training, batch scoring and requests all go through."""

from typing import NamedTuple

import numpy as np

from model_store.common.compiled import (
    ByteMatrix,
    Bytes,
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
from model_store.features.types.base import Encoding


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
    def __init__(self, schema: Schema, index: KeyMatrix) -> None:
        self.schema = schema
        self.index = index
        fields, places = schema.fields, schema.places
        self._rules = np.array([field.rule for field in fields], np.uint8)
        self._gap_keys = np.zeros((len(fields), max(len(f.gap_keys) for f in fields)), np.uint64)
        for keys, field in zip(self._gap_keys, fields, strict=True):
            keys[: len(field.gap_keys)] = field.gap_keys
        self._optional = np.array([field.optional for field in fields], np.uint8)
        self.first_slots = np.array(schema.first_slots)
        self._missing_ids = np.repeat(schema.first_rows[:-1], np.diff(self.first_slots))
        self._serving_values = [
            (column, np.frombuffer(field.serving_value.encode(), np.uint8))
            for column, field in enumerate(fields)
            if field.serving_value is not None
        ]
        self._steps = []
        for field_type in dict.fromkeys(type(field) for field in fields):
            own = [place for place in places if type(fields[place.column]) is field_type]
            self._steps.append(field_type.encoder([fields[p.column] for p in own], own, index))

    def encode(self, cells: Cells) -> Encoded:
        """Encode cells with a column per field. Check `first_problem` before trusting a record."""
        for column, text in self._serving_values:
            data, starts, ends = cells.data, cells.starts.copy(), cells.ends.copy()
            left_out = starts[:, column] == -LEFT_OUT
            starts[left_out, column], ends[left_out, column] = len(data), len(data) + len(text)
            cells = Cells(np.concatenate([data, text]), starts, ends)
        keys, numbers, status = read_cells(*cells, self._rules, self._gap_keys)
        ids, slot_weights = _all_missing(
            status, self._optional, self._missing_ids, self.first_slots
        )
        batch = Encoding(cells, keys, numbers, status, ids, slot_weights)
        for step in self._steps:
            step(batch)
        return Encoded(ids, slot_weights, status)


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
