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
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from model_store.common.files import replacing
from model_store.features.schema import fold_name
from model_store.feedback.joined import JOINED
from model_store.feedback.log import (
    FEEDBACK_FOLDER_SECONDS,
    JOINED_LABEL,
    JOINED_TIME,
    SERVED_ROLES,
    LoopFiles,
    LoopSettings,
    request_time,
    span_of,
)

# For feedback that was accepted at the last moment and is still being written.
_GRACE_SECONDS = 2.0
_EVENT = msgspec.json.Decoder(tuple[str, list[int], list[int]])
_ROWS_PER_GROUP = 50_000


def _labels(files: LoopFiles, requests: Path) -> dict[str, dict[int, bool]]:
    """Whether each shown position was clicked. A click wins, whatever the order of arrival."""
    first, last = span_of(requests)
    writer = requests.stem.split("-")[2]
    labels: defaultdict[str, dict[int, bool]] = defaultdict(dict)
    moments = [*range(int(first), int(last), FEEDBACK_FOLDER_SECONDS), last]
    for folder in {files.feedback_folder(moment) for moment in moments}:
        for path in folder.glob("*.jsonl"):
            with path.open("rb") as lines:
                for line in lines:
                    with suppress(
                        msgspec.DecodeError
                    ):  # Cut short by a crash, so never acknowledged.
                        request_id, shown, clicked = _EVENT.decode(line)
                        if writer in request_id and first <= request_time(request_id) < last:
                            known = labels[request_id]
                            labels[request_id] = (
                                dict.fromkeys(shown, False) | known | dict.fromkeys(clicked, True)
                            )
    return labels


def _logged(requests: Path, wanted: list[str]) -> Iterator[pa.Table]:
    """The file is IPC streams one after another, of which a crash may have cut the last."""
    ids = pa.array(wanted, pa.string())
    with pa.memory_map(str(requests)) as file, suppress(pa.ArrowInvalid, OSError):
        while wanted and file.tell() < file.size():
            tables, start = [], file.tell()
            with suppress(pa.ArrowInvalid, OSError):
                while file.tell() < min(file.size(), start + (16 << 20)):
                    tables.append(pa.ipc.open_stream(file).read_all())
            if not tables:
                return
            table = pa.concat_tables(tables)
            yield table.filter(pc.is_in(table["request_id"], ids))


def _merged(context: dict[str, Any], record: dict[str, Any]) -> str:
    by_name = {fold_name(key): (key, value) for key, value in [*context.items(), *record.items()]}
    for reserved in (JOINED_LABEL, JOINED_TIME):
        by_name.pop(reserved, None)
    return msgspec.json.encode(dict(by_name.values())).decode()


def _joined_rows(requests: Path, labels: dict[str, dict[int, bool]]) -> Iterator[tuple[Any, ...]]:
    seconds = {
        row["request_id"]: row
        for table in _logged(requests, list(labels))
        for row in table.filter(pc.is_null(table["body"])).to_pylist()
    }
    for table in _logged(requests, list(labels)):
        for row in table.to_pylist():
            if row["role"] not in SERVED_ROLES:
                continue
            request = msgspec.json.decode(row["body"].removeprefix(codecs.BOM_UTF8))
            second = seconds.get(row["request_id"])
            for position, clicked in sorted(labels[row["request_id"]].items()):
                if position < len(row["probabilities"]):
                    record = _merged(request.get("context") or {}, request["records"][position])
                    scores = [
                        (each["version"], each["role"], each["probabilities"][position])
                        if each
                        else (None,) * 3
                        for each in (row, second)
                    ]
                    yield (
                        row["request_id"],
                        position,
                        row["time"],
                        record,
                        clicked,
                        *scores[0],
                        *scores[1],
                    )


def _joined_path(files: LoopFiles, requests: Path) -> Path:
    return files.joined / f"{requests.stem}.parquet"


def join_closed(files: LoopFiles, settings: LoopSettings, now: float) -> int:
    """Returns how many files were joined."""
    count = 0
    for requests in sorted(files.requests.glob("*.arrows")):
        closes = span_of(requests)[1] + settings.attribution_seconds + _GRACE_SECONDS
        if closes < now and not _joined_path(files, requests).exists():
            rows = _joined_rows(requests, _labels(files, requests))
            with (
                replacing(_joined_path(files, requests)) as file,
                pq.ParquetWriter(file, JOINED, compression="zstd") as writer,
            ):
                while group := list(islice(rows, _ROWS_PER_GROUP)):
                    writer.write(pa.table(list(map(list, zip(*group, strict=True))), JOINED))
            count += 1
    return count


def prune_log(files: LoopFiles, settings: LoopSettings, now: float) -> None:
    """Over the size limit, requests already joined go first, then the oldest of the rest."""
    requests, joined = (
        sorted(files.requests.glob("*.arrows")),
        sorted(files.joined.glob("*.parquet")),
    )
    done = {path.stem for path in joined}
    waiting = [path for path in requests if path.stem not in done]
    needed = min([now - settings.attribution_seconds, *(span_of(path)[0] for path in waiting)])
    for folder in files.feedback.glob("[0-9]*"):
        if (int(folder.name) + 2) * FEEDBACK_FOLDER_SECONDS < needed:
            shutil.rmtree(folder)
    order = [path for path in requests if path.stem in done] + joined + waiting
    sizes = {path: path.stat().st_size for path in [*order, *files.feedback.glob("*/*")]}
    excess = sum(sizes.values()) - settings.log_max_mb * 2**20
    for path in order:
        if excess > 0 or span_of(path)[1] < now - settings.log_max_days * 86400:
            path.unlink()
            excess -= sizes[path]
