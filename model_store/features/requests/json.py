"""Requests as JSON."""

import codecs
import re
import sys
from collections.abc import Iterator, Sequence, Sized
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import astuple

from model_store.common.compiled import Ints
from model_store.common.errors import Malformed, TooLarge, UserError
from model_store.features.cells.from_json import ABSENT
from model_store.features.encoder import Encoded, Encoder
from model_store.features.requests.encoding import TOO_DEEP, encode_or_raise
from model_store.features.requests.json_columns import UnparsedColumns, as_records, common_length
from model_store.features.requests.json_text import (
    JsonArray,
    count_objects,
    outline,
    standard_json,
)
from model_store.features.requests.layouts import KeyLayout, Layouts, body_decoder
from model_store.features.requests.limits import (
    BATCH_BYTES,
    MAX_CONTEXT_BYTES,
    check_count,
    check_keys,
    check_values,
)
from model_store.features.requests.parts import Cut, Row, RowsPart, cut_in_parts, cut_rows
from model_store.features.requests.payload import Decoded

# Each record becomes a row with a place for every key, so empty ones are not free.
_QUICK_OBJECTS = 1024
_USUAL_KEYS = 64  # Each record gets a value for every key, so with more keys fewer are quick.
_PIECE_BYTES = 256 << 10
_FORM = (
    'The body has the form {"records": [{...}, ...], "context": {...}}, or has '
    '"columns": {"name": [...], ...} in place of the records.'
)
_NULL = msgspec.Raw(b"null")
# As JavaScript writes a text that was cut inside an emoji
_HALF_A_PAIR = re.compile(rb"(?i)\\ud[89ab]..(?!\\ud[c-f])")
_ANY_KEYS = body_decoder(list[dict[str, Any]], dict[str, Any] | None)
_UNPARSED = body_decoder(msgspec.Raw, msgspec.Raw, msgspec.Raw, _NULL)
_UNPARSED_RECORDS = body_decoder(list[msgspec.Raw], msgspec.Raw, msgspec.Raw, _NULL)


