"""A table in the store: following it, changing its rows and folding the changes in."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from model_store.common.errors import Conflict
from model_store.common.files import locked, locked_if_free
from model_store.entities.storage.folder import Followed, new_name, sync_part
from model_store.entities.tables.segment import EMPTY, Rows, Segment, write_entries, write_rows
from model_store.entities.tables.table import Changes, Table, TableManifest

_REWRITE_LOCK = "rewrite.lock"
# Changes are folded in once they are this many, and this share of the table.
_FEWEST_CHANGES, _FEWEST_BYTES = 20_000, 16 << 20
_SHARE_OF_CHANGES = 0.02
_TYPES = (np.uint64, np.uint64, np.uint8, np.int64)


def _decode(entry: bytes) -> Rows:
    return Rows._make(map(np.frombuffer, msgspec.msgpack.decode(entry), _TYPES))


def _joined(pieces: list[Rows]) -> Rows:
    keys, stamps, data, bounds = zip(*pieces, strict=True)
    sizes = np.concatenate([[0], *map(np.diff, bounds)])
    return Rows(np.concatenate(keys), np.concatenate(stamps), np.concatenate(data), sizes.cumsum())


Edit = Callable[[Table, Rows], Rows]


def copy_table(table: Table, part: Path, edit: Edit | None) -> Table:
    """Into sorted files that hold all of its changes."""
    pieces = (
        Rows(entries[:, 0], entries[:, 1], *table.copy(places)) for entries, places in table.scan()
    )
    index = write_rows(part, (edit(table, rows) if edit else rows for rows in pieces))
    return Table(table.manifest, write_entries(part, index))


class StoredTable(Followed[TableManifest]):
    manifest_type = TableManifest

    def _clear(self) -> None:
        self.current: Table | None = None
        self._base = EMPTY
        self._parts: list[str] = []
        self._by_journal: dict[str, list[Rows]] = {}
        self._changes = Changes()

    def _open_parts(self, manifest: TableManifest) -> None:
        if manifest.parts != self._parts:
            self._base = EMPTY
            with self._noting_damage(manifest.parts[0]):
                self._base = Segment.open(self.folder / manifest.parts[0])
                self._parts = manifest.parts
        if not self._by_journal.keys() <= set(manifest.journals):
            self._by_journal = {n: r for n, r in self._by_journal.items() if n in manifest.journals}
            pieces = [rows for each in self._by_journal.values() for rows in each]
            self._changes = Changes().with_rows(_joined(pieces)) if pieces else Changes()

    def _take(self, journal: str, entries: list[bytes]) -> None:
        rows = _joined(list(map(_decode, entries)))
        self._by_journal.setdefault(journal, []).append(rows)
        self._changes = self._changes.with_rows(rows)

    def _show(self, manifest: TableManifest) -> None:
        self.current = Table(manifest, self._base, self._changes)

    def change(self, rows: Rows) -> None:
        """While `writing`."""
        self.append(msgspec.msgpack.encode([array.tobytes() for array in rows]))

    def replace(self, staged: Path, manifest: TableManifest) -> None:
        """With a part that has been written on the store's file system."""
        with locked(self.lock(_REWRITE_LOCK)), self.building() as part:
            for path in staged.iterdir():
                path.rename(part / path.name)
            sync_part(part)
            with self.writing():
                changes = {"parts": [part.name], "journals": [new_name()]}
                self.commit(manifest.model_copy(update=changes))

    def remove(self) -> None:
        with locked(self.lock(_REWRITE_LOCK)):
            super().remove()

    def rewrite(self, edit: Edit) -> None:
        with locked(self.lock(_REWRITE_LOCK)):
            self._rewrite(edit)

    def _rewrite(self, edit: Edit | None) -> None:
        if self.damage:
            raise Conflict(f"{self.damage}; replace the table.")
        sealed = self.seal()
        # A change that is also in the last journal comes to the same when it is made twice.
        assert self.current
        base = Segment.open(self.folder / sealed.parts[0], for_lookups=False)
        table = Table(sealed, base, self.current.changes)

        with self.building() as part:
            copy_table(table, part, edit)
            sync_part(part)
            with self.writing():
                changes = {"parts": [part.name], "journals": sealed.journals[-1:]}
                self.commit(sealed.model_copy(update=changes))

    @property
    def _has_many_changes(self) -> bool:
        changes, base = self._changes, self._base
        are_many = changes.count >= max(_FEWEST_CHANGES, _SHARE_OF_CHANGES * base.entries.size)
        are_large = len(changes.segment.data) >= max(
            _FEWEST_BYTES, _SHARE_OF_CHANGES * len(base.data)
        )
        return (are_many or are_large) and not self.damage

    def fold_if_due(self) -> None:
        if self._has_many_changes:
            with locked_if_free(self.lock(_REWRITE_LOCK)) as is_ours:
                self.refresh()
                if is_ours and self._has_many_changes:
                    self._rewrite(None)
