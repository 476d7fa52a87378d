"""A heavy request is encoded off the event loop, and scored there a slice at a time."""

import math
from collections.abc import AsyncIterator, Iterator
from time import perf_counter
from typing import NamedTuple

from model_store.features.encoder import Encoded
from model_store.features.requests.encoding import EncodedParts, encode_or_raise
from model_store.features.requests.layouts import KeyLayout, Layouts
from model_store.features.requests.limits import BATCH_BYTES, BATCH_RECORDS
from model_store.features.requests.parts import Part
from model_store.features.requests.payload import Decoded, Payload
from service.side_threads import aside


class Slice(NamedTuple):
    """Records that are encoded already. They have a batch to themselves."""

    layout: KeyLayout
    size: int
    request_size: int
    found: EncodedParts
    encoding_seconds: float
    bytes: int = BATCH_BYTES


async def decode(payload: Payload, layouts: Layouts, max_records: int) -> Decoded:
    if payload.is_quick:
        return payload.decode(layouts, max_records)
    return await aside(payload.decode, layouts, max_records)


def _next_slices(parts: Iterator[Part], request_size: int) -> list[Slice]:
    started = perf_counter()
    part = next(parts)
    encoded, _, unused_keys = encode_or_raise(part)
    seconds = (perf_counter() - started) / math.ceil(part.size / BATCH_RECORDS)
    slices = []
    for first in range(0, part.size, BATCH_RECORDS):
        piece = Encoded._make(array[first : first + BATCH_RECORDS] for array in encoded)
        found = EncodedParts(piece, {}, {} if first else unused_keys)
        slices.append(Slice(part.layout, len(piece.ids), request_size, found, seconds))
    return slices


async def slices_of(request: Decoded) -> AsyncIterator[Slice]:
    parts = iter(request.parts)
    left = request.size
    while left:
        for piece in await aside(_next_slices, parts, request.size):
            left -= piece.size
            yield piece
