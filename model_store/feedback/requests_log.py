"""The impression log's files: Arrow IPC streams, one after another, of requests as they came."""

import mmap
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from model_store.common.compiled import Doubles

_SCHEMA = pa.schema(
    {
        "request_id": pa.string(),
        "time": pa.float64(),
        "version": pa.string(),
        "role": pa.string(),
        "probabilities": pa.list_(pa.float64()),
        "body": pa.large_binary(),  # None in a second opinion
        "format": pa.string(),  # Files of format 1 lack this, and hold only JSON.
        "served": pa.large_binary(),  # What tables and counters filled in, from `encode_served`
        "share": pa.float32(),  # Of the requests that were being logged
    }
)
# Each stream of a file begins with the same schema.
_SIGNATURE_BYTES = 64
_BEFORE_THE_BODY = _SCHEMA.get_field_index("body")
_CHECKSUM = b"xxh3"


class Entries(NamedTuple):
    """A sequence for each column."""

    request_ids: Sequence[str]
    times: Doubles
    versions: Sequence[str]
    roles: Sequence[str]
    probabilities: Sequence[Doubles]
    bodies: Sequence[bytes | None]
    formats: Sequence[str]
    served: Sequence[bytes | None]
    shares: np.ndarray


def _bytes_in(column: pa.Array) -> memoryview:
    size = np.frombuffer(column.buffers()[1], np.int64, len(column) + 1)[-1]
    return memoryview(column.buffers()[2] or b"")[:size]


def _checksum(batch: pa.RecordBatch) -> bytes:
    """Of the columns in which a changed byte would pass for another value. Logs on disk fix the
    order, so a new column goes last."""
    digest = xxhash.xxh3_64(_bytes_in(batch["body"]))
    digest.update(batch["probabilities"].values.to_numpy())
    if "served" in batch.schema.names:
        digest.update(_bytes_in(batch["served"]))
    return digest.hexdigest().encode()


def _read_stream(file: pa.NativeFile, options: pa.ipc.IpcReadOptions) -> pa.Table:
    batches = []
    stream = pa.ipc.open_stream(file, options=options)
    names = stream.schema.names[: len(_SCHEMA)]  # A later release may add more.
    if names != _SCHEMA.names[: max(len(names), _BEFORE_THE_BODY)]:
        raise pa.ArrowInvalid("its columns are damaged")
    for batch, notes in stream.iter_batches_with_custom_metadata():
        batch.validate(full=True)
        # Format 1 has no checksums.
        if notes and "body" in batch.schema.names and notes.get(_CHECKSUM) != _checksum(batch):
            raise pa.ArrowInvalid("its checksum is wrong")
        batches.append(batch)
    return pa.Table.from_batches(batches, stream.schema)


def encode_stream(entries: Entries) -> pa.Buffer:
    """A whole stream, so that a file is readable wherever a crash ends it."""
    offsets = pa.array([0, *accumulate(map(len, entries.probabilities))], pa.int32())
    scores = pa.ListArray.from_arrays(offsets, np.concatenate(entries.probabilities))
    return _encode_batch(
        pa.record_batch(list(entries._replace(probabilities=scores)), schema=_SCHEMA)
    )


def encode_logged(requests: list[dict[str, Any]]) -> pa.Buffer:
    """Requests that have been read from a stream, of any format."""
    filled = [{"format": "json"} | request for request in requests]
    return _encode_batch(pa.RecordBatch.from_pylist(filled, _SCHEMA))


def _encode_batch(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(sink, _SCHEMA, options=options) as writer:
        writer.write_batch(batch, custom_metadata={_CHECKSUM: _checksum(batch)})
    return sink.getvalue()


class Stream(NamedTuple):
    start: int
    end: int
    table: pa.Table | None  # None if it is damaged


def read_streams(path: Path, first_byte: int = 0, *, bodies: bool = True) -> Iterator[Stream]:
    """Bar a last one that is not whole, which is being written or which a crash has cut."""
    if not path.stat().st_size:
        return
    columns = None if bodies else list(range(_BEFORE_THE_BODY))
    options = pa.ipc.IpcReadOptions(included_fields=columns, use_threads=False)
    with (
        pa.OSFile(str(path)) as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        signature = _SCHEMA.serialize().to_pybytes()[:_SIGNATURE_BYTES]
        file.seek(first_byte)
        while (start := file.tell()) < len(content):
            try:
                table = _read_stream(file, options)
            except (pa.ArrowException, OSError, ValueError) as error:
                if getattr(error, "errno", None):  # The disk failed, which may pass.
                    raise
                if (following := content.find(signature, start + 1)) < 0:
                    return
                file.seek(following)
                table = None
            yield Stream(start, file.tell(), table)
