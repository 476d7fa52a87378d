"""Receiving a file as a request's raw body."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

from fastapi import Request
from starlette.requests import ClientDisconnect

from model_store.common.errors import Malformed, TooLarge, UserError
from model_store.common.files import replacing
from model_store.registry.paths import created
from service.settings import MEGABYTE, Settings

_FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
RAW_BODY = {"requestBody": {"content": _FILE}}


async def receive_file(request: Request, path: Path, settings: Settings) -> int:
    """Returns its size."""
    limit = int(settings.max_upload_mb * MEGABYTE)
    too_large = TooLarge(f"The upload is larger than the limit of {limit} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise Malformed("Send the file itself as the body, as `curl --data-binary @log.csv` does.")
    size = 0
    created(path.parent)
    with ExitStack() as stack:
        file = stack.enter_context(replacing(path, mode=0o600))
        try:
            async for chunk in request.stream():
                if (size := size + len(chunk)) > limit:
                    raise too_large
                await asyncio.to_thread(file.write, chunk)
        except ClientDisconnect:
            raise Malformed("The upload was cut short.") from None
        if not size:
            raise UserError("The upload is empty.")
        await asyncio.to_thread(stack.close)
    return size
