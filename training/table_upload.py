"""`ctrserve tables put`: replacing a stored table with a file."""

from functools import partial
from typing import Any

from model_store.common.errors import quoted
from model_store.common.names import loose_name
from model_store.entities.counters.feed import key_fields
from model_store.entities.memory import Memory
from model_store.entities.needs import fields_from
from model_store.entities.tables.edits import without_forgotten_cells
from model_store.entities.tables.stored import copy_table
from model_store.entities.tables.table import Table
from model_store.features.schema import Schema
from model_store.recipe import Recipe
from model_store.registry.paths import created
from model_store.registry.store import Store
from model_store.registry.tables import (
    describe_table,
    read_memory,
    replace_table,
    serving_anywhere,
)
from training.data.memory.keeping import FORGETTING_LOCK
from training.data.memory.table_files import TableFile, TableReader, TimeChoice


def _as_the_table_names_them(store: Store, key: str | None) -> Schema | None:
    """The fields that a serving version reads from the table."""
    for bundle in serving_anywhere(store).values():
        if key and (fields := fields_from(bundle.schema, key)):
            renamed = [field.model_copy(update={"name": field.table_column}) for field in fields]
            return Schema(label=bundle.schema.label, fields=renamed)
    return None


def _find_key(reader: TableReader, store: Store, memory: Memory) -> str:
    keys = [table.manifest.key for table in memory.tables]
    if set(map(loose_name, keys)) & set(map(loose_name, reader.columns)):
        return reader.shared_key(keys, "the keys of the store's tables")
    fields = (
        field for bundle in serving_anywhere(store).values() for field in key_fields(bundle.schema)
    )
    return reader.shared_key([field.name for field in fields], "the serving versions")


def _time_as_before(before: Table | None, columns: list[str]) -> TimeChoice:
    if not before or before.manifest.synthetic:
        return None
    names = set(map(loose_name, columns))
    if time := before.manifest.time:
        return time if loose_name(time) in names else None
    return False if names <= set(map(loose_name, before.manifest.columns)) else None


def put_table(
    store: Store, file: TableFile, time: TimeChoice, described: Recipe, actor: str
) -> dict[str, Any]:
    with store.workspace() as folder:
        memory = read_memory(store)
        forgotten = len(memory.forgotten.values)
        known = _as_the_table_names_them(store, file.key)
        reader = TableReader(file.name, described, folder / "table", known)
        key = file.key or _find_key(reader, store, memory)
        before = memory.table(key)
        time = _time_as_before(before, reader.columns) if time is None else time
        table, part, notes = reader.stage(key, time, memory.forgotten)
        if before and before.manifest.time != table.manifest.time:
            old, new = (
                quoted(each.manifest.time) if each.manifest.time else "none"
                for each in (before, table)
            )
            notes.append(f"The time from which a row holds was {old}, and is now {new}.")
        with store.default.lock(FORGETTING_LOCK):
            memory.refresh()
            if len(memory.forgotten.values) > forgotten:
                part = created(folder / "without-forgotten")
                table = copy_table(table, part, partial(without_forgotten_cells, memory.forgotten))
            replace_table(store, table, part, actor)
    return describe_table(store, table) | {"notes": notes}
