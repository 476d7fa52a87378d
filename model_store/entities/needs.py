"""Whether the tables and counters can supply a version's fields."""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from model_store.common.errors import quoted
from model_store.common.names import are_other_outcomes
from model_store.entities.counters.feed import counters_of
from model_store.entities.memory import Memory
from model_store.entities.tables.table import Table, TableManifest
from model_store.features.cells.values import Cells
from model_store.features.encoder import Encoder, describe_problem, first_problem
from model_store.features.index import NO_VOCABULARY
from model_store.features.schema import Schema
from model_store.features.types.base import Field

_ENCODED_SLOTS = 1 << 21
# About a million rows, so that a rollback stays quick
_PIECES_AT_A_SWAP = 12


def fields_from(schema: Schema, key: str) -> list[Field]:
    return [each for each in schema.fields if each.is_from(key)]


def unreadable_value(
    schema: Schema, manifest: TableManifest, cells: Cells
) -> tuple[int, str] | None:
    """The first of some rows that has a value which its field cannot read, and why."""
    fields = [
        f
        for f in fields_from(schema, manifest.key)
        if manifest.column_of(f.table_column or "") >= 0
    ]
    if not fields:
        return None
    columns = [manifest.column_of(field.table_column or "") for field in fields]
    cells = Cells(cells.data, *(np.ascontiguousarray(each[:, columns]) for each in cells[1:]))
    encoder = Encoder(schema, NO_VOCABULARY).of_fields(fields)
    step = _ENCODED_SLOTS // encoder.first_slots[-1] + 1
    for first in range(0, len(cells.starts), step):
        some = Cells(
            cells.data, cells.starts[first : first + step], cells.ends[first : first + step]
        )
        status = encoder.encode(some).status
        if problem := first_problem(status):
            row, at = problem
            return first + row, describe_problem(
                fields[at].name, status[row, at], some.text(row, at)
            )
    return None


def _lacking_columns(schema: Schema, table: Table) -> Iterator[str]:
    for field in fields_from(schema, table.manifest.key):
        if table.manifest.column_of(field.table_column or "") < 0:
            yield (
                f"the table {quoted(table.manifest.key)} has no column "
                f"{quoted(field.table_column or '')}"
            )


def table_problem(schema: Schema, table: Table, pieces: int | None = None) -> str | None:
    """Why the table cannot supply the schema's fields. With `pieces`, going by its first rows."""
    manifest = table.manifest
    if lacking := next(_lacking_columns(schema, table), None):
        return lacking
    for _, places in islice(table.scan() if fields_from(schema, manifest.key) else (), pieces):
        cells = table.cells(places, np.arange(table.width))
        if found := unreadable_value(schema, manifest, cells):
            name = quoted(cells.text(found[0], manifest.column_of(manifest.key)))
            return f"in the row {name} of the table {quoted(manifest.key)}, {found[1]}"
    return None


def unmet_needs(schema: Schema, memory: Memory) -> Iterator[str]:
    """Going by names alone."""
    for key in schema.stored_fields:
        if table := memory.table(key):
            yield from _lacking_columns(schema, table)
        else:
            yield f"the store has no table with the key {quoted(key)} (put one there first)"
    if schema.live:
        counts = memory.counters.current
        if not counts or are_other_outcomes(counts.feed.live.label, schema.live.label):
            yield f"the store keeps no counters of {quoted(schema.live.label)}"
            return
        for counter in counters_of(schema):
            if counts.feed.number_of(counter) is None:
                yield f"the store keeps no counter by {quoted('*'.join(counter.by))}"


def why_unfit(schema: Schema, memory: Memory) -> str | None:
    """For a version that is about to serve."""
    tables = filter(None, map(memory.table, schema.stored_fields))
    problems = filter(None, (table_problem(schema, table, _PIECES_AT_A_SWAP) for table in tables))
    return next(chain(unmet_needs(schema, memory), problems), None)
