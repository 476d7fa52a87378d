"""The joined log: shown records whose attribution window has closed, with their labels."""

import math
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from model_store.common.names import JOINED_NAMES, fold_name
from model_store.features.respelling import Nesting
from model_store.registry.damage import move_aside
from model_store.registry.paths import Span, StorePaths

JOINED = pa.schema(
    {
        "request_id": pa.string(),
        "position": pa.int32(),
        "time": pa.float64(),
        "clicked": pa.bool_(),
        # JSON objects. In each row group, only a request's first row has its context.
        "context": pa.string(),
        "record": pa.string(),
        "fields": pa.string(),
        "version": pa.string(),
        "role": pa.string(),
        "probability": pa.float64(),
        # With the real values of training-only fields; None if those were not sent.
        "probability_as_shown": pa.float64(),
        "compared_version": pa.string(),
        "compared_role": pa.string(),
        "compared_probability": pa.float64(),
        "compared_probability_as_shown": pa.float64(),
        # The further outcomes' probabilities as shown, by name
        "outcomes": pa.map_(pa.string(), pa.float64()),
        "compared_outcomes": pa.map_(pa.string(), pa.float64()),
    }
)
_SINCE_FORMAT_1 = {
    "context",
    "fields",
    "probability_as_shown",
    "compared_probability_as_shown",
    "outcomes",
    "compared_outcomes",
}
RECORD_COLUMNS = ["request_id", "context", "record", "fields"]

_fold = lru_cache(maxsize=4096)(fold_name)


def joined_writer(file: IO[bytes], schema: pa.Schema = JOINED) -> pq.ParquetWriter:
    return pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True)


def members_of(text: str | bytes | None, nesting: Nesting) -> dict[str, tuple[str, Any]]:
    """By their folded names."""
    members = msgspec.json.decode(text) if text else {}
    members = nesting.flat(members) if nesting else members
    return {_fold(key): (key, value) for key, value in members.items()}


def merged_records(table: pa.Table, nesting: Nesting) -> Iterator[dict[str, tuple[str, Any]]]:
    """Each row's keys and values by folded name: its context's, its own, then its feedback's."""
    context: dict[str, tuple[str, Any]] = {}
    previous = None
    columns = (table[name].to_pylist() for name in RECORD_COLUMNS)
    for request_id, shared, own, fields in zip(*columns, strict=True):
        if request_id != previous:
            context = members_of(shared, nesting)
            previous = request_id
        members = context | members_of(own, nesting) | members_of(fields, nesting)
        for name in JOINED_NAMES:
            members.pop(name, None)
        yield members


def _with_columns(table: pa.Table, columns: list[str]) -> pa.Table:
    """Files of format 1 have the context in each record, and no feedback's fields."""
    for name in columns:
        if name not in table.column_names:
            served = name.removesuffix("_as_shown")
            filler = (
                table[served] if served != name else pa.nulls(len(table), JOINED.field(name).type)
            )
            table = table.append_column(name, filler)
    return table.select(columns)


def _has_known_columns(schema: pa.Schema) -> bool:
    types = dict(zip(schema.names, schema.types, strict=True))
    is_format_1 = types.keys() == set(JOINED.names) - _SINCE_FORMAT_1
    needed = (field for field in JOINED if not (is_format_1 and field.name in _SINCE_FORMAT_1))
    return all(types.get(field.name) == field.type for field in needed)


def _read_groups(paths: StorePaths, path: Path, columns: list[str]) -> Iterator[pa.Table]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            if not _has_known_columns(file.schema_arrow):
                raise pa.ArrowInvalid("its columns are damaged")
            wanted = {*columns, *(name.removesuffix("_as_shown") for name in columns)}
            stored = [name for name in file.schema_arrow.names if name in wanted]
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, stored, use_threads=False)
                table.validate(full=True)
                yield _with_columns(table, columns)
    except FileNotFoundError:  # Retention has just removed it.
        return
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None) or isinstance(error, MemoryError):  # These may pass.
            raise
        move_aside(paths, path, "it is not a whole Parquet file")


def read_joined(
    paths: StorePaths, since: float = 0, columns: list[str] = JOINED.names, until: float = math.inf
) -> Iterator[pa.Table]:
    """A row group at a time. `columns` must include the time. Rows after `until` may come too."""
    for path in paths.joined_files():
        if (span := Span.of(path)).last > since and span.first < until:
            for table in _read_groups(paths, path, columns):
                if len(recent := table.filter(table["time"].to_numpy() > since)):
                    yield recent


def has_values(members: dict[str, tuple[str, Any]], names: Collection[str]) -> bool:
    """Whether one of `merged_records` has a value for each of these folded names."""
    return all(name in members and members[name][1] not in (None, "") for name in names)
