"""A JSON body to rows of values, through a decoder built from the schema."""

import codecs
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import astuple

from model_store.common.errors import Malformed, TooLarge, UserError
from model_store.features.cells.context import merge_context
from model_store.features.cells.from_json import ABSENT, to_cells
from model_store.features.cells.values import Cells
from model_store.features.encoder import Encoded, Encoder
from model_store.features.parts import (
    BATCH_RECORDS,
    TOO_DEEP,
    Cut,
    KeyLayout,
    Part,
    encode_or_raise,
)

MAX_KEYS = 1024
MAX_KEY_LENGTH = 256
MAX_CONTEXT_BYTES = 1 << 20
# A larger body is decoded a part at a time, so that other requests get their turn in between.
_WHOLE_BODY_BYTES = 128 << 10
_REMEMBERED_KEYS = 128

Row = tuple[Any, ...]
TopK = Annotated[int, msgspec.Meta(ge=1)] | None


def _body_decoder(record: Any, context: Any, no_context: Any = None) -> msgspec.json.Decoder[Any]:
    fields: list[Any] = [
        ("records", list[record]),
        ("context", context, no_context),
        ("top_k", TopK, None),
    ]
    return msgspec.json.Decoder(msgspec.defstruct("Body", fields, forbid_unknown_fields=True))


_ANY_KEYS = _body_decoder(dict[str, Any], dict[str, Any] | None)
_UNPARSED = _body_decoder(msgspec.Raw, msgspec.Raw, msgspec.Raw(b"null"))


def _decode(decoder: msgspec.json.Decoder[Any], body: bytes) -> Any:
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        shape = '{"records": [{...}, ...], "context": {...}}'
        raise UserError(f"{str(error)[:200]}. The body has the form {shape}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Malformed(f"The body is not valid UTF-8 JSON: {error}.") from None
    except RecursionError:
        raise UserError(TOO_DEEP) from None


def _typed_decoder(keys: list[str]) -> msgspec.json.Decoder[Any]:
    """Decodes each record to a struct with these keys in order, and refuses any other key."""
    # msgspec cannot name a key that JSON escapes. A long stand-in matches no allowed key.
    names = {
        f"key{position}": key
        if key.isprintable() and not {'"', "\\"} & set(key)
        else f"{position:0{MAX_KEY_LENGTH + 1}}"
        for position, key in enumerate(keys)
    }
    members = [(name, Any, ABSENT) for name in names]
    record = msgspec.defstruct(
        "Record", members, rename=names, forbid_unknown_fields=True, gc=False
    )
    return _body_decoder(record, record | None)


class JsonPart(NamedTuple):
    """A `Part` whose context and rows have a value for each of the layout's keys."""

    layout: KeyLayout
    size: int
    first: int
    context: Row  # Empty if there is none
    rows: list[Row]

    @staticmethod
    def cut(parts: Sequence["JsonPart"]) -> Cut:
        layout = parts[0].layout
        rows: list[Row] = []
        for part in parts:
            rows.append(part.context)
            rows += part.rows
        (data, starts, ends), times_sent, deep_rows = to_cells(
            rows, layout.field_of_key, layout.fields
        )
        sizes = np.array([part.size for part in parts])
        cells = Cells(data, *merge_context(starts, ends, sizes))
        unused = {key: int(times_sent[at]) for key, at in layout.unused.items() if times_sent[at]}
        if not len(deep_rows):
            return Cut(cells, unused)
        part_of_row = np.repeat(np.arange(len(parts)), sizes + 1)
        return Cut(cells, unused, set(part_of_row[deep_rows].tolist()))

    def keys_sent(self, record: int) -> list[str]:
        rows = (self.context, self.rows[record])
        return [
            self.layout.keys[key]
            for row in rows
            for key, value in enumerate(row)
            if value is not ABSENT
        ]


class Decoded(NamedTuple):
    parts: Iterable[Part]
    top_k: int | None


class RequestDecoder:
    """Learns the keys that clients send, so that only their first use takes the generic decoder."""

    def __init__(self, encoder: Encoder) -> None:
        self._use(KeyLayout(encoder))

    def _use(self, layout: KeyLayout) -> None:
        self._layout = layout
        self._decoder = _typed_decoder(layout.keys)

    def decode(self, body: bytes, max_records: int) -> Decoded:
        body = body.removeprefix(codecs.BOM_UTF8)
        if len(body) > _WHOLE_BODY_BYTES:
            request = _decode(_UNPARSED, body)
            check_count(len(request.records), max_records)
            if len(request.context) > MAX_CONTEXT_BYTES:
                raise TooLarge(
                    f"The context is larger than the limit of {MAX_CONTEXT_BYTES} bytes."
                )
            return Decoded(self._decode_lazily(request), request.top_k)
        layout, context, rows, top_k = self._rows(body)
        if 0 < len(rows) <= min(BATCH_RECORDS, max_records):
            return Decoded((JsonPart(layout, len(rows), 0, context, rows),), top_k)
        check_count(len(rows), max_records)
        pieces = ((at, rows[at : at + BATCH_RECORDS]) for at in range(0, len(rows), BATCH_RECORDS))
        return Decoded(
            [JsonPart(layout, len(piece), at, context, piece) for at, piece in pieces], top_k
        )

    def _decode_lazily(self, request: Any) -> Iterator[Part]:
        for first in range(0, len(request.records), BATCH_RECORDS):
            piece = {
                "records": request.records[first : first + BATCH_RECORDS],
                "context": request.context,
            }
            layout, context, rows, _ = self._rows(msgspec.json.encode(piece))
            yield JsonPart(layout, len(rows), first, context, rows)

    def _rows(self, body: bytes) -> tuple[KeyLayout, Row, list[Row], int | None]:
        layout = self._layout
        try:
            request = self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            request = _decode(_ANY_KEYS, body)
            records = [request.context or {}, *request.records]
            layout = self.layout_for(dict.fromkeys(key for record in records for key in record))
            rows = [tuple([record.get(key, ABSENT) for key in layout.keys]) for record in records]
            return layout, rows[0], rows[1:], request.top_k
        context = () if request.context is None else astuple(request.context)
        return layout, context, list(map(astuple, request.records)), request.top_k

    def layout_for(self, sent: Collection[str]) -> KeyLayout:
        layout = self._layout
        known = set(layout.keys)
        if new := [key for key in sent if key not in known]:
            if len(sent) > MAX_KEYS or max(map(len, new)) > MAX_KEY_LENGTH:
                raise TooLarge(
                    f"A request may use {MAX_KEYS} different keys, each of up to "
                    f"{MAX_KEY_LENGTH} characters."
                )
            kept = layout.other_keys
            if len(kept) + len(new) > _REMEMBERED_KEYS:
                kept = [key for key in kept if key in sent]
            self._use(KeyLayout(layout.encoder, kept + new))
        return self._layout


def check_count(records: int, limit: int) -> None:
    if records > limit:
        raise TooLarge(f"The request has {records} records; the limit is {limit}.")


def encode_records(encoder: Encoder, records: list[dict[str, Any]]) -> Encoded:
    """Encode records exactly as a request's are."""
    body = msgspec.json.encode({"records": records})
    return encode_or_raise(list(RequestDecoder(encoder).decode(body, len(records)).parts)).encoded
