"""A batch with the stored and counted fields that it leaves out, as of each row's time."""

import time
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from model_store.common.compiled import Doubles, Ints, KeyMatrix, Keys
from model_store.common.names import fold_name
from model_store.entities.counters.values import (
    FEED_STOPPED,
    STATE_NAMES,
    TOO_OLD,
    CounterReader,
    Counts,
)
from model_store.entities.tables.rows import NO_ROW, cut_cells
from model_store.entities.tables.table import Table
from model_store.features.cells.from_arrow import texts_of
from model_store.features.cells.values import KNOWN
from model_store.features.cells.written_keys import write_keys
from model_store.features.schema import Schema
from training.readers.batch import Batch

# The table with a key, if there is one
Tables = Callable[[str], Table | None]


def clock_times(batch: Batch, schema: Schema) -> Doubles:
    """NaN for a row without one. Encoding reports those that cannot be read."""
    if not schema.clock:
        return np.full(len(batch), np.nan)
    _, seconds, status = schema.field(schema.clock).read(batch.cells([schema.clock]))
    return np.where(status[:, 0] == KNOWN, seconds[:, 0], np.nan)


def category_keys(batch: Batch, schema: Schema, names: Collection[str]) -> KeyMatrix:
    """With a column for each field, of which those with these folded names are read."""
    keys = np.zeros((len(batch), len(schema.fields)), np.uint64)
    for column, field in enumerate(schema.fields):
        if fold_name(field.name) in names:
            keys[:, column] = field.read(batch.cells([field.name])).keys[:, 0]
    return keys


def joined(
    batch: Batch, table: Table, keys: Keys, seconds: Doubles | None, columns: Mapping[str, str]
) -> tuple[Batch, int]:
    """`columns` has the table's column for each name to fill. Also says how many rows had none."""
    places, which = table.find(keys, seconds)
    packed, _ = table.copy(places)
    for name, column in columns.items():
        place = np.array([table.manifest.column_of(column)])
        batch = batch.filled(
            name, texts_of(cut_cells(packed, len(places), table.width, place)).take(which)
        )
    return batch, int((places[which] == NO_ROW).sum())


class Recaller:
    def __init__(self, schema: Schema, tables: Tables, counts: Counts | None = None) -> None:
        self._schema = schema
        self._tables = tables
        self._counts = counts
        self._now = int(time.time())
        self._rows_by_state: list[Ints] = []

    def _seconds(self, batch: Batch) -> Doubles:
        return np.nan_to_num(clock_times(batch, self._schema), nan=self._now)

    def with_stored(self, batch: Batch) -> Batch:
        schema = self._schema
        seconds = self._seconds(batch)
        for key, fields in schema.stored_fields.items():
            if table := self._tables(key):
                keys = schema.field(key).read(batch.cells([key])).keys[:, 0]
                columns = {field.name: field.table_column or "" for field in fields}
                batch, _ = joined(batch, table, keys, seconds, columns)
        return batch

    def with_counted(self, batch: Batch) -> Batch:
        schema, counts = self._schema, self._counts
        if not (counts and (fields := schema.counted_fields)):
            return batch
        wanted = [field.counted for field in fields if field.counted]
        keys = category_keys(batch, schema, {name for each in wanted for name in each.counter.by})
        values = CounterReader(schema, wanted, counts.feed).read(counts, keys, self._seconds(batch))
        self._rows_by_state.append(np.bincount(values.states, minlength=len(STATE_NAMES)))
        numbers, lists = iter(values.numbers.T), iter(values.lists)
        for field in fields:
            if field.type == "list":
                items, which = next(lists)
                column = texts_of(write_keys(items)).take(which)
            else:
                column = pa.array(next(numbers), from_pandas=True).cast(pa.string()).fill_null("")
            batch = batch.filled(field.name, column)
        return batch

    def __call__(self, batch: Batch) -> Batch:
        if clock := self._schema.clock:
            now = datetime.fromtimestamp(self._now, UTC).isoformat()
            batch = batch.filled(clock, pa.repeat(now, len(batch)))
        return self.with_counted(self.with_stored(batch)) if self._schema.recalls else batch

    @property
    def notes(self) -> list[str]:
        rows = sum(self._rows_by_state, np.zeros(len(STATE_NAMES), np.int64))
        causes = {
            FEED_STOPPED: "no event comes shortly before them",
            TOO_OLD: "they are older than the counters reach back",
        }
        return [
            f"{rows[state]:,} rows have no counters, since {cause}."
            for state, cause in causes.items()
            if rows[state]
        ]
