"""Appends scored requests to files in the store, off the reply's path."""

import random
import shutil
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import structlog

from model_store.common.compiled import DoubleMatrix, Doubles
from model_store.common.failures import Failures
from model_store.common.files import append, locked
from model_store.common.names import fold_name
from model_store.entities.counters.values import COUNTED, STATE_NAMES
from model_store.entities.served import RecalledRows, encode_served
from model_store.features.requests.json import JsonPayload
from model_store.features.requests.payload import Payload
from model_store.features.schema import Schema
from model_store.feedback.ledgers import Ledger
from model_store.feedback.request_ids import TICKS_A_SECOND
from model_store.feedback.roles import SERVED_ROLES, ScoreRole
from model_store.feedback.settings import LoopSettings, read_window
from model_store.registry.paths import Span, StorePaths
from service.pace import Pace
from service.settings import MEGABYTE
from service.telemetry.log_sampling import LogSampler
from service.telemetry.tally import Tally

FLUSH_SECONDS = 0.1
_MAX_WAITING_BYTES = 128 << 20
_STREAM_BYTES = 8 << 20
# What a request takes beside its body and scores
_ENTRY_BYTES = 64
_RECALLED_BYTES = 12  # For each field of a record, until it is written
# Logging stops short of a full disk, which leaves room for feedback and for swaps.
_SPARE_BYTES = 64 << 20
_log = structlog.get_logger()


class Scored(NamedTuple):
    request_id: str
    tick: int
    writer: str
    is_logged: bool
    version: str
    role: ScoreRole
    probabilities: Doubles
    payload: Payload
    schema: Schema  # The serving version's
    recalled: Sequence[RecalledRows]
    outcomes: DoubleMatrix | None  # A row for each of the schema's

    @property
    def by_outcome(self) -> dict[str, Doubles]:
        names = [each.name for each in self.schema.outcomes]
        rows = np.empty((len(names), 0)) if self.outcomes is None else self.outcomes
        return dict(zip(names, rows, strict=True))

    @property
    def columns(self) -> dict[str, Doubles]:
        """By their names in a table or a tensor."""
        names = (each.column for each in self.schema.outcomes)
        return {"probability": self.probabilities} | dict(
            zip(names, self.by_outcome.values(), strict=True)
        )

    @property
    def lacking_counters(self) -> str | None:
        """Why some of its records were scored without their counters, if any were."""
        worst = max([rows.states.max(initial=COUNTED) for rows in self.recalled], default=COUNTED)
        return STATE_NAMES[worst] if worst else None


def _bytes_of(payload: Payload, records: int, recalled: Sequence[RecalledRows]) -> int:
    fields = len(recalled[0].recalled.schema.fields) if recalled else 0
    return len(payload.body) + records * (8 + _RECALLED_BYTES * fields) + _ENTRY_BYTES


