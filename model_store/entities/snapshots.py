"""A table's rows as one version encodes them, in files that the workers of a replica share."""

import fcntl
import shutil
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import ByteMatrix, FloatMatrix, IdMatrix, Ints, KeyMatrix
from model_store.common.files import is_locked, locked, locked_if_free
from model_store.entities.storage.ordered import map_file
from model_store.entities.tables.table import Table
from model_store.features.types.base import Encoding

LARGEST_BYTES = 1 << 30
_TYPES = (np.int32, np.float32, np.uint8, np.uint64)
_SLOTS_AT_A_TIME = 1 << 17
_IN_USE = "in-use.lock"


class EncodedRows(NamedTuple):
    ids: IdMatrix
    slot_weights: FloatMatrix
    status: ByteMatrix
    keys: KeyMatrix  # Only of the fields that a counter goes by

    @classmethod
    def of(cls, batch: Encoding, counted_by: Ints) -> "EncodedRows":
        return cls(batch.ids, batch.slot_weights, batch.status, batch.keys.take(counted_by, axis=1))


class Snapshot:
    """It has a row for each of the base's. Its files stay for as long as a process has it open."""

    def __init__(self, folder: Path, table: Table) -> None:
        self.base = table.base
        in_use = (folder / _IN_USE).open("a+")
        weakref.finalize(self, in_use.close)
        fcntl.flock(in_use, fcntl.LOCK_SH)
        rows = table.base.entries.size
        arrays = (
            map_file(folder / name, kind)
            for name, kind in zip(EncodedRows._fields, _TYPES, strict=True)
        )
        self.rows = EncodedRows._make(array.reshape(rows, len(array) // rows) for array in arrays)


def _write(
    folder: Path, table: Table, encode: Callable[[Table, Ints], EncodedRows], slots: int
) -> None:
    step = _SLOTS_AT_A_TIME // slots + 1
    size = table.base.entries.size
    with ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("wb")) for name in EncodedRows._fields]
        for first in range(0, size, step):
            rows = encode(table, np.arange(first, min(first + step, size)))
            for file, array in zip(files, rows, strict=True):
                file.write(np.asarray(array).ravel().data)


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open(
        self,
        version_id: str,
        table: Table,
        encode: Callable[[Table, Ints], EncodedRows],
        slots: int,
    ) -> Snapshot | None:
        """The first worker to ask writes it. None for a table that is empty or too large."""
        if not 0 < table.base.entries.size * slots * 8 <= LARGEST_BYTES:
            return None
        folder = self._folder / f"encoded-{version_id}-{table.manifest.parts[0]}"
        with locked(self._folder / "encoding.lock"):
            if not (folder / _IN_USE).exists():
                self._remove_unused()
                folder.mkdir()
                _write(folder, table, encode, slots)
            return Snapshot(folder, table)

    def sweep(self) -> None:
        with locked_if_free(self._folder / "encoding.lock") as is_ours:
            if is_ours:
                self._remove_unused()

    def _remove_unused(self) -> None:
        for folder in self._folder.glob("encoded-*"):
            if not is_locked(folder / _IN_USE):
                shutil.rmtree(folder, ignore_errors=True)
