"""POST /predict: a JSON or Arrow body in, and the same out."""

from importlib import import_module
from typing import Any
from urllib.parse import parse_qs

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from model_store.common.data_models import Strict
from model_store.common.errors import UserError
from model_store.features.requests.json import JsonPayload
from model_store.features.requests.layouts import TopK
from model_store.features.requests.payload import Payload
from service.api.gateway import has_key
from service.api.replies import JSON, Headers, Reply
from service.scoring.engine import NOTHING_ASKED, Asked, Engine
from service.side_threads import aside

ARROW = b"application/vnd.apache.arrow"
_encode = msgspec.json.Encoder().encode
# Room for the longest `rank_by` with every character escaped
_QUERY_BYTES = 16 << 10
_imported: dict[str, Any] = {}


class PredictRequest(Strict):
    """For the documentation: the schema's own decoder reads these bodies."""

    records: list[dict[str, Any]] = Field([], description="Each with the fields that /schema lists")
    columns: dict[str, list[Any]] | None = Field(None, description="In place of the records")
    context: dict[str, Any] | None = Field(None, description="Fields shared by every record")
    top_k: int | None = Field(None, ge=1, description="Also return this many best positions")
    rank_by: str | None = Field(None, description="A sum of products, such as `bid * click`")


class Prediction(BaseModel):
    probabilities: list[float]
    version: str
    request_id: str
    outcomes: dict[str, list[float]] | None = Field(None, description="Each further outcome's")
    values: list[float] | None = Field(None, description="By `rank_by`")
    positions: list[int] | None = None
    counters: str | None = Field(None, description="Why some records had none, if any had none")


OPENAPI_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": PredictRequest.model_json_schema()}},
    }
}


def _asked(query: bytes) -> Asked:
    found = parse_qs(query[:_QUERY_BYTES].decode(errors="replace"))
    try:
        top_k = msgspec.convert(found.get("top_k", [None])[0], TopK, strict=False)
    except msgspec.ValidationError:
        raise UserError("top_k must be a whole number of at least 1.") from None
    return Asked(top_k, found["rank_by"][0] if "rank_by" in found else None)


async def _arrow_module() -> Any:
    """Only a service that gets Arrow pays for the import, which takes long enough to go aside."""
    name = "model_store.features.requests.arrow"
    if name not in _imported:
        _imported[name] = await aside(import_module, name)
    return _imported[name]


async def payload_of(headers: Headers, body: bytes) -> Payload:
    if headers.get(b"content-type", b"").startswith(ARROW):
        payload: Payload = (await _arrow_module()).ArrowPayload(body)
        return payload
    return JsonPayload(body)


async def predict(engine: Engine, query: bytes, headers: Headers, body: bytes) -> Reply:
    arrow_in = headers.get(b"content-type", b"").startswith(ARROW)
    accepted = headers.get(b"accept", b"")
    arrow_out = ARROW in accepted or (arrow_in and JSON not in accepted)
    payload = await payload_of(headers, body) if arrow_in else JsonPayload(body)
    settings = engine.settings
    scored, ranking = await engine.score(
        payload,
        _asked(query) if query else NOTHING_ASKED,
        lambda: has_key(headers, settings.api_key, settings.admin_token),
    )
    values, positions = ranking or (None, None)
    names = {"version": scored.version, "request_id": scored.request_id}
    if scored.recalled and (cause := scored.lacking_counters):
        names["counters"] = cause
    if arrow_out:
        columns = scored.columns if values is None else scored.columns | {"value": values}
        return (
            ARROW + b".stream",
            (await _arrow_module()).encode_reply(columns, positions, names),
            [],
        )
    reply: dict[str, Any] = {"probabilities": scored.probabilities.tolist(), **names}
    if scored.schema.outcomes:
        reply["outcomes"] = {name: each.tolist() for name, each in scored.by_outcome.items()}
    if values is not None:
        reply["values"] = values.tolist()
    if positions is not None:
        reply["positions"] = positions.tolist()
    return JSON, _encode(reply), []


def routes(engine: Engine) -> APIRouter:
    router = APIRouter()

    # The gateway calls `predict` itself, for speed. This route puts it in the documentation.
    @router.post("/predict", response_model=Prediction, openapi_extra=OPENAPI_BODY)
    async def predict_route(request: Request) -> Response:
        """Click probabilities, in the records' order. Also takes and returns Arrow IPC."""
        headers = dict(request.headers.raw)
        query = request.scope["query_string"]
        kind, reply, _ = await predict(engine, query, headers, await request.body())
        return Response(reply, media_type=kind.decode())

    return router
