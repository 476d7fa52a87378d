"""Joins one file of logged requests with its feedback."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import structlog

from model_store.common.files import replacing
from model_store.feedback.joined import JOINED, joined_writer
from model_store.feedback.logged import FORGOTTEN, Logged, records_of
from model_store.feedback.requests_log import read_streams
from model_store.feedback.roles import SERVED_ROLES
from model_store.registry.damage import damaged_path
from model_store.registry.paths import Span, StorePaths
from model_store.registry.store import Store
from training.feedback.as_shown import scores_as_shown
from training.feedback.event_index import EventIndex, Shown, id_keys

_GROUP_ROWS = 20_000
_GROUP_BYTES = 16 << 20
_ROW = pa.schema([field for field in JOINED if not field.name.endswith(("_as_shown", "outcomes"))])
_CONTEXT, _RECORD = map(_ROW.get_field_index, ("context", "record"))
_log = structlog.get_logger()

Row = tuple[Any, ...]  # With the columns of `_ROW`


def _is_served(table: pa.Table) -> pa.ChunkedArray:
    return pc.is_in(table["role"], pa.array(SERVED_ROLES))


class _SecondOpinions:
    """They lie later in the file than their requests."""

    def __init__(self, requests: Path, events: EventIndex) -> None:
        tables = []
        for table in filter(None, (each.table for each in read_streams(requests, bodies=False))):
            table = table.filter(pc.invert(_is_served(table)))
            if found := events.find(table["request_id"].to_pylist()):
                tables.append(table.take(list(found)))
        self._table = pa.concat_tables(tables).combine_chunks() if tables else None
        keys = id_keys(self._table["request_id"].to_pylist() if self._table else [])
        self._order = np.argsort(keys)
        self._keys = keys[self._order]

    def find(self, request_ids: list[str]) -> dict[str, Logged]:
        if not self._table:
            return {}
        places = np.searchsorted(self._keys, id_keys(request_ids)).clip(max=len(self._keys) - 1)
        return {row["request_id"]: row for row in self._table.take(self._order[places]).to_pylist()}


def _rows_of(logged: Logged, shown: Shown, opinion: Logged | None) -> Iterator[Row]:
    """Each with the whole context."""
    scores = logged["probabilities"]
    positions = [at for at in sorted(shown.clicked) if at < len(scores)]
    context, records = records_of(logged, positions)
    shared = context and context.decode()
    for at, record in zip(positions, records, strict=True):
        if record == FORGOTTEN:
            continue
        yield (
            logged["request_id"],
            at,
            logged["time"],
            shown.clicked[at],
            shared,
            record.decode(),
            msgspec.json.encode(shown.fields[at]) if at in shown.fields else None,
            logged["version"],
            logged["role"],
            scores[at],
            opinion and opinion["version"],
            opinion and opinion["role"],
            opinion and opinion["probabilities"][at],
        )


def _rows(store: Store, requests: Path, events: EventIndex) -> Iterator[Row]:
    """A request or a stream that cannot be read is set aside, and the rest goes on."""
    second_opinions = _SecondOpinions(requests, events)
    for _, _, table in read_streams(requests):
        if table is None:
            keep_aside(store.paths, requests, "part", b"", "a part of the file cannot be read")
            continue
        request_ids = table["request_id"].to_pylist()
        found = events.find(request_ids)
        opinions = second_opinions.find([request_ids[at] for at in found])
        chosen = table.take(pa.array(list(found), pa.int64())).to_pylist()
        for logged, places in zip(chosen, found.values(), strict=True):
            request_id = logged["request_id"]
            try:
                if logged["role"] in SERVED_ROLES:
                    yield from _rows_of(logged, events.shown(places), opinions.get(request_id))
            except Exception as error:  # Its text may quote a feature value.
                keep_aside(store.paths, requests, request_id, logged["body"], type(error).__name__)
    if lines := b"".join([*events.damaged, *events.unused()]):
        keep_aside(
            store.paths, requests, "events", lines, "some events or their requests are damaged"
        )


def keep_aside(paths: StorePaths, source: Path, what: str, content: bytes, cause: str) -> None:
    kept = damaged_path(paths, source, f".{what}")
    kept.write_bytes(content)
    _log.error("left something out of the join", kept=str(kept), cause=cause)


def _groups(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Of bounded size, with each context only once."""
    group: list[Row] = []
    size = 0
    for row in rows:
        if row[_CONTEXT] and group and group[-1][0] == row[0]:
            row = (*row[:_CONTEXT], None, *row[_CONTEXT + 1 :])
        group.append(row)
        size += len(row[_CONTEXT] or "") + len(row[_RECORD])
        if len(group) >= _GROUP_ROWS or size >= _GROUP_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group


def join_file(store: Store, requests: Path) -> None:
    """The file must take no more feedback."""
    span = Span.of(requests)
    with (
        EventIndex(store.paths, span) as events,
        replacing(store.paths.joined_file(span)) as file,
        joined_writer(file) as writer,
    ):
        for group in _groups(_rows(store, requests, events)) if events else ():
            table = pa.table(list(zip(*group, strict=True)), schema=_ROW)
            for prefix in ("", "compared_"):
                for name, column in scores_as_shown(store, table, prefix).items():
                    table = table.append_column(name, column)
            writer.write(table.select(JOINED.names))
