"""Appends scored requests to Arrow files in the store, off the reply's path."""

import shutil
import threading
from collections import deque
from itertools import accumulate, groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import structlog

from model_store.common.compiled import Doubles
from model_store.common.files import append
from model_store.feedback.roles import SERVED_ROLES, ScoreRole
from model_store.registry.paths import Span, StorePaths
from service.payloads.base import Payload
from service.telemetry.tally import Tally

FLUSH_SECONDS = 0.1
_MAX_WAITING_BYTES = 256 << 20
# Logging stops short of a full disk, which leaves room for feedback and for swaps.
_SPARE_BYTES = 64 << 20
_log = structlog.get_logger()


class Scored(NamedTuple):
    request_id: str
    milliseconds: int
    version: str
    role: ScoreRole
    probabilities: Doubles
    payload: Payload


class ImpressionLog(threading.Thread):
    def __init__(
        self, paths: StorePaths, writer: str, attribution_seconds: float, tally: Tally
    ) -> None:
        super().__init__(name="impressions", daemon=True)
        self._paths = paths
        self._writer = writer
        self._counters = tally.counters
        # A file is joined whole, so its span delays the labels.
        self._span_ms = 1000 * int(min(max(attribution_seconds / 10, 1), 300))
        self._queue: deque[Scored] = deque()
        # Each thread adds to one of these alone, so they need no lock.
        self._added_bytes = self._taken_bytes = 0
        self._stopping = threading.Event()
        self.problem: str | None = None

    def add(self, scored: Scored) -> None:
        if self._added_bytes - self._taken_bytes > _MAX_WAITING_BYTES:
            self._counters["logged_requests", "shed"] += 1
            return
        self._added_bytes += len(scored.payload.body)
        self._queue.append(scored)

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def run(self) -> None:
        self._encode([])  # Import and warm Arrow before the first request needs it.
        while not self._stopping.wait(FLUSH_SECONDS):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        taken = [self._queue.popleft() for _ in range(len(self._queue))]
        self._taken_bytes += sum([len(scored.payload.body) for scored in taken])
        taken.sort(key=itemgetter(1))
        for span, members in groupby(taken, lambda scored: scored.milliseconds // self._span_ms):
            group = list(members)
            try:
                self._write(span, group)
            except OSError as error:
                self._counters["logged_requests", "lost"] += len(group)
                if not self.problem:
                    _log.error("impression logging has stopped", cause=str(error))
                self.problem = str(error)
            else:
                self._counters["logged_requests", "written"] += len(group)
                self.problem = None

    def _write(self, span: int, group: list[Scored]) -> None:
        self._paths.create_log()
        if shutil.disk_usage(self._paths.log).free < _SPARE_BYTES:
            raise OSError("The store's disk is nearly full.")
        first, last = span * self._span_ms / 1000, (span + 1) * self._span_ms / 1000
        append(self._paths.requests_file(Span(first, last, self._writer)), self._encode(group))

    @staticmethod
    def _encode(group: list[Scored]) -> bytes:
        """A whole IPC stream, so that a file is readable wherever a crash ends it."""
        import pyarrow as pa  # Only a service that logs pays for this import.

        ids, times, versions, roles, scores, payloads = (
            zip(*group, strict=True) if group else [()] * 6
        )
        served = zip(roles, payloads, strict=True)
        bodies = [payload.as_json() if role in SERVED_ROLES else None for role, payload in served]
        offsets = pa.array([0, *accumulate(map(len, scores))], pa.int32())
        batch = pa.record_batch(
            {
                "request_id": pa.array(ids, pa.string()),
                "time": np.array(times) / 1000,
                "version": pa.array(versions, pa.string()),
                "role": pa.array(roles, pa.string()),
                "probabilities": pa.ListArray.from_arrays(
                    offsets, np.concatenate([np.empty(0), *scores])
                ),
                "body": pa.array(bodies, pa.large_binary()),
            }
        )
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
            writer.write(batch)
        return bytes(sink.getvalue())
