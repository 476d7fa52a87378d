"""What every request passes first: its key, the size limits, and one shape for errors."""

import asyncio
import hmac
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from model_store.common.errors import Malformed, Overloaded, TooLarge, Unauthorized, UserError
from model_store.common.failures import log_failure
from service.api.packing import unpack
from service.api.replies import Headers, Reply, error_reply, send_reply
from service.api.routing import Routes, split_path
from service.settings import MEGABYTE, Settings
from service.side_threads import aside
from service.telemetry.tally import Tally

_TABLES_PATH = "/admin/tables/"
_TABLE_ROWS_BYTES = 4 * MEGABYTE
# Pydantic reads these in one step, and finds a fault in every few bytes of the worst.
_ADMIN_BODY_BYTES = 64 << 10
_BODY_SECONDS = 30
_DISCARD_SECONDS = 3
# Large bodies in hand may add up to this many times the largest one allowed.
_LARGE_BODIES = 4
_LARGE_BODY_BYTES = 64 << 10
_OPEN_PATHS = {
    "/healthz",
    "/readyz",
    "/metrics",
    "/docs",
    "/openapi.json",
    "/v2/health/live",
    "/v2/health/ready",
}


def has_key(headers: Headers, *keys: str | None) -> bool:
    scheme, _, sent = headers.get(b"authorization", b"").partition(b" ")
    sent = sent.strip() if scheme.lower() == b"bearer" else b""
    return any(key and hmac.compare_digest(sent, key.encode()) for key in keys)


def _check_key(headers: Headers, name: str, *keys: str | None) -> None:
    if not has_key(headers, *keys):
        raise Unauthorized(f"Send the {name} as `Authorization: Bearer ...`.")


def _is_upload(path: str, method: str) -> bool:
    """Its route streams the body to a file."""
    return path == "/admin/datasets" or (method == "PUT" and path.startswith(_TABLES_PATH))


class _Held:
    """The bytes of one request's body that count against the worker's limit."""

    size = 0
    is_whole = False  # Whether all of it has been read


