"""GET /schema and POST /explain: what a version reads, and what it makes of each value."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
from fastapi import APIRouter, Request

from model_store.common.compiled import Doubles
from model_store.features.cells.values import KNOWN, MISSING, UNSEEN
from model_store.features.encoder import Encoded
from model_store.features.parts import Part, encode_or_raise
from model_store.scoring.scorer import Scorer, to_logits
from service.api.predict import OPENAPI_BODY
from service.scoring.engine import Engine
from service.scoring.version_watcher import VersionWatcher

MAX_RECORDS = 100
_STATES = {KNOWN: "known", MISSING: "missing", UNSEEN: "unseen"}
_SHOWN_IN_SCHEMA = {"name", "type", "optional", "delimiter", "length", "format"}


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


async def _explain_part(scorer: Scorer, part: Part) -> AsyncIterator[dict[str, Any]]:
    schema = scorer.bundle.schema
    encoded = encode_or_raise([part]).encoded
    cells = part.cut([part]).cells
    places = dict(zip((field.name for field in schema.fields), schema.places, strict=True))
    numbers = [field.read(cells.column(at)).numbers[:, 0] for at, field in enumerate(schema.fields)]
    for record in range(part.size):
        scores = _without_each_field(scorer, encoded, record)
        effects = to_logits(scores[:1]) - to_logits(scores[1:])
        fields = []
        for field in schema.request_fields:
            column, first_slot, missing_row, _ = places[field.name]
            status = encoded.status[record, column]
            entry = {
                "name": field.name,
                "type": field.type,
                "value": cells.text(record, column) or None,
                "read_as": _STATES[status],
                "logit_effect": float(effects[column]),
                "probability_if_unknown": float(scores[column + 1]),
            }
            if status != MISSING:
                slots = slice(first_slot, first_slot + field.slots)
                rows = encoded.ids[record, slots] - missing_row
                entry |= field.explain(
                    numbers[column][record], rows, encoded.slot_weights[record, slots]
                )
            fields.append(entry)
        unused = [key for key in dict.fromkeys(part.keys_sent(record)) if key in part.layout.unused]
        yield {"probability": float(scores[0]), "fields": fields, "unused_keys": unused}
        await asyncio.sleep(0)


def routes(engine: Engine, watcher: VersionWatcher) -> APIRouter:
    router = APIRouter()

    @router.post("/explain", openapi_extra=OPENAPI_BODY)
    async def explain_route(request: Request) -> dict[str, Any]:
        """How each value was read, and how far it moves the score against leaving it unknown."""
        active = engine.admit().active
        parts = active.decoder.decode(await request.body(), MAX_RECORDS).parts
        records = [record for part in parts async for record in _explain_part(active.scorer, part)]
        return {"version": active.name, "records": records}

    @router.get("/schema")
    async def schema() -> dict[str, Any]:
        """The active version's fields, and a request that works."""
        bundle = watcher.require_served().active.scorer.bundle
        return {
            "version": bundle.version,
            "synthetic": bundle.manifest.synthetic,
            "fields": [
                field.model_dump(include=_SHOWN_IN_SCHEMA, exclude_none=True)
                for field in bundle.schema.request_fields
            ],
            "example": bundle.schema.example_request(),
        }

    return router
