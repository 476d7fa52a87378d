"""A scoring request that arrives in one read is answered without ASGI.

Its messages, header checks and timers are about a third of a single record's cost. Every other
request goes on through uvicorn, as does one that is still incomplete when its read ends.
"""

import asyncio
import re
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from service.api.gateway import Gateway
from service.api.replies import Headers, Reply
from service.api.routing import SCORING_URL


class _Exchange:
    """Stands in for uvicorn's cycle, by which it queues pipelined requests and drains."""

    response_started = False
    response_complete = False
    disconnected = False
    message_event = asyncio.Event()  # uvicorn sets it, and nothing waits for it.

    def __init__(self, scope: Any, keep_alive: bool) -> None:
        self.scope = scope
        self.keep_alive = keep_alive


class DirectScoring(HttpToolsProtocol):
    held_body: bytes | None = None  # Of a request that uvicorn has not been told of

    def on_headers_complete(self) -> None:
        parser = self.parser
        if (
            (url := SCORING_URL.fullmatch(self.url))
            and parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and not (parser.should_upgrade() or self.flow.write_paused)
            and (self.cycle is None or self.cycle.response_complete)
        ):
            self.held_body = b""
            self._scoring_url = url
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self.held_body == b"":
            self.held_body = body
            return
        if self.held_body is not None:  # It comes in chunks.
            self.hand_over()
        super().on_body(body)

    def hand_over(self) -> None:
        """Tell uvicorn of the held request. Call it if a read ends before the request does."""
        body, self.held_body = self.held_body, None
        super().on_headers_complete()
        if body:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if (body := self.held_body) is None:
            super().on_message_complete()
            return
        self.held_body = None
        exchange = _Exchange(self.scope, self.parser.should_keep_alive())
        self.cycle = exchange  # type: ignore[assignment]
        task = self.loop.create_task(
            self._answer(exchange, self._scoring_url, dict(self.headers), body)
        )
        task.add_done_callback(self.tasks.discard)
        self.tasks.add(task)

    async def _answer(
        self, exchange: _Exchange, url: re.Match[bytes], headers: Headers, body: bytes
    ) -> None:
        name, query = url.groups(b"")
        status, reply = await cast(Gateway, self.app).score(name.decode(), query, headers, body)
        if not self.transport.is_closing():
            exchange.response_complete = True
            self.write_reply(status, reply, exchange.keep_alive)
            self.on_response_complete()

    def write_reply(self, status: int, reply: Reply, keep_alive: bool) -> None:
        kind, body, extra = reply
        lines = [STATUS_LINE[status]]
        for header in self.server_state.default_headers + extra:
            lines.append(b"%b: %b\r\n" % header)
        if not keep_alive:
            lines.append(b"connection: close\r\n")
        lines.append(b"content-type: %b\r\ncontent-length: %d\r\n\r\n%b" % (kind, len(body), body))
        self.transport.write(b"".join(lines))
        if not keep_alive:
            self.transport.close()
