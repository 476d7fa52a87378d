"""The /admin routes for scheduled retraining."""

from fastapi import APIRouter
from pydantic import ValidationError

from model_store.common.errors import Conflict, UserError, describe_invalid
from model_store.common.files import write_model
from model_store.registry.jobs import RetrainRequest
from model_store.registry.schedule import Schedule, read_schedule
from model_store.registry.store import Store
from service.api.admin.actor import Actor


def routes(store: Store, logs_impressions: bool) -> APIRouter:
    router = APIRouter()

    @router.get("/schedule")
    def show_schedule() -> Schedule | None:
        return read_schedule(store.paths)

    @router.put("/schedule")
    def set_schedule(schedule: Schedule, actor: Actor) -> Schedule:
        """Retrain on the joined feedback at intervals, through the gate."""
        if not logs_impressions:
            raise Conflict("A schedule needs impression logging; start with --log-impressions.")
        try:
            RetrainRequest.model_validate(schedule.request)
        except ValidationError as error:
            raise UserError(f"Bad settings: {describe_invalid(error)}.") from None
        write_model(store.paths.schedule, schedule)
        store.audit("schedule", actor=actor, schedule=schedule.model_dump())
        return schedule

    @router.delete("/schedule")
    def end_schedule(actor: Actor) -> None:
        store.paths.schedule.unlink(missing_ok=True)
        store.audit("schedule", actor=actor, schedule=None)

    return router
