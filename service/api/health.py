"""The health checks and GET /metrics."""

import asyncio

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from model_store.registry.state import Serving
from model_store.registry.store import Store
from model_store.scoring.runtime import Device
from service.scoring.version_watcher import VersionWatcher
from service.telemetry.impression_log import ImpressionLog
from service.telemetry.prometheus import MetricsPage
from service.telemetry.replica_tally import ReplicaTally


def routes(
    store: Store,
    watcher: VersionWatcher,
    tally: ReplicaTally,
    log: ImpressionLog | None,
    device: Device,
) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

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
    async def metrics() -> Response:
        totals = await tally.totals()
        served = watcher.served
        page = MetricsPage(
            totals,
            store,
            serving=served.serving if served else Serving(),
            active=served.active.scorer if served else None,
            logging_stopped=bool(log and log.problem),
        )
        return Response(await asyncio.to_thread(page.render), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
