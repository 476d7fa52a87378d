"""Parquet."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from model_store.common.errors import UserError
from model_store.common.names import fold_name
from model_store.features.cells.from_arrow import (
    flattened,
    is_list,
    is_text,
    plain_numbers,
    to_text,
)
from training.readers.batch import Batch, in_large_tables
from training.readers.reading import Reading
from training.readers.source import Source

_BATCH_ROWS = 16384
_BATCH_VALUES = 4 << 20
_BATCH_BYTES = 32 << 20
# Dictionaries and runs pack repeated values far tighter than a compressor does.
_TIMES_THE_LIMIT = 10
_BYTES_A_VALUE = 4
_SMALL_CHUNK_BYTES = 2 << 20
_TIGHT = 50


def _place(first: int, row: int) -> str:
    return f"row {first + row + 1}"


def _written_bytes(column: pa.Array) -> int:
    """With each of a dictionary's values written out as often as it is used."""
    if is_list(column.type):
        return _written_bytes(column.flatten())
    if types.is_dictionary(column.type):
        return pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
    return int(column.nbytes)


def _pieces(table: pa.Table, source: Source) -> Iterator[tuple[pa.Table, int]]:
    """Each with its size, and small enough to write out."""
    size = sum(_written_bytes(chunk) for column in table.columns for chunk in column.chunks)
    if size > _TIMES_THE_LIMIT * source.most_bytes:
        source.refuse_size(_TIMES_THE_LIMIT)
    if size <= _BATCH_BYTES:
        yield table, size
    elif len(table) == 1:
        raise UserError(
            f"{source.path} has a row larger than the limit of {_BATCH_BYTES >> 20} MB."
        )
    else:
        yield from _pieces(table[: len(table) // 2], source)
        yield from _pieces(table[len(table) // 2 :], source)


def _may_expand(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether it is text that is small, or packed tightly, because its values repeat."""
    size = chunk.total_uncompressed_size
    is_compact = size < _SMALL_CHUNK_BYTES or size > _TIGHT * chunk.total_compressed_size
    return bool(chunk.physical_type == "BYTE_ARRAY" and is_compact)


def _read_blocks(file: IO[bytes], source: Source) -> Iterator[pa.RecordBatch]:
    metadata = pq.read_metadata(file)
    source.check_columns(metadata.num_columns)
    groups = [
        list(map(metadata.row_group(group).column, range(metadata.num_columns)))
        for group in range(metadata.num_row_groups)
    ]
    values = sum(chunk.num_values for chunks in groups for chunk in chunks)
    unpacked = sum(chunk.total_uncompressed_size for chunks in groups for chunk in chunks)
    if unpacked > source.most_bytes:
        source.refuse_size()
    if _BYTES_A_VALUE * values > _TIMES_THE_LIMIT * source.most_bytes:
        source.refuse_size(_TIMES_THE_LIMIT)
    rows = min(_BATCH_ROWS, _BATCH_VALUES * metadata.num_rows // max(values, 1) + 1)
    for group, chunks in enumerate(groups):
        # As dictionaries, so that their size is known before it is taken.
        compact = [chunk.path_in_schema for chunk in chunks if _may_expand(chunk)]
        reader = pq.ParquetFile(file, metadata=metadata, read_dictionary=compact)
        yield from reader.iter_batches(rows, [group])


def _read_tables(file: IO[bytes], source: Source) -> Iterator[pa.Table]:
    total = 0
    for block in _read_blocks(file, source):
        for table, size in _pieces(flattened(pa.table(block), source.check_columns), source):
            total += size
            if total > _TIMES_THE_LIMIT * source.most_bytes:
                source.refuse_size(_TIMES_THE_LIMIT)
            yield table


def _as_text(table: pa.Table, reading: Reading) -> pa.Table:
    names = [name.strip() for name in table.column_names]
    columns = []
    for name, column in zip(names, table.columns, strict=True):
        texts = to_text(column.chunk(0))
        if (decimal := reading.decimals.get(fold_name(name))) and is_text(column.type):
            texts = plain_numbers(texts, decimal)
        columns.append(texts)
    return pa.Table.from_arrays(columns, names)


def read_parquet(source: Source) -> Iterator[Batch]:
    with source.path.open("rb") as plain, tempfile.TemporaryFile() as unpacked:
        compressed = plain.read(4) != b"PAR1"
        if compressed:  # Parquet is read from its end.
            with source.open_bytes() as stream:
                while unpacked.write(stream.read(1 << 20)):
                    if unpacked.tell() > source.most_bytes:
                        source.refuse_size()
        first = 0
        tables = _read_tables(unpacked if compressed else plain, source)
        for table in in_large_tables(_as_text(table, source.reading) for table in tables):
            yield Batch(source.path, table, partial(_place, first))
            first += len(table)
