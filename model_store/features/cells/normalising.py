"""Text that looks the same is the same: accents are composed, and a no-break space is a space."""

import unicodedata
from functools import cache

import numpy as np

from model_store.common.compiled import Bytes, kernel
from model_store.features.cells.values import Cells

_PIECE = 512


def normal_text(text: str) -> str:
    # In pieces, since ordering a run of accents takes time quadratic in its length.
    pieces = (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
    return "".join(unicodedata.normalize("NFC", piece) for piece in pieces).replace(
        "\N{NO-BREAK SPACE}", " "
    )


@kernel
def _is_ascii(data: Bytes) -> bool:
    bits = np.uint8(0)
    for byte in data:
        bits |= byte
    return bool(bits < 0x80)


def normalised(cells: Cells) -> Cells:
    data, starts, ends = cells
    if _is_ascii(data):
        return cells
    whole = str(data.data, "utf-8")
    overlapping = (whole[at : at + _PIECE] for at in range(0, len(whole), _PIECE - 16))
    if all(piece == normal_text(piece) for piece in overlapping):
        return cells
    places = np.flatnonzero(data >= 0x80)
    suspect = (starts >= 0) & (np.searchsorted(places, starts) < np.searchsorted(places, ends))
    spans = zip(starts[suspect], ends[suspect], strict=True)
    normal = cache(lambda text: normal_text(text).encode())
    pieces = [normal(str(data[start:end].data, "utf-8")) for start, end in spans]
    bounds = len(data) + np.cumsum([0, *map(len, pieces)])
    starts[suspect], ends[suspect] = bounds[:-1], bounds[1:]
    return Cells(np.concatenate([data, np.frombuffer(b"".join(pieces), np.uint8)]), starts, ends)
