"""A request body to rows of values, through a decoder built from the schema."""

import codecs
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import astuple

from model_store.common.compiled import Ints
from model_store.common.errors import Malformed, TooLarge, UserError, nearest, quoted
from model_store.features.cells.from_json import ABSENT, UNUSED, to_cells
from model_store.features.cells.values import LEFT_OUT, Cells
from model_store.features.encoder import Encoded, Encoder, describe_problem, first_problem
from model_store.features.schema import fold_name

MAX_NESTING = 16
MAX_KEYS = 1024
MAX_KEY_LENGTH = 256
MAX_CONTEXT_BYTES = 1 << 20
# A larger request is decoded and scored in parts, and others get their turn in between.
PART_RECORDS = 128
_WHOLE_BODY_BYTES = 128 << 10
_REMEMBERED_KEYS = 128
_TOO_DEEP = f"A value is nested more than {MAX_NESTING} levels deep."

Row = tuple[Any, ...]
TopK = Annotated[int, msgspec.Meta(ge=1)] | None
# The records, the error of each part that has one, and how often each unused key was sent.
EncodedParts = tuple[Encoded, dict[int, UserError], dict[str, int]]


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
        raise UserError(_TOO_DEEP) from None


class KeyLayout:
    """The keys that clients send: the fields, then other spellings of them and unused keys."""

    def __init__(self, encoder: Encoder, other_keys: Sequence[str] = ()) -> None:
        self.encoder = encoder
        self.other_keys = list(other_keys)
        served = [field.name for field in encoder.schema.request_fields]
        self.keys = [*served, *other_keys]
        places = {field.name: place for place, field in enumerate(encoder.schema.fields)}
        folded = {fold_name(name): places[name] for name in served}
        self.field_of_key = np.array([folded.get(fold_name(key), UNUSED) for key in self.keys])
        self.fields = len(encoder.schema.fields)
        self.unused: list[int] = np.flatnonzero(self.field_of_key == UNUSED).tolist()
        # msgspec cannot name a key that JSON escapes. A long stand-in matches no allowed key.
        names = {
            f"key{position}": key
            if key.isprintable() and not {'"', "\\"} & set(key)
            else f"{position:0{MAX_KEY_LENGTH + 1}}"
            for position, key in enumerate(self.keys)
        }
        record = msgspec.defstruct(
            "Record",
            [(name, Any, ABSENT) for name in names],
            rename=names,
            forbid_unknown_fields=True,
            gc=False,
        )
        self.decoder = _body_decoder(record, record | None)

    def explain(
        self, record: int, field: int, status: int, text: str, sent: list[str]
    ) -> UserError:
        name = self.encoder.schema.fields[field].name
        message = describe_problem(name, status, text)
        if status == LEFT_OUT:
            unused = {self.keys[key] for key in self.unused}
            if key := nearest(name, [key for key in sent if key in unused] or sent):
                message += f"; the nearest key sent is {quoted(key)}"
        return UserError(f"records[{record}]: {message}.")


class Part(NamedTuple):
    """Consecutive records of one request. Parts with the same layout can be encoded together."""

    layout: KeyLayout
    size: int
    first: int
    context: Row
    rows: list[Row]

    @staticmethod
    def cut(parts: Sequence["Part"]) -> tuple[Cells, Ints, Ints]:
        layout = parts[0].layout
        rows: list[Row] = []
        for part in parts:
            rows.append(part.context)
            rows += part.rows
        return to_cells(rows, [part.size for part in parts], layout.field_of_key, layout.fields)

    @property
    def cells(self) -> Cells:
        return self.cut([self])[0]

    @staticmethod
    def encode_together(parts: Sequence["Part"]) -> EncodedParts:
        layout = parts[0].layout
        cells, sent, depths = Part.cut(parts)
        encoded = layout.encoder.encode(cells)
        errors = {}
        if first_problem(encoded.status) or (layout.unused and depths.max() > MAX_NESTING):
            offset = 0
            for position, part in enumerate(parts):
                if depths[position] > MAX_NESTING:
                    errors[position] = UserError(_TOO_DEEP)
                elif problem := first_problem(encoded.status[offset : offset + part.size]):
                    record, field = problem
                    errors[position] = layout.explain(
                        part.first + record,
                        field,
                        encoded.status[offset + record, field],
                        cells.text(offset + record, field),
                        part.keys_sent(record),
                    )
                offset += part.size
        return (
            encoded,
            errors,
            {layout.keys[key]: int(sent[key]) for key in layout.unused if sent[key]},
        )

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
        self._layout = KeyLayout(encoder)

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
        if 0 < len(rows) <= min(PART_RECORDS, max_records):
            return Decoded((Part(layout, len(rows), 0, context, rows),), top_k)
        check_count(len(rows), max_records)
        pieces = ((at, rows[at : at + PART_RECORDS]) for at in range(0, len(rows), PART_RECORDS))
        return Decoded(
            [Part(layout, len(piece), at, context, piece) for at, piece in pieces], top_k
        )

    def _decode_lazily(self, request: Any) -> Iterator[Part]:
        for first in range(0, len(request.records), PART_RECORDS):
            piece = {
                "records": request.records[first : first + PART_RECORDS],
                "context": request.context,
            }
            layout, context, rows, _ = self._rows(msgspec.json.encode(piece))
            yield Part(layout, len(rows), first, context, rows)

    def _rows(self, body: bytes) -> tuple[KeyLayout, Row, list[Row], int | None]:
        layout = self._layout
        try:
            request = layout.decoder.decode(body)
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
            layout = self._layout = KeyLayout(layout.encoder, kept + new)
        return layout


def check_count(records: int, limit: int) -> None:
    if records > limit:
        raise TooLarge(f"The request has {records} records; the limit is {limit}.")
