"""How a delimited file is laid out: its delimiter, its column names, and where its rows begin."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NoReturn

from model_store.common.errors import UserError
from model_store.common.names import CLICK_NAMES, loose_name, plain_name
from training.readers.reading import Reading
from training.readers.source import Source

_HEAD_ROWS = 100
_HIVE = "\x01"
_CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
_MIND = ["impression_id", "user_id", "time", "history", "impressions"]
_NUMBER = re.compile(r"[+-]?[\d.]+")
Row = list[str]


@dataclass
class Layout:
    delimiter: str
    has_quotes: bool
    # Spark writes a quote inside a value as \", and others as "".
    escape: str | None = None
    names: list[str] = field(default_factory=list)
    lines_before_data: int = 0

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[Row, range]]:
        """Those that are not blank, each with its lines' numbers, counted from 0."""
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            escapechar=self.escape,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
        )
        first = 0
        for row in reader:
            if "".join(row).strip():
                yield row, range(first, reader.line_num)
            first = reader.line_num


def _cut_head(head: str, has_quotes: bool) -> tuple[Layout, int, list[tuple[Row, range]]]:
    """The delimiter that cuts the most rows alike, their width, and the rows."""
    candidates = []
    for delimiter in ",\t;|" + _HIVE:
        layout = Layout(delimiter, has_quotes and delimiter != _HIVE)
        escaped = rf'(?m)(^|{re.escape(delimiter)})"[^"\n]*\\"[^"\r\n{re.escape(delimiter)}]'
        if layout.has_quotes and '\\"' in head and re.search(escaped, head):
            layout.escape = "\\"
        rows = list(islice(layout.rows(io.StringIO(head, newline="")), _HEAD_ROWS))
        for width, count in Counter(len(row) for row, _ in reversed(rows)).most_common(1):
            # No text holds a Ctrl-A by chance.
            rank = (width > 1 and delimiter == _HIVE, count if width > 1 else 0, width)
            candidates.append((rank, (layout, width, rows)))
    if not candidates:
        return Layout(",", has_quotes), 1, []
    return max(candidates, key=lambda each: each[0])[1]


def _filled(row: Row) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _looks_like_data(row: Row) -> bool:
    filled = _filled(row)
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in filled)
    is_first = _NUMBER.fullmatch(filled[0]) and (2 * numbers > len(filled) or filled[0] in "01")
    return bool(is_first) and not any(plain_name(cell) in CLICK_NAMES for cell in filled)


def _standard_names(row: Row) -> list[str] | None:
    """For the public logs that come without a header."""
    counts, hashes = row[:-26], row[-26:]
    if (
        len(row) in (39, 40)
        and all(re.fullmatch(r"(-?\d+)?", cell) for cell in counts)
        and all(re.fullmatch(r"([0-9a-f]{8})?", cell) for cell in hashes)
    ):
        return _CRITEO[-len(row) :]
    is_mind = len(row) == len(_MIND) and re.fullmatch(r"\d+\tU\d+\t.*\tN\d+[^\t]*", "\t".join(row))
    return _MIND if is_mind else None


def _lacks_header(row: Row, reading: Reading) -> bool:
    """Whether the row is data under the names that are known already."""
    known = set(map(loose_name, reading.header))
    if len(row) != len(reading.header) or 2 * sum(loose_name(c) in known for c in row) >= len(row):
        return False
    is_given = reading.header == reading.recipe.header
    values = r"(?i)\s*([+-]?[\d.,]*|true|false|\\N)\s*"
    return is_given or any(re.fullmatch(values, cell) for cell in row)


def _refuse_headless(source: Source, row: Row, line: int) -> NoReturn:
    given = len(source.reading.recipe.header)
    step = (
        f"It has {len(row)} values, and --header names {given} columns"
        if given
        else "Add a header line, or name the columns with --header"
    )
    raise UserError(f"{source.path}, line {line}: this looks like data, not column names. {step}.")


def find_layout(source: Source, head: str) -> Layout:
    """The header is the first row that is as wide as the data and mostly filled; titles are not."""
    reading = source.reading
    layout, width, rows = _cut_head(head, reading.recipe.quotes)
    source.check_columns(width)
    wide = [place for place, (row, _) in enumerate(rows) if len(row) == width]
    fullest = max((len(_filled(rows[place][0])) for place in wide), default=0)
    full = [place for place in wide if len(_filled(rows[place][0])) > fullest / 2]
    if not full:
        raise UserError(f"{source.path} has no header line.")
    place = full[0]
    row = rows[place][0]
    names = reading.header if _lacks_header(row, reading) else _standard_names(row)
    if names:
        place = wide[0]
        layout.names, layout.lines_before_data = names, rows[place][1].start
    else:
        if _looks_like_data(row):
            if not place or len(rows[place - 1][0]) < 2:
                _refuse_headless(source, row, rows[place][1].stop)
            place -= 1  # A header after all, though of the wrong width.
        row, lines = rows[place]
        if len(row) == width - 1 and [each[0] for each, _ in rows[place + 1 :][:2]] == ["1", "2"]:
            row = ["", *row]  # R names no column of row numbers.
        layout.names = [cell.strip() or f"column {at}" for at, cell in enumerate(row, 1)]
        layout.lines_before_data = lines.stop
    reading.header = layout.names
    reading.count("Lines skipped as a title", place)
    return layout
