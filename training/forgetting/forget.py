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
from model_store.entities.memory import Memory
from model_store.entities.tables.edits import without_forgotten_cells
from model_store.entities.tables.table import Table
from model_store.features.cells.values import AS_CATEGORY
from model_store.recipe import Recipe
from model_store.registry.heartbeats import wait_for_memory
from model_store.registry.store import Store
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
    if (column := table.manifest.column_of(sought.field)) < 0:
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
    done.counters = scrub_counters(memory.counters, sought.field, sought.key)
    wait_for_memory(store, memory.new_revision(), _WAIT_SECONDS)
    memory.sweep(grace=0)


def _scrub_files(store: Store, bundles: list[Bundle], sought: Sought, done: Forgetting) -> None:
    paths = store.paths
    done.logged_records, done.joined_rows, unreadable = scrub_logs(store, sought)
    for folder in sorted(paths.histories.glob("*")):
        try:
            done.sampled_rows += scrub_history(folder, sought.field, sought.key, sought.other_names)
        except (OSError, ValueError, EOFError, BadZipFile):
            unreadable.append(folder)
    _remove_interrupted_work(store)
    for path in sorted(paths.datasets.glob("[0-9]*")):
        try:
            reading = Reading.for_version(bundles[-1], Recipe()) if bundles else Reading()
            if _upload_holds(path, sought, reading):
                done.uploads.append(path.name)
        except UserError:
            unreadable.append(path)
    done.unreadable += [
        str(path.relative_to(store.root)) for path in [*unreadable, *paths.damaged_files()]
    ]


def forget(store: Store, name: str, value: str, actor: str) -> Forgetting:
    if not store.root.is_dir():
        raise NotFound(f"There is no store at {store.root}.")
    with store.lock(FORGETTING_LOCK):
        bundles = list(store.bundles())
        fields = [each for bundle in bundles for each in bundle.schema.fields]
        sought = Sought(name, value, {each.name for each in fields if each.is_named(name)})
        if not sought.key or not name.strip():
            raise UserError(
                "Give a field and a value that a category could have, as in user_id=42."
            )
        memory = Memory.read(store.paths.memory)
        memory.forgotten.add(name, sought.key)
        done = Forgetting(name, [], False, 0, 0, 0, [], [], [], [])
        # From then on no worker counts it, or keeps it in Redis.
        if late := wait_for_memory(store, memory.new_revision(), _WAIT_SECONDS):
            done.notes.append(f"Worker {late} did not answer. Forget the value again once it does.")
        _scrub_memory(store, memory, sought, done)
        _scrub_files(store, bundles, sought, done)
    done.versions = [each.version for each in bundles if embedding_rows(each, name, sought.key)]
    if fields and not sought.other_names and not (done.tables or done.logged_records):
        similar = quoted(nearest(name, {each.name for each in fields}) or "")
        done.notes.append(f"No version has a field {quoted(name)}; the nearest is {similar}.")
    store.audit("forget", actor=actor, field=name)
    return done