class Gateway:
    """Plain ASGI around the FastAPI app. Scoring skips the app, for speed."""

    def __init__(self, routes_of: Callable[[str | None], Routes], settings: Settings) -> None:
        """`routes_of` takes an endpoint's name, or None for the default one."""
        self._routes_of = routes_of
        self._default = routes_of(None)
        self._settings = settings
        self._max_body = int(settings.max_body_mb * MEGABYTE)
        self._bytes_in_hand = 0

    def _authorise(self, path: str, headers: Headers) -> None:
        settings = self._settings
        if path.startswith("/admin"):
            _check_key(headers, "admin token", settings.admin_token)
        elif path.startswith(("/feedback", "/events")):
            _check_key(headers, "feedback key", settings.feedback_key)
        elif settings.api_key and path not in _OPEN_PATHS and not path.startswith("/console"):
            _check_key(headers, "API key", settings.api_key, settings.admin_token)

    def _body_limit(self, path: str) -> int:
        if path.startswith(("/predict", "/v2", "/events")):
            return self._max_body
        if path.startswith(_TABLES_PATH):
            return _TABLE_ROWS_BYTES
        return _ADMIN_BODY_BYTES if path.startswith("/admin") else MEGABYTE

    def _hold(self, held: _Held, size: int, limit: int) -> None:
        held.size += size
        self._bytes_in_hand += size
        most_in_hand = _LARGE_BODIES * max(self._max_body, limit)
        if held.size > _LARGE_BODY_BYTES and self._bytes_in_hand > most_in_hand:
            raise Overloaded("Too many large requests are in hand; try again shortly.")

    async def _read_rest(
        self, message: Message, receive: Receive, limit: int, held: _Held
    ) -> bytes:
        chunks = []
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while True:
                    chunks.append(chunk := message.get("body", b""))
                    _check_size(held.size + len(chunk), limit)
                    self._hold(held, len(chunk), limit)
                    if not message.get("more_body"):
                        return b"".join(chunks)
                    message = await receive()
        except TimeoutError:
            raise Malformed(f"The body did not arrive within {_BODY_SECONDS} s.") from None

    async def _read_body(self, path: str, headers: Headers, receive: Receive, held: _Held) -> bytes:
        limit = self._body_limit(path)
        _check_size(int(headers.get(b"content-length", 0)), limit)
        message = await receive()
        body: bytes = message.get("body", b"")
        if message.get("more_body") or len(body) > limit:
            body = await self._read_rest(message, receive, limit, held)
        held.is_whole = True
        if packing := headers.get(b"content-encoding"):
            body = await self._unpack(body, packing, limit, held)
        return body

    async def _unpack(self, body: bytes, packing: bytes, limit: int, held: _Held) -> bytes:
        body = body and await aside(unpack, body, packing, limit)
        self._hold(held, len(body), limit)
        return body

    async def score(
        self, endpoint: str, query: bytes, headers: Headers, body: bytes
    ) -> tuple[int, Reply]:
        """POST /predict, with its body in hand. The default endpoint's name may be empty."""
        started = perf_counter()
        held = _Held()
        routes = self._default
        try:
            if self._settings.api_key:
                self._authorise("/predict", headers)
            if endpoint:
                routes = self._routes_of(endpoint)
            _check_size(len(body), self._max_body)
            if packing := headers.get(b"content-encoding"):
                body = await self._unpack(body, packing, self._max_body, held)
            status, reply = 200, await routes.predict(query, headers, body)
        except Exception as error:
            status, reply = _reply_to(error)
        finally:
            self._bytes_in_hand -= held.size
        _count(routes.tally, "/predict", status, started)
        return status, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._default.others(scope, receive, send)
        started = perf_counter()
        endpoint, path = split_path(scope["path"])
        scope["path"], scope["endpoint_name"] = path, endpoint
        routes = self._default
        headers = dict(scope["headers"])
        scoring = path == "/predict" and scope["method"] == "POST"
        status, reply = 200, None
        held = _Held()
        try:
            self._authorise(path, headers)
            routes = self._routes_of(endpoint)
            body = None
            if scoring or not _is_upload(path, scope["method"]):
                body = await self._read_body(path, headers, receive, held)
            if scoring:
                reply = await routes.predict(scope["query_string"], headers, body or b"")
            else:
                status = await _through_api(routes.others, scope, body, receive, send)
        except Exception as error:
            status, reply = _reply_to(error)
            is_early = isinstance(error, Unauthorized | TooLarge) and not held.is_whole
            if is_early and headers.get(b"connection") == b"close" and b"expect" not in headers:
                await _discard_body(receive)
            if scope.get("replied"):
                reply = None
        finally:
            self._bytes_in_hand -= held.size
        if reply:
            await send_reply(send, status, reply)
        route = "/predict" if scoring else getattr(scope.get("route"), "path", "other")
        _count(routes.tally, route, status, started)
        return None


async def _through_api(
    api: ASGIApp, scope: Scope, body: bytes | None, receive: Receive, send: Send
) -> int:
    unread = [] if body is None else [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    async def watch(message: Message) -> None:
        scope.setdefault("replied", message.get("status"))
        await send(message)

    await api(scope, replay, watch)
    return int(scope.get("replied", 499))


def _count(tally: Tally, route: str, status: int, started: float) -> None:
    tally.counters["requests", route, str(status)] += 1
    tally.latency[route].observe(perf_counter() - started)


def _reply_to(error: Exception) -> tuple[int, Reply]:
    if isinstance(error, UserError):
        return error_reply(error.status, error.code, str(error))
    log_failure("request failed", error)
    return error_reply(500, "internal", "An internal error; the log has its trace.")


async def _discard_body(receive: Receive) -> None:
    """Closing a connection with a body unread resets it, and the client never sees the reply."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_DISCARD_SECONDS):
            while (await asyncio.wait_for(receive(), _DISCARD_SECONDS / 10)).get("more_body"):
                pass


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"The body is larger than the limit of {limit} bytes.")
