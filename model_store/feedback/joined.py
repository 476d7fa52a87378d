"""The joined log: shown records whose attribution window has closed, with their labels."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from model_store.features.schema import fold_name
from model_store.feedback.log import JOINED_LABEL, JOINED_TIME, LoopFiles, span_of

JOINED = pa.schema(
    {
        "request_id": pa.string(),
        "position": pa.int32(),
        "time": pa.float64(),
        "record": pa.string(),  # JSON, with the request's context merged in
        "clicked": pa.bool_(),
        "version": pa.string(),
        "role": pa.string(),
        "probability": pa.float64(),
        "compared_version": pa.string(),
        "compared_role": pa.string(),
        "compared_probability": pa.float64(),
    }
)


def joined_files(files: LoopFiles, since: float = 0) -> list[Path]:
    """Oldest first."""
    return [path for path in sorted(files.joined.glob("*.parquet")) if span_of(path)[1] > since]


def training_lines(
    files: LoopFiles, since: float = 0, keys: set[str] | None = None
) -> Iterator[bytes]:
    """JSON Lines of each record with its label and time, and nothing that the service added."""
    for table in read_joined(files, since, ["record", "clicked", "time"]):
        rows = []
        for text, clicked, time in zip(*table.to_pydict().values(), strict=True):
            record = msgspec.json.decode(text)
            if keys is not None:
                record = {key: value for key, value in record.items() if fold_name(key) in keys}
            rows.append(record | {JOINED_LABEL: int(clicked), JOINED_TIME: time})
        yield msgspec.json.Encoder().encode_lines(rows)


def read_joined(
    files: LoopFiles, since: float = 0, columns: list[str] | None = None
) -> Iterator[pa.Table]:
    for path in joined_files(files, since):
        with suppress(FileNotFoundError):  # Retention has just removed it.
            table = pq.ParquetFile(path).read(columns, use_threads=False)
            table = table.filter(table["time"].to_numpy() > since)
            if table.num_rows:
                yield table
