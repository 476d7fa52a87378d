"""POST /explain: how each value was read, and how far it moves the score."""

import asyncio
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from model_store.common.compiled import Doubles
from model_store.features.cells.values import KNOWN, MISSING, UNSEEN
from model_store.features.encoder import Encoded, ValueReader
from model_store.features.requests import Part
from model_store.features.schema import Field
from model_store.scoring.scorer import to_logits
from service.scoring.loaded_version import Model

MAX_RECORDS = 100
_STATES = {KNOWN: "known", MISSING: "missing", UNSEEN: "unseen"}


def _reading(
    field: Field, number: float, ids: np.ndarray, weights: np.ndarray, first_row: int
) -> dict[str, Any]:
    """What a present value became."""
    if field.type == "number":
        edges = [None, *field.knots, None]
        place = int(np.searchsorted(field.knots, number, side="right"))
        return {"bin": edges[place : place + 2]}
    if field.type == "time":
        time = datetime.fromtimestamp(0, UTC) + timedelta(weeks=1, seconds=number % (7 * 86400))
        return {"hour": time.hour, "weekday": time.strftime("%A")}
    if field.type == "list":
        used = ids[weights != 0]
        return {"items": len(used), "unseen_items": int((used == first_row + 1).sum())}
    return {"bucket": int(ids[0]) - first_row - 1} if field.buckets else {}


def _without_each_field(model: Model, encoded: Encoded, record: int) -> Doubles:
    """The record's score as it is, then with each field in turn missing."""
    schema, slots = model.schema, model.schema.first_slots
    copies = Encoded._make(
        np.repeat(array[record : record + 1], len(schema.fields) + 1, 0) for array in encoded
    )
    for at, first_row in enumerate(schema.first_rows[:-1]):
        copies.ids[at + 1, slots[at] : slots[at + 1]] = first_row
        copies.weights[at + 1, slots[at] : slots[at + 1]] = 0
        copies.weights[at + 1, slots[at]] = 1
    return model.scorer.score(copies)


async def explain(model: Model, body: bytes) -> dict[str, Any]:
    schema, records = model.schema, []
    slots, first_rows = schema.first_slots, schema.first_rows
    for part in model.decoder.decode(body, MAX_RECORDS).parts:
        encoded, errors, unused = Part.encode_together([part])
        for error in errors.values():
            raise error
        cells = part.cells
        numbers = ValueReader(schema.fields).read(cells)[1]
        for record in range(part.size):
            scores = _without_each_field(model, encoded, record)
            effects = to_logits(scores[:1]) - to_logits(scores[1:])
            fields = []
            for at, field in sorted(enumerate(schema.fields), key=lambda each: each[1].column):
                if field.serving_value is not None:
                    continue
                status, own = encoded.status[record, at], (record, slice(slots[at], slots[at + 1]))
                entry = {
                    "name": field.name,
                    "type": field.type,
                    "value": cells.text(record, at) or None,
                    "read_as": _STATES[status],
                    "logit_effect": float(effects[at]),
                    "probability_if_unknown": float(scores[at + 1]),
                }
                if status != MISSING:
                    entry |= _reading(
                        field,
                        numbers[record, at],
                        encoded.ids[own],
                        encoded.weights[own],
                        first_rows[at],
                    )
                fields.append(entry)
            keys = [key for key in dict.fromkeys(part.keys_sent(record)) if key in unused]
            records.append({"probability": float(scores[0]), "fields": fields, "unused_keys": keys})
            await asyncio.sleep(0)
    return {"version": model.version, "records": records}
