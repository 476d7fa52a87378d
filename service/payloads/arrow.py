"""Requests and replies as Arrow IPC, with a column for each field."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import flatbuffers
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.compiled import Doubles, Ints
from model_store.common.errors import Malformed, TooLarge, UserError, quoted
from model_store.features.cells.from_arrow import cells_of, to_text
from model_store.features.cells.from_json import UNUSED
from model_store.features.cells.values import Cells, join_cells
from model_store.features.parts import BATCH_RECORDS, Cut, KeyLayout
from model_store.features.requests import Decoded, RequestDecoder, check_count

# Columns become text this many records at a time.
_CONVERTED_RECORDS = 16 * BATCH_RECORDS
_MAX_EXPANDED_BYTES = 128 << 20


class ArrowPart(NamedTuple):
    """A `Part` whose columns are cells already."""

    layout: KeyLayout
    size: int
    first: int
    cells: Cells
    names: list[str]

    @staticmethod
    def cut(parts: Sequence["ArrowPart"]) -> Cut:
        unused: Counter[str] = Counter()
        for part in parts:
            unused.update({name: part.size for name in part.names if name in part.layout.unused})
        return Cut(join_cells([part.cells for part in parts]), unused)

    def keys_sent(self, record: int) -> list[str]:
        return self.names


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


def _expanded_bytes(array: pa.Array) -> int:
    """At most how large a column becomes once each repeated value is written out."""
    kind = array.type
    if pa.types.is_dictionary(kind) and kind.value_type in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
    ):
        return len(array) * int(_text_lengths(array.dictionary).max(initial=0))
    if pa.types.is_dictionary(kind):
        return len(array) * _expanded_bytes(array.dictionary)
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return int(_text_lengths(array).sum())
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return _expanded_bytes(array.values)
    if kind.num_fields:
        raise UserError(f"A column has the type {quoted(str(kind))}; send single values or lists.")
    return int(max(array.nbytes, 4 * len(array)))


def _text_lengths(array: pa.Array) -> Ints:
    if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
        return np.frombuffer(array.buffers()[1] or b"", "<u4")[::4].astype(np.int64)
    return np.asarray(pc.binary_length(array).fill_null(0))


class ArrowPayload:
    def __init__(self, body: bytes) -> None:
        self.body = body

    def _table(self, max_records: int | None = None) -> pa.Table:
        # The file format is the stream format after eight bytes of its own.
        stream = pa.py_buffer(self.body)[8 if self.body.startswith(b"ARROW1") else 0 :]
        try:
            for message in pa.ipc.MessageReader.open_stream(stream):
                if _is_compressed(message):
                    raise Malformed("Send the Arrow stream without compression.")
            table = pa.ipc.open_stream(stream).read_all()
            if max_records:
                check_count(table.num_rows, max_records)
            table.validate(full=True)
        except (pa.ArrowException, OSError) as error:
            raise Malformed(f"The body is not an Arrow IPC stream: {str(error)[:200]}.") from None
        size = sum(_expanded_bytes(chunk) for column in table.columns for chunk in column.chunks)
        if size > _MAX_EXPANDED_BYTES:
            raise TooLarge(
                f"Written out, the columns pass the limit of {_MAX_EXPANDED_BYTES} bytes."
            )
        return table

    def decode(self, decoder: RequestDecoder, max_records: int) -> Decoded:
        table = self._table(max_records)
        return Decoded(self._parts(table, decoder.layout_for(table.column_names)), top_k=None)

    @staticmethod
    def _parts(table: pa.Table, layout: KeyLayout) -> Iterator[ArrowPart]:
        names = table.column_names
        field_of = dict(zip(layout.keys, layout.field_of_key.tolist(), strict=True))
        columns: dict[int, pa.ChunkedArray] = {}
        for name, column in zip(names, table.columns, strict=True):
            if (
                field_of[name] != UNUSED
                and columns.setdefault(field_of[name], column) is not column
            ):
                raise UserError(f"The column {quoted(name)} was sent twice.")
        fields = layout.encoder.schema.fields
        for first in range(0, table.num_rows, _CONVERTED_RECORDS):
            size = min(_CONVERTED_RECORDS, table.num_rows - first)
            try:
                texts = [
                    to_text(
                        columns[at].slice(first, size).combine_chunks(), field.takes_any_spelling
                    )
                    if at in columns
                    else pa.nulls(size, pa.string())
                    for at, field in enumerate(fields)
                ]
            except pa.ArrowException as error:
                raise UserError(f"A column has a type that cannot be read: {error}.") from None
            data, starts, ends = cells_of(texts)
            for at in range(0, size, BATCH_RECORDS):
                cells = Cells(data, starts[at : at + BATCH_RECORDS], ends[at : at + BATCH_RECORDS])
                yield ArrowPart(layout, len(cells.starts), first + at, cells, names)

    def as_json(self) -> bytes:
        return msgspec.json.encode({"records": self._table().to_pylist()}, enc_hook=str)


def encode_reply(probabilities: Doubles, positions: Ints | None, metadata: dict[str, str]) -> bytes:
    columns: dict[str, np.ndarray] = {"probability": probabilities}
    if positions is not None:
        columns = {"position": positions, "probability": probabilities[positions]}
    table = pa.table(columns, metadata=metadata)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return bytes(sink.getvalue())
