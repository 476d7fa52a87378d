"""Parquet."""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from model_store.features.cells.from_arrow import to_text
from training.readers.batch import Batch
from training.readers.source import Source

_BATCH_ROWS = 16384


def _place(first: int, row: int) -> str:
    return f"row {first + row + 1}"


def read_parquet(source: Source) -> Iterator[Batch]:
    with source.path.open("rb") as plain, tempfile.TemporaryFile() as unpacked:
        compressed = plain.read(4) != b"PAR1"
        if compressed:  # Parquet is read from its end.
            shutil.copyfileobj(source.open_bytes(), unpacked)
        first = 0
        for block in pq.ParquetFile(unpacked if compressed else plain).iter_batches(_BATCH_ROWS):
            names = [name.strip() for name in block.schema.names]
            table = pa.Table.from_arrays([to_text(column) for column in block.columns], names)
            yield Batch(source.path, table, partial(_place, first))
            first += block.num_rows
