"""Changing a table without breaking a version that serves, and the other way round."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from model_store.bundle.reader import Bundle
from model_store.common.errors import BadBundle, Conflict, NotFound, TooLarge, UserError, quoted
from model_store.entities.counters.bounds import clock_of
from model_store.entities.counters.events import EPOCH
from model_store.entities.counters.values import Counts
from model_store.entities.memory import Memory
from model_store.entities.needs import fields_from, table_problem, unreadable_value, why_unfit
from model_store.entities.tables.edits import deletion, record_cells, updates
from model_store.entities.tables.table import Table
from model_store.features.respelling import Record
from model_store.registry.store import Store

_MOST_CELLS = 1_000_000


def serving_bundles(store: Store) -> Iterator[Bundle]:
    """Bar a synthetic starter, which must never stand in the way of real data."""
    for version in sorted(store.state().serving.versions):
        with suppress(BadBundle, NotFound):
            if not (bundle := store.bundle(version)).manifest.synthetic:
                yield bundle


def require_memory_for(store: Store, bundle: Bundle) -> None:
    if bundle.schema.recalls and (
        cause := why_unfit(bundle.schema, Memory.read(store.paths.memory))
    ):
        raise Conflict(f"{bundle.version} cannot serve, since {cause}.")


def check_replacement(store: Store, table: Table, checked: set[str]) -> None:
    """Adds the serving versions that it fits to `checked`, and passes over those in it."""
    for bundle in serving_bundles(store):
        if bundle.version not in checked and (problem := table_problem(bundle.schema, table)):
            raise Conflict(
                f"The table would break {bundle.version}, which is serving: {problem}. "
                "Nothing has changed."
            )
        checked.add(bundle.version)


def replace_table(store: Store, table: Table, staged: Path, actor: str) -> None:
    checked: set[str] = set()
    check_replacement(store, table, checked)
    with store.lock("rollout"):
        check_replacement(store, table, checked)
        Memory(store.paths.memory).stored_table(table.manifest.key).replace(staged, table.manifest)
    store.audit("replace table", actor=actor, table=table.manifest.key, rows=table.size)


def remove_table(store: Store, key: str, actor: str) -> None:
    memory = Memory.read(store.paths.memory)
    memory.require_table(key)
    with store.lock("rollout"):
        for bundle in serving_bundles(store):
            if fields_from(bundle.schema, key):
                raise Conflict(f"{bundle.version} is serving, and reads the table {quoted(key)}.")
        memory.stored_table(key).remove()
    store.audit("remove table", actor=actor, table=key)


def update_rows(store: Store, memory: Memory, key: str, records: list[Record]) -> None:
    memory.refresh()
    if (cells_sent := len(records) * memory.require_table(key).width) > _MOST_CELLS:
        raise TooLarge(f"The rows have {cells_sent:,} cells; the limit is {_MOST_CELLS:,}.")
    if not records:
        return
    stored = memory.stored_table(key)
    with stored.writing():
        table = memory.require_table(key)
        cells = record_cells(table.manifest, records)
        for bundle in serving_bundles(store):
            if found := unreadable_value(bundle.schema, table.manifest, cells):
                raise UserError(f"records[{found[0]}]: {found[1]}.")
        stored.change(updates(table, cells, memory.forgotten))


def delete_row(memory: Memory, key: str, value: str) -> None:
    memory.refresh()
    memory.require_table(key)
    stored = memory.stored_table(key)
    with stored.writing():
        stored.change(deletion(memory.require_table(key), value))


def describe_table(store: Store, table: Table) -> dict[str, Any]:
    about = table.manifest.model_dump(
        mode="json", include={"key", "columns", "time", "synthetic", "replaced"}
    )
    users = [
        each.version for each in store.bundles() if fields_from(each.schema, table.manifest.key)
    ]
    return about | {"rows": table.size, "versions": users}


def describe_counts(counts: Counts) -> dict[str, Any]:
    def moment(stamp: int) -> str | None:
        return str(np.datetime64(stamp - EPOCH, "s")) + "Z" if stamp else None

    counters = (each for each in counts.feed.counters.values() if each.by)
    return {
        "counters": [{"by": each.by, "recent_clicks": each.is_list} for each in counters],
        "entries": counts.entries,
        "events_reach": moment(clock_of(counts.runs)),
        "earliest_record": moment(
            counts.horizon and counts.horizon + math.ceil(counts.feed.live.delay)
        ),
    }
