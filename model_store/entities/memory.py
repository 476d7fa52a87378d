"""All that a store remembers, as one process follows it."""

import copy
import os
from functools import lru_cache
from pathlib import Path

import xxhash

from model_store.common.errors import NotFound, quoted
from model_store.common.files import locked
from model_store.common.names import loose_name
from model_store.entities.counters.stored import StoredCounters
from model_store.entities.forgotten import Forgotten
from model_store.entities.storage.folder import GRACE_SECONDS
from model_store.entities.tables.stored import StoredTable
from model_store.entities.tables.table import Table

_TABLE_PREFIX = "table-"


@lru_cache(maxsize=1024)
def folder_name(key: str) -> str:
    """A column's name is users' text, so it never becomes a path."""
    return _TABLE_PREFIX + xxhash.xxh3_64_hexdigest(loose_name(key).encode(errors="replace"))


class Memory:
    def __init__(self, folder: Path, counters: Path) -> None:
        """Endpoints share the tables and the forgotten values. Each has its own counters."""
        self._folder = folder
        self._tables: dict[str, StoredTable] = {}
        self.counters = StoredCounters(counters)
        self.forgotten = Forgotten(folder / "forgotten")
        # All changes that came before this revision have been read.
        self.revision = 0

    def with_counters(self, counters: Path) -> "Memory":
        """Another endpoint's, which follows the tables together with this one."""
        other = copy.copy(self)
        other.counters = StoredCounters(counters)
        return other

    def refresh(self) -> None:
        revision = 0
        if self._folder.exists():
            revision = self._read_revision()
            self.forgotten.refresh()
            for name in os.listdir(self._folder):  # noqa: PTH208
                if name.startswith(_TABLE_PREFIX):
                    self._stored(name).refresh()
        self.counters.refresh()
        self.revision = max(self.revision, revision)

    def _read_revision(self) -> int:
        try:
            return int((self._folder / "revision").read_bytes())
        except (FileNotFoundError, ValueError):
            return 0

    def new_revision(self) -> int:
        """A process that reports this revision has every change made before the call."""
        path = self._folder / "revision"
        self._folder.mkdir(exist_ok=True)
        with locked(path), path.open("r+b", buffering=0) as file:
            revision = max(self._read_revision(), self.revision) + 1
            file.write(b"%020d" % revision)
        return revision

    def _stored(self, name: str) -> StoredTable:
        return self._tables.get(name) or self._tables.setdefault(
            name, StoredTable(self._folder / name)
        )

    def stored_table(self, key: str) -> StoredTable:
        """Whether or not it exists."""
        return self._stored(folder_name(key))

    def table(self, key: str) -> Table | None:
        stored = self._tables.get(folder_name(key))
        return stored.current if stored else None

    def require_table(self, key: str) -> Table:
        if not (table := self.table(key)):
            keys = ", ".join(quoted(each.manifest.key) for each in self.tables) or "none"
            raise NotFound(f"There is no table with the key {quoted(key)}. The store has: {keys}.")
        return table

    @property
    def stored_tables(self) -> list[StoredTable]:
        return list(self._tables.values())

    @property
    def tables(self) -> list[Table]:
        tables = (each.current for each in self.stored_tables if each.current)
        return sorted(tables, key=lambda table: table.manifest.key)

    @property
    def _followed(self) -> list[StoredTable | StoredCounters]:
        return [*self.stored_tables, self.counters]

    @property
    def damage(self) -> list[str]:
        return [each.damage for each in self._followed if each.damage]

    def sweep(self, grace: float = GRACE_SECONDS) -> None:
        for each in self._followed:
            each.sweep(grace)
