"""One call to the service, and when it may be sent again."""

import io
import random
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from ctrserve.client.results import ServiceError

_CHUNK_BYTES = 1 << 20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0
# After these, nothing has reached the service.
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_PASSING_STATUSES = (502, 503, 504)


@dataclass
class Upload:
    """A body that can be read again from its start."""

    source: Path | bytes
    on_progress: Callable[[int, int], object] | None = None

    @property
    def size(self) -> int:
        return len(self.source) if isinstance(self.source, bytes) else self.source.stat().st_size

    def chunks(self) -> Iterator[bytes]:
        source, size = self.source, self.size
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
                if self.on_progress:
                    self.on_progress(file.tell(), size)

    async def async_chunks(self) -> AsyncIterator[bytes]:
        for chunk in self.chunks():
            yield chunk


@dataclass
class Call:
    method: str
    path: str
    headers: dict[str, str]
    content: bytes | Upload = b""
    query: Mapping[str, Any] = field(default_factory=dict)
    # Whether doing it twice is as good as doing it once
    is_repeatable: bool = True
    # Whether the service may take minutes over it
    is_slow: bool = False


# An operation yields calls and pauses in seconds. It gets back each call's reply, or its failure.
type Steps[Result] = Generator[Call | float, Any, Result]


def _error(call: Call, reply: httpx.Response | httpx.TransportError) -> ServiceError:
    if isinstance(reply, httpx.TransportError):
        is_harmless = call.is_repeatable or isinstance(reply, _NOT_SENT)
        doubt = "" if is_harmless else " It may have been carried out, so it was not sent again."
        cause = str(reply).rstrip(".") or type(reply).__name__
        return ServiceError(f"{call.method} {call.path} got no answer: {cause}.{doubt}")
    try:
        found = reply.json()
        return ServiceError(found["error"], reply.status_code, found["code"])
    except (ValueError, LookupError, TypeError):  # A proxy's page
        message = f"{call.method} {call.path} got the status {reply.status_code}."
        return ServiceError(message, reply.status_code, "unknown")


def _may_retry(call: Call, reply: httpx.Response | httpx.TransportError) -> bool:
    if isinstance(reply, httpx.TransportError):
        return call.is_repeatable or isinstance(reply, _NOT_SENT)
    return call.is_repeatable and reply.status_code in _PASSING_STATUSES


def send(call: Call, retries: int) -> Steps[bytes]:
    """The body of a successful reply."""
    attempt = 0
    while True:
        reply = yield call
        if isinstance(reply, httpx.Response) and reply.is_success:
            return reply.content
        if attempt >= retries or not _may_retry(call, reply):
            raise _error(call, reply) from (reply if isinstance(reply, Exception) else None)
        # At random, so that clients which were refused together do not return together.
        pause = min(_FIRST_PAUSE_SECONDS * 3**attempt, _LONGEST_PAUSE_SECONDS)
        yield pause * random.uniform(0.5, 1.5)
        attempt += 1
