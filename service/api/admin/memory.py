"""The /admin routes for tables, counters and forgetting."""

import asyncio
import codecs
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Query, Request
from pydantic import Field, StrictInt

from model_store.common.data_models import Strict
from model_store.common.errors import UserError
from model_store.entities.tables.edits import read_row
from model_store.features.cells.values import MAX_VALUE_BYTES
from model_store.features.requests.json_text import JsonArray, standard_json
from model_store.features.requests.limits import MAX_KEY_LENGTH, check_count, check_values
from model_store.features.respelling import Record
from model_store.registry.store import Store
from model_store.registry.tables import (
    delete_row,
    describe_counts,
    describe_table,
    remove_table,
    update_rows,
)
from service.api.admin.actor import Actor
from service.api.admin.uploads import RAW_BODY, receive_file
from service.chores import Chores, in_child
from service.scoring.memory_watcher import EndpointMemory
from service.settings import Settings
from service.side_threads import aside

# A change is durable anyway, so a worker that hangs holds its reply up no longer than this.
_WAIT_SECONDS = 2.0
_FORM = 'The body has the form {"records": [{...}, ...]}.'


class Rows(Strict):
    """For the documentation: `_read_records` reads these bodies."""

    records: list[Record] = Field(description="Each with the key, and any of the other columns")


class _Rows(msgspec.Struct, forbid_unknown_fields=True):
    records: msgspec.Raw


class ForgetRequest(Strict):
    field: str = Field(min_length=1, max_length=MAX_KEY_LENGTH)
    value: Annotated[str, Field(max_length=MAX_VALUE_BYTES)] | StrictInt


def _read_records(body: bytes, limit: int) -> list[Record]:
    try:
        raw = msgspec.json.decode(
            standard_json(body.removeprefix(codecs.BOM_UTF8)), type=_Rows
        ).records
        array = JsonArray.scan(raw, limit)
        check_count(array.elements, limit)
        check_values(array.most_values)
        return msgspec.json.decode(raw, type=list[Record])
    except (ValueError, RecursionError) as error:
        raise UserError(f"{str(error)[:200]}. {_FORM}") from None


def routes(store: Store, watcher: EndpointMemory, chores: Chores, settings: Settings) -> APIRouter:
    router = APIRouter()
    memory = watcher.memory
    rows_body = {
        "requestBody": {"content": {"application/json": {"schema": Rows.model_json_schema()}}}
    }

    changing = asyncio.Lock()

    async def one_at_a_time(change: Callable[..., None], *arguments: object) -> None:
        """They would only wait for the table's lock, each on a thread that feedback needs too."""
        async with changing:
            await asyncio.to_thread(change, *arguments)

    @router.get("/tables")
    def list_tables() -> dict[str, Any]:
        memory.refresh()
        return {
            "tables": [describe_table(store, each) for each in memory.tables],
            "damage": memory.damage,
        }

    @router.put("/tables/{key}", openapi_extra=RAW_BODY)
    async def replace_table(
        key: str,
        request: Request,
        actor: Actor,
        time: Annotated[
            str | None, Query(description="The column from whose time a row holds, or none")
        ] = None,
        encoding: str = "utf-8",
        decimal: Literal[".", ","] | None = None,
    ) -> dict[str, Any]:
        """Replace or create a table with the raw body, a file in any format that a log may have."""
        with ExitStack() as stack:
            folder = await asyncio.to_thread(stack.enter_context, store.workspace())
            await receive_file(request, path := folder / "upload", settings)
            described = {"encoding": encoding, "decimal": decimal}
            try:
                done = await in_child(
                    chores.put_table, store, str(path), key, time, described, actor
                )
            except UserError as error:
                message = str(error).replace(str(path), "the upload")
                raise type(error)(re.sub(r"--(encoding|decimal) ", r"?\1=", message)) from None
            finally:
                await asyncio.to_thread(stack.close)
        await watcher.wait_for_workers(_WAIT_SECONDS)
        return done | {"notes": [note.replace(str(path), "the upload") for note in done["notes"]]}

    @router.delete("/tables/{key}")
    def delete_table(key: str, actor: Actor) -> dict[str, bool]:
        """Unless a serving version reads it."""
        remove_table(store, key, actor)
        return {"deleted": True}

    @router.post("/tables/{key}", openapi_extra=rows_body)
    async def update_table(key: str, request: Request) -> dict[str, int]:
        """Add rows, or update them. A column that a record leaves out keeps its value."""
        records = await aside(_read_records, await request.body(), settings.max_records)
        await one_at_a_time(update_rows, store, memory, key, records)
        await watcher.wait_for_workers(_WAIT_SECONDS)
        return {"rows": len(records)}

    @router.get("/tables/{key}/{id:path}")
    def show_row(key: str, id: str) -> Record:
        """Its latest values, as text."""
        memory.refresh()
        return read_row(memory.require_table(key), id)

    @router.delete("/tables/{key}/{id:path}")
    async def remove_row(key: str, id: str) -> dict[str, bool]:
        await one_at_a_time(delete_row, memory, key, id)
        await watcher.wait_for_workers(_WAIT_SECONDS)
        return {"deleted": True}

    @router.get("/counters")
    def show_counters() -> dict[str, Any]:
        """What the store counts, and whether the active version's feed is running."""
        memory.refresh()
        counts = memory.counters.current
        return {"feed": watcher.feed_status()} | (
            describe_counts(counts) if counts else {"counters": []}
        )

    @router.post("/forget")
    async def forget(request: ForgetRequest, actor: Actor) -> dict[str, Any]:
        """Remove a value from tables, counters, Redis and logs, and say what still holds it."""
        return await in_child(chores.forget, store, request.field, str(request.value), actor)

    return router
