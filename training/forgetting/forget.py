"""Forgetting a value, and saying what still holds it. Doing it twice is harmless."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from model_store.bundle.reader import Bundle
from model_store.bundle.values import embedding_rows
from model_store.common.errors import NotFound, UserError, nearest, quoted
from model_store.common.files import locked_if_free
from model_store.common.names import loose_name
from model_store.entities.forgotten import as_identifier
from model_store.entities.memory import Memory
from model_store.entities.tables.edits import without_forgotten_cells
from model_store.entities.tables.rows import NO_ROW
from model_store.entities.tables.segment import LATEST
from model_store.entities.tables.table import Table
from model_store.features.cells.values import AS_CATEGORY
from model_store.features.types.base import Field
from model_store.recipe import Recipe
from model_store.registry.endpoints import prune_deleted
from model_store.registry.heartbeats import wait_for_memory
from model_store.registry.store import Store
from model_store.registry.tables import read_memory
from training.data.memory.keeping import FORGETTING_LOCK
from training.forgetting.histories import scrub_counters, scrub_history
from training.forgetting.logs import scrub_logs
from training.forgetting.sought import Sought
from training.readers import read_batches
from training.readers.reading import Reading

_WAIT_SECONDS = 30


@dataclass
class Forgetting:
    field: str
    # What it has been removed from
    tables: list[str]
    counters: bool
    logged_records: int
    joined_rows: int
    sampled_rows: int
    # What cannot be changed, and still holds it
    versions: list[str]
    uploads: list[str]
    # What could not be searched, and so may
    unreadable: list[str]
    notes: list[str]


def _holds(table: Table, sought: Sought) -> bool:
    """Or may: its files still have the rows that changes have replaced."""
    if (column := table.manifest.column_of_field(sought.field)) < 0:
        return False
    if table.changes.count:
        return True
    for entries, places in table.scan():
        keys = entries[:, 0]
        if column != table.manifest.column_of(table.manifest.key):
            keys = table.cells(places, np.array([column])).read(AS_CATEGORY).keys
        if (keys == sought.key).any():
            return True
    return False


def _identifiers(table: Table | None, fields: list[Field], key: int) -> set[tuple[str, int]]:
    """The categories that no other id's rows have, such as an email address, by field."""
    fields = [
        each
        for each in fields
        if each.type == "category" and table and each.is_from(table.manifest.key)
    ]
    if not table or not fields or table.find_at(key, LATEST) == NO_ROW:
        return set()
    fields = list({each.name: each for each in fields}.values())
    columns = table.columns_of(fields)
    own = np.concatenate(
        [
            table.cells(places[entries[:, 0] == key], columns).read(AS_CATEGORY).keys
            for entries, places in table.scan()
        ]
    )
    is_unique = own > 0
    for entries, places in table.scan():
        others = table.cells(places[entries[:, 0] != key], columns).read(AS_CATEGORY).keys
        for column in np.flatnonzero(is_unique.any(axis=0)):
            is_unique[:, column] &= ~np.isin(own[:, column], others[:, column])
    return {(fields[column].name, int(own[row, column])) for row, column in np.argwhere(is_unique)}


def _upload_holds(path: Path, sought: Sought, reading: Reading) -> bool:
    for batch in read_batches([path], reading):
        names = [name for name in batch.table.column_names if loose_name(name) in sought.names]
        if names and (batch.cells(names).read(AS_CATEGORY).keys == sought.key).any():
            return True
    return False


def _remove_interrupted_work(store: Store) -> None:
    """Training that could have resumed keeps its parsed log there."""
    for name in store.paths.workspace_names():
        with locked_if_free(store.paths.workspace_lock(name)) as is_free:
            if is_free:
                shutil.rmtree(store.paths.workspace(name), ignore_errors=True)


def _scrub_memory(store: Store, memory: Memory, sought: Sought, done: Forgetting) -> None:
    for stored in memory.stored_tables:
        stored.refresh()
        if stored.damage:
            done.unreadable.append(str(stored.folder.relative_to(store.root)))
        elif (table := stored.current) and _holds(table, sought):
            stored.rewrite(partial(without_forgotten_cells, memory.forgotten))
            done.tables.append(table.manifest.key)
    memories = list(map(read_memory, store.every_endpoint()))
    for each in memories:
        done.counters |= scrub_counters(each.counters, sought.field, sought.key)
    wait_for_memory(store, memory.new_revision(), _WAIT_SECONDS)
    for each in memories:
        each.sweep(grace=0)


