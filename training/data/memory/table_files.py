"""Reading a table's files, in any format that a log may have, into sorted rows."""

import shutil
from collections.abc import Collection
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from model_store.common.compiled import Bytes, KeyMatrix
from model_store.common.errors import UserError, quoted
from model_store.common.input_files import find_files
from model_store.common.names import fold_name, loose_name, plain_name
from model_store.entities.forgotten import Forgotten
from model_store.entities.tables.edits import without_forgotten
from model_store.entities.tables.rows import pack_rows
from model_store.entities.tables.segment import (
    ALWAYS,
    Rows,
    replaces_previous,
    stamps_of,
    write_entries,
    write_rows,
)
from model_store.entities.tables.table import Table, TableManifest
from model_store.features.cells.from_json import keys_of_markers
from model_store.features.cells.values import AS_CATEGORY, KNOWN, LEFT_OUT, Cells
from model_store.features.encoder import describe_problem
from model_store.features.schema import Schema
from model_store.features.types.base import Column
from model_store.features.types.sample import USUAL_MARKERS, Sample
from model_store.features.types.time_styles import read_time_column, settle_time
from model_store.features.types.timestamp import TimeField
from model_store.recipe import Recipe
from model_store.registry.paths import created
from training.data.inference.guessing import refuse_rounded_ids
from training.data.log import Log
from training.readers import read_batches
from training.readers.batch import Batch, key_named
from training.readers.reading import Reading

_SAMPLE_ROWS = 20_000
_EARLY_1970 = 5e6
_GAP_KEYS = keys_of_markers(tuple(USUAL_MARKERS))
# Names as their words, joined. `created_at` and `published` are attributes like any other.
_VALIDITY_NAMES = {
    *(
        "validfrom",
        "validsince",
        "effectivefrom",
        "effectivedate",
        "effectiveat",
        "asof",
        "asofdate",
    ),
    *("updatedat", "updated", "updatetime", "lastupdated", "modifiedat", "lastmodified"),
    *("snapshotdate", "snapshottime", "snapshotat", "dbtvalidfrom", "eventtime", "eventtimestamp"),
    *("timestamp", "ts", "time", "datetime", "date", "dt", "ds"),
}

TimeChoice = str | Literal[False] | None


class TableFile(NamedTuple):
    name: str  # A path, folder or glob
    key: str | None = None

    @classmethod
    def parse(cls, text: str) -> "TableFile":
        """FILE or FILE:KEY. Either may have colons of its own."""
        cuts = [at for at, character in enumerate(text) if character == ":"]
        if Path(text).exists() or not cuts:
            return cls(text)
        cut = next((at for at in reversed(cuts) if Path(text[:at]).exists()), cuts[-1])
        return cls(text[:cut], text[cut + 1 :] or None)


def _is_validity(name: str) -> bool:
    return plain_name(name) in _VALIDITY_NAMES


class StagedTable(NamedTuple):
    """One that is not in the store yet."""

    table: Table
    folder: Path
    notes: list[str]


