"""Requests as JSON."""

from model_store.features.requests import Decoded, RequestDecoder


class JsonPayload:
    __slots__ = ("body",)

    def __init__(self, body: bytes) -> None:
        self.body = body

    def decode(self, decoder: RequestDecoder, max_records: int) -> Decoded:
        return decoder.decode(self.body, max_records)

    def as_json(self) -> bytes:
        return self.body
