"""Joining tables to a training log, before its columns get their roles."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from model_store.common.compiled import Keys
from model_store.common.errors import UserError, quoted
from model_store.common.names import JOINED_NAMES, fold_name, loose_name
from model_store.entities.memory import Memory
from model_store.entities.tables.table import Table
from model_store.features.cells.values import AS_CATEGORY, AS_NUMBER
from training.data.inference.roles import Origin, Origins, decide_roles
from training.data.log import Log
from training.data.memory.live import require_clock
from training.data.memory.recalling import clock_times, joined
from training.data.memory.table_files import StagedTable, TableFile, TableReader
from training.readers.batch import Batch, key_named
from training.readers.label_names import find_label
from training.readers.reading import Reading

_COMPARED_ROWS = 20_000
# A column of the log that agrees with a table's this often is the same thing.
_SAME_SHARE = 0.8


@dataclass
class JoinedTables:
    by_key: dict[str, Table] = field(default_factory=dict)  # By the log's name for the key
    staged: list[StagedTable] = field(default_factory=list)

    def get(self, key: str) -> Table | None:
        found = (
            table for name, table in self.by_key.items() if loose_name(name) == loose_name(key)
        )
        return next(found, None)


def _log_column(log: Log, key: str) -> str:
    return key_named(key, log.columns, "the key of a table")


def open_tables(
    files: list[TableFile], log: Log, reading: Reading, memory: Memory | None, folder: Path
) -> JoinedTables:
    """Those in the files, and the stored ones that the settings name."""
    recipe = reading.recipe
    tables = JoinedTables()
    stored_keys = list(recipe.tables)
    times = {loose_name(key): time for key, time in recipe.table_times.items()}
    for at, file in enumerate(files):
        if memory and not file.key and not Path(file.name).exists() and memory.table(file.name):
            stored_keys.append(file.name)
            continue
        reader = TableReader(file.name, recipe, folder / str(at))
        key = _log_column(log, file.key or reader.shared_key(log.columns, "the log"))
        if tables.get(key):
            raise UserError(f"Two tables have the key {quoted(key)}; join them into one.")
        staged = reader.stage(key, times.get(loose_name(key)), memory.forgotten if memory else None)
        tables.by_key[key] = staged.table
        tables.staged.append(staged)
    for key in stored_keys:
        if not tables.get(key):
            if not memory:
                raise UserError(f"There is no table with the key {quoted(key)}.")
            tables.by_key[_log_column(log, key)] = memory.require_table(key)
    return tables


def _keys(batch: Batch, key: str) -> Keys:
    return batch.cells([key]).read(AS_CATEGORY).keys[:, 0]


def _agrees(log: Log, key: str, table: Table, column: str) -> bool:
    """Whether the log's column of that name holds what the table's does."""
    sample = Batch(Path(), pa.table(log.take(log.pick(_COMPARED_ROWS), [key, column])), str)
    places, which = table.find(_keys(sample, key))
    stored = table.cells(places[which], np.array([table.manifest.column_of(column)]))
    first, second = (
        (cells.read(AS_CATEGORY).keys, cells.read(AS_NUMBER).numbers)
        for cells in (sample.cells([column]), stored)
    )
    in_both = (first[0] > 0) & (second[0] > 0)
    is_same = (first[0] == second[0]) | (first[1] == second[1])
    return bool(table.manifest.time) or not in_both.any() or is_same[in_both].mean() >= _SAME_SHARE


def _origins(log: Log, tables: JoinedTables, reading: Reading) -> Origins:
    """A column whose name is taken by something else is named after its key too."""
    base = reading.schema
    origins = {
        field.name: Origin(_log_column(log, field.table), field.table_column or "")
        for field in (base.fields if base else ())
        if field.table and tables.get(field.table)
    }
    known = {(origin.key, loose_name(origin.column)) for origin in origins.values()}
    own = {
        key: [
            n for n in table.manifest.columns if n not in (table.manifest.key, table.manifest.time)
        ]
        for key, table in tables.by_key.items()
    }
    uses = Counter(fold_name(name) for names in own.values() for name in names)
    uses.update(map(fold_name, origins))
    reserved = {*find_label(log.columns, reading.recipe, base), *tables.by_key, *JOINED_NAMES}
    for key, names in own.items():
        for name in (name for name in names if (key, loose_name(name)) not in known):
            is_taken = log.has(name) and (
                log.name(name, "") in reserved or not _agrees(log, key, tables.by_key[key], name)
            )
            is_free = uses[fold_name(name)] == 1 and not is_taken
            origins[name if is_free else f"{key}.{name}"] = Origin(key, name)
    return origins


def join_tables(
    log: Log, tables: JoinedTables, reading: Reading, say: Callable[[str], None]
) -> Origins:
    """Adds their columns to the log, and says where each is from."""
    origins = _origins(log, tables, reading)
    clock = None
    if timed := [table for table in tables.by_key.values() if table.manifest.time]:
        schema, _ = decide_roles(log, reading, origins)
        clock = require_clock(
            schema, reading, f"The table of {quoted(timed[0].manifest.key)} has times"
        )
        schema.clock = clock
    lacking = []

    def join(batch: Batch) -> Batch:
        seconds = np.nan_to_num(clock_times(batch, schema), nan=time.time()) if clock else None
        counts = []
        for key, table in tables.by_key.items():
            columns = {name: each.column for name, each in origins.items() if each.key == key}
            batch, count = joined(batch, table, _keys(batch, key), seconds, columns)
            counts.append(count)
        lacking.append(counts)
        return batch

    log.change(join)
    for (key, table), count in zip(tables.by_key.items(), np.sum(lacking, axis=0), strict=True):
        as_of = f", as of its {quoted(table.manifest.time)}" if table.manifest.time else ""
        if count == log.rows and not reading.schema:
            raise UserError(
                f"No row of the log finds a row in the table of {quoted(key)}{as_of}. Check that "
                "both write their ids alike"
                + (f", or set table_times.{key} = false." if as_of else ".")
            )
        say(
            f"The table of {quoted(key)} has {table.size:,} rows{as_of}; "
            f"{count / log.rows:.1%} of the log's find none."
        )
    return origins
