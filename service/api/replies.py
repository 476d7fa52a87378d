"""Replies as plain ASGI messages, and the one shape that every error has."""

import errno

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Send

from model_store.common.errors import UserError, describe_findings

Headers = dict[bytes, bytes]
# A reply's content type, its body and any further headers.
Reply = tuple[bytes, bytes, list[tuple[bytes, bytes]]]
JSON = b"application/json"


class Error(BaseModel):
    error: str
    code: str


def error_reply(status: int, code: str, message: str) -> tuple[int, Reply]:
    extra = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}.get(status, [])
    message = message.encode(errors="replace").decode()
    return status, (JSON, msgspec.json.encode({"error": message, "code": code}), extra)


async def send_reply(send: Send, status: int, reply: Reply) -> None:
    kind, body, extra = reply
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body)), *extra]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def error_response(_: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, UserError):
        found = error.status, error.code, str(error)
    elif isinstance(error, RequestValidationError):
        found = UserError.status, UserError.code, f"{describe_findings(error.errors())}."
    elif isinstance(error, HTTPException):
        found = error.status_code, error.detail.lower().replace(" ", "_"), f"{error.detail}."
        headers = dict(error.headers or {})
    else:
        assert isinstance(error, OSError)
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        found = 507 if full else 503, "store_unavailable", f"The store failed: {error.strerror}."
    status, (kind, body, extra) = error_reply(*found)
    headers |= {name.decode(): value.decode() for name, value in extra}
    return Response(body, status, headers, kind.decode())
