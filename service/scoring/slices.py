"""A heavy request is encoded off the event loop, and scored there a slice at a time."""

import math
from collections.abc import AsyncIterator, Iterator
from time import perf_counter

from model_store.features.encoder import Encoded
from model_store.features.requests.encoding import EncodedParts, encode_or_raise
from model_store.features.requests.layouts import Layouts
from model_store.features.requests.parts import Part
from model_store.features.requests.payload import Decoded, Payload
from service.scoring.loaded_version import LoadedVersion, Ready, Slice
from service.side_threads import aside


async def decode(payload: Payload, layouts: Layouts, max_records: int) -> Decoded:
    if payload.is_quick:
        return payload.decode(layouts, max_records)
    return await aside(payload.decode, layouts, max_records)


async def _next_part(version: LoadedVersion, parts: Iterator[Part]) -> tuple[Ready, float]:
    """And the seconds that encoding it took."""

    def encode() -> tuple[Ready, float]:
        started = perf_counter()
        found = encode_or_raise(next(parts))
        ready = Ready(found, None, None) if version.reads_redis else version.complete(found)
        return ready, perf_counter() - started

    ready, seconds = await aside(encode)
    if version.reads_redis:
        ready = ready._replace(cached=await version.fetch(ready.found))
        if version.recall:
            ready = await aside(version.complete, ready.found, ready.cached)
    return ready, seconds


async def slices_of(version: LoadedVersion, request: Decoded) -> AsyncIterator[Slice]:
    parts = iter(request.parts)
    left, step = request.size, version.batch_records
    while left:
        ready, seconds = await _next_part(version, parts)
        encoded, _, unused_keys, _ = ready.found
        size = len(encoded.ids)
        seconds /= math.ceil(size / step)
        left -= size
        for first in range(0, size, step):
            piece = Encoded._make(array[first : first + step] for array in encoded)
            found = EncodedParts(piece, {}, {} if first else unused_keys)
            own = ready._replace(found=found, first=first)
            yield Slice(version.layouts.latest, len(piece.ids), request.size, own, seconds)
