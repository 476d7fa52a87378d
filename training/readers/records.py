"""Formats with a record on each line: JSON Lines, libsvm and libffm.

Their values become text through the code that reads requests. Arrow's JSON reader would refuse a
column of mixed types and round 64-bit ids.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from model_store.common.errors import UserError, quoted
from model_store.common.input_files import MAX_JSON_LINE_BYTES
from model_store.common.names import fold_name
from model_store.features.cells.from_arrow import texts_of
from model_store.features.cells.from_json import ABSENT, values_to_cells
from model_store.features.requests.limits import MAX_KEYS
from training.readers.batch import Batch
from training.readers.source import MAX_LINE_BYTES, Source

SPARSE_LINE = re.compile(r"[+-]?[\d.]+([ \t]+(\d+:){1,2}[\d.eE+-]+)+\s*(#.*)?")
Record = dict[str, Any]


def _place(lines: np.ndarray, row: int) -> str:
    return f"line {lines[row]}"


def _to_table(source: Source, records: list[Record]) -> pa.Table:
    spellings: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for keys in dict.fromkeys(map(tuple, records)) for key in keys):
        spellings.setdefault(fold_name(key), []).append(key)
    if not 0 < len(spellings) <= MAX_KEYS:
        raise UserError(f"{source.path}: records must use between 1 and {MAX_KEYS} different keys.")
    columns = {}
    for name, *others in spellings.values():
        for other in others:
            for record in (record for record in records if other in record):
                if name in record:
                    raise UserError(f"{source.path}: a record has both {name!r} and {other!r}.")
                record[name] = record[other]
        values = [record.get(name, ABSENT) for record in records]
        columns[name.strip()] = texts_of(values_to_cells(values))
    return pa.table(columns)


def _read(source: Source, parse: Callable[[str], Record], *, weighted: bool) -> Iterator[Batch]:
    def batch() -> Batch:
        table = _to_table(source, records)
        return Batch(source.path, table, partial(_place, np.array(lines)), True, weighted)

    records: list[Record] = []
    lines: list[int] = []
    size = 0
    with source.open_text() as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_JSON_LINE_BYTES), ""), 1):
            if line.isspace():
                continue
            try:
                if len(line) == MAX_JSON_LINE_BYTES:
                    raise ValueError(f"longer than the limit of {MAX_JSON_LINE_BYTES} characters")
                records.append(parse(line))
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{source.path}, line {number}: {error}. Each line must hold one record: "
                    f"{quoted(line.strip())}."
                ) from None
            lines.append(number)
            size += len(line)
            if size >= MAX_LINE_BYTES:
                yield batch()
                records = []
                lines = []
                size = 0
    if records:
        yield batch()


def read_json_lines(source: Source) -> Iterator[Batch]:
    return _read(source, msgspec.json.Decoder(Record).decode, weighted=False)


def _parse_sparse(line: str, by_position: bool) -> Record:
    label, *tokens = line.partition("#")[0].split()
    items: dict[str, list[str]] = {}
    for position, token in enumerate(tokens):
        *field, index, value = token.split(":")
        name = f"f{field[0]}" if field else f"f{position}" if by_position else "features"
        items.setdefault(name, []).append(index if float(value) == 1 else f"{index}:{value}")
    columns = {
        name: found[0] if len(found) == 1 and ":" not in found[0] else found
        for name, found in items.items()
    }
    return {"label": label, **columns}


def read_sparse(source: Source, head_lines: list[str]) -> Iterator[Batch]:
    """libffm names its fields. In libsvm, lines of equal length have a field at each position."""
    lengths = {len(line.partition("#")[0].split()) for line in head_lines}
    return _read(source, partial(_parse_sparse, by_position=len(lengths) == 1), weighted=True)
