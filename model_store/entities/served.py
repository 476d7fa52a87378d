"""The values that the service filled in for a request, as the impression log keeps them."""

from collections.abc import Iterator, Sequence
from math import isnan
from typing import Any, NamedTuple

import msgspec
import numpy as np

from model_store.common.compiled import Bytes
from model_store.entities.recall import Recalled
from model_store.entities.tables.rows import json_values


class RecalledRows(NamedTuple):
    """Some consecutive records of a batch."""

    recalled: Recalled
    start: int
    stop: int

    @property
    def states(self) -> Bytes:
        """Whether each has its counters. Empty for a version without any."""
        values = self.recalled.values
        return values.states[self.start : self.stop] if values else np.zeros(0, np.uint8)


class _Shared(msgspec.Struct, array_like=True):
    """Values that several records may share: a table's rows, or lists of keys."""

    names: list[str]
    columns: list[int]  # Where a table's row has each name's value
    values: list[bytes]
    which: list[int]  # For each record


class _Part(msgspec.Struct, array_like=True):
    size: int
    sent: dict[str, list[int]]  # For a field that the request did not leave out, the records
    constants: dict[str, str]
    rows: list[_Shared]
    lists: list[_Shared]
    number_names: list[str]
    numbers: bytes  # float32, a row for each record


def _span(which: np.ndarray, records: slice) -> tuple[slice, list[int]]:
    """The run of shared values that these records use, and each record's place in it."""
    own = which[records].tolist()
    return slice(own[0], own[-1] + 1), [at - own[0] for at in own]


def _part(rows: RecalledRows) -> _Part:
    schema, sent, now, joined, values = rows.recalled
    records = slice(rows.start, rows.stop)
    part = _Part(
        rows.stop - rows.start,
        {},
        {schema.clock: now} if now and schema.clock else {},
        [],
        [],
        [],
        b"",
    )
    left_out = sent.left_out[records]
    for column in np.flatnonzero(left_out.min(axis=0) == 0).tolist():
        field = schema.fields[column]
        if field.is_recalled or field.name in part.constants:
            part.sent[field.name] = np.flatnonzero(left_out[:, column] == 0).tolist()
    for fields, table, columns, places, which in joined:
        span, own = _span(which, records)
        names = [field.name for field in fields]
        part.rows.append(_Shared(names, columns.tolist(), table.rows(places[span]), own))
    if values:
        counted = schema.counted_fields
        part.number_names = [field.name for field in counted if field.type == "number"]
        part.numbers = values.numbers[records].tobytes()
        lists = (field.name for field in counted if field.type == "list")
        for name, (items, which) in zip(lists, values.lists, strict=True):
            span, own = _span(which, records)
            part.lists.append(_Shared([name], [], [row.tobytes() for row in items[span]], own))
    return part


def encode_served(pieces: Sequence[RecalledRows]) -> bytes:
    return msgspec.msgpack.encode(list(map(_part, pieces)))


def _values_of(part: _Part, record: int) -> dict[str, Any]:
    found: dict[str, Any] = dict(part.constants)
    for shared in part.rows:
        cells = [*json_values(shared.values[shared.which[record]]), None]
        found |= {name: cells[at] for name, at in zip(shared.names, shared.columns, strict=True)}
    count = len(part.number_names)
    numbers = np.frombuffer(part.numbers, np.float32, count, 4 * count * record).tolist()
    found |= {n: None if isnan(x) else x for n, x in zip(part.number_names, numbers, strict=True)}
    for shared in part.lists:
        keys = np.frombuffer(shared.values[shared.which[record]], np.uint64).tolist()
        found[shared.names[0]] = [f"#{key:016x}" for key in keys if key] or None
    for name, records in part.sent.items():
        if record in records:
            found.pop(name, None)
    return found


def served_values(served: bytes, positions: Sequence[int]) -> Iterator[dict[str, Any]]:
    """For some of a request's records, in rising order: JSON values by field."""
    parts = iter(msgspec.msgpack.decode(served, type=list[_Part]))
    first = stop = 0
    for position in positions:
        while position >= stop:
            part = next(parts)
            first, stop = stop, stop + part.size
        yield _values_of(part, position - first)
