"""POST /feedback: which records were shown and clicked."""

from collections import Counter
from typing import Any

from fastapi import APIRouter, Depends, Request
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

from model_store.common.data_models import Strict
from model_store.common.errors import Conflict, UserError
from service.api.feedback_events import read_events
from service.scoring.version_watcher import VersionWatcher
from service.side_threads import aside
from service.telemetry.feedback_writer import FeedbackWriter

_QUICK_BYTES = 8 << 10


class SentEvent(Strict):
    """For the documentation: `read_events` reads these bodies."""

    request_id: str
    shown: list[int] = Field([], description="Positions in the request's records, from 0")
    clicked: list[int] = Field([], description="A clicked record counts as shown")
    fields: dict[str, list[Any]] = Field({}, description="Values in the order of `shown`")
    outcomes: dict[str, list[int]] = Field({}, description="Positions, as for `clicked`")


class Receipt(BaseModel):
    accepted: int = Field(0, description="Events that will be joined")
    late: int = Field(0, description="Their attribution window had closed")
    not_logged: int = Field(0, description="Their request was not sampled, or logging was off")
    lost: int = Field(0, description="Their request's worker died before it reached the disk")


_EVENT = SentEvent.model_json_schema()
_EVENTS = {"type": "object", "properties": {"events": {"type": "array", "items": _EVENT}}}
_BODY = {
    "required": True,
    "content": {"application/json": {"schema": {"anyOf": [_EVENT, _EVENTS]}}},
}


def routes(writer: FeedbackWriter | None, watcher: VersionWatcher) -> APIRouter:
    router = APIRouter(
        dependencies=[Depends(HTTPBearer(scheme_name="feedback key", auto_error=False))]
    )

    @router.post(
        "/feedback", openapi_extra={"requestBody": _BODY}, response_model_exclude_unset=True
    )
    async def feedback(request: Request) -> Receipt:
        """Which of a request's records were shown and clicked. Repeating an event is harmless."""
        if not writer:
            raise Conflict("Impression logging is off; start the service with --log-impressions.")
        body = await request.body()
        arguments = body, watcher.served, writer.endpoint
        if len(body) <= _QUICK_BYTES:
            events = read_events(*arguments)
        else:
            events = await aside(read_events, *arguments)
        results = await writer.take(events)
        if "never_issued" in results:
            at = results.index("never_issued")
            raise UserError(f"Event {at} has a request_id that /predict did not give.")
        return Receipt.model_validate({"accepted": 0, "late": 0} | Counter(results))

    return router
