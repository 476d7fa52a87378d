"""POST /feedback: which records were shown and clicked."""

from fastapi import APIRouter, Depends
from fastapi.security import HTTPBearer
from pydantic import Field

from model_store.common.data_models import Strict
from model_store.common.errors import Conflict
from service.telemetry.feedback_writer import Event, FeedbackWriter


class Events(Strict):
    events: list[Event]


class Receipt(Strict):
    accepted: int
    late: int = Field(
        description="Events that came after their attribution window, and are dropped"
    )


def routes(writer: FeedbackWriter | None) -> APIRouter:
    router = APIRouter(
        dependencies=[Depends(HTTPBearer(scheme_name="feedback key", auto_error=False))]
    )

    @router.post("/feedback")
    async def feedback(sent: Event | Events) -> Receipt:
        """Which of a request's records were shown and clicked. Repeating an event is harmless."""
        if not writer:
            raise Conflict("Impression logging is off; start the service with --log-impressions.")
        events = sent.events if isinstance(sent, Events) else [sent]
        accepted = await writer.take(events)
        return Receipt(accepted=accepted, late=len(events) - accepted)

    return router
