"""Changing a table without breaking a version that serves, and the other way round."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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


def memory_of(store: Store) -> Memory:
    """With nothing read yet."""
    return Memory(store.paths.memory, store.paths.counters)


def read_memory(store: Store) -> Memory:
    memory = memory_of(store)
    memory.refresh()
    return memory


def serving_bundles(store: Store) -> Iterator[Bundle]:
    """Bar a synthetic starter, which must never stand in the way of real data."""
    for version in sorted(store.state().serving.versions):
        with suppress(BadBundle, NotFound):
            if not (bundle := store.bundle(version)).manifest.synthetic:
                yield bundle


def serving_anywhere(store: Store) -> dict[str, Bundle]:
    """Those of every endpoint, by their qualified names. A broken one holds up no other."""
    bundles: dict[str, Bundle] = {}
    for each in store.every_endpoint():
        with suppress(Conflict):
            bundles |= {each.qualified(bundle.version): bundle for bundle in serving_bundles(each)}
    return bundles


@contextmanager
def _without_swaps(store: Store) -> Iterator[None]:
    with ExitStack() as locks:
        for each in store.every_endpoint():
            locks.enter_context(each.lock("rollout"))
        yield


def require_memory_for(store: Store, bundle: Bundle) -> None:
    if bundle.schema.recalls and (cause := why_unfit(bundle.schema, read_memory(store))):
        raise Conflict(f"{bundle.version} cannot serve, since {cause}.")


def check_replacement(store: Store, table: Table, checked: set[str]) -> None:
    """Adds the serving versions that it fits to `checked`, and passes over those in it."""
    for name, bundle in serving_anywhere(store).items():
        if name not in checked and (problem := table_problem(bundle.schema, table)):
            raise Conflict(
                f"The table would break {name}, which is serving: {problem}. Nothing has changed."
            )
        checked.add(name)


def replace_table(store: Store, table: Table, staged: Path, actor: str) -> None:
    checked: set[str] = set()
    check_replacement(store, table, checked)
    with _without_swaps(store):
        check_replacement(store, table, checked)
        memory_of(store).stored_table(table.manifest.key).replace(staged, table.manifest)
    store.default.audit("replace table", actor=actor, table=table.manifest.key, rows=table.size)


def remove_table(store: Store, key: str, actor: str) -> None:
    memory = read_memory(store)
    memory.require_table(key)
    with _without_swaps(store):
        for name, bundle in serving_anywhere(store).items():
            if fields_from(bundle.schema, key):
                raise Conflict(f"{name} is serving, and reads the table {quoted(key)}.")
        memory.stored_table(key).remove()
    store.default.audit("remove table", actor=actor, table=key)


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
        for bundle in serving_anywhere(store).values():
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
        each.qualified(bundle.version)
        for each in store.every_endpoint()
        for bundle in each.bundles()
        if fields_from(bundle.schema, table.manifest.key)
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
