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

from model_store.common.compiled import Ints
from model_store.common.errors import UserError, quoted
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


def _cut_head(head: str) -> tuple[str, int, list[tuple[list[str], int]]]:
    """The delimiter that cuts the most rows alike, their width, and each row with its last line."""
    candidates = []
    for delimiter in ",\t;|":
        reader = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter)
        rows = [(row, reader.line_num) for row in islice(reader, _HEAD_ROWS) if not _is_blank(row)]
        for width, count in Counter(len(row) for row, _ in reversed(rows)).most_common(1):
            candidates.append((count if width > 1 else 0, width, delimiter, rows))
    _, width, delimiter, rows = max(candidates, key=lambda each: each[:2], default=(0, 1, ",", []))
    return delimiter, width, rows


def _filled(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _looks_like_data(row: list[str]) -> bool:
    filled = _filled(row)
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in filled)
    return bool(_NUMBER.fullmatch(filled[0])) and (2 * numbers > len(filled) or filled[0] in "01")


def _find_layout(source: Source, head: str) -> _Layout:
    """The header is the first row that is as wide as the data and mostly filled; titles are not."""
    delimiter, width, rows = _cut_head(head)
    fullest = max((len(_filled(row)) for row, _ in rows if len(row) == width), default=0)
    for place, (row, line) in enumerate(rows):
        if delimiter == "\t" and _is_criteo(row):
            return _Layout(delimiter, _CRITEO[-len(row) :], line - 1)
        if len(row) == width and len(_filled(row)) > fullest / 2:
            if _looks_like_data(row):
                if not place or len(rows[place - 1][0]) < 2:
                    raise UserError(
                        f"{source.path}, line {line}: this looks like data, not column names. "
                        "Add a header line."
                    )
                row, line = rows[place - 1]  # A header after all, though of the wrong width.
            names = [cell.strip() or f"column {at}" for at, cell in enumerate(row, 1)]
            return _Layout(delimiter, names, line)
    raise UserError(f"{source.path} has no header line.")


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


def _is_continental(column: pa.ChunkedArray) -> bool:
    """Whether its values with a comma or a dot all read like 1.234,5, and none like 9,5,1."""
    marked = column.filter(pc.match_substring_regex(column, "[,.]"))
    number = r"^\s*[+-]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+([eE][+-]?\d+)?)?\s*$"
    return bool(pc.all(pc.match_substring_regex(marked, number)).as_py())


def _with_decimal_points(columns: list[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
    """Where semicolons part the columns, one decimal comma shows that dots part thousands."""
    numeric = [place for place, column in enumerate(columns) if _is_continental(column)]
    if any(pc.any(pc.match_substring(columns[place], ",")).as_py() for place in numeric):
        for place in numeric:
            columns[place] = pc.replace_substring(
                pc.replace_substring(columns[place], ".", ""), ",", "."
            )
    return columns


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
                columns = _with_decimal_points(columns)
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
