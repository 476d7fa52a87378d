"""Which endpoint a path belongs to. Each has the same routes."""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from starlette.types import ASGIApp

from model_store.registry.endpoints import NAME_PATTERN
from service.api.replies import Headers, Reply
from service.telemetry.tally import Tally

# A URL that scores: the endpoint's name, if it has one, and the query
SCORING_URL = re.compile(rf"(?:/endpoints/({NAME_PATTERN}))?/predict(?:\?(.*))?".encode())
_OF_ENDPOINT = re.compile(r"(/admin)?/endpoints/([^/]+)(/.+)")
_OF_MODEL = re.compile(r"/v2/models/([^/]+)")


class Routes(NamedTuple):
    """One endpoint's."""

    predict: Callable[[bytes, Headers, bytes], Awaitable[Reply]]
    others: ASGIApp
    tally: Tally


def split_path(path: str) -> tuple[str | None, str]:
    """The endpoint's name, and the path as the default endpoint would have it."""
    if found := _OF_ENDPOINT.fullmatch(path):
        return found[2], (found[1] or "") + found[3]
    model = _OF_MODEL.match(path)
    return model[1] if model else None, path
