"""Removing the records that hold a value from the logged requests and the joined rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from model_store.common.errors import UserError
from model_store.common.files import locked, replacing
from model_store.features.requests.json import JsonPayload
from model_store.feedback.joined import joined_writer
from model_store.feedback.logged import FORGOTTEN, Logged, json_body, records_of
from model_store.feedback.requests_log import Stream, encode_logged, read_streams
from model_store.registry.paths import StorePaths
from model_store.registry.store import Store
from training.feedback.upkeep import LOG_MOVES_LOCK
from training.forgetting.sought import Sought


def _scrub_request(logged: Logged, sought: Sought) -> int:
    """In place. Returns how many records it has removed."""
    if not (body := logged["body"]):
        return 0
    is_json = logged.get("format", JsonPayload.format) == JsonPayload.format
    if is_json and not sought.may_be_in(body) and not sought.may_be_in(logged.get("served") or b""):
        return 0
    context, texts = records_of(logged, range(len(logged["probabilities"])))
    records = list(texts)
    has_field, has_value = sought.find([context, *records])
    if not has_value.any():
        return 0
    is_gone = has_value[1:] | (has_value[0] & ~has_field[1:])
    kept = [FORGOTTEN if gone else each for each, gone in zip(records, is_gone, strict=True)]
    if context and has_value[0]:
        context = None if is_gone.all() else sought.without_field(context)
    logged |= {"body": json_body(context, kept), "format": JsonPayload.format, "served": None}
    return max(kept.count(FORGOTTEN) - records.count(FORGOTTEN), 1)


def _scrubbed_streams(
    path: Path, sought: Sought, first_byte: int = 0
) -> Iterator[tuple[Stream, list[Logged], int]]:
    for stream in read_streams(path, first_byte):
        requests = stream.table.to_pylist() if stream.table else []
        yield stream, requests, sum(_scrub_request(each, sought) for each in requests)


def _scrub_requests(paths: StorePaths, path: Path, sought: Sought) -> int:
    """Its writer waits only while the streams that came last are copied."""
    if not any(removed for _, _, removed in _scrubbed_streams(path, sought)):
        return 0
    total = done = 0
    with ExitStack() as stack, path.open("rb") as source, replacing(path) as file:
        for is_last_pass in (False, True):
            if is_last_pass:
                stack.enter_context(locked(paths.append_lock))
            for (start, end, _), requests, removed in _scrubbed_streams(path, sought, done):
                done = end
                source.seek(start)
                file.write(encode_logged(requests) if removed else source.read(done - start))
                total += removed
    return total


def _without(table: pa.Table, sought: Sought) -> pa.Table:
    """A request's context is in its first row alone, which may be one that goes."""
    names = [name for name in ("context", "record", "fields") if name in table.column_names]
    texts = {name: table[name].to_pylist() for name in names}
    if not sought.may_be_in("".join(filter(None, chain(*texts.values()))).encode()):
        return table
    ids = np.array(table["request_id"].to_pylist())
    starts = np.where(np.concatenate([[True], ids[1:] != ids[:-1]]), np.arange(len(ids)), 0)
    firsts = np.maximum.accumulate(starts)
    contexts = texts.get("context", [None] * len(table))
    has_field, has_value = sought.find(texts["record"])
    is_in_context, is_in_fields = (
        sought.find(each)[1] for each in (contexts, texts.get("fields", contexts))
    )
    if not (has_value | is_in_context | is_in_fields).any():
        return table
    kept = np.flatnonzero(~(has_value | is_in_fields | (is_in_context[firsts] & ~has_field)))
    scrubbed = table.take(kept)
    if "context" in names:
        for at in np.flatnonzero(is_in_context):
            contexts[at] = sought.without_field(contexts[at]).decode()
        is_first = np.diff(firsts[kept], prepend=-1) > 0
        column = pa.array(contexts, pa.string()).take(pa.array(firsts[kept], mask=~is_first))
        scrubbed = scrubbed.set_column(table.column_names.index("context"), "context", column)
    return scrubbed


def _scrub_joined(path: Path, sought: Sought) -> int:
    with pq.ParquetFile(path) as source:

        def groups() -> Iterator[pa.Table]:
            return map(source.read_row_group, range(source.num_row_groups))

        if all(_without(table, sought) is table for table in groups()):
            return 0
        removed: int = source.metadata.num_rows
        with replacing(path) as file, joined_writer(file, source.schema_arrow) as writer:
            for table in filter(len, (_without(table, sought) for table in groups())):
                writer.write(table)
                removed -= len(table)
    return removed


class ScrubbedLogs(NamedTuple):
    records: int
    joined_rows: int
    unreadable: list[Path]


def scrub_logs(store: Store, sought: Sought) -> ScrubbedLogs:
    paths = store.paths
    unreadable = []

    def scrub_each(files: list[Path], scrub: Callable[[Path, Sought], int]) -> int:
        removed = 0
        for path in files:
            try:
                removed += scrub(path, sought)
            except (ValueError, UserError, pa.ArrowException):
                unreadable.append(path)
        return removed

    with store.lock(LOG_MOVES_LOCK):
        records = scrub_each(
            [*paths.unjoined_files(), *paths.closed_files()], partial(_scrub_requests, paths)
        )
        return ScrubbedLogs(records, scrub_each(paths.joined_files(), _scrub_joined), unreadable)
