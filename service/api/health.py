"""The health checks and GET /metrics."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from model_store.common.errors import NotReady
from model_store.registry.state import Serving
from model_store.registry.store import Store
from model_store.scoring.runtime import Device
from service.api.gateway import has_key
from service.scoring.memory_watcher import EndpointMemory
from service.scoring.version_watcher import VersionWatcher
from service.settings import Settings
from service.telemetry.impression_log import ImpressionLog
from service.telemetry.prometheus import MetricsPage, render, without_clients_text
from service.telemetry.replica_tally import ReplicaTally
from service.telemetry.vitals import Vitals


class Watched(Protocol):
    """What is needed of an `Endpoint`."""

    store: Store
    watcher: VersionWatcher
    memory: EndpointMemory
    replica_tally: ReplicaTally
    log: ImpressionLog | None
    vitals: Vitals


def _problems_of(named: Watched) -> list[str]:
    problems = [*named.vitals.problems, *(f"{task} has stopped." for task in named.vitals.broken)]
    if named.watcher.problem:
        problems.append("Its active version cannot be served; its /admin routes say why.")
    return [f"Endpoint {named.store.endpoint}: {problem}" for problem in problems]


def _page(endpoint: Watched, is_trusted: bool) -> MetricsPage:
    totals, served = endpoint.replica_tally.totals(), endpoint.watcher.served
    return MetricsPage(
        totals if is_trusted else without_clients_text(totals),
        endpoint.store,
        serving=served.serving if served else Serving(),
        active=served.active.scorer if served else None,
        log=endpoint.log,
        memory=endpoint.memory.memory,
        feed=endpoint.memory.feed_status(),
    )


def serving_watcher(endpoints: Sequence[Watched]) -> VersionWatcher:
    """That of the first endpoint that serves, so that no broken one takes the worker out."""
    watchers = [each.watcher for each in endpoints]
    for watcher in watchers:
        watcher.notice_pause()
        if watcher.is_catching_up:
            watcher.require_served()
    return next((watcher for watcher in watchers if watcher.served), watchers[0])


def readiness(
    own: VersionWatcher, of_service: Callable[[], VersionWatcher], device: Device
) -> APIRouter:
    router = APIRouter()

    @router.get("/readyz")
    async def readyz(request: Request) -> dict[str, str]:
        watcher = own if request.scope["endpoint_name"] else of_service()
        active = watcher.require_served().active
        return {
            "status": "ready",
            "version": active.name,
            "device": device,
            "precision": active.scorer.precision,
        }

    return router


def routes(endpoints: Callable[[], Sequence[Watched]], settings: Settings) -> APIRouter:
    """`endpoints` gives the default one first."""
    router = APIRouter()

    @router.get("/healthz")
    async def healthz() -> dict[str, Any]:
        """503 only for what a restart may mend, since scoring goes on through the rest."""
        default, *named = endpoints()
        if broken := default.vitals.broken:
            raise NotReady(f"These have stopped in the worker: {', '.join(broken)}.")
        problems = default.vitals.problems + [each for one in named for each in _problems_of(one)]
        return {"status": "degraded", "problems": problems} if problems else {"status": "ok"}

    @router.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        is_trusted = has_key(dict(request.headers.raw), settings.api_key, settings.admin_token)
        every = endpoints()
        await every[0].replica_tally.wait_for_others()
        page = await asyncio.to_thread(render, (_page(each, is_trusted) for each in every))
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
