"""CSV and TSV, as programs and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from model_store.compiled import Ints
from model_store.errors import UserError, quoted
from training.readers.batch import Batch
from training.readers.source import MAX_LINE_BYTES, Source

_HEAD_ROWS = 100
_CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
_NUMBER = re.compile(r"[+-]?[\d.]+")


@dataclass
class _Layout:
    delimiter: str
    names: list[str]
    lines_before_data: int


def _is_blank(row: list[str]) -> bool:
    return not "".join(row).strip()


def _find_layout(source: Source, head: str) -> _Layout:
    """Pick the delimiter that cuts most rows alike, and the first full row as the header."""
    best: tuple[float, str, int, list[tuple[list[str], int]]] = (-1, ",", 1, [])
    for delimiter in ",\t;|":
        reader = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter)
        rows = [(row, reader.line_num) for row in islice(reader, _HEAD_ROWS) if not _is_blank(row)]
        widths = Counter(len(row) for row, _ in reversed(rows))
        for width, count in widths.most_common(1):
            if (score := (width > 1) * (count + 1 - 1 / width)) > best[0]:
                best = (score, delimiter, width, rows)
    _, delimiter, width, rows = best
    for row, line in rows:
        filled = [cell.strip() for cell in row if cell.strip()]
        if len(filled) < min(width, 3) and len(filled) < max(_filled(other) for other, _ in rows):
            if not _NUMBER.fullmatch(filled[0]) and (len(filled) == 1 or width > 4):
                continue  # A title, perhaps padded with delimiters.
        elif len(row) != width and len(row) * 2 < width:
            continue
        if delimiter == "\t" and _is_criteo(row):
            return _Layout(delimiter, _CRITEO[-len(row) :], line - 1)
        if _NUMBER.fullmatch(filled[0]) and (
            sum(bool(_NUMBER.fullmatch(cell)) for cell in filled) * 2 > len(filled)
            or filled[0] in ("0", "1")
        ):
            raise UserError(
                f"{source.path}, line {line}: this looks like data, not column names. "
                "Add a header line."
            )
        names = [cell.strip() or f"column {at}" for at, cell in enumerate(row, 1)]
        return _Layout(delimiter, names, line)
    raise UserError(f"{source.path} has no header line.")


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_criteo(row: list[str]) -> bool:
    counts, hashes = row[:-26], row[-26:]
    return (
        len(row) in (39, 40)
        and all(re.fullmatch(r"(-?\d+)?", cell) for cell in counts)
        and all(re.fullmatch(r"([0-9a-f]{8})?", cell) for cell in hashes)
    )


def _data_rows(source: Source, layout: _Layout) -> Iterator[tuple[list[str], int]]:
    """Rows with their first line's number. Arrow does not count lines, so errors read again."""
    with source.open_text() as text:
        reader = csv.reader(
            islice(text, layout.lines_before_data, None), delimiter=layout.delimiter
        )
        line = 0
        for row in reader:
            if not _is_blank(row):
                yield row, layout.lines_before_data + line + 1
            line = reader.line_num


def _place(source: Source, layout: _Layout, first: int, row: int) -> str:
    return f"line {next(islice(_data_rows(source, layout), first + row, None))[1]}"


def _explain(source: Source, layout: _Layout, cause: str) -> UserError:
    for row, line in _data_rows(source, layout):
        if len(row) != len(layout.names):
            return UserError(
                f"{source.path}, line {line}: {len(row)} values, but the header has "
                f"{len(layout.names)} columns: {quoted(layout.delimiter.join(row))}."
            )
    return UserError(f"{source.path} cannot be read: {cause}")


def _without_blank_rows(table: pa.Table) -> pa.Table:
    blank: Ints = np.arange(table.num_rows)
    for column in table.columns:
        suspects = column if len(blank) == table.num_rows else column.take(blank)
        blank = blank[pc.equal(pc.ascii_trim_whitespace(suspects), "").to_numpy()]
        if not len(blank):
            return table
    return table.take(np.delete(np.arange(table.num_rows), blank))


def _with_decimal_points(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Where semicolons part the columns, 9,5 is 9.5, unless the column holds lists like 9,5,1."""
    with_comma = column.filter(pc.match_substring(column, ","))
    number = r"^\s*[+-]?\d+,\d+([eE][+-]?\d+)?\s*$"
    if not pc.all(pc.match_substring_regex(with_comma, number)).as_py():
        return column
    # Beside decimal commas a dot may part thousands, so such a value must not read as a number.
    column = pc.replace_substring_regex(
        column, r"^(\s*[+-]?\d{1,3}\.\d{3}\s*)$", r"\1 (thousands?)"
    )
    return pc.replace_substring(column, ",", ".")


def read_delimited(source: Source, head: str) -> Iterator[Batch]:
    csv.field_size_limit(MAX_LINE_BYTES)
    layout = _find_layout(source, head)
    positions = [str(position) for position in range(len(layout.names))]

    def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.strip(f' \t"{layout.delimiter}') else "skip"

    first = 0
    try:
        for block in pyarrow.csv.open_csv(
            source.open_bytes(),
            pyarrow.csv.ReadOptions(
                column_names=positions,
                skip_rows=layout.lines_before_data,
                block_size=MAX_LINE_BYTES,
                encoding=source.encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                newlines_in_values=True,
                invalid_row_handler=skip_if_blank,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
        ):
            table = _without_blank_rows(pa.table(block))
            columns = table.columns
            if layout.delimiter == ";":
                columns = [_with_decimal_points(column) for column in columns]
            table = pa.Table.from_arrays(columns, layout.names)
            batch = Batch(source.path, table, partial(_place, source, layout, first))
            _check_last_quote(batch)
            yield batch
            first += len(batch)
    except pa.ArrowInvalid as error:
        if first or next(_data_rows(source, layout), None):
            raise _explain(source, layout, str(error)) from None


def _check_last_quote(batch: Batch) -> None:
    """Arrow lets a quote that never closes in the last column swallow the rest of the file."""
    if len(batch):
        text = batch.table.columns[-1][-1].as_py()
        if text.count("\n") > 1 and text.endswith("\n"):
            raise batch.error(len(batch) - 1, "a quote opens here and is never closed")
