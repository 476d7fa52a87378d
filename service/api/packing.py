"""Compressed request bodies."""

import zlib

from model_store.common.errors import Malformed, TooLarge, quoted

# So that a request's cost stays in proportion to its size on the wire.
_MOST_RATIO = 100
_ANY_RATIO_BYTES = 2 << 20


def unpack(body: bytes, packing: bytes, limit: int) -> bytes:
    name = packing.decode("latin-1").lower()
    if name == "identity":
        return body
    if name not in ("gzip", "x-gzip", "deflate"):
        raise Malformed(f"The Content-Encoding {quoted(name)} is not supported; use gzip.")
    limit = min(limit, max(_MOST_RATIO * len(body), _ANY_RATIO_BYTES))
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        unpacked = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise Malformed(f"The body cannot be unpacked: {error}.") from None
    if len(unpacked) > limit:
        raise TooLarge(f"Unpacked, the body is larger than its limit of {limit} bytes.")
    if not stream.eof or stream.unused_data:
        raise Malformed("The body cannot be unpacked: it is cut short, or has more after its end.")
    return unpacked