def _uploads_holding(
    store: Store, bundles: list[Bundle], sought: Sought
) -> tuple[list[str], list[Path]]:
    """And those that cannot be read."""
    holding, unreadable = [], []
    for path in sorted(store.paths.datasets.glob("[0-9]*")):
        try:
            reading = Reading.for_version(bundles[-1], Recipe()) if bundles else Reading()
            if _upload_holds(path, sought, reading):
                holding.append(path.name)
        except UserError:
            unreadable.append(path)
    return holding, unreadable


def _scrub_logs(store: Store, sought: Sought, done: Forgetting) -> list[Path]:
    records, rows, unreadable = scrub_logs(store, sought)
    done.logged_records += records
    done.joined_rows += rows
    return unreadable


def _scrub_files(store: Store, sought: Sought, done: Forgetting) -> list[Path]:
    """Returns those that could not be searched."""
    unreadable = _scrub_logs(store, sought, done)
    for folder in sorted(store.paths.histories.glob("*")):
        try:
            done.sampled_rows += scrub_history(folder, sought.field, sought.key, sought.other_names)
        except (OSError, ValueError, EOFError, BadZipFile):
            unreadable.append(folder)
    _remove_interrupted_work(store)
    return [*unreadable, *store.paths.damaged_files()]


def _refuse_labels(name: str, bundles: list[Bundle]) -> None:
    for bundle in bundles:
        schema = bundle.schema
        labels = (
            bundle.outcome,
            schema.label,
            schema.impressions,
            *(o.name for o in schema.outcomes),
        )
        if loose_name(name) in map(loose_name, filter(None, labels)):
            raise UserError(
                f"{quoted(name)} is what {bundle.version} predicts. Name a field, as in user_id=42."
            )


def forget(store: Store, name: str, value: str, actor: str) -> Forgetting:
    if not store.root.is_dir():
        raise NotFound(f"There is no store at {store.root}.")
    store = store.default
    prune_deleted(store, grace=0)
    with store.default.lock(FORGETTING_LOCK):
        endpoints = store.every_endpoint()
        versions = {each.qualified(b.version): b for each in endpoints for b in each.bundles()}
        bundles = list(versions.values())
        fields = [each for bundle in bundles for each in bundle.schema.fields]
        sought = Sought(name, value, {each.name for each in fields if each.is_named(name)})
        if not sought.key or not name.strip():
            raise UserError(
                "Give a field and a value that a category could have, as in user_id=42."
            )
        _refuse_labels(name, bundles)
        memory = read_memory(store)
        done = Forgetting(name, [], False, 0, 0, 0, [], [], [], [])
        done.uploads, unreadable = _uploads_holding(store, bundles, sought)
        is_known = sought.other_names or any(
            each.manifest.column_of_field(name) >= 0 for each in memory.tables
        )
        # Forgetting cannot be undone, so a name that may be a slip is sought before it is recorded.
        if fields and not (is_known or done.uploads or memory.forgotten.keys(name).size):
            for each in endpoints:
                _scrub_logs(each, sought, done)
            if not (done.logged_records or done.joined_rows):
                similar = quoted(nearest(name, {each.name for each in fields}) or "")
                raise NotFound(
                    f"No version or table has a field {quoted(name)}, and no log has that value "
                    f"under it. The nearest field is {similar}."
                )
        identifiers = _identifiers(memory.table(name), fields, sought.key)
        for field, key in identifiers:
            memory.forgotten.add(as_identifier(field), key)
        memory.forgotten.add(name, sought.key)
        # From then on no worker counts it, or keeps it in Redis.
        if late := wait_for_memory(store, memory.new_revision(), _WAIT_SECONDS):
            done.notes.append(f"Worker {late} did not answer. Forget the value again once it does.")
        _scrub_memory(store, memory, sought, done)
        for each in endpoints:
            unreadable += _scrub_files(each, sought, done)
    done.unreadable += [str(path.relative_to(store.root)) for path in unreadable]
    held = {(name, sought.key), *identifiers}
    done.versions = [
        version
        for version, bundle in versions.items()
        if any(embedding_rows(bundle, *value) for value in held)
    ]
    store.audit("forget", actor=actor, field=name)
    return done
