"""Feeds the counters from feedback as it comes, long before its window closes.

It follows the files of events and finds each one's request in the log. An impression has one id
however often it is reported, so reading anything twice is harmless.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from model_store.common.errors import UserError
from model_store.common.failures import Failures, log_failure
from model_store.common.files import replacing, size_of
from model_store.entities.counters.feed import Feed
from model_store.entities.event_reading import EventReader, reader_for
from model_store.entities.memory import Memory
from model_store.features.respelling import Nesting
from model_store.feedback.events import Event
from model_store.feedback.joined import members_of
from model_store.feedback.logged import FORGOTTEN, Logged, records_of
from model_store.feedback.request_ids import read_request_id, request_time
from model_store.feedback.requests_log import read_streams
from model_store.registry.paths import Span, StorePaths

_BYTES_AT_A_TIME = 2 << 20
_ROWS_AT_A_TIME = 5000
_EVENT = msgspec.json.Decoder(Event)

# For each request id, whether each shown position was clicked
Clicks = dict[str, dict[int, bool]]


class _Impression(NamedTuple):
    record: dict[str, Any]
    id: int
    request_time: float
    amounts: tuple[float, float]


class _StreamIndex:
    """Where in one file of requests each time lies."""

    def __init__(self) -> None:
        self._inode = 0
        self._end = 0
        self._streams: list[tuple[float, float, int]] = []

    def find(self, path: Path, request_ids: list[str]) -> Iterator[Logged]:
        if (inode := path.stat().st_ino) != self._inode:  # It has been rewritten.
            self._inode, self._end, self._streams = inode, 0, []
        for start, end, table in read_streams(path, self._end, bodies=False):
            self._end = end
            if table:
                times = table["time"].to_numpy()
                self._streams.append((times.min(), times.max(), start))
        times = np.sort([request_time(each) for each in request_ids])
        firsts, lasts, starts = np.array(self._streams).reshape(-1, 3).T
        has_any = np.searchsorted(times, firsts) < np.searchsorted(times, lasts, "right")
        wanted = pa.array(request_ids)
        for start in starts[has_any]:
            for _, _, table in islice(read_streams(path, int(start)), 1):
                if table:
                    is_wanted = pc.and_(
                        pc.is_in(table["request_id"], wanted), table["body"].is_valid()
                    )
                    yield from table.filter(is_wanted).to_pylist()


def _impressions(
    logged: Logged, clicked: dict[int, bool], nesting: Nesting
) -> Iterator[_Impression]:
    positions = [at for at in sorted(clicked) if at < len(logged["probabilities"])]
    context, records = records_of(logged, positions)
    shared = members_of(context, nesting)
    weight = 1 / max(logged.get("share") or 1, 1e-3)  # It stands for those that were not logged.
    for at, record in zip(positions, records, strict=True):
        if record != FORGOTTEN:
            members = shared | members_of(record, nesting)
            yield _Impression(
                {name: value for name, (_, value) in members.items()},
                xxhash.xxh3_64_intdigest(logged["request_id"].encode(), seed=at),
                logged["time"],
                (weight, weight * clicked[at]),
            )


class Feeder:
    def __init__(self, paths: StorePaths) -> None:
        self._paths = paths
        self._memory = Memory(paths.memory, paths.counters)
        self._reader: EventReader | None = None
        self._indexes: defaultdict[Span, _StreamIndex] = defaultdict(_StreamIndex)
        self._offsets: dict[str, int] = {}
        with suppress(OSError, ValueError):
            self._offsets = msgspec.json.decode(paths.fed.read_bytes(), type=dict[str, int])

    def _read_events(self) -> tuple[Clicks, dict[str, int]]:
        """Some of the new ones, and how far each file has then been read."""
        clicks: Clicks = defaultdict(dict)
        offsets = {}
        room = _BYTES_AT_A_TIME
        for path in sorted(self._paths.feedback.glob("*/*.jsonl")):
            name = f"{path.parent.name}/{path.name}"
            offset = offsets[name] = self._offsets.get(name, 0)
            if room <= 0 or size_of(path) <= offset:
                continue
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(offset)
                for line in (line for line in file.readlines(room) if line.endswith(b"\n")):
                    offsets[name] += len(line)
                    room -= len(line)
                    with suppress(ValueError):  # The join sets such a line aside.
                        event = _EVENT.decode(line)
                        own = clicks[event.request_id]
                        own |= (
                            dict.fromkeys(event.shown, False)
                            | own
                            | dict.fromkeys(event.clicked, True)
                        )
        return clicks, offsets

    def _find_requests(self, request_ids: Iterable[str]) -> Iterator[Logged]:
        paths = self._paths
        # In the order in which a file moves, so that none is missed
        files = {Span.of(path): path for path in [*paths.unjoined_files(), *paths.closed_files()]}
        by_writer = defaultdict(list)
        for request_id in request_ids:
            with suppress(UserError):
                request = read_request_id(request_id, self._paths.endpoint)
                by_writer[request.writer].append((request.time, request_id))
        for span in set(self._indexes) - set(map(Span.of, paths.unjoined_files())):
            del self._indexes[span]
        for span, path in files.items():
            if own := [
                name for at, name in by_writer.get(span.writer, ()) if span.first <= at < span.last
            ]:
                yield from self._indexes[span].find(path, own)

    def _count(self, clicks: Clicks, feed: Feed) -> None:
        self._reader = reader_for(feed, self._memory, self._reader)

        def impressions() -> Iterator[_Impression]:
            for logged in self._find_requests(clicks):
                try:
                    yield from _impressions(logged, clicks[logged["request_id"]], feed.rows.nesting)
                except Exception as error:  # The join sets it aside.
                    log_failure("left a request out of the counters", error)

        waiting = impressions()
        while some := list(islice(waiting, _ROWS_AT_A_TIME)):
            records, ids, times, amounts = zip(*some, strict=True)
            arrays = np.array(ids, np.uint64), np.array(times), np.array(amounts)
            self._memory.counters.add(self._reader.read_shown(records, *arrays))

    def step(self) -> bool:
        """Says whether there was anything to do."""
        if not self._paths.counters.exists():
            return False
        self._memory.refresh()
        if not (counts := self._memory.counters.current):
            return False
        clicks, offsets = self._read_events()
        if clicks:
            self._count(clicks, counts.feed)
        if offsets == self._offsets:
            return False
        self._offsets = offsets
        with replacing(self._paths.fed, durable=False) as file:
            file.write(msgspec.json.encode(offsets))
        return True

    def catch_up(self, failures: Failures) -> None:
        # A file that moves while it is read fails one step, and the next finds it.
        with failures.caught(f"feeding {self._paths.counters}"), suppress(FileNotFoundError):
            while self.step():
                pass
