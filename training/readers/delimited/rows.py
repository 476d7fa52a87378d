"""A delimited file's rows, and the line at which it cannot be read."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from model_store.common.compiled import Ints
from model_store.common.errors import UserError, quoted
from model_store.features.cells.from_arrow import holds_any
from training.readers.batch import Batch, matching
from training.readers.delimited.headers import Layout, Row, find_layout
from training.readers.delimited.number_styles import NumberStyles
from training.readers.delimited.totals import Totals
from training.readers.source import MAX_LINE_BYTES, Source

_STRAY_QUOTE = "If quotes are ordinary characters in this file, give --no-quotes"
# psql's count of rows, and a report's notice of copyright
_FOOTER = re.compile(r'\(\d+ rows?\)|"?(©|\(c\)|Copyright ).*')


def _data_rows(source: Source, layout: Layout) -> Iterator[tuple[Row, range]]:
    """With their lines' numbers. Arrow does not count lines, so errors read again."""
    skipped = layout.lines_before_data
    for row, lines in layout.rows(islice(source.lines(MAX_LINE_BYTES), skipped, None)):
        if len(row) > 1 or not _FOOTER.fullmatch(row[0]):
            yield row, range(skipped + lines.start + 1, skipped + lines.stop + 1)


def _place(source: Source, layout: Layout, first: int, row: int) -> str:
    return f"line {next(islice(_data_rows(source, layout), first + row, None))[1].start}"


def _explain(source: Source, layout: Layout, cause: str) -> UserError:
    line = layout.lines_before_data + 1
    try:
        for row, lines in _data_rows(source, layout):
            if len(row) != len(layout.names):
                hint = f" A quote there runs on to line {lines[-1]}. {_STRAY_QUOTE}."
                return UserError(
                    f"{source.path}, line {lines.start}: {len(row)} values, but the header has "
                    f"{len(layout.names)} columns: {quoted(layout.delimiter.join(row))}."
                    + (hint if len(lines) > 1 else "")
                )
            line = lines.stop
    except csv.Error:
        return UserError(
            f"{source.path}, line {line}: a quote opens here and is not closed within the limit of "
            f"{MAX_LINE_BYTES >> 20} MB. {_STRAY_QUOTE}."
        )
    return UserError(f"{source.path} cannot be read: {cause}")


def _has_swallowed_rows(text: str, layout: Layout, position: int) -> bool:
    """Whether a cell's lines are as the end of one row, whole rows, and the start of another."""
    first, *others = (line.count(layout.delimiter) for line in text.rstrip("\r\n").split("\n"))
    gaps = len(layout.names) - 1
    if not others or first != gaps - position or f"{layout.delimiter} " in text:
        return False
    *between, last = others
    is_closed = last == position or text.endswith("\n")
    return gaps * len(others) > 1 and is_closed and set(between) <= {gaps}


def _check_quotes(batch: Batch, layout: Layout) -> None:
    for position, name in enumerate(layout.names):
        if holds_any(column := batch.column(name), "\n"):
            for row in np.flatnonzero(matching(column, "\n")).tolist():
                text = column[row].as_py()
                # Arrow lets a quote that never closes in the last column take the rest of the file.
                is_last = (row + 1, position + 1) == (len(batch), len(layout.names))
                is_open = is_last and text.endswith("\n") and layout.delimiter in text
                if is_open or _has_swallowed_rows(text, layout, position):
                    lines = text.count("\n")
                    raise batch.error(
                        row, f"a quote opens here and takes in {lines} more lines. {_STRAY_QUOTE}"
                    )


def _without_blank_rows(table: pa.Table) -> pa.Table:
    blank: Ints = np.arange(table.num_rows)
    for column in table.columns:
        suspects = column if len(blank) == table.num_rows else column.take(blank)
        blank = blank[pc.equal(pc.ascii_trim_whitespace(suspects), "").to_numpy()]
        if not len(blank):
            return table
    return table.take(np.delete(np.arange(table.num_rows), blank))


def _read_blocks(source: Source, layout: Layout) -> Iterator[pa.Table]:
    positions = [str(position) for position in range(len(layout.names))]

    def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
        if row.actual_columns == 1 and _FOOTER.fullmatch(row.text.strip()):
            source.reading.count("Lines skipped as a footer", 1)
            return "skip"
        return "error" if row.text.strip(f' \t"{layout.delimiter}') else "skip"

    blocks = pyarrow.csv.open_csv(
        source.open_bytes(),
        pyarrow.csv.ReadOptions(
            column_names=positions,
            skip_rows=layout.lines_before_data,
            block_size=MAX_LINE_BYTES,
            encoding=source.encoding,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char='"' if layout.has_quotes else False,
            escape_char=layout.escape or False,
            newlines_in_values=layout.has_quotes,
            invalid_row_handler=skip_if_blank,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
    )
    for count, block in enumerate(blocks):
        if count * MAX_LINE_BYTES > source.most_bytes:
            source.refuse_size()
        yield _without_blank_rows(pa.table(block))


def read_delimited(source: Source, head: str) -> Iterator[Batch]:
    csv.field_size_limit(MAX_LINE_BYTES)
    next(source.lines(MAX_LINE_BYTES))  # So that a first line past the limit is refused as that.
    reading = source.reading
    layout = find_layout(source, head)
    layout.names = source.known_names(layout.names)
    counts = reading.count_columns(layout.names)
    numbers = NumberStyles(reading, layout.delimiter, counts or ())
    totals = Totals(reading, counts[1]) if counts else None
    first = 0
    try:
        for table in _read_blocks(source, layout):
            table = table.rename_columns(layout.names)
            batch = Batch(source.path, table, partial(_place, source, layout, first))
            first += len(batch)
            _check_quotes(batch, layout)
            batch = numbers.made_plain(batch)
            yield totals.without_them(batch) if totals else batch
    except pa.ArrowInvalid as error:
        if first or next(_data_rows(source, layout), None):
            raise _explain(source, layout, str(error)) from None
