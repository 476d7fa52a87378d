"""Requests as JSON."""

import codecs
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import msgspec
import numpy as np
from msgspec.structs import astuple

from model_store.common.errors import Malformed, TooLarge, UserError
from model_store.features.cells.from_json import ABSENT
from model_store.features.encoder import Encoded, Encoder
from model_store.features.requests.encoding import TOO_DEEP, encode_or_raise
from model_store.features.requests.json_text import (
    JsonArray,
    count_objects,
    longest_array,
    standard_json,
)
from model_store.features.requests.layouts import KeyLayout, Layouts, body_decoder
from model_store.features.requests.limits import (
    BATCH_BYTES,
    BATCH_RECORDS,
    MAX_CONTEXT_BYTES,
    check_count,
    check_keys,
    check_values,
)
from model_store.features.requests.parts import Cut, Row, RowsPart, cut_in_parts, cut_rows
from model_store.features.requests.payload import Decoded

# Each record becomes a row with a place for every key, so empty ones are not free.
_QUICK_OBJECTS = 1024
_PIECE_BYTES = 256 << 10
_FORM = 'The body has the form {"records": [{...}, ...], "context": {...}}.'
# As JavaScript writes a text that was cut inside an emoji
_HALF_A_PAIR = re.compile(rb"(?i)\\ud[89ab]..(?!\\ud[c-f])")
_STAND_IN = b'"%b"' % secrets.token_hex(8).encode()
_ANY_KEYS = body_decoder(list[dict[str, Any]], dict[str, Any] | None)
_UNPARSED = body_decoder(msgspec.Raw, msgspec.Raw, msgspec.Raw(b"null"))
_UNPARSED_RECORDS = body_decoder(list[msgspec.Raw], msgspec.Raw, msgspec.Raw(b"null"))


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


def _rows(body: bytes, layouts: Layouts) -> tuple[KeyLayout, Row, list[Row], int | None]:
    layout = layouts.latest
    try:
        request = layout.typed_decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        request = _decode(_ANY_KEYS, body)
        records = [request.context or {}, *request.records]
        check_keys(max(map(len, records)))
        if nesting := layout.encoder.schema.nesting:
            records = list(map(nesting.flat, records))
        layout = layouts.covering(dict.fromkeys(key for record in records for key in record))
        rows = [tuple([record.get(key, ABSENT) for key in layout.keys]) for record in records]
        return layout, rows[0], rows[1:], request.top_k
    context = () if request.context is None else astuple(request.context)
    return layout, context, list(map(astuple, request.records)), request.top_k


def _outline(body: bytes) -> Any:
    """With its members unparsed. Even to skip the records, msgspec would keep the GIL too long."""
    array = longest_array(body)
    if array.stop:
        request = _decode(_UNPARSED, body[: array.start] + _STAND_IN + body[array.stop :])
        if bytes(request.records) == _STAND_IN:
            request.records = memoryview(body)[array]
            return request
    return _decode(_UNPARSED, body)


def _decode_in_pieces(body: bytes, layouts: Layouts, max_records: int) -> Decoded:
    request = _outline(body)
    try:
        records = JsonArray.scan(request.records, max_records)
    except ValueError:
        raise UserError(f"`records` is not an array. {_FORM}") from None
    check_count(records.elements, max_records)
    check_values(records.most_values)
    if len(request.context) > MAX_CONTEXT_BYTES:
        raise TooLarge(f"The context is larger than the limit of {MAX_CONTEXT_BYTES} bytes.")
    layout, context, _, _ = _rows(b'{"records":[],"context":%b}' % request.context, layouts)
    context_keys = [layout.keys[at] for at, value in enumerate(context) if value is not ABSENT]
    unused_keys = {key for key in context_keys if key in layout.unused}
    fields = len(layout.encoder.schema.request_fields)

    def cut_piece(span: range) -> Cut:
        own_layout, _, rows, _ = _rows(b'{"records":[%b]}' % records.rows(span), layouts)
        if len(rows) != len(span):
            raise Malformed("The body is not valid JSON: `records` has a comma too many.")
        cut = cut_rows(own_layout, rows)
        unused_keys.update(cut.unused_keys)
        check_keys(fields + len(unused_keys))
        return cut

    def keys_of(record: int) -> list[str]:
        return [*context_keys, *records.decode(range(record, record + 1))[0]]

    parts = cut_in_parts(layout, context, records.bounds, cut_piece, _PIECE_BYTES, keys_of)
    return Decoded(records.elements, parts, False, request.top_k)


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
        layout, context, rows, top_k = _rows(self.body, layouts)
        size = len(rows)
        if size > max_records:
            check_count(size, max_records)
        parts = (RowsPart(layout, size, 0, len(self.body), context, rows),) if rows else ()
        return Decoded(size, parts, size <= BATCH_RECORDS, top_k)

    def as_json(self, positions: Sequence[int]) -> tuple[bytes | None, Iterator[bytes]]:
        request = _decode(_UNPARSED_RECORDS, self.body)
        context = bytes(request.context)
        records = (bytes(request.records[position]) for position in positions)
        return None if context == b"null" else context, records


def encode_records(encoder: Encoder, records: list[dict[str, Any]]) -> Encoded:
    """Encode records exactly as a request's are."""
    payload = JsonPayload(msgspec.json.encode({"records": records}))
    parts = payload.decode(Layouts(encoder), len(records)).parts
    pieces = [encode_or_raise(part).encoded for part in parts]
    return Encoded._make(map(np.concatenate, zip(*pieces, strict=True)))
