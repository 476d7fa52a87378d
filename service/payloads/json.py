"""A scoring request's body, in whatever format it came."""

from collections.abc import Iterable
from typing import Protocol

from service.scoring.loaded_version import Model, Scorable


class Payload(Protocol):
    body: bytes

    def decode(self, model: Model, max_records: int) -> tuple[Iterable[Scorable], int | None]:
        """The request's parts, and its top_k."""

    def as_json(self) -> bytes:
        """The same request as a JSON body, for the impression log."""


class JsonPayload:
    __slots__ = ("body",)

    def __init__(self, body: bytes) -> None:
        self.body = body

    def decode(self, model: Model, max_records: int) -> tuple[Iterable[Scorable], int | None]:
        return model.decoder.decode(self.body, max_records)

    def as_json(self) -> bytes:
        return self.body
