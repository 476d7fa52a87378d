"""The id that ties feedback to its request. It says all that any replica needs to know."""

import re
from typing import NamedTuple

import xxhash

from model_store.common.errors import UserError, quoted

# A tick is a millisecond since 1970 and a count within it. Each request of a writer has its own.
TICKS_A_SECOND = 1000 << 12
# In hexadecimal: the millisecond, the writer, the count, the size and a checksum.
_STEM = "%011x-%s-%03x%05x"
_REQUEST_ID = re.compile(r"([0-9a-f]{11})-([0-9a-f]{8})-([0-9a-f]{1,20})")
_SHORTEST_TAIL = 16
_CHECKSUM = 8


class RequestId(NamedTuple):
    tick: int
    writer: str
    is_logged: bool
    records: int | None  # Ids in logs of format 1 do not say.

    @property
    def time(self) -> float:
        return (self.tick >> 12) / 1000


def _checksum(stem: str, endpoint: str | None) -> str:
    """With the endpoint's name, so that no other takes the request's feedback."""
    return xxhash.xxh32_hexdigest((stem + endpoint if endpoint else stem).encode())


def make_request_id(
    tick: int, writer: str, is_logged: bool, records: int, endpoint: str | None
) -> str:
    stem = _STEM % (tick >> 12, writer, tick & 0xFFF, 2 * records + is_logged)
    return stem + _checksum(stem, endpoint)


def request_time(text: str) -> float:
    """Of an id that has been checked."""
    return int(text[:11], 16) / 1000


def _never_issued(text: str) -> UserError:
    return UserError(f"{quoted(text)} is not a request_id that /predict gave on this endpoint.")


def read_request_id(text: str, endpoint: str | None) -> RequestId:
    if not (found := _REQUEST_ID.fullmatch(text)):
        raise _never_issued(text)
    milliseconds, writer, tail = found.groups()
    tick = int(milliseconds, 16) << 12
    if len(tail) < _SHORTEST_TAIL:
        return RequestId(tick, writer, True, None)
    if _checksum(text[:-_CHECKSUM], endpoint) != text[-_CHECKSUM:]:
        raise _never_issued(text)
    records, is_logged = divmod(int(tail[3:-_CHECKSUM], 16), 2)
    return RequestId(tick + int(tail[:3], 16), writer, bool(is_logged), records)
