"""The health checks and GET /metrics."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from model_store.common.errors import NotReady
from model_store.registry.state import Serving
from model_store.registry.store import Store
from model_store.scoring.runtime import Device
from service.api.gateway import has_key
from service.scoring.memory_watcher import MemoryWatcher
from service.scoring.version_watcher import VersionWatcher
from service.settings import Settings
from service.telemetry.impression_log import ImpressionLog
from service.telemetry.prometheus import MetricsPage, without_clients_text
from service.telemetry.replica_tally import ReplicaTally
from service.telemetry.vitals import Vitals


def routes(
    store: Store,
    watcher: VersionWatcher,
    memory_watcher: MemoryWatcher,
    tally: ReplicaTally,
    log: ImpressionLog | None,
    vitals: Vitals,
    settings: Settings,
    device: Device,
) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz")
    async def healthz() -> dict[str, Any]:
        """503 only for what a restart may mend, since scoring goes on through the rest."""
        if broken := vitals.broken:
            raise NotReady(f"These have stopped in the worker: {', '.join(broken)}.")
        problems = vitals.problems
        return {"status": "degraded", "problems": problems} if problems else {"status": "ok"}

    @router.get("/readyz")
    async def readyz() -> dict[str, str]:
        active = watcher.require_served().active
        return {
            "status": "ready",
            "version": active.name,
            "device": device,
            "precision": active.scorer.precision,
        }

    @router.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        totals = await tally.totals()
        if not has_key(dict(request.headers.raw), settings.api_key, settings.admin_token):
            totals = without_clients_text(totals)
        served = watcher.served
        page = MetricsPage(
            totals,
            store,
            serving=served.serving if served else Serving(),
            active=served.active.scorer if served else None,
            log=log,
            memory=memory_watcher.memory,
            feed=await asyncio.to_thread(memory_watcher.feed_status),
        )
        return Response(await asyncio.to_thread(page.render), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
