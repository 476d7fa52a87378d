"""GET /schema and POST /explain: what a version reads, and what it makes of each value."""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response

from model_store.common.compiled import Doubles
from model_store.common.names import fold_name
from model_store.entities.served import RecalledRows, encode_served, served_values
from model_store.features.cells.from_json import values_to_cells
from model_store.features.cells.values import KNOWN, MAX_VALUE_BYTES, MISSING, UNSEEN, Cells
from model_store.features.encoder import Encoded
from model_store.features.requests.encoding import encode_or_raise
from model_store.features.requests.json import JsonPayload
from model_store.features.requests.parts import Part
from model_store.features.schema import Schema
from model_store.features.types.base import Field
from model_store.scoring.scorer import Scorer, to_logits
from service.api.gateway import has_key
from service.api.predict import OPENAPI_BODY
from service.scoring.engine import Engine
from service.scoring.loaded_version import LoadedVersion
from service.scoring.memory_watcher import EndpointMemory
from service.scoring.slices import decode
from service.scoring.version_watcher import VersionWatcher
from service.settings import Settings
from service.side_threads import aside

MAX_RECORDS = 100
_STATES = {KNOWN: "known", MISSING: "missing", UNSEEN: "unseen"}
_SHOWN_IN_SCHEMA = {
    "name",
    "type",
    "optional",
    "delimiter",
    "length",
    "format",
    "unit",
    "decimal",
    "table",
}


def _without_each_field(scorer: Scorer, encoded: Encoded, record: int) -> Doubles:
    """The record's score as it is, then with each field in turn missing."""
    schema = scorer.bundle.schema
    copies = Encoded._make(
        np.repeat(array[record : record + 1], len(schema.fields) + 1, 0) for array in encoded
    )
    for field, place in zip(schema.fields, schema.places, strict=True):
        copy = place.column + 1
        slots = slice(place.first_slot, place.first_slot + field.slots)
        copies.ids[copy, slots] = place.missing_row
        copies.slot_weights[copy, slots] = 0
        copies.slot_weights[copy, place.first_slot] = 1
    return scorer.score(copies)


class _Read(NamedTuple):
    part: Part
    encoded: Encoded
    cells: Cells
    filled_in: list[dict[str, Any]]  # For each record


def _read(version: LoadedVersion, parts: Iterator[Part]) -> _Read | None:
    if not (part := next(parts, None)):
        return None
    cut = part.cut([part])
    found, _, recalled, _ = version.complete(encode_or_raise(part, cut))
    filled_in: list[dict[str, Any]] = [{}] * part.size
    if recalled:
        served = encode_served([RecalledRows(recalled, 0, part.size)])
        filled_in = list(served_values(served, range(part.size)))
    return _Read(part, found.encoded, cut.record_cells, filled_in)


def _source(field: Field) -> str:
    return "table" if field.table else "counter" if field.counted else "clock"


def _may_be_personal(schema: Schema, field: Field) -> bool:
    """Whether it is recalled by anything but an item."""
    keys = field.counted.by if field.counted else [field.name] if field.table else []
    owners = (schema.field(name).table or name for name in keys)
    return any(map(schema.is_personal, owners))


def _describe_field(schema: Schema, field: Field) -> dict[str, Any]:
    described = field.model_dump(include=_SHOWN_IN_SCHEMA, exclude_none=True)
    described["optional"] = schema.may_be_left_out(field)
    if field.is_recalled or field.name == schema.clock:
        described["source"] = _source(field)
    return described


def _describe(schema: Schema, read: _Read, record: int, scores: Doubles, is_trusted: bool) -> bytes:
    part, encoded, cells, filled_in = read
    own = Cells(cells.data, cells.starts[record : record + 1], cells.ends[record : record + 1])
    places = dict(zip((field.name for field in schema.fields), schema.places, strict=True))
    effects = to_logits(scores[:1]) - to_logits(scores[1:])
    fields = []
    for field in schema.request_fields:
        column, first_slot, missing_row, _ = places[field.name]
        status = encoded.status[record, column]
        is_filled_in = field.name in filled_in[record]
        cell = (
            values_to_cells([filled_in[record][field.name]]) if is_filled_in else own.column(column)
        )
        entry = {
            "name": field.name,
            "type": field.type,
            "value": cell.text(0, 0, MAX_VALUE_BYTES) or None,
            "read_as": _STATES[status],
            "logit_effect": float(effects[column]),
            "probability_if_unknown": float(scores[column + 1]),
        }
        if is_filled_in:
            entry["source"] = _source(field)
        if is_filled_in and not is_trusted and _may_be_personal(schema, field):
            entry |= {"value": None, "hidden": True}
        elif status != MISSING:
            slots = slice(first_slot, first_slot + field.slots)
            rows = encoded.ids[record, slots] - missing_row
            number = field.read(cell).numbers[0, 0]
            entry |= field.explain(number, rows, encoded.slot_weights[record, slots])
        fields.append(entry)
    used = {fold_name(field.name) for field in schema.request_fields}
    unused = [key for key in dict.fromkeys(part.keys_sent(record)) if fold_name(key) not in used]
    explained = {"probability": float(scores[0]), "fields": fields, "unused_keys": unused}
    return msgspec.json.encode(explained, enc_hook=lambda number: number.item())


def routes(
    engine: Engine, watcher: VersionWatcher, memory: EndpointMemory, settings: Settings
) -> APIRouter:
    router = APIRouter()

    @router.post("/explain", openapi_extra=OPENAPI_BODY)
    async def explain_route(request: Request) -> Response:
        """How each value was read, and how far it moves the score against leaving it unknown."""
        active = engine.admit().active
        payload = JsonPayload(await request.body())
        parts = iter((await decode(payload, active.layouts, MAX_RECORDS)).parts)
        is_trusted = has_key(dict(request.headers.raw), settings.api_key, settings.admin_token)
        records = []
        while read := await aside(_read, active, parts):
            for record in range(read.part.size):
                scores = _without_each_field(active.scorer, read.encoded, record)
                described = await aside(_describe, active.schema, read, record, scores, is_trusted)
                records.append(msgspec.Raw(described))
        reply = msgspec.json.encode({"version": active.name, "records": records})
        return Response(reply, media_type="application/json")

    @router.get("/schema")
    async def schema() -> dict[str, Any]:
        """The active version's fields, and a request that works."""
        bundle = watcher.require_served().active.scorer.bundle
        described = {
            "version": bundle.version,
            "synthetic": bundle.manifest.synthetic,
            "fields": [
                _describe_field(bundle.schema, each) for each in bundle.schema.request_fields
            ],
            "example": bundle.schema.example_request(),
        }
        if outcomes := bundle.schema.outcomes:
            described["outcomes"] = outcomes
        feed = await asyncio.to_thread(memory.feed_status)
        return described | ({"feed": feed} if feed else {})

    return router
