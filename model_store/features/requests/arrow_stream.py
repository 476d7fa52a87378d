"""Opening an Arrow IPC stream, whose few bytes may stand for very many."""

from typing import NamedTuple

import flatbuffers
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from model_store.common.compiled import Ints
from model_store.common.errors import Malformed, TooLarge
from model_store.features.cells.from_arrow import flattened, is_list
from model_store.features.cells.values import OBJECT_MARK
from model_store.features.requests.limits import MAX_RECORD_VALUES, check_count, check_keys

# With each repeated value written out, the columns may come to this much.
_BYTES_A_RECORD = 4096
_TIMES_THE_BODY = 16
_MOST_BYTES = 128 << 20
# However few bytes they take in the body, a value and a list's item count as this many.
_VALUE_BYTES = 4
_ITEM_BYTES = 16
_MOST_RECORD_BYTES = MAX_RECORD_VALUES * _ITEM_BYTES
_OBJECT = chr(OBJECT_MARK)


class Columns(NamedTuple):
    names: list[str]
    arrays: list[pa.Array]
    bounds: Ints  # Record `n`, written out, has the bytes from `bounds[n]` to `bounds[n + 1]`.
    context: bytes | None  # A JSON object, from the schema's metadata


def _is_compressed(message: pa.ipc.Message) -> bool:
    """pyarrow would unpack a batch, to any size, without saying that it was compressed."""
    data = message.metadata.to_pybytes()
    table = flatbuffers.Table(data, int.from_bytes(data[:4], "little"))
    # Offsets in Arrow's flatbuffers: Message.header, DictionaryBatch.data, RecordBatch.compression
    for field in {"record batch": (8, 10), "dictionary": (8, 6, 10)}.get(message.type, ()):
        if not (offset := table.Offset(field)):
            return False
        table = flatbuffers.Table(data, table.Indirect(table.Pos + offset))
    return bool(message.type != "schema")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"Written out, the columns pass this request's limit of {limit} bytes.")


def _is_view(kind: pa.DataType) -> bool:
    return bool(types.is_string_view(kind) or types.is_binary_view(kind))


def _is_flat(kind: pa.DataType, may_be_list: bool = True) -> bool:
    """Whether it has single values or lists of them. Any other column holds objects, as in JSON."""
    if isinstance(kind, pa.BaseExtensionType):
        return _is_flat(kind.storage_type, may_be_list)
    if types.is_dictionary(kind):
        return _is_flat(kind.value_type, may_be_list)
    if is_list(kind):
        return may_be_list and _is_flat(kind.value_type, False)
    return not types.is_nested(kind)


def _written_bytes(array: pa.Array, limit: int) -> Ints | int:
    """For each of its values, or for all alike."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _written_bytes(array.storage, limit)
    if types.is_dictionary(kind):
        sizes = _item_bytes(array.dictionary, limit)
        return sizes[array.indices.fill_null(0).to_numpy()] if len(sizes) else _VALUE_BYTES
    if is_list(kind):
        ends = np.concatenate([[0], np.cumsum(_item_bytes(array.values, limit))])
        if isinstance(kind, pa.FixedSizeListType):
            offsets = np.arange(len(array) + 1) * kind.list_size
        else:
            offsets = array.offsets.to_numpy()
        return np.asarray(np.diff(ends[offsets]) + _VALUE_BYTES)
    if _is_view(kind):  # Each view's 16 bytes begin with its length.
        lengths = np.frombuffer(array.buffers()[1] or b"", "<u4", 4 * len(array))[::4]
        return np.where(array.is_valid(), lengths, 0).astype(np.int64) + _VALUE_BYTES
    if kind.num_buffers == 3:  # Text or bytes
        return np.asarray(pc.binary_length(array).fill_null(0), np.int64) + _VALUE_BYTES
    return _VALUE_BYTES if types.is_null(kind) else max(int(kind.bit_width) // 8, _VALUE_BYTES)


def _item_bytes(items: pa.Array, limit: int) -> Ints:
    _check_size(len(items) * _ITEM_BYTES, limit)
    sizes = np.maximum(np.broadcast_to(_written_bytes(items, limit), len(items)), _ITEM_BYTES)
    _check_size(sizes.sum(), limit)
    return np.asarray(sizes)


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars sends text as views, which few of pyarrow's functions take."""
    if types.is_dictionary(kind):
        values = _without_views(kind.value_type)
        return kind if values == kind.value_type else pa.dictionary(kind.index_type, values)
    if is_list(kind):
        values = _without_views(kind.value_type)
        return kind if values == kind.value_type else pa.list_(values)
    if _is_view(kind):
        return pa.string() if types.is_string_view(kind) else pa.binary()
    return kind


def _read_table(body: bytes, max_records: int) -> pa.Table:
    # The file format is the stream format after eight bytes of its own.
    stream = pa.py_buffer(body)[8 if body.startswith(b"ARROW1") else 0 :]
    for message in pa.ipc.MessageReader.open_stream(stream):
        if _is_compressed(message):
            raise Malformed("Send the Arrow stream without compression.")
    reader = pa.ipc.open_stream(stream)
    check_keys(len(reader.schema))
    batches = []
    rows = size = 0
    for batch in reader:
        rows += batch.num_rows
        check_count(rows, max_records)
        # Columns may share their bytes, and batches a dictionary, which each then validates.
        size += sum([column.get_total_buffer_size() for column in batch.columns])
        _check_size(size, _limit(body, rows))
        batch.validate(full=True)
        batches.append(batch)
    return pa.Table.from_batches(batches, reader.schema)


def _limit(body: bytes, rows: int) -> int:
    return min(
        _TIMES_THE_BODY * len(body) + _BYTES_A_RECORD * rows, max(_MOST_BYTES, 8 * len(body))
    )


def open_columns(body: bytes, max_records: int) -> Columns:
    try:
        table = _read_table(body, max_records)
        context = (table.schema.metadata or {}).get(b"context")
        table = flattened(table, check_keys)
        names = table.column_names
        arrays = [
            column.combine_chunks() if _is_flat(column.type) else pa.repeat(_OBJECT, len(table))
            for column in table.columns
        ]
        limit = _limit(body, table.num_rows)
        sizes = np.zeros(table.num_rows, np.int64)
        for array in arrays if table.num_rows else ():
            sizes += _written_bytes(array, limit)
        _check_size(sizes.sum(), limit)
        if sizes.max(initial=0) > _MOST_RECORD_BYTES:
            raise TooLarge(f"Written out, a record passes the limit of {_MOST_RECORD_BYTES} bytes.")
        for at, array in enumerate(arrays):
            if (plain := _without_views(array.type)) != array.type:
                arrays[at] = array.cast(plain)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Malformed(f"The body is not an Arrow IPC stream: {str(error)[:200]}.") from None
    return Columns(names, arrays, np.concatenate([[0], np.cumsum(sizes)]), context)
