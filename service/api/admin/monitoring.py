"""The /admin routes for traffic, live accuracy, drift and the joined log."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from model_store.common.names import fold_name
from model_store.feedback.accuracy import read_accuracy
from model_store.feedback.backlog import join_lag
from model_store.feedback.settings import read_window
from model_store.registry.heartbeats import live_workers, logged_share
from model_store.registry.store import Store
from service.scoring.version_watcher import VersionWatcher
from service.telemetry.drift import Drift, measure_drift
from service.telemetry.impression_log import ImpressionLog
from service.telemetry.tally import SECONDS


def routes(store: Store, watcher: VersionWatcher, log: ImpressionLog | None) -> APIRouter:
    router = APIRouter()

    @router.get("/live")
    def live_accuracy() -> dict[str, Any]:
        """Each version's accuracy on recent impressions whose window has closed."""
        workers = live_workers(store)
        problems = [worker.statistics.logging_problem for worker in workers]
        live = read_accuracy(store.paths)
        return dict(live) | {
            "versions": [dict(each) | each.estimates for each in live.versions],
            "outcomes": {
                name: [dict(each) | each.estimates for each in found]
                for name, found in live.outcomes.items()
            },
            "logging": bool(log),
            "logging_problem": next(filter(None, [log and log.problem, *problems]), None),
            "logged_share": logged_share(workers),
            "attribution_seconds": read_window(store.paths),
            "join_lag_seconds": join_lag(store.paths),
            "damaged_files": [path.name for path in store.paths.damaged_files()[-100:]],
        }

    @router.get("/traffic")
    def traffic() -> dict[str, Any]:
        """Each live worker's scoring totals, on every replica."""
        workers = [
            {"worker": w.worker, "time": w.time, **w.statistics.traffic.model_dump()}
            for w in live_workers(store)
        ]
        return {"latency_bounds": SECONDS, "workers": workers}

    @router.get("/drift")
    def drift() -> Drift:
        return measure_drift(watcher.require_served().active.scorer, live_workers(store))

    @router.get("/feedback/export", response_class=StreamingResponse)
    def export(
        since: Annotated[float, Query(ge=0, le=1e11, description="Epoch seconds")] = 0,
    ) -> StreamingResponse:
        """The joined log as JSON Lines that `ctrserve train` reads. It holds no scores."""
        from model_store.feedback.training_lines import training_lines

        served = watcher.served
        fields = served.active.schema.fields if served else []
        outcomes = served.active.schema.outcomes if served else []
        names = {fold_name(field.name) for field in fields}
        lines = training_lines(store.paths, since, names, fields=fields, outcomes=outcomes)
        return StreamingResponse(lines, media_type="application/x-ndjson")

    return router
