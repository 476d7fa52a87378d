"""JSON: a record on each line, or an array of records.

Their values become text through the code that reads requests. Arrow's JSON reader would refuse a
column of mixed types and round 64-bit ids.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from types import NoneType
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.errors import UserError, quoted
from model_store.common.input_files import MAX_JSON_LINE_BYTES
from model_store.common.names import JOINED_LABEL, fold_name
from model_store.features.cells.dressed_numbers import plain_number
from model_store.features.cells.from_arrow import texts_of
from model_store.features.cells.from_json import ABSENT, MAX_NESTING, values_to_cells
from model_store.features.requests.json_text import standard_json
from model_store.features.respelling import Record
from training.readers.batch import Batch
from training.readers.source import MAX_LINE_BYTES, Source

_BATCH_ROWS = 1 << 16
_MOST_VALUES = 1 << 20
_MOST_MEMBERS = 100
_NOT_JSON = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
_decode = msgspec.json.Decoder(Record).decode


def _place(unit: str, numbers: np.ndarray, row: int) -> str:
    return f"{unit} {numbers[row]}"


def _columns(name: str, values: list[Any], depth: int = 1) -> Iterator[tuple[str, list[Any]]]:
    """One column or, if it holds objects, one for each of their members."""
    kinds = set(map(type, values))
    if dict not in kinds or depth == MAX_NESTING or kinds - {dict, NoneType, type(ABSENT)}:
        yield name, values
        return
    keys = dict.fromkeys(key for value in values if type(value) is dict for key in value)
    if not 0 < len(keys) <= _MOST_MEMBERS:  # With so many keys, they are data themselves.
        yield name, values
        return
    for key in keys:
        members = [value.get(key, ABSENT) if type(value) is dict else value for value in values]
        yield from _columns(f"{name}.{key.strip()}", members, depth + 1)


def _to_table(source: Source, records: list[Record]) -> pa.Table:
    reading = source.reading
    keys = dict.fromkeys(key for keys in dict.fromkeys(map(tuple, records)) for key in keys)
    if not keys:
        raise UserError(f"{source.path}: its records are empty.")
    source.check_columns(len(keys))
    columns: dict[str, tuple[str, pa.Array]] = {}
    for key in keys:
        own = [record.get(key, ABSENT) for record in records]
        # Joined feedback has its fields flat already, and nobody checked its other objects.
        is_flat = JOINED_LABEL in keys
        for name, values in [(key.strip(), own)] if is_flat else _columns(key.strip(), own):
            if decimal := reading.decimals.get(fold_name(name)):
                values = [plain_number(v, decimal) if isinstance(v, str) else v for v in values]
            texts = texts_of(values_to_cells(values))
            first_name, earlier = columns.get(fold_name(name), (name, None))
            if earlier is not None:
                if pc.any(pc.and_(earlier.is_valid(), texts.is_valid())).as_py():
                    raise UserError(
                        f"{source.path}: a record has both {first_name!r} and {name!r}."
                    )
                texts = pc.coalesce(earlier, texts)
            columns[fold_name(name)] = first_name, texts
            source.check_columns(len(columns))
    return pa.table(dict(columns.values()))


def in_batches(
    source: Source, records: Iterable[tuple[Record, int, int]], unit: str = "line"
) -> Iterator[Batch]:
    """Each record comes with its number in the file, and its size there."""

    waiting: list[Record] = []
    numbers: list[int] = []
    total = 0

    def batch() -> Batch:
        table = _to_table(source, waiting)
        return Batch(source.path, table, partial(_place, unit, np.array(numbers)), ragged=True)

    for record, number, size in records:
        waiting.append(record)
        numbers.append(number)
        total += size
        if total >= MAX_LINE_BYTES or len(waiting) >= _BATCH_ROWS:
            yield batch()
            waiting = []
            numbers = []
            total = 0
    if waiting:
        yield batch()


def parse_lines(
    source: Source, parse: Callable[[str], Record | None], titles: int = 0
) -> Iterator[tuple[Record, int, int]]:
    lines = enumerate(source.lines(MAX_JSON_LINE_BYTES), 1)
    for number, line in islice((each for each in lines if not each[1].isspace()), titles, None):
        try:
            record = parse(line)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{source.path}, line {number}: {error}. Each line must hold one record: "
                f"{quoted(line.strip())}."
            ) from None
        if record is not None:
            yield record, number, len(line)


def _check_values(text: str) -> None:
    """Decoded, each list or object takes twenty times its brackets."""
    if len(text) > MAX_LINE_BYTES and sum(map(_STRING.sub("", text).count, "[{,")) > _MOST_VALUES:
        raise ValueError(f"it has more than the limit of {_MOST_VALUES:,} values")


def _parse_json(line: str) -> Record:
    _check_values(line)
    try:
        return _decode(line)
    except msgspec.DecodeError:
        return _decode(standard_json(line.encode()))


def read_json_lines(source: Source, titles: int = 0) -> Iterator[Batch]:
    """`titles` is how many lines that are not blank come before the first record."""
    return in_batches(source, parse_lines(source, _parse_json, titles))


def _parse_document(source: Source) -> Iterator[tuple[Record, int, int]]:
    """A piece at a time, which only the standard library's decoder allows."""
    decode = json.JSONDecoder(parse_constant=_NOT_JSON.get).raw_decode
    waiting = ""
    number = size = 0
    with source.open_text() as text:
        while True:
            waiting += (more := text.read(MAX_LINE_BYTES))
            if (size := size + len(more)) > source.most_bytes:
                source.refuse_size()
            end = 0
            if waiting.count("[") + waiting.count("{") > 2 * _MOST_VALUES:
                raise UserError(
                    f"{source.path}: record {number + 1} has too many lists or objects."
                )
            try:
                while (start := _after_separators(waiting, end)) < len(waiting):
                    record, end = decode(waiting, start)
                    if not isinstance(record, dict):
                        raise UserError(f"{source.path}: item {number + 1} is not an object.")
                    number += 1
                    yield record, number, end - start
            except (ValueError, RecursionError) as error:
                if not more or len(waiting) - start > MAX_JSON_LINE_BYTES:
                    raise UserError(
                        f"{source.path}: record {number + 1} is not valid JSON, or is larger than "
                        f"the limit of {MAX_JSON_LINE_BYTES >> 20} MB ({str(error).split(':')[0]})."
                    ) from None
            if not more:
                return
            waiting = waiting[start:]


def _after_separators(text: str, position: int) -> int:
    found = _BETWEEN_RECORDS.match(text, position)
    assert found
    return found.end()


def read_json_document(source: Source) -> Iterator[Batch]:
    """An array of records, or records that each take several lines."""
    return in_batches(source, _parse_document(source), "record")
