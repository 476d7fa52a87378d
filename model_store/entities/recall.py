"""Filling in what a request leaves to the service: its time, its stored fields and its counters."""

import time
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import (
    ByteMatrix,
    FloatMatrix,
    IdMatrix,
    IntMatrix,
    Ints,
    KeyMatrix,
    WritableIds,
    WritableKeys,
    WritableStatus,
    WritableWeights,
    kernel,
)
from model_store.common.names import fold_name
from model_store.entities.counters.feed import Feed, counters_of
from model_store.entities.counters.values import CounterReader, Counts, Values
from model_store.entities.memory import Memory
from model_store.entities.snapshots import EncodedRows, Snapshot, Snapshots
from model_store.entities.tables.rows import NO_ROW
from model_store.entities.tables.segment import Segment
from model_store.entities.tables.table import Table, TableManifest
from model_store.features.cells.from_json import values_to_cells
from model_store.features.cells.values import LEFT_OUT
from model_store.features.cells.written_keys import write_keys
from model_store.features.encoder import Encoded, Encoder
from model_store.features.requests.encoding import Sent
from model_store.features.schema import Schema
from model_store.features.types.base import Encoding, Field


@kernel
def _fill(
    ids: WritableIds,
    slot_weights: WritableWeights,
    status: WritableStatus,
    keys: WritableKeys,
    left_out: ByteMatrix,
    plan: IntMatrix,
    rows: Ints,
    from_ids: IdMatrix,
    from_weights: FloatMatrix,
    from_status: ByteMatrix,
    from_keys: KeyMatrix,
) -> None:
    """A record whose row is negative stays as it is, and so does a value that cannot be read."""
    for record, row in enumerate(rows):
        for field in range(len(plan) if row >= 0 else 0):
            column, slot, own_slot, slots, key_column = plan[field]
            if left_out[record, column] and from_status[row, field] < LEFT_OUT:
                status[record, column] = from_status[row, field]
                for at in range(slots):
                    ids[record, slot + at] = from_ids[row, own_slot + at]
                    slot_weights[record, slot + at] = from_weights[row, own_slot + at]
                if key_column >= 0:
                    keys[record, column] = from_keys[row, key_column]


class _Fields:
    """Some fields that are encoded apart, and then copied into the records."""

    def __init__(
        self, encoder: Encoder, fields: list[Field], counted_by: Collection[str] = ()
    ) -> None:
        self.fields = fields
        self.encoder = own = encoder.of_fields(fields)
        is_counted_by = np.array([fold_name(field.name) in counted_by for field in fields])
        self._counted_by = np.flatnonzero(is_counted_by)
        key_columns = np.where(is_counted_by, np.cumsum(is_counted_by) - 1, -1)
        slots = own.first_slots
        steps = own.columns, encoder.first_slots[own.columns], slots[:-1], np.diff(slots)
        self._plan = np.stack([*steps, key_columns], axis=1)

    def rows_of(self, batch: Encoding) -> EncodedRows:
        return EncodedRows.of(batch, self._counted_by)

    def fill(self, encoded: Encoded, sent: Sent, rows: Ints, source: EncodedRows) -> None:
        ids, slot_weights, status = encoded
        _fill(ids, slot_weights, status, sent.keys, sent.left_out, self._plan, rows, *source)


class Joined(NamedTuple):
    """The rows that some records had in one table."""

    fields: list[Field]
    table: Table
    columns: Ints
    places: Ints
    which: Ints  # For each record, an index into `places`


class _StoredFields(_Fields):
    snapshot: Snapshot | None = None
    prepared_for: Segment | None = None
    _columns: tuple[TableManifest, Ints] | None = None

    def columns_in(self, table: Table) -> Ints:
        if not (known := self._columns) or known[0] is not table.manifest:
            known = self._columns = table.manifest, table.columns_of(self.fields)
        return known[1]

    def encode_rows(self, table: Table, places: Ints) -> EncodedRows:
        return self.rows_of(self.encoder.run(table.cells(places, self.columns_in(table))))

    def join(self, encoded: Encoded, sent: Sent, table: Table, key_column: int) -> Joined:
        places, which = table.find(sent.keys[:, key_column], sent.seconds)
        is_left = places != NO_ROW
        if (snapshot := self.snapshot) and snapshot.base is table.base:
            self.fill(encoded, sent, places[which], snapshot.rows)
            is_left = places < NO_ROW
        if is_left.any():
            rows = np.where(is_left, np.cumsum(is_left) - 1, NO_ROW)[which]
            self.fill(encoded, sent, rows, self.encode_rows(table, places[is_left]))
        return Joined(self.fields, table, self.columns_in(table), places, which)