class TableReader:
    def __init__(
        self, name: str, recipe: Recipe, folder: Path, known: Schema | None = None
    ) -> None:
        """`known` has the fields that a version reads from the table, which settle its styles."""
        self.name = name
        self._folder = created(folder)
        described = Recipe(encoding=recipe.encoding, decimal=recipe.decimal, columns=recipe.columns)
        self._reading = Reading(described, known, is_table=True)
        self._log = Log(read_batches(find_files([name]), self._reading), folder / "parked")
        self.columns = self._log.columns

    def shared_key(self, columns: Collection[str], holder: str) -> str:
        """The one column that it has in common with these, bar times."""
        others = set(map(loose_name, columns))
        shared = [n for n in self.columns if loose_name(n) in others and not _is_validity(n)]
        if len(shared) != 1:
            found = f"the columns {', '.join(map(quoted, shared[:10]))}" if shared else "no column"
            raise UserError(
                f"{self.name} has {found} in common with {holder}. Name its key, as in "
                f"{self.name}:{(shared or self.columns)[0]}."
            )
        return shared[0]

    def _column(self, name: str, purpose: str) -> str:
        return key_named(name, self.columns, purpose, self.name)

    def _sample(self, name: str) -> Sample:
        (column,) = self._log.take(self._log.pick(_SAMPLE_ROWS), [name]).values()
        return Sample.of(name, column, np.zeros(len(column)))

    def _find_time(self, key: str) -> str | None:
        """One that is named as such or, if ids repeat, the only column of times."""
        names = [name for name in self.columns if name != key]
        has_repeats = self._log.repeat_share(key) > 0.01
        for candidates in (filter(_is_validity, names), names if has_repeats else ()):
            times = [name for name in candidates if TimeField.infer(self._sample(name))]
            if len(times) == 1:
                return times[0]
        return None

    def _time_column(self, name: str) -> Column:
        sample = self._sample(name)
        column = settle_time(Column(type="time"), sample)
        seconds = read_time_column(sample.some_filled(1000), column).numbers
        if len(seconds) and (np.abs(seconds) < _EARLY_1970).all():
            raise UserError(f"In {self.name}, the column {quoted(name)} does not hold times.")
        return column

    def _rows(
        self, manifest: TableManifest, forgotten: Forgotten | None, batch: Batch, _span: slice
    ) -> Rows:
        cells = batch.cells(manifest.columns)
        cells = without_forgotten(manifest, cells, forgotten) if forgotten else cells
        key_cells = cells.column(manifest.column_of(manifest.key))
        keys, _, status = key_cells.read(AS_CATEGORY, _GAP_KEYS).flat()
        _refuse_unreadable(batch, manifest.key, key_cells, status)
        stamps = np.full(len(keys), ALWAYS, np.uint64)
        if manifest.time and manifest.time_column:
            column = batch.cells([manifest.time])
            _, seconds, status = read_time_column(column, manifest.time_column).flat()
            _refuse_unreadable(batch, manifest.time, column, status)
            stamps[status == KNOWN] = stamps_of(seconds[status == KNOWN])
        has_key = keys > 0
        self._reading.count(
            "Rows skipped as having no key, or a forgotten one", int((~has_key).sum())
        )
        packed = pack_rows(cells.data, cells.starts[has_key], cells.ends[has_key])
        return Rows(keys[has_key], stamps[has_key], *packed)

    def _without_copies(self, table: Table) -> KeyMatrix:
        """Rows with one key and time must be equal, or the order of the file would decide."""
        index, manifest = table.base.entries.index, table.manifest
        copies = np.flatnonzero(replaces_previous(index))
        for first in range(0, len(copies), table.scan_step):
            some = copies[first : first + table.scan_step]
            for place, row, other in zip(some, table.rows(some), table.rows(some + 1), strict=True):
                if row != other:
                    key_column = np.array([manifest.column_of(manifest.key)])
                    name = quoted(table.cells(np.array([place]), key_column).text(0, 0))
                    when = (
                        f"at one {quoted(manifest.time)}"
                        if manifest.time
                        else "and no column of times to order them"
                    )
                    raise UserError(
                        f"{self.name} has different rows for the {quoted(manifest.key)} {name}, "
                        f"{when}. Keep one row for each, or name the time from which a row holds."
                    )
        self._reading.count("Rows skipped as copies", len(copies))
        return np.delete(index, copies, axis=0) if len(copies) else index

    def stage(self, key: str, time: TimeChoice, forgotten: Forgotten | None) -> StagedTable:
        key = self._column(key, "its key")
        refuse_rounded_ids(self._sample(key), "Export it again as text")
        time = (
            self._column(time, "its time")
            if time
            else None
            if time is False
            else self._find_time(key)
        )
        manifest = TableManifest(
            key=key,
            columns=self.columns,
            time=time,
            time_column=self._time_column(time) if time else None,
            decimals={
                n: mark for n in self.columns if (mark := self._reading.decimals.get(fold_name(n)))
            },
            replaced=datetime.now(UTC),
        )
        part = created(self._folder / "part")
        index = write_rows(part, self._log.map(partial(self._rows, manifest, forgotten)))
        shutil.rmtree(self._folder / "parked")
        if not len(index):
            raise UserError(f"No row of {self.name} has a {quoted(key)}.")
        table = Table(manifest, write_entries(part, index))
        if len(kept := self._without_copies(table)) < len(index):
            table = Table(manifest, write_entries(part, kept))
        return StagedTable(table, part, [f"In {self.name}: {note}" for note in self._reading.notes])


def _refuse_unreadable(batch: Batch, name: str, column: Cells, status: Bytes) -> None:
    if status.max() > LEFT_OUT:
        row = int(np.argmax(status > LEFT_OUT))
        raise batch.error(row, describe_problem(name, status[row], column.text(row, 0)))
