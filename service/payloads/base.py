"""A scoring request's body, in whatever format it came."""

from typing import Protocol

from model_store.features.requests import Decoded, RequestDecoder


class Payload(Protocol):
    body: bytes

    def decode(self, decoder: RequestDecoder, max_records: int) -> Decoded: ...

    def as_json(self) -> bytes:
        """The same request as a JSON body, for the impression log."""
