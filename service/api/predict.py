"""POST /predict: a JSON or Arrow body in, and the same out."""

from urllib.parse import parse_qs

import msgspec
from starlette.types import Scope

from model_store.common.errors import UserError
from model_store.features.requests import TopK
from service.api.gateway import JSON, Headers, Reply
from service.payloads.json import JsonPayload, Payload
from service.scoring.engine import Engine

ARROW = b"application/vnd.apache.arrow"
_encode = msgspec.json.Encoder().encode


def _top_k(scope: Scope) -> int | None:
    text = parse_qs(scope["query_string"].decode("latin-1")).get("top_k", [""])[0]
    try:
        top_k: int | None = msgspec.convert(text or None, TopK, strict=False)
    except msgspec.ValidationError:
        raise UserError("top_k must be a whole number of at least 1.") from None
    return top_k


async def predict(engine: Engine, scope: Scope, headers: Headers, body: bytes) -> Reply:
    arrow_in, accepted = (
        headers.get(b"content-type", b"").startswith(ARROW),
        headers.get(b"accept", b""),
    )
    arrow_out = ARROW in accepted or (arrow_in and JSON not in accepted)
    if arrow_in or arrow_out:
        from service.payloads import arrow as arrow_payload

    payload: Payload = arrow_payload.ArrowPayload(body) if arrow_in else JsonPayload(body)
    scored, positions = await engine.score(
        payload, _top_k(scope) if scope["query_string"] else None
    )
    if arrow_out:
        names = {"version": scored.version, "request_id": scored.request_id}
        return (
            ARROW + b".stream",
            arrow_payload.encode_reply(scored.probabilities, positions, names),
            [],
        )
    reply = {
        "probabilities": scored.probabilities.tolist(),
        "version": scored.version,
        "request_id": scored.request_id,
    }
    if positions is not None:
        reply["positions"] = positions.tolist()
    return JSON, _encode(reply), []
