"""Requests and replies as Arrow IPC, with a column for each field."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import types

from model_store.common.compiled import Ints
from model_store.common.errors import UserError, quoted
from model_store.features.cells.from_arrow import cells_of, is_text, plain_numbers, to_text
from model_store.features.cells.from_json import ABSENT, UNUSED
from model_store.features.cells.values import ARRAY_MARK, ITEM_BREAK
from model_store.features.requests.arrow_stream import Columns, open_columns
from model_store.features.requests.json import read_context
from model_store.features.requests.layouts import Layouts
from model_store.features.requests.limits import BATCH_BYTES
from model_store.features.requests.parts import Cut, cut_in_parts, spans
from model_store.features.requests.payload import Decoded
from model_store.features.types.base import Field

_PIECE_BYTES = 1 << 20
_QUICK_BYTES = 32 << 10


def _piece(array: pa.Array, span: range) -> pa.Array:
    """A copy, since a slice of lists would keep all of the items."""
    return array if len(span) == len(array) else pa.concat_arrays([array[span.start : span.stop]])


def _texts(array: pa.Array, field: Field) -> pa.Array:
    texts = to_text(array, field.takes_any_spelling)
    return plain_numbers(texts, field.decimal) if field.decimal and is_text(array.type) else texts


def _json_values(array: pa.Array) -> list[Any]:
    """From the very texts that were scored."""
    kind = array.type
    kind = kind.value_type if types.is_dictionary(kind) else kind
    is_list = types.is_nested(kind)
    kind = kind.value_type if is_list else kind
    is_bare = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)

    def value(text: str) -> Any:
        return msgspec.Raw(text) if is_bare and text and not text.endswith("inf") else text or None

    def items(text: str) -> Any:
        inner = text.removeprefix(chr(ARRAY_MARK))
        return [value(item) for item in inner.split(chr(ITEM_BREAK)) if inner] if text else None

    return list(map(items if is_list else value, to_text(array).fill_null("").to_pylist()))


class ArrowPayload:
    format: ClassVar[str] = "arrow"

    def __init__(self, body: bytes) -> None:
        self.body = body
        self.is_quick = len(body) <= _QUICK_BYTES

    def decode(self, layouts: Layouts, max_records: int) -> Decoded:
        names, arrays, bounds, text = open_columns(self.body, max_records)
        context = layouts.latest.encoder.schema.nesting.flat(read_context(text)) if text else {}
        keys = list(dict.fromkeys([*context, *names]))
        layout = layouts.covering(keys)
        shared = tuple(context.get(key, ABSENT) for key in layout.keys) if context else ()
        field_of = dict(zip(layout.keys, layout.field_of_key.tolist(), strict=True))
        columns: dict[int, pa.Array] = {}
        for name, array in zip(names, arrays, strict=True):
            if field_of[name] in columns:
                raise UserError(f"The column {quoted(name)} was sent twice.")
            if field_of[name] != UNUSED:
                columns[field_of[name]] = array
        unused = [name for name in names if field_of[name] == UNUSED]

        def cut_piece(span: range) -> Cut:
            try:
                texts = [
                    _texts(_piece(columns[at], span), field)
                    if at in columns
                    else pa.nulls(len(span), pa.string())
                    for at, field in enumerate(layout.encoder.schema.fields)
                ]
            except pa.ArrowException as error:
                raise UserError(f"A column cannot be read: {str(error)[:200]}.") from None
            return Cut(cells_of(texts), dict.fromkeys(unused, len(span)))

        size = len(bounds) - 1
        parts = cut_in_parts(layout, shared, bounds, cut_piece, _PIECE_BYTES, lambda _: keys)
        is_small = bounds[-1] + len(text or b"") <= BATCH_BYTES
        return Decoded(size, parts, is_small and size <= layouts.batch_records)

    def as_json(self, positions: Sequence[int]) -> tuple[bytes | None, Iterator[bytes]]:
        columns = open_columns(self.body, sys.maxsize)
        context = msgspec.json.encode(read_context(columns.context)) if columns.context else None
        return context, self._records(columns, np.array(positions, np.int64))

    @staticmethod
    def _records(columns: Columns, positions: Ints) -> Iterator[bytes]:
        names, arrays, bounds, _ = columns
        bounds = np.concatenate([[0], np.cumsum(np.diff(bounds)[positions])])
        for span in spans(bounds, range(len(positions)), len(positions), _PIECE_BYTES):
            chosen = pa.array(positions[span.start : span.stop])
            records: list[dict[str, Any]] = [{} for _ in span]
            for name, array in zip(names, arrays, strict=True):
                with suppress(pa.ArrowException):  # Such a column was not one that the model uses.
                    for record, value in zip(
                        records, _json_values(array.take(chosen)), strict=True
                    ):
                        record[name] = value
            yield from map(msgspec.json.encode, records)


def encode_reply(
    columns: dict[str, np.ndarray], positions: Ints | None, metadata: dict[str, str]
) -> bytes:
    if positions is not None:
        columns = {"position": positions} | {
            name: each[positions] for name, each in columns.items()
        }
    table = pa.table(columns, metadata=metadata)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return bytes(sink.getvalue())
