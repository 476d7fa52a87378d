"""The HTTP application."""

import asyncio
import errno
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from model_store.common.errors import UserError, describe_findings
from model_store.features.schema import Strict
from service.api import open_inference as inference_protocol
from service.api.admin import jobs as admin_jobs
from service.api.admin import monitoring as admin_loop
from service.api.admin import versions as admin
from service.api.explain import explain
from service.api.feedback import Event, Events, FeedbackWriter, Receipt
from service.api.gateway import Front, error_reply
from service.api.predict import predict
from service.scoring.engine import SNAPSHOT_SECONDS, Engine
from service.telemetry.prometheus import render_metrics

_CONSOLE = Path(__file__).parent / "console"
_CONSOLE_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "frame-ancestors 'none'"
)


class PredictRequest(Strict):
    """For the documentation: the schema's own decoder reads these bodies."""

    records: list[dict[str, Any]] = Field(description="Each with the fields that /schema lists")
    context: dict[str, Any] | None = Field(None, description="Fields shared by every record")
    top_k: int | None = Field(None, ge=1, description="Also return this many best positions")


class Prediction(BaseModel):
    probabilities: list[float]
    version: str
    request_id: str
    positions: list[int] | None = None


class Error(BaseModel):
    error: str
    code: str


def _as_response(_: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, UserError):
        found = error.status, error.code, str(error)
    elif isinstance(error, RequestValidationError):
        found = UserError.status, UserError.code, f"{describe_findings(error.errors())}."
    elif isinstance(error, HTTPException):
        found = error.status_code, error.detail.lower().replace(" ", "_"), f"{error.detail}."
        headers = dict(error.headers or {})
    else:
        assert isinstance(error, OSError)
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        found = 507 if full else 503, "store_unavailable", f"The store failed: {error.strerror}."
    status, (kind, body, extra) = error_reply(*found)
    headers |= {name.decode(): value.decode() for name, value in extra}
    return Response(body, status, headers, kind.decode())


def _scoring_routes(engine: Engine) -> APIRouter:
    router, writer = APIRouter(tags=["scoring"]), FeedbackWriter(engine)
    body = {
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": PredictRequest.model_json_schema()}},
        }
    }

    @router.post("/predict", response_model=Prediction, openapi_extra=body)
    async def predict_route(request: Request) -> Response:
        """Click probabilities, in the records' order. Also takes and returns Arrow IPC."""
        kind, reply, _ = await predict(
            engine, request.scope, dict(request.headers.raw), await request.body()
        )
        return Response(reply, media_type=kind.decode())

    @router.post("/explain", openapi_extra=body)
    async def explain_route(request: Request) -> dict[str, Any]:
        """How each value was read, and how far it moves the score against leaving it unknown."""
        engine.admit()
        return await explain(engine.follower.ready_routes().active, await request.body())

    @router.get("/schema")
    async def schema() -> dict[str, Any]:
        """The active version's fields, and a request that works."""
        model = engine.follower.ready_routes().active
        shown = {"name", "type", "optional", "delimiter", "length", "format"}
        return {
            "version": model.version,
            "synthetic": model.scorer.bundle.manifest.synthetic,
            "fields": [
                f.model_dump(include=shown, exclude_none=True) for f in model.schema.request_fields
            ],
            "example": model.schema.example_request(),
        }

    @router.post(
        "/feedback",
        dependencies=[Depends(HTTPBearer(scheme_name="feedback key", auto_error=False))],
    )
    async def feedback(sent: Event | Events) -> Receipt:
        """Which of a request's records were shown and clicked. Repeating an event is harmless."""
        return await writer.take(sent.events if isinstance(sent, Events) else [sent])

    return router


def _operating_routes(engine: Engine) -> APIRouter:
    router = APIRouter(tags=["operations"])

    @router.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/readyz")
    async def readyz() -> dict[str, str]:
        model = engine.follower.ready_routes().active
        return {
            "status": "ready",
            "version": model.version,
            "device": engine.device,
            "precision": model.scorer.precision,
        }

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        if engine.snapshots:  # By then every worker has shared what it had counted at the call.
            await asyncio.sleep(1.5 * SNAPSHOT_SECONDS)
        return Response(
            await asyncio.to_thread(render_metrics, engine), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    @router.get("/console", include_in_schema=False)
    async def console() -> FileResponse:
        return FileResponse(
            _CONSOLE / "index.html", headers={"Content-Security-Policy": _CONSOLE_POLICY}
        )

    return router


class _Api(FastAPI):
    engine: Engine

    def openapi(self) -> dict[str, Any]:
        """With an example that fits whichever version is active, unless a key guards the fields."""
        document = super().openapi()
        if (routes := self.engine.follower.routes) and not self.engine.settings.api_key:
            for path in ("/predict", "/explain"):
                content = document["paths"][path]["post"]["requestBody"]["content"]
                content["application/json"]["example"] = routes.active.schema.example_request()
        return document


def create_app(engine: Engine) -> ASGIApp:
    api = _Api(
        title="ctrserve",
        version=version("ctrserve"),
        lifespan=lambda _: engine.running(),
        redoc_url=None,
        responses={
            "4XX": {"model": Error},
            503: {"model": Error, "description": "Not ready, or overloaded"},
        },
    )
    api.engine = engine
    for kind in (UserError, RequestValidationError, HTTPException, OSError):
        api.add_exception_handler(kind, _as_response)
    key = (
        [Depends(HTTPBearer(scheme_name="API key", auto_error=False))]
        if engine.settings.api_key
        else []
    )
    api.include_router(_scoring_routes(engine), dependencies=key)
    api.include_router(inference_protocol.routes(engine), dependencies=key)
    api.include_router(_operating_routes(engine))
    token = [Depends(HTTPBearer(scheme_name="admin token", auto_error=False))]
    for module in (admin, admin_jobs, admin_loop):
        api.include_router(
            module.routes(engine), prefix="/admin", tags=["admin"], dependencies=token
        )
    api.mount("/console", StaticFiles(directory=_CONSOLE))
    # Without Starlette's outermost layer, an unexpected error reaches `Front` unanswered.
    api.middleware_stack = api.build_middleware_stack().app  # type: ignore[attr-defined]
    return Front(api, partial(predict, engine), engine.settings, engine.tally)