def _decode(decoder: msgspec.json.Decoder[Any], body: bytes) -> Any:
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        raise UserError(f"{str(error)[:200]}. {_FORM}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = "it has half of a surrogate pair" if _HALF_A_PAIR.search(body) else error
        raise Malformed(f"The body is not valid UTF-8 JSON: {cause}.") from None
    except RecursionError:
        raise UserError(TOO_DEEP) from None


class _ManyRecords(Exception):
    """Too many to make into rows at once."""


def _require_one_form(has_records: bool, has_columns: bool) -> None:
    if has_records == has_columns:
        cause = "both `records` and `columns`" if has_records else "no `records`"
        raise UserError(f"The body has {cause}. {_FORM}")


def _rows_of_records(
    layouts: Layouts, records: list[dict[str, Any]], most: int
) -> tuple[KeyLayout, list[Row]]:
    check_keys(max(map(len, records)))
    if nesting := layouts.latest.encoder.schema.nesting:
        records = list(map(nesting.flat, records))
    layout = layouts.covering(dict.fromkeys(key for record in records for key in record))
    if len(records) * len(layout.keys) > most * _USUAL_KEYS:
        raise _ManyRecords
    return layout, [tuple([record.get(key, ABSENT) for key in layout.keys]) for record in records]


def _rows_of_columns(
    layouts: Layouts, context: dict[str, Any], columns: dict[str, list[Any]], most: int
) -> tuple[KeyLayout, list[Row]]:
    check_keys(len(context) + len(columns))
    if (size := common_length({name: len(values) for name, values in columns.items()})) > most:
        raise _ManyRecords
    if layouts.latest.encoder.schema.nesting:
        return _rows_of_records(layouts, [context, *as_records(columns, range(size))], most)
    layout = layouts.covering(dict.fromkeys([*context, *columns]))
    absent = [ABSENT] * size
    rows = zip(*[columns.get(key, absent) for key in layout.keys], strict=True)
    return layout, [tuple([context.get(key, ABSENT) for key in layout.keys]), *rows]


def _rows(
    body: bytes, layouts: Layouts, most: int = sys.maxsize
) -> tuple[KeyLayout, Row, list[Row], Any]:
    """And the body's other members. `most` bounds the rows that are made here."""
    layout = layouts.latest
    try:
        request = layout.typed_decoder.decode(body)
        context = () if request.context is None else astuple(request.context)
        if request.columns is None and request.records is not None:
            return layout, context, list(map(astuple, request.records)), request
        pairs = zip(layout.keys, context, strict=False)
        shared = {key: value for key, value in pairs if value is not ABSENT}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        request = _decode(_ANY_KEYS, body)
        shared = request.context or {}
    _require_one_form(request.records is not None, request.columns is not None)
    if request.columns is None:
        layout, rows = _rows_of_records(layouts, [shared, *request.records], most)
    else:
        layout, rows = _rows_of_columns(layouts, shared, request.columns, most)
    return layout, rows[0], rows[1:], request


class _UnparsedRecords(NamedTuple):
    array: JsonArray
    size: int
    bounds: Ints

    @classmethod
    def scan(cls, raw: msgspec.Raw, max_records: int) -> "_UnparsedRecords":
        try:
            array = JsonArray.scan(raw, max_records)
        except ValueError:
            raise UserError(f"`records` is not an array. {_FORM}") from None
        check_count(array.elements, max_records)
        check_values(array.most_values)
        return cls(array, array.elements, array.bounds)

    def body(self, span: range) -> bytes:
        return b'{"records":[%b]}' % self.array.rows(span)

    def keys(self, record: int) -> list[str]:
        return list(self.array.decode(range(record, record + 1))[0])


def _check_context(text: Sized) -> None:
    if len(text) > MAX_CONTEXT_BYTES:
        raise TooLarge(f"The context is larger than the limit of {MAX_CONTEXT_BYTES} bytes.")


def read_context(text: bytes) -> dict[str, Any]:
    """One that comes apart from its records."""
    _check_context(text)
    try:
        context = msgspec.json.decode(standard_json(text), type=dict[str, Any] | None) or {}
    except (ValueError, RecursionError):
        raise Malformed("The context is not a JSON object.") from None
    check_keys(len(context))
    return context


def _decode_in_pieces(body: bytes, layouts: Layouts, max_records: int) -> Decoded:
    request = outline(body, lambda text: _decode(_UNPARSED, bytes(text)), "records")
    _require_one_form(request.records is not None, request.columns != _NULL)
    records = (
        UnparsedColumns.scan(request.columns, max_records)
        if request.records is None
        else _UnparsedRecords.scan(request.records, max_records)
    )
    _check_context(request.context)
    layout, context, _, _ = _rows(b'{"records":[],"context":%b}' % request.context, layouts)
    context_keys = [layout.keys[at] for at, value in enumerate(context) if value is not ABSENT]
    unused_keys = {key for key in context_keys if key in layout.unused}
    fields = len(layout.encoder.schema.request_fields)

    def cut_piece(span: range) -> Cut:
        own_layout, _, rows, _ = _rows(records.body(span), layouts)
        if len(rows) != len(span):
            raise Malformed("The body is not valid JSON: `records` has a comma too many.")
        cut = cut_rows(own_layout, rows)
        unused_keys.update(cut.unused_keys)
        check_keys(fields + len(unused_keys))
        return cut

    def keys_of(record: int) -> list[str]:
        return [*context_keys, *records.keys(record)]

    parts = cut_in_parts(layout, context, records.bounds, cut_piece, _PIECE_BYTES, keys_of)
    return Decoded(records.size, parts, False, request.top_k, request.rank_by)


class JsonPayload:
    __slots__ = ("body", "is_quick")
    format: ClassVar[str] = "json"

    def __init__(self, body: bytes) -> None:
        self.body = body.removeprefix(codecs.BOM_UTF8)
        size = len(body)
        self.is_quick = size <= 4096 or (
            size <= BATCH_BYTES and count_objects(body) <= _QUICK_OBJECTS
        )

    def decode(self, layouts: Layouts, max_records: int) -> Decoded:
        if not self.is_quick:  # Its records are parsed later, in pieces.
            if b"NaN" in self.body or b"Infinity" in self.body:
                self.body = standard_json(self.body)
            return _decode_in_pieces(self.body, layouts, max_records)
        try:
            return self._decode_at_once(layouts, max_records)
        except Malformed:
            if (standard := standard_json(self.body)) == self.body:
                raise
        self.body = standard
        return self._decode_at_once(layouts, max_records)

    def _decode_at_once(self, layouts: Layouts, max_records: int) -> Decoded:
        try:
            layout, context, rows, request = _rows(self.body, layouts, _QUICK_OBJECTS)
        except _ManyRecords:
            return _decode_in_pieces(self.body, layouts, max_records)
        size = len(rows)
        if size > max_records:
            check_count(size, max_records)
        parts = (RowsPart(layout, size, 0, len(self.body), context, rows),) if rows else ()
        return Decoded(size, parts, size <= layouts.batch_records, request.top_k, request.rank_by)

    def as_json(self, positions: Sequence[int]) -> tuple[bytes | None, Iterator[bytes]]:
        request = _decode(_UNPARSED_RECORDS, self.body)
        context = bytes(request.context)
        if request.records is None:
            columns = msgspec.json.decode(request.columns, type=dict[str, list[msgspec.Raw]])
            records: Iterator[bytes] = map(msgspec.json.encode, as_records(columns, positions))
        else:
            records = (bytes(request.records[position]) for position in positions)
        return None if context == b"null" else context, records


def encode_records(encoder: Encoder, records: list[dict[str, Any]]) -> Encoded:
    """Encode records exactly as a request's are."""
    payload = JsonPayload(msgspec.json.encode({"records": records}))
    parts = payload.decode(Layouts(encoder), len(records)).parts
    pieces = [encode_or_raise(part).encoded for part in parts]
    return Encoded._make(map(np.concatenate, zip(*pieces, strict=True)))
