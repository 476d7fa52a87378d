"""Reading, adding, updating and deleting single rows, as JSON values."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np

from model_store.common.errors import Conflict, NotFound, UserError, nearest, quoted
from model_store.entities.forgotten import Forgotten
from model_store.entities.tables.rows import CELL_END, NO_ROW, cut_cells, json_values, pack_rows
from model_store.entities.tables.segment import ALWAYS, LATEST, Rows, stamps_of
from model_store.entities.tables.table import DELETION, Table, TableManifest
from model_store.features.cells.from_json import ABSENT, to_cells, values_to_cells
from model_store.features.cells.values import AS_CATEGORY, KNOWN, LEFT_OUT, REPEATED, Cells
from model_store.features.encoder import describe_problem
from model_store.features.requests.encoding import TOO_DEEP
from model_store.features.requests.limits import check_keys
from model_store.features.respelling import Nesting, Record, with_plain_numbers
from model_store.features.types.time_styles import read_time_column

_END = bytes([CELL_END])


def key_of(value: str | int | float) -> int:
    """0 for what can be no key."""
    return int(values_to_cells([value]).read(AS_CATEGORY).keys[0, 0])


def find_row(table: Table, value: str) -> tuple[int, int]:
    """An id's key, and the place of its latest row."""
    key = key_of(value)
    if (place := table.find_at(key, LATEST)) == NO_ROW:
        raise NotFound(f"The table {quoted(table.manifest.key)} has no row for {quoted(value)}.")
    return key, place


def read_row(table: Table, value: str) -> Record:
    (row,) = table.rows(np.array([find_row(table, value)[1]]))
    return dict(zip(table.manifest.columns, json_values(row), strict=True))


def _as_rows(changed: Sequence[tuple[int, int, bytes]]) -> Rows:
    keys, stamps, rows = zip(*changed, strict=True)
    data = np.frombuffer(b"".join(rows), np.uint8)
    bounds = np.cumsum([0, *map(len, rows)])
    return Rows(np.array(keys, np.uint64), np.array(stamps, np.uint64), data, bounds)


def deletion(table: Table, value: str) -> Rows:
    return _as_rows([(find_row(table, value)[0], ALWAYS, DELETION)])


def record_cells(manifest: TableManifest, records: list[Record]) -> Cells:
    """With a column for each of the table's."""
    if nesting := Nesting(manifest.columns):
        records = list(map(nesting.flat, records))
    names = list(dict.fromkeys(name for record in records for name in record))
    check_keys(len(names))
    columns = np.array(list(map(manifest.column_of, names)), np.int64)
    if (columns < 0).any():
        name = names[int(np.argmin(columns))]
        raise UserError(
            f"The table has no column {quoted(name)}; the nearest is "
            f"{quoted(nearest(name[:100], manifest.columns) or '')}. To add one, replace the table."
        )
    marks = (manifest.decimals.get(manifest.columns[column]) for column in columns)
    styles = {at: mark for at, mark in enumerate(marks) if mark}
    rows = [tuple([record.get(name, ABSENT) for name in names]) for record in records]
    rows = [with_plain_numbers(row, styles) for row in rows] if styles else rows
    cells, _, deep_rows = to_cells(rows, columns, len(manifest.columns))
    if len(deep_rows):
        raise UserError(TOO_DEEP)
    if len(twice := np.argwhere(cells.starts < -LEFT_OUT)):
        problem = describe_problem(manifest.columns[twice[0, 1]], REPEATED, "")
        raise UserError(f"records[{twice[0, 0]}]: {problem}.")
    return cells


def _require(name: str, cells: Cells, status: np.ndarray, is_bad: np.ndarray) -> None:
    if is_bad.any():
        row = int(np.argmax(is_bad))
        problem = f"it has no {quoted(name)}"
        if status[row] > LEFT_OUT:
            problem = describe_problem(name, status[row], cells.text(row, 0))
        raise UserError(f"records[{row}]: {problem}.")


def _stamps(manifest: TableManifest, cells: Cells) -> list[int | None]:
    """None for a row that gives no time."""
    if not (manifest.time and manifest.time_column):
        return [ALWAYS] * len(cells.starts)
    column = cells.column(manifest.column_of(manifest.time))
    _, seconds, status = read_time_column(column, manifest.time_column).flat()
    _require(manifest.time, column, status, status > LEFT_OUT)
    stamps = stamps_of(np.nan_to_num(seconds)).tolist()
    return [stamp if known else None for stamp, known in zip(stamps, status == KNOWN, strict=True)]


def without_forgotten(manifest: TableManifest, cells: Cells, forgotten: Forgotten) -> Cells:
    """Such a cell is emptied. A row whose key is empty is then no row."""
    for column, name in enumerate(manifest.columns):
        for field in manifest.names_of(name):
            if len(forgotten.keys(field)):
                is_gone = forgotten.holds(field, cells.column(column).read(AS_CATEGORY).keys[:, 0])
                cells.ends[is_gone, column] = cells.starts[is_gone, column]
    return cells


def without_forgotten_cells(forgotten: Forgotten, table: Table, rows: Rows) -> Rows:
    cells = cut_cells(rows.data, len(rows.keys), table.width, np.arange(table.width))
    data, starts, ends = without_forgotten(table.manifest, cells, forgotten)
    kept = ~forgotten.holds(table.manifest.key, rows.keys)
    return Rows(rows.keys[kept], rows.stamps[kept], *pack_rows(data, starts[kept], ends[kept]))


def updates(table: Table, cells: Cells, forgotten: Forgotten) -> Rows:
    """A column that a record leaves out keeps its value. A row without a time holds from now on."""
    manifest = table.manifest
    key_cells = cells.column(manifest.column_of(manifest.key))
    keys, _, status = key_cells.read(AS_CATEGORY).flat()
    _require(manifest.key, key_cells, status, status != KNOWN)
    if (is_gone := forgotten.holds(manifest.key, keys)).any():
        raise Conflict(
            f"records[{np.argmax(is_gone)}]: its {quoted(manifest.key)} has been forgotten."
        )
    data, bounds = pack_rows(*without_forgotten(manifest, cells, forgotten))
    text = data.tobytes()
    is_left_out = cells.starts < 0
    is_partial = np.asarray(is_left_out.any(axis=1))
    now = float(int(time.time()))  # As a request without a time has it
    latest: dict[int, tuple[int, bytes]] = {}  # Of the records before this one
    changed = []
    for at, (key, given) in enumerate(zip(keys.tolist(), _stamps(manifest, cells), strict=True)):
        row = text[bounds[at] : bounds[at + 1]]
        stamp = int(stamps_of(np.array([now]))[0]) if given is None else given
        if is_partial[at] or given is None:
            place = table.find_at(key, stamp)
            is_later = key in latest and latest[key][0] <= stamp
            before = latest[key][1] if is_later else table.rows(np.array([place]))[0]
            pairs = zip(before.split(_END), row.split(_END), is_left_out[at].tolist(), strict=False)
            texts = [old if is_kept else new for old, new, is_kept in pairs]
            if given is None:
                assert manifest.time
                moment = datetime.fromtimestamp(now, UTC).isoformat()
                texts[manifest.column_of(manifest.time)] = moment.encode()
                # A new id's row has no past that it could leak into.
                stamp = ALWAYS if place == NO_ROW and not is_later else stamp
            row = _END.join(texts) + _END
        latest[key] = stamp, row
        changed.append((key, stamp, row))
    return _as_rows(changed)
