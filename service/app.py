"""The HTTP application."""

import asyncio
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from model_store.common.errors import UserError
from service.api import events, explain, feedback, health, open_inference, predict
from service.api.admin import endpoints, jobs, memory, monitoring, schedule, versions
from service.api.gateway import Gateway
from service.api.replies import Error, error_response
from service.api.routing import Routes
from service.endpoint import Endpoint
from service.scoring.version_watcher import VersionWatcher
from service.worker import Worker

_DESCRIPTION = (
    "These are the default endpoint's routes. A named one has them under `/endpoints/{name}/` and "
    "`/admin/endpoints/{name}/`, and as `/v2/models/{name}`."
)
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


def _new_api(**options: Any) -> _Api:
    api = _Api(
        title="ctrserve",
        version=version("ctrserve"),
        redoc_url=None,
        responses={
            "4XX": {"model": Error},
            503: {"model": Error, "description": "Not ready, or overloaded"},
        },
        **options,
    )
    for kind in (UserError, RequestValidationError, HTTPException, OSError):
        api.add_exception_handler(kind, error_response)
    # Without Starlette's outermost layer, an unexpected error reaches the gateway unanswered.
    api.middleware_stack = api.build_middleware_stack().app  # type: ignore[attr-defined]
    return api


def _add_admin(api: FastAPI, *routers: APIRouter) -> None:
    token = _documented_key("admin token")
    for router in routers:
        api.include_router(router, prefix="/admin", tags=["admin"], dependencies=token)


def _add_own_routes(api: FastAPI, endpoint: Endpoint, worker: Worker) -> None:
    settings, store = worker.settings, endpoint.store
    engine, watcher = endpoint.engine, endpoint.watcher
    key = _documented_key("API key") if settings.api_key else []
    for router in (
        predict.routes(engine),
        explain.routes(engine, watcher, endpoint.memory, settings),
        feedback.routes(endpoint.feedback, watcher),
        events.routes(endpoint.memory, endpoint.tally),
    ):
        api.include_router(router, tags=["scoring"], dependencies=key)
    api.include_router(open_inference.model_routes(engine, watcher), dependencies=key)
    _add_admin(
        api,
        versions.routes(store, settings.swap_timeout_seconds),
        jobs.routes(store, settings),
        monitoring.routes(store, watcher, endpoint.log),
        memory.routes(store, endpoint.memory, worker.chores, settings),
        schedule.routes(store, settings.log_impressions),
    )


def _default_api(worker: Worker) -> FastAPI:
    """It also has the routes of the whole service."""
    api = _new_api(description=_DESCRIPTION, lifespan=lambda _: worker.running())
    if not worker.settings.api_key:
        api.example_source = worker.default.watcher
    _add_own_routes(api, worker.default, worker)

    def any_watcher() -> VersionWatcher:
        return health.serving_watcher(worker.endpoints())

    api.include_router(open_inference.server_routes(any_watcher))
    api.include_router(health.routes(worker.endpoints, worker.settings), tags=["operations"])
    ready = health.readiness(worker.default.watcher, any_watcher, worker.device)
    api.include_router(ready, tags=["operations"])
    _add_admin(api, endpoints.routes(worker.default.store))

    @api.get("/console", include_in_schema=False)
    async def console() -> FileResponse:
        headers = {"Content-Security-Policy": _CONSOLE_POLICY}
        return FileResponse(_CONSOLE / "index.html", headers=headers)

    api.mount("/console", StaticFiles(directory=_CONSOLE))
    return api


class _NamedApi:
    """Built at its first use, and aside, since that takes longer than any request may wait."""

    def __init__(self, endpoint: Endpoint, worker: Worker) -> None:
        self._endpoint = endpoint
        self._worker = worker
        self._api: asyncio.Future[FastAPI] | None = None

    def _build(self) -> FastAPI:
        # A redirect would lose the endpoint's name, and so lead to the default one.
        api = _new_api(openapi_url=None, redirect_slashes=False)
        _add_own_routes(api, self._endpoint, self._worker)
        watcher = self._endpoint.watcher
        api.include_router(health.readiness(watcher, lambda: watcher, self._worker.device))
        return api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._endpoint.watcher.stir()
        self._api = self._api or asyncio.ensure_future(asyncio.to_thread(self._build))
        api = await asyncio.shield(self._api)
        await api(scope, receive, send)


def create_app(worker: Worker) -> ASGIApp:
    def routes_for(endpoint: Endpoint, api: ASGIApp) -> Routes:
        return Routes(partial(predict.predict, endpoint.engine), api, endpoint.tally)

    known = {worker.default: routes_for(worker.default, _default_api(worker))}

    def routes_of(name: str | None) -> Routes:
        endpoint = worker.endpoint(name)
        if endpoint not in known:
            for deleted in known.keys() - worker.endpoints():
                del known[deleted]
            known[endpoint] = routes_for(endpoint, _NamedApi(endpoint, worker))
        return known[endpoint]

    return Gateway(routes_of, worker.settings)
