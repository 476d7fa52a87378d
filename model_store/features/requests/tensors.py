"""Requests of the Open Inference Protocol, with a tensor for each raw field."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from model_store.common.compiled import Ints
from model_store.common.errors import Malformed, UserError, quoted
from model_store.common.names import fold_name
from model_store.features.cells.from_json import ABSENT
from model_store.features.requests.json_text import JsonArray, outline, standard_json
from model_store.features.requests.layouts import KeyLayout, Layouts
from model_store.features.requests.limits import (
    BATCH_BYTES,
    BATCH_RECORDS,
    MAX_KEYS,
    check_count,
    check_keys,
    check_values,
)
from model_store.features.requests.parts import Cut, Row, RowsPart, cut_in_parts, cut_rows, spans
from model_store.features.requests.payload import Decoded
from model_store.features.requests.tensor_columns import (
    Input,
    Parameters,
    TensorColumn,
    open_column,
)

OUTPUT = "probability"
_LENGTH_BYTES = 8
_PIECE_BYTES = 256 << 10
# However few bytes an element takes in the body, it counts as this many.
_ELEMENT_BYTES = 4


class _Output(msgspec.Struct):
    name: str
    parameters: Parameters | None = None


class _Header(msgspec.Struct):
    inputs: msgspec.Raw
    id: str | None = None
    outputs: msgspec.Raw = msgspec.Raw(b"null")
    parameters: Parameters | None = None


_HEADER, _INPUT = msgspec.json.Decoder(_Header), msgspec.json.Decoder(Input)


class Inference(NamedTuple):
    inputs: list[Input]
    binary: memoryview
    id: str | None
    wants_binary: bool
    outputs: dict[str, bool]  # Those that it names, and whether it wants each as binary


def _short_list(raw: msgspec.Raw, kind: Any) -> list[Any]:
    check_keys(JsonArray.scan(raw, MAX_KEYS).elements)
    items: list[Any] = msgspec.json.decode(raw, type=list[kind])
    return items


def _read_short(text: memoryview) -> tuple[_Header, list[Input]]:
    try:
        header = _HEADER.decode(text)
    except msgspec.DecodeError:
        header = _HEADER.decode(standard_json(text))
    return header, _short_list(header.inputs, Input)


def _read_long(text: memoryview) -> tuple[_Header, list[Input]]:
    header = outline(standard_json(text), _HEADER.decode, "inputs")
    array = JsonArray.scan(header.inputs, MAX_KEYS)
    check_keys(array.elements)
    texts = (array.rows(range(at, at + 1)) for at in range(array.elements))
    return header, [outline(each, _INPUT.decode, "data") for each in texts]


def _parse(text: memoryview, binary: memoryview) -> Inference:
    header, inputs = _read_short(text) if len(text) <= _PIECE_BYTES else _read_long(text)
    if not inputs:
        raise ValueError("it has no inputs")
    wants_binary = bool(header.parameters and header.parameters.binary_data_output)
    has_outputs = header.outputs != msgspec.Raw(b"null")
    outputs = {}
    for wanted in _short_list(header.outputs, _Output) if has_outputs else ():
        own = wanted.parameters.binary_data if wanted.parameters else None
        outputs[wanted.name] = wants_binary if own is None else own
    return Inference(inputs, binary, header.id, wants_binary, outputs)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise UserError(f"Input {quoted(name)}: {str(error)[:200]}.") from None


def _read(columns: dict[str, TensorColumn], span: range) -> dict[str, list[Any]]:
    values = {}
    for name, column in columns.items():
        with _naming(name):
            values[name] = column.values(span)
    return values


def _rows(layout: KeyLayout, columns: dict[str, TensorColumn], span: range) -> list[Row]:
    values = _read(columns, span)
    absent = [ABSENT] * len(span)
    return list(zip(*[values.get(key, absent) for key in layout.keys], strict=True))


def _bounds(columns: Collection[TensorColumn], rows: int) -> Ints:
    elements = sum(max(column.width, 1) for column in columns)
    bounds = np.arange(rows + 1) * elements * _ELEMENT_BYTES
    for column in columns:
        if column.bounds is not None:
            bounds += column.bounds
    return bounds


class _Tensors:
    """A tensor of one row among longer ones is context."""

    def __init__(self, inference: Inference, exact: Collection[str] = ()) -> None:
        self.size = max(tensor.shape.rows for tensor in inference.inputs)
        self.columns: dict[str, TensorColumn] = {}
        self.context: dict[str, TensorColumn] = {}
        binary = inference.binary
        for tensor in inference.inputs:
            raw = None
            if tensor.parameters and (size := tensor.parameters.binary_data_size) is not None:
                raw, binary = binary[:size], binary[size:]
            with _naming(tensor.name):
                if tensor.name in self.columns or tensor.name in self.context:
                    raise ValueError("it was sent twice")
                if (rows := tensor.shape.rows) not in (1, self.size):
                    raise ValueError(f"it has {rows} rows, and another has {self.size}")
                group = self.columns if rows == self.size else self.context
                group[tensor.name] = open_column(tensor, raw, fold_name(tensor.name) in exact)
        for group in (self.columns, self.context):
            check_values(sum(column.most_values for column in group.values()))
        self.bounds = _bounds(self.columns.values(), self.size)


class TensorPayload:
    """Its body is the length of the JSON header, then the HTTP body."""

    format: ClassVar[str] = "tensors"

    def __init__(self, body: bytes) -> None:
        self.body = body
        self.is_quick = len(body) <= BATCH_BYTES // _ELEMENT_BYTES

    @classmethod
    def of(cls, body: bytes, header_length: int) -> "TensorPayload":
        return cls(header_length.to_bytes(_LENGTH_BYTES, "little") + body)

    @cached_property
    def inference(self) -> Inference:
        length = int.from_bytes(self.body[:_LENGTH_BYTES], "little")
        body = memoryview(self.body)[_LENGTH_BYTES:]
        try:
            return _parse(body[:length], body[length:])
        except (ValueError, RecursionError) as error:
            raise Malformed(f"Not an inference request: {str(error)[:200]}.") from None

    def decode(self, layouts: Layouts, max_records: int) -> Decoded:
        inputs = self.inference.inputs
        check_count(max(tensor.shape.rows for tensor in inputs), max_records)
        names = [tensor.name for tensor in inputs]
        layout = layouts.covering(dict.fromkeys(names))
        fields = layout.encoder.schema.fields
        tensors = _Tensors(self.inference, {fold_name(f.name) for f in fields if f.is_exact})
        size, bounds = tensors.size, tensors.bounds
        context = _rows(layout, tensors.context, range(1))[0] if tensors.context else ()
        if self.is_quick and 0 < size <= layouts.batch_records and bounds[-1] <= BATCH_BYTES:
            rows = _rows(layout, tensors.columns, range(size))
            weight = max(len(self.body), int(bounds[-1]))
            return Decoded(size, [RowsPart(layout, size, 0, weight, context, rows)], True)

        def cut_piece(span: range) -> Cut:
            return cut_rows(layout, _rows(layout, tensors.columns, span))

        parts = cut_in_parts(layout, context, bounds, cut_piece, _PIECE_BYTES, lambda _: names)
        return Decoded(size, parts, False)

    def as_json(self, positions: Sequence[int]) -> tuple[bytes | None, Iterator[bytes]]:
        tensors = _Tensors(self.inference)
        wanted = set(positions)

        def objects(columns: dict[str, TensorColumn], span: range) -> Iterator[bytes]:
            for row in zip(*_read(columns, span).values(), strict=True):
                yield msgspec.json.encode(dict(zip(columns, row, strict=True)))

        pieces = spans(tensors.bounds, range(tensors.size), BATCH_RECORDS, _PIECE_BYTES)
        records = (
            record
            for span in pieces
            if not wanted.isdisjoint(span)
            for position, record in zip(span, objects(tensors.columns, span), strict=True)
            if position in wanted
        )
        return next(objects(tensors.context, range(1)), None), records
