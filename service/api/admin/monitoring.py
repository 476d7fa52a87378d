"""The /admin routes for traffic, live accuracy, drift, the joined log and scheduled retraining."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from model_store.common.errors import Conflict
from model_store.common.files import write_model
from model_store.feedback.log import Schedule
from model_store.recipe import Recipe
from model_store.registry.heartbeats import live_workers
from service.api.admin.versions import Actor
from service.scoring.engine import Engine
from service.telemetry.prometheus import measure_drift
from service.telemetry.tally import SECONDS


def routes(engine: Engine) -> APIRouter:
    router, store, files = APIRouter(), engine.store, engine.loop_files

    @router.get("/live")
    def live_accuracy() -> dict[str, Any]:
        """Each version's accuracy on recent impressions whose window has closed."""
        problems = [worker.statistics.get("logging_problem") for worker in live_workers(store)]
        problem = next(filter(None, [engine.log and engine.log.problem, *problems]), None)
        logging = {"logging": bool(engine.log), "logging_problem": problem}
        return files.accuracy().model_dump(mode="json") | logging

    @router.get("/traffic")
    def traffic() -> dict[str, Any]:
        """Each live worker's scoring totals, on every replica."""
        workers = [
            {"worker": w.worker, "time": w.time, **w.statistics["traffic"]}
            for w in live_workers(store)
        ]
        return {"latency_bounds": SECONDS, "workers": workers}

    @router.get("/drift")
    def drift() -> dict[str, Any]:
        return measure_drift(engine, live_workers(store))

    @router.get("/feedback/export", response_class=StreamingResponse)
    def export(
        since: Annotated[float, Query(ge=0, le=1e11, description="Epoch seconds")] = 0,
    ) -> StreamingResponse:
        """The joined log as JSON Lines that `ctrserve train` reads. It holds no scores."""
        from model_store.feedback.joined import training_lines

        return StreamingResponse(training_lines(files, since), media_type="application/x-ndjson")

    @router.get("/schedule")
    def show_schedule() -> Schedule | None:
        return files.schedule()

    @router.put("/schedule")
    def set_schedule(schedule: Schedule, actor: Actor) -> Schedule:
        """Retrain on the joined feedback at intervals, through the gate."""
        if not engine.log:
            raise Conflict("A schedule needs impression logging; start with --log-impressions.")
        Recipe().updated(schedule.settings)
        write_model(files.schedule_path, schedule)
        store.audit("schedule", actor=actor, schedule=schedule.model_dump())
        return schedule

    @router.delete("/schedule")
    def end_schedule(actor: Actor) -> None:
        files.schedule_path.unlink(missing_ok=True)
        store.audit("schedule", actor=actor, schedule=None)

    return router
