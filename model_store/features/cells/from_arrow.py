"""Arrow columns to cells and back, for log files and Arrow requests."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from model_store.common.compiled import Bytes, Ints, kernel
from model_store.features.cells.dressed_numbers import PATTERNS, UNDRESSING, DecimalMark
from model_store.features.cells.from_json import MAX_NESTING, values_to_cells
from model_store.features.cells.normalising import normalised
from model_store.features.cells.values import ARRAY_MARK, ITEM_BREAK, LEFT_OUT, OBJECT_MARK, Cells


def _text_or_hex(value: bytes) -> str:
    """For bytes that are not all text, such as UUIDs. No value depends on its neighbours."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()


def _floats_to_text(column: pa.Array) -> pa.Array:
    """As JSON writes them. Each distinct one is written once, since that takes Python objects."""
    if column.type != pa.float64():  # Through text, so that the float32 0.1 stays 0.1.
        column = column.cast(pa.string()).cast(pa.float64())
    coded = column.dictionary_encode()
    floats = coded.dictionary
    text = texts_of(values_to_cells(floats.to_pylist()))  # NaN, pandas's gap, becomes empty.
    text = pc.if_else(pc.is_inf(floats), floats.cast(pa.string()), text)
    return text.take(coded.indices).fill_null("")


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not (
        types.is_map(kind)
    )


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if types.is_dictionary(kind) else kind
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def flattened(table: pa.Table, check_count: Callable[[int], None]) -> pa.Table:
    """With a column such as `device.os` for each member of a struct."""
    for _ in range(MAX_NESTING):
        if not any(types.is_struct(kind) and kind.num_fields for kind in table.schema.types):
            break
        table = table.flatten()
        check_count(table.num_columns)
    return table


def holds_any(column: pa.Array, marks: str) -> bool:
    """Whether its text may have one of these characters. Far quicker than searching each value."""
    text = (column.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    return any(mark in text for mark in {mark.encode()[:1] for mark in marks})


def plain_numbers(texts: pa.Array, decimal: DecimalMark) -> pa.Array:
    """`plain_number` for a column."""
    plain = texts
    for marks, replacement in UNDRESSING[decimal]:
        for mark in marks:
            if holds_any(plain, mark):
                plain = pc.replace_substring(plain, mark, replacement)
    return pc.if_else(pc.match_substring_regex(texts, PATTERNS[decimal]), plain, texts)


def to_text(column: pa.Array, any_spelling: bool = False) -> pa.Array:
    """Typed values as the text that a request would carry. A null becomes an empty text.

    With `any_spelling`, floats are written the quickest way, which will do for a number field.
    """
    kind = column.type
    if types.is_dictionary(kind):
        return to_text(column.dictionary_decode())
    if is_list(kind) and not types.is_nested(kind.value_type):
        lists = column.cast(pa.list_(kind.value_type))
        items = pa.ListArray.from_arrays(lists.offsets, to_text(lists.values))
        joined = pc.binary_join(items, chr(ITEM_BREAK))
        text = pc.binary_join_element_wise(chr(ARRAY_MARK), joined, "")
        return pc.if_else(column.is_valid(), text, "")
    if types.is_nested(kind):
        return pc.if_else(column.is_valid(), chr(OBJECT_MARK), "")
    if types.is_floating(kind) and not any_spelling:
        return _floats_to_text(column)
    if types.is_timestamp(kind):
        column = column.cast(pa.timestamp(kind.unit))
    try:
        return column.cast(pa.string()).fill_null("")
    except pa.ArrowInvalid:
        values = column.cast(pa.binary()).fill_null(b"").to_pylist()
        return pa.array(map(_text_or_hex, values), pa.string())


def cells_of(columns: Sequence[pa.Array]) -> Cells:
    """From text columns, in which a null is a key that the record left out."""
    starts = np.empty((len(columns), len(columns[0])), np.int64)
    ends = np.empty_like(starts)
    texts = []
    size = 0
    for position, column in enumerate(columns):
        _, offset_buffer, text_buffer = column.buffers()
        offsets = np.frombuffer(offset_buffer, np.int32, len(column) + 1, 4 * column.offset)
        texts.append(np.frombuffer(text_buffer or b"", np.uint8)[offsets[0] : offsets[-1]])
        shift = np.int64(size) - offsets[0]
        starts[position], ends[position] = offsets[:-1] + shift, offsets[1:] + shift
        if column.null_count:
            starts[position, column.is_null().to_numpy(zero_copy_only=False)] = -LEFT_OUT
        size += len(texts[-1])
    return normalised(Cells(np.concatenate(texts), starts.T.copy(), ends.T.copy()))


@kernel
def _packed_texts(data: Bytes, starts: Ints, offsets: Ints) -> Bytes:
    packed = np.empty(offsets[-1], np.uint8)
    for cell in range(len(starts)):
        for byte in range(offsets[cell + 1] - offsets[cell]):
            packed[offsets[cell] + byte] = data[starts[cell] + byte]
    return packed


def texts_of(cells: Cells) -> pa.Array:
    """Every cell's text, row by row; a null for a cell that has none."""
    starts = cells.starts.ravel()
    absent = starts < 0
    offsets = np.concatenate([[0], np.cumsum(np.where(absent, 0, cells.ends.ravel() - starts))])
    data = _packed_texts(cells.data, starts, offsets)
    buffers = [np.packbits(~absent, bitorder="little"), offsets.astype(np.int32), data]
    return pa.Array.from_buffers(pa.string(), len(starts), list(map(pa.py_buffer, buffers)))
