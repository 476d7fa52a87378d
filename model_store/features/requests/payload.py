"""A scoring request's body, in whatever format it came."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple, Protocol

from model_store.features.requests.layouts import Layouts
from model_store.features.requests.parts import Part


class Decoded(NamedTuple):
    size: int
    parts: Iterable[Part]
    # Whether it has at most one part, which is quick to make and fits in a batch
    is_light: bool
    top_k: int | None = None
    rank_by: str | None = None


class Payload(Protocol):
    format: ClassVar[str]  # Its name in the impression log
    body: bytes

    def __init__(self, body: bytes) -> None: ...

    @property
    def is_quick(self) -> bool:
        """Whether `decode` is sure to take only a few milliseconds."""

    def decode(self, layouts: Layouts, max_records: int) -> Decoded: ...

    def as_json(self, positions: Sequence[int]) -> tuple[bytes | None, Iterator[bytes]]:
        """The context and some records of a request that was scored, in rising order.

        Each is a JSON object whose values become the same cells again.
        """