class Recalled(NamedTuple):
    """What was filled in for a batch."""

    schema: Schema
    sent: Sent
    now: str  # The time of the records that left theirs out, if any did
    joined: list[Joined]
    values: Values | None


class Recall:
    def __init__(self, encoder: Encoder, memory: Memory, counted_by: Collection[str] = ()) -> None:
        """The keys of the stored fields in `counted_by` are filled in too."""
        self._schema = schema = encoder.schema
        self._memory = memory
        counted_by = {*counted_by, *(name for each in counters_of(schema) for name in each.by)}
        self._stored = {
            key: _StoredFields(encoder, fields, counted_by)
            for key, fields in schema.stored_fields.items()
        }
        self._key_columns = {key: schema.column_of(key) for key in self._stored}
        self._clock = _Fields(encoder, [schema.field(schema.clock)]) if schema.clock else None
        self._now: tuple[int, str, EncodedRows] | None = None
        counted = schema.counted_fields
        self._counted = [field.counted for field in counted if field.counted]
        numbers = [field for field in counted if field.type == "number"]
        self._numbers = _Fields(encoder, numbers) if numbers else None
        self._lists = [_Fields(encoder, [field]) for field in counted if field.type == "list"]
        self._reader: CounterReader | None = None

    def prepare(self, snapshots: Snapshots, version_id: str) -> None:
        """Encode each table that is new. The users' is not, since a request reads one row of it."""
        for key, stored in self._stored.items():
            table = self._memory.table(key)
            if key != self._schema.user and table and stored.prepared_for is not table.base:
                stored.prepared_for = table.base  # Even if it fails: scores do not depend on it.
                stored.snapshot = None
                slots = int(stored.encoder.first_slots[-1])
                stored.snapshot = snapshots.open(version_id, table, stored.encode_rows, slots)

    def _fill_time(self, encoded: Encoded, sent: Sent) -> str:
        if not (is_untimed := np.isnan(sent.seconds)).any():
            return ""
        second = int(time.time())
        sent.seconds[is_untimed] = second
        if not self._clock:
            return ""
        if not (now := self._now) or now[0] != second:
            text = datetime.fromtimestamp(second, UTC).isoformat()
            rows = self._clock.rows_of(self._clock.encoder.run(values_to_cells([text])))
            now = self._now = second, text, rows
        self._clock.fill(encoded, sent, np.zeros(len(is_untimed), np.int64), now[2])
        return now[1]

    @cached_property
    def _no_counts(self) -> Counts:
        return Counts(Feed.of(self._schema, ()))

    def _fill_counters(self, encoded: Encoded, sent: Sent) -> Values | None:
        if not self._counted:
            return None
        counts = self._memory.counters.current or self._no_counts
        if not (reader := self._reader) or reader.feed is not counts.feed:
            reader = self._reader = CounterReader(self._schema, self._counted, counts.feed)
        values = reader.read(counts, sent.keys, sent.seconds)
        if numbers := self._numbers:
            batch = numbers.encoder.run_on_numbers(values.numbers.astype(np.float64))
            numbers.fill(encoded, sent, np.arange(len(sent.seconds)), numbers.rows_of(batch))
        for field, (items, which) in zip(self._lists, values.lists, strict=True):
            field.fill(encoded, sent, which, field.rows_of(field.encoder.run(write_keys(items))))
        return values

    def fill(self, encoded: Encoded, sent: Sent, cached: Mapping[str, Table] = {}) -> Recalled:
        """Changes both in place. A `cached` table stands in for the store's."""
        now = self._fill_time(encoded, sent)
        joined = [
            stored.join(encoded, sent, table, self._key_columns[key])
            for key, stored in self._stored.items()
            if (table := cached.get(key) or self._memory.table(key))
        ]
        return Recalled(self._schema, sent, now, joined, self._fill_counters(encoded, sent))
