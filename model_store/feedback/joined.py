"""The joined log: shown records whose attribution window has closed, with their labels."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from model_store.common.names import JOINED_LABEL, JOINED_TIME, fold_name
from model_store.registry.paths import Span, StorePaths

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


def training_lines(
    paths: StorePaths, since: float = 0, keys: set[str] | None = None
) -> Iterator[bytes]:
    """JSON Lines of each record with its label and time, and nothing that the service added."""
    for table in read_joined(paths, since, ["record", "clicked", "time"]):
        rows = []
        for text, clicked, time in zip(*table.to_pydict().values(), strict=True):
            record = msgspec.json.decode(text)
            if keys is not None:
                record = {key: value for key, value in record.items() if fold_name(key) in keys}
            rows.append(record | {JOINED_LABEL: int(clicked), JOINED_TIME: time})
        yield msgspec.json.Encoder().encode_lines(rows)


def read_joined(
    paths: StorePaths, since: float = 0, columns: list[str] | None = None
) -> Iterator[pa.Table]:
    for path in paths.joined_files():
        if Span.of(path).last <= since:
            continue
        with suppress(FileNotFoundError):  # Retention has just removed it.
            table = pq.ParquetFile(path).read(columns, use_threads=False)
            table = table.filter(table["time"].to_numpy() > since)
            if table.num_rows:
                yield table
