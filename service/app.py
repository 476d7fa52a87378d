"""The HTTP application."""

from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from model_store.common.errors import UserError
from service.api import events, explain, feedback, health, open_inference, predict
from service.api.admin import jobs, memory, monitoring, schedule, versions
from service.api.gateway import Gateway
from service.api.replies import Error, error_response
from service.scoring.version_watcher import VersionWatcher
from service.worker import Worker

_CONSOLE = Path(__file__).parent / "console"
_CONSOLE_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "frame-ancestors 'none'"
)


class _Api(FastAPI):
    # None if a key guards the fields' names.
    example_source: VersionWatcher | None = None

    def openapi(self) -> dict[str, Any]:
        """With an example that fits whichever version is active."""
        document = super().openapi()
        if self.example_source and (served := self.example_source.served):
            for path in ("/predict", "/explain"):
                content = document["paths"][path]["post"]["requestBody"]["content"]
                content["application/json"]["example"] = served.active.schema.example_request()
        return document


def _documented_key(name: str) -> list[Any]:
    """Puts a key in the documentation. The gateway is what checks it."""
    return [Depends(HTTPBearer(scheme_name=name, auto_error=False))]


def _add_routes(api: FastAPI, worker: Worker) -> None:
    settings = worker.settings
    store = worker.store
    engine = worker.engine
    watcher = worker.watcher
    key = _documented_key("API key") if settings.api_key else []
    for router in (
        predict.routes(engine),
        explain.routes(engine, watcher, worker.memory_watcher, settings),
        feedback.routes(worker.feedback, watcher),
        events.routes(worker.memory_watcher, worker.tally),
    ):
        api.include_router(router, tags=["scoring"], dependencies=key)
    api.include_router(open_inference.routes(engine, watcher, settings), dependencies=key)
    api.include_router(
        health.routes(
            store,
            watcher,
            worker.memory_watcher,
            worker.replica_tally,
            worker.log,
            worker.vitals,
            settings,
            worker.device,
        ),
        tags=["operations"],
    )
    token = _documented_key("admin token")
    for router in (
        versions.routes(store, settings.swap_timeout_seconds),
        jobs.routes(store, settings),
        monitoring.routes(store, watcher, worker.log),
        memory.routes(store, worker.memory_watcher, worker.chores, settings),
        schedule.routes(store, settings.log_impressions),
    ):
        api.include_router(router, prefix="/admin", tags=["admin"], dependencies=token)

    @api.get("/console", include_in_schema=False)
    async def console() -> FileResponse:
        headers = {"Content-Security-Policy": _CONSOLE_POLICY}
        return FileResponse(_CONSOLE / "index.html", headers=headers)

    api.mount("/console", StaticFiles(directory=_CONSOLE))


def create_app(worker: Worker) -> ASGIApp:
    api = _Api(
        title="ctrserve",
        version=version("ctrserve"),
        lifespan=lambda _: worker.running(),
        redoc_url=None,
        responses={
            "4XX": {"model": Error},
            503: {"model": Error, "description": "Not ready, or overloaded"},
        },
    )
    if not worker.settings.api_key:
        api.example_source = worker.watcher
    for kind in (UserError, RequestValidationError, HTTPException, OSError):
        api.add_exception_handler(kind, error_response)
    _add_routes(api, worker)
    # Without Starlette's outermost layer, an unexpected error reaches the gateway unanswered.
    api.middleware_stack = api.build_middleware_stack().app  # type: ignore[attr-defined]
    return Gateway(api, partial(predict.predict, worker.engine), worker.settings, worker.tally)
