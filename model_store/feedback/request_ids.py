"""The id that ties feedback to its request."""

import re

from model_store.common.errors import UserError, quoted

# Milliseconds since 1970, then the worker and a count, in hexadecimal.
_REQUEST_ID = re.compile(r"([0-9a-f]{11})-[0-9a-f]{8}-[0-9a-f]{1,16}")


def make_request_id(milliseconds: int, writer: str, count: int) -> str:
    return f"{milliseconds:011x}-{writer}-{count:x}"


def request_time(request_id: str) -> float:
    if not (found := _REQUEST_ID.fullmatch(request_id)):
        raise UserError(f"{quoted(request_id)} is not a request_id that /predict gave.")
    return int(found[1], 16) / 1000