class ImpressionLog(threading.Thread):
    """A request that it has taken is never dropped: it waits for as long as the disk fails."""

    def __init__(
        self,
        paths: StorePaths,
        settings: LoopSettings,
        tally: Tally,
        failures: Failures,
        pace: Pace,
    ) -> None:
        super().__init__(name="impressions", daemon=True)
        self.sampler = LogSampler(paths, settings.log_max_mb * MEGABYTE)
        self._other_keys = None
        if settings.log_keys is not None:
            self._other_keys = set(map(fold_name, settings.log_keys.split(","))) - {"none"}
        self.problem: str | None = None
        self._paths = paths
        self._counters = tally.counters
        self._failures = failures
        self._pace = pace
        # A file is joined whole, so its span delays the labels.
        self._span_seconds = int(min(max(read_window(paths) / 10, 1), 300))
        self._queue: deque[tuple[Scored, int]] = deque()
        self._waiting: deque[tuple[Span, list[Scored], int]] = deque()
        self._ledgers: dict[str, Ledger] = {}
        # Every request up to this writer's tick is in the queue, or was before.
        self._issued = ("", 0)
        self._writer = ""
        self._last_ticks: dict[str, int] = {}  # Of each writer's written requests
        self._last_span_end = 0
        # Each is added to by one thread alone, so they need no lock.
        self._offered_bytes = self._added_bytes = 0
        self._counted_bytes = self._written_bytes = 0
        self._stopping = threading.Event()
        self.has_started = threading.Event()

    def takes(self, payload: Payload, records: int, recalled: Sequence[RecalledRows]) -> bool:
        """Whether to log a request."""
        self._offered_bytes += _bytes_of(payload, records, recalled)
        if self.problem or self._added_bytes - self._written_bytes > _MAX_WAITING_BYTES:
            self._counters["logged_requests", "shed"] += 1
            return False
        if (share := self.sampler.share) < 1 and random.random() >= share:
            self._counters["logged_requests", "not_sampled"] += 1
            return False
        return True

    def add(self, scored: Scored) -> None:
        size = _bytes_of(scored.payload, len(scored.probabilities), scored.recalled)
        self._added_bytes += size
        self._queue.append((scored, size))
        if scored.role in SERVED_ROLES:
            self._issued = scored.writer, scored.tick

    def pass_time(self, writer: str, tick: int) -> None:
        """So that an idle writer's last file can be closed. Call it once before `start`."""
        self._issued = writer, tick

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def run(self) -> None:
        import pyarrow as pa

        # Arrow imports pandas for its first array. The first feedback must not wait for that.
        pa.array([0])
        is_last = False
        while not is_last:
            is_last = self.has_started.is_set() and self._stopping.wait(
                self._pace.pause(FLUSH_SECONDS)
            )
            with self._failures.caught("impression logging"):
                try:
                    self._flush()
                    self.problem = None
                except OSError as error:
                    if not self.problem:
                        _log.error("impression logging has stopped", cause=str(error))
                    self.problem = str(error)
            self.has_started.set()

    def _span_of(self, scored: Scored) -> Span:
        first = scored.tick // (TICKS_A_SECOND * self._span_seconds) * self._span_seconds
        return Span(first, first + self._span_seconds, scored.writer)

    def _take_streams(self) -> Iterator[tuple[Span, list[Scored], int]]:
        """What is in the queue, in groups for one file and of bounded size."""
        span = Span(0, 0, "")
        first_tick = last_tick = total = 0
        group: list[Scored] = []
        for _ in range(len(self._queue)):
            scored, size = self._queue.popleft()
            belongs = first_tick <= scored.tick < last_tick and scored.writer == span.writer
            if not belongs or total >= _STREAM_BYTES:
                if group:
                    yield span, group, total
                span = self._span_of(scored)
                first_tick = int(span.first) * TICKS_A_SECOND
                last_tick = int(span.last) * TICKS_A_SECOND
                group = []
                total = 0
            group.append(scored)
            total += size
        if group:
            yield span, group, total

    def _flush(self) -> None:
        writer, tick = self._issued
        self._waiting.extend(self._take_streams())
        self._keep_ledger(writer)
        if self._waiting or self.problem:
            self._paths.create_log()
            if shutil.disk_usage(self._paths.log).free < _SPARE_BYTES:
                raise OSError("The store's disk is nearly full.")
        taken = stored = 0
        while self._waiting:
            span, group, size = self._waiting[0]
            stored += self._write(span, group)
            taken += size
            self._written_bytes += size
            self._waiting.popleft()
        self._record_progress(writer, tick)
        offered = self._offered_bytes
        self.sampler.update(offered - self._counted_bytes, taken, stored)
        self._counted_bytes = offered

    def _keep_ledger(self, writer: str) -> None:
        """Without one, other replicas take the writer for dead."""
        ledger = self._ledgers.get(writer)
        if not ledger or ledger.is_deleted:
            self._ledgers[writer] = Ledger(self._paths, writer, ledger.tick if ledger else 0)
            if ledger:
                ledger.close()

    @staticmethod
    def _without_other_keys(scored: Scored, allowed: set[str]) -> Payload:
        from model_store.feedback.logged import with_only

        if scored.role not in SERVED_ROLES:
            return scored.payload
        names = allowed | {fold_name(field.name) for field in scored.schema.fields}
        return JsonPayload(with_only(scored.payload, len(scored.probabilities), names))

    def _write(self, span: Span, group: list[Scored]) -> int:
        """Returns how many bytes the file grew by."""
        # Only a service that logs pays for importing Arrow.
        from model_store.feedback.requests_log import Entries, encode_stream

        path = self._paths.requests_file(span)
        ids, ticks, _, _, versions, roles, scores, payloads, _, recalled, _ = zip(
            *group, strict=True
        )
        served = [role in SERVED_ROLES for role in roles]
        if not any(served) and not path.exists():  # Second opinions, on a file that has closed
            return 0
        if any(served):
            self._keep_ledger(span.writer)
        if self._other_keys is not None:
            payloads = tuple(self._without_other_keys(each, self._other_keys) for each in group)
        bodies = [
            each.body if is_served else None
            for each, is_served in zip(payloads, served, strict=True)
        ]
        times = (np.array(ticks) >> 12) / 1000
        formats = [payload.format for payload in payloads]
        filled = [encode_served(each) if each else None for each in recalled]
        shares = np.full(len(group), self.sampler.share, np.float32)
        stream = encode_stream(
            Entries(ids, times, versions, roles, scores, bodies, formats, filled, shares)
        )
        with locked(self._paths.append_lock, shared=True):
            append(path, memoryview(stream))
        self._counters["logged_requests", "written"] += len(group)
        if any(served):
            self._last_ticks[span.writer] = max(compress(ticks, served))
            self._last_span_end = int(span.last) * TICKS_A_SECOND
        return len(stream)

    def _record_progress(self, writer: str, issued: int) -> None:
        """`writer` and `issued` are from before the queue was emptied."""
        for name, ledger in self._ledgers.items():
            written = self._last_ticks.get(name, 0)
            ends_file = name == writer and ledger.tick < self._last_span_end <= issued
            if written > ledger.tick or ends_file:
                ledger.record(max(written, issued) if name == writer else written)
        if writer != self._writer and self._writer in self._ledgers:  # The clock has stepped back.
            self._ledgers.pop(self._writer).close()
        self._writer = writer
