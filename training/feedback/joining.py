"""Joins logged requests with their feedback, once their attribution window has closed."""

import codecs
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from model_store.common.files import replacing
from model_store.common.names import JOINED_LABEL, JOINED_TIME, fold_name
from model_store.features.cells.context import merge_context
from model_store.features.cells.values import LEFT_OUT
from model_store.feedback.joined import JOINED
from model_store.feedback.request_ids import request_time
from model_store.feedback.roles import SERVED_ROLES
from model_store.feedback.settings import LoopSettings
from model_store.registry.paths import FEEDBACK_FOLDER_SECONDS, Span, StorePaths

# For feedback that was accepted at the last moment and is still being written.
_GRACE_SECONDS = 2.0
_EVENT = msgspec.json.Decoder(tuple[str, list[int], list[int]])
_ROWS_PER_GROUP = 50_000


def _events(paths: StorePaths, span: Span) -> Iterator[tuple[str, list[int], list[int]]]:
    """The request id, shown and clicked positions of each event on a span's requests."""
    for path in paths.feedback_files(span):
        with path.open("rb") as lines:
            for line in lines:
                try:
                    request_id, shown, clicked = _EVENT.decode(line)
                except msgspec.DecodeError:  # Cut short by a crash, so never acknowledged.
                    continue
                if span.writer in request_id and span.first <= request_time(request_id) < span.last:
                    yield request_id, shown, clicked


def _labels(paths: StorePaths, span: Span) -> dict[str, dict[int, bool]]:
    """Whether each shown position was clicked. A click wins, whatever the order of arrival."""
    labels: defaultdict[str, dict[int, bool]] = defaultdict(dict)
    for request_id, shown, clicked in _events(paths, span):
        known = labels[request_id]
        labels[request_id] = dict.fromkeys(shown, False) | known | dict.fromkeys(clicked, True)
    return labels


def _logged(requests: Path, wanted: list[str]) -> Iterator[pa.Table]:
    """The file is IPC streams one after another, of which a crash may have cut the last."""
    ids = pa.array(wanted, pa.string())
    with pa.memory_map(str(requests)) as file, suppress(pa.ArrowInvalid, OSError):
        while wanted and file.tell() < file.size():
            tables = []
            start = file.tell()
            with suppress(pa.ArrowInvalid, OSError):
                while file.tell() < min(file.size(), start + (16 << 20)):
                    tables.append(pa.ipc.open_stream(file).read_all())
            if not tables:
                return
            table = pa.concat_tables(tables)
            yield table.filter(pc.is_in(table["request_id"], ids))


def _with_context(context: dict[str, Any], records: list[dict[str, Any]]) -> Iterator[str]:
    """Each record as JSON, merged with the context as it was for scoring."""
    members: list[tuple[str, Any]] = []
    columns: dict[str, int] = {}
    rows_and_columns = []
    for row, record in enumerate([context, *records]):
        for key, value in record.items():
            if (name := fold_name(key)) not in (JOINED_LABEL, JOINED_TIME):
                rows_and_columns.append((row, columns.setdefault(name, len(columns))))
                members.append((key, value))
    # Where a cell would point into a text, these point into `members`.
    places = np.full((1 + len(records), len(columns)), -LEFT_OUT)
    for place, cell in enumerate(rows_and_columns):
        places[cell] = place
    for merged in merge_context(places, places, np.array([len(records)]))[0].tolist():
        yield msgspec.json.encode(dict(members[at] for at in merged if at >= 0)).decode()


def _score(logged: dict[str, Any] | None, position: int) -> tuple[Any, ...]:
    if logged is None:
        return None, None, None
    return logged["version"], logged["role"], logged["probabilities"][position]


def _joined_rows(requests: Path, labels: dict[str, dict[int, bool]]) -> Iterator[tuple[Any, ...]]:
    second_opinions = {
        row["request_id"]: row
        for table in _logged(requests, list(labels))
        for row in table.filter(pc.is_null(table["body"])).to_pylist()
    }
    for table in _logged(requests, list(labels)):
        for row in table.to_pylist():
            if row["role"] not in SERVED_ROLES:
                continue
            request = msgspec.json.decode(row["body"].removeprefix(codecs.BOM_UTF8))
            request_id = row["request_id"]
            clicked = labels[request_id]
            shown = [at for at in sorted(clicked) if at < len(row["probabilities"])]
            records = _with_context(
                request.get("context") or {}, [request["records"][at] for at in shown]
            )
            for at, record in zip(shown, records, strict=True):
                scores = *_score(row, at), *_score(second_opinions.get(request_id), at)
                yield request_id, at, row["time"], record, clicked[at], *scores


def join_closed(paths: StorePaths, settings: LoopSettings, now: float) -> int:
    """Returns how many files were joined."""
    count = 0
    for requests in paths.requests_files():
        span = Span.of(requests)
        closes = span.last + settings.attribution_seconds + _GRACE_SECONDS
        if closes < now and not paths.joined_file(span).exists():
            rows = _joined_rows(requests, _labels(paths, span))
            with (
                replacing(paths.joined_file(span)) as file,
                pq.ParquetWriter(file, JOINED, compression="zstd") as writer,
            ):
                while group := list(islice(rows, _ROWS_PER_GROUP)):
                    writer.write(pa.table(list(map(list, zip(*group, strict=True))), JOINED))
            count += 1
    return count


def prune_log(paths: StorePaths, settings: LoopSettings, now: float) -> None:
    """Over the size limit, requests already joined go first, then the oldest of the rest."""
    requests, joined = paths.requests_files(), paths.joined_files()
    done = {path.stem for path in joined}
    waiting = [path for path in requests if path.stem not in done]
    needed = min([now - settings.attribution_seconds, *(Span.of(path).first for path in waiting)])
    for folder, first in paths.feedback_folders().items():
        if first + 2 * FEEDBACK_FOLDER_SECONDS < needed:
            shutil.rmtree(folder)
    order = [path for path in requests if path.stem in done] + joined + waiting
    sizes = {path: path.stat().st_size for path in [*order, *paths.feedback.glob("*/*")]}
    excess = sum(sizes.values()) - settings.log_max_mb * 2**20
    for path in order:
        if excess > 0 or Span.of(path).last < now - settings.log_max_days * 86400:
            path.unlink()
            excess -= sizes[path]
