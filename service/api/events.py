"""POST /events: rows like the training log's, for the counters."""

from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, Query, Request
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

from model_store.common.errors import Conflict, NotReady
from model_store.entities.counters.events import Events, join_events
from model_store.entities.event_reading import EventReader, reader_for
from model_store.features.requests.payload import Payload
from service.api.predict import OPENAPI_BODY, payload_of
from service.scoring.memory_watcher import EndpointMemory
from service.side_threads import aside
from service.telemetry.shared_writes import SharedWrites
from service.telemetry.tally import Tally

_WAIT_SECONDS = 30


class EventsReceipt(BaseModel):
    accepted: int = Field(0, description="Rows that are on the disk, and will count")
    repeated: int = Field(0, description="Rows that had come before")


def routes(watcher: EndpointMemory, tally: Tally) -> APIRouter:
    router = APIRouter(
        dependencies=[Depends(HTTPBearer(scheme_name="feedback key", auto_error=False))]
    )
    memory = watcher.memory
    reader: EventReader | None = None

    def read(payload: Payload) -> Events | None:
        nonlocal reader
        memory.refresh()  # An item that has just been added must have its attributes.
        if not (counts := memory.counters.current):
            raise Conflict("The store keeps no counters; train a version with --live.")
        reader = reader_for(counts.feed, memory, reader)
        return reader.read(payload)

    def write(pieces: list[Events]) -> list[int]:
        is_new = memory.counters.add(join_events(pieces))
        return [
            int(own.sum())
            for own in np.split(is_new, np.cumsum([e.size for e in pieces[:-1]], dtype=int))
        ]

    writes = SharedWrites(write)

    @router.post("/events", openapi_extra=OPENAPI_BODY)
    async def events_route(
        request: Request,
        wait: Annotated[bool, Query(description="Reply once every worker has them")] = False,
    ) -> EventsReceipt:
        """Impressions with their label and time. Sending one again is harmless."""
        receipt = EventsReceipt()
        if events := await aside(
            read, await payload_of(dict(request.headers.raw), await request.body())
        ):
            (receipt.accepted,) = await writes([events])
            receipt.repeated = events.size - receipt.accepted
        for result, count in receipt:
            tally.counters["events", result] += count
        if wait and (late := await watcher.wait_for_workers(_WAIT_SECONDS)):
            raise NotReady(f"The events are stored, but worker {late} has not read them yet.")
        return receipt

    return router
