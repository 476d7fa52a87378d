"""uvicorn's HTTP/1.1, with limits on headers, and deaf to offers of another protocol."""

import asyncio

import httptools

from service.api.replies import error_reply
from service.connections.direct import DirectScoring

MAX_HEAD_BYTES = 64 << 10
HEAD_SECONDS = 10


class Connection(DirectScoring):
    _head_bytes = 0  # Since the last end of headers or piece of a body
    _is_in_body = False
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # uvicorn counts a connection's idle time only from its first reply.
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        if self._head_bytes + len(data) <= MAX_HEAD_BYTES:
            self._feed(data)
        else:
            self._feed_within_limit(memoryview(data))
        if not self._head_timer and not self.transport.is_closing() and self._awaits_client():
            self._head_timer = self.loop.call_later(HEAD_SECONDS, self._time_out)

    def _awaits_client(self) -> bool:
        """For the end of headers, or of a refused body. The gateway times the bodies it reads."""
        if self._is_in_body:
            return self.cycle.response_complete
        return bool(self._head_bytes) or self.cycle.scope is not self.scope

    def _feed_within_limit(self, data: memoryview) -> None:
        while data and not self.transport.is_closing():
            if (room := MAX_HEAD_BYTES - self._head_bytes) <= 0:
                self._refuse(431, "too_large", f"Headers pass the limit of {MAX_HEAD_BYTES} bytes.")
                return
            size = len(data) if self._is_in_body and not self._head_bytes else room
            self._feed(data[:size])
            data = data[size:]

    def _feed(self, data: bytes | memoryview) -> None:
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
            if self.held_body is not None:
                self.hand_over()
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(bytes(data[upgrade.args[0] :]))
        except httptools.HttpParserError:
            self._refuse(400, "malformed", "The request is not valid HTTP/1.1.")

    def _should_upgrade(self) -> bool:
        """Makes uvicorn leave any such request to `_decline_upgrade`."""
        return True

    def _decline_upgrade(self, rest: bytes) -> None:
        """The parser drops the body after `Upgrade: h2c`, which Java's client sends by default."""
        kept = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers):
            self._refuse(400, "malformed", "CONNECT is not supported.")
            return
        start = b"%b %b HTTP/1.1\r\n" % (self.scope["method"].encode(), self.url)
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self._feed(b"".join([start, *kept, b"\r\n", rest]))

    def on_headers_complete(self) -> None:
        self._begin_part(is_body=True)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._begin_part(is_body=False)
        super().on_message_complete()

    def _begin_part(self, is_body: bool) -> None:
        self._head_bytes = 0
        self._is_in_body = is_body
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def _time_out(self) -> None:
        if self.cycle is not None and not self.cycle.response_complete:  # An earlier request's
            self._head_timer = self.loop.call_later(HEAD_SECONDS, self._time_out)
        elif self._is_in_body:
            self.transport.close()
        else:
            self._refuse(408, "timeout", f"The headers did not arrive within {HEAD_SECONDS} s.")

    def _refuse(self, status: int, code: str, message: str) -> None:
        if self.cycle is not None and not (self.cycle.response_complete or self._is_in_body):
            self.cycle.keep_alive = False  # An earlier request's reply is still due.
        elif not self.transport.is_closing():
            self.write_reply(*error_reply(status, code, message), keep_alive=False)
