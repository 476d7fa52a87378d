"""Events, and the keys under which each counter files them."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from model_store.common.compiled import (
    DoubleMatrix,
    Doubles,
    IntMatrix,
    KeyMatrix,
    KeyPairs,
    Keys,
    kernel,
)

# A counter's key is a pair. The first is the first field's key, with the counter's number as its
# last byte, so that all of a user's counters lie together. The second is the other field's, or 0.
NUMBER = np.uint64(0xFF)
# The counter of all events has the number 0, and lists have theirs from `FIRST_LIST` on.
OVERALL, FIRST_LIST, NUMBERS = 0, 128, 256
NO_COLUMN, LACKING = -1, -2
# A stamp is a time in whole seconds, moved so that it is never negative.
EPOCH = 2**42


def event_stamps(seconds: Doubles) -> Keys:
    return (np.ceil(seconds) + EPOCH).astype(np.uint64)


@kernel
def counter_keys(keys: KeyMatrix, plan: IntMatrix) -> KeyPairs:
    """(counters, rows, 2). `plan` has each counter's number and two columns of `keys`.

    Where a value is missing, the pair is (0, 0).
    """
    pairs = np.zeros((len(plan), len(keys), 2), np.uint64)
    for counter, (number, first, second) in enumerate(plan):
        for row in range(0 if LACKING in (first, second) else len(keys)):
            a = keys[row, first] if first >= 0 else np.uint64(NUMBERS)
            b = keys[row, second] if second >= 0 else np.uint64(0)
            if a and (b or second < 0):
                pairs[counter, row, 0] = a & ~NUMBER | np.uint64(number)
                pairs[counter, row, 1] = b
    return pairs


class Events(NamedTuple):
    """An impression and its click count apart, each once, so that they may arrive apart."""

    ids: Keys  # Even. The id of its click is the next number.
    stamps: Keys
    arrivals: Keys  # Stamps
    amounts: DoubleMatrix  # (events, 2): impressions, clicks
    keys: KeyPairs  # From `counter_keys`

    @property
    def size(self) -> int:
        return len(self.ids)

    def take(self, chosen: np.ndarray) -> "Events":
        ids, stamps, arrivals, amounts, keys = self
        taken = ids[chosen], stamps[chosen], arrivals[chosen], amounts[chosen]
        return Events(*taken, np.ascontiguousarray(keys[:, chosen]))

    def encode(self) -> bytes:
        return msgspec.msgpack.encode([array.tobytes() for array in self])

    @classmethod
    def decode(cls, entry: bytes) -> "Events":
        ids, stamps, arrivals, amounts, keys = (
            np.frombuffer(each, np.uint64) for each in msgspec.msgpack.decode(entry)
        )
        return cls(
            ids,
            stamps,
            arrivals,
            amounts.view(np.float64).reshape(-1, 2),
            keys.reshape(-1, len(ids), 2),
        )


def join_events(pieces: Sequence[Events]) -> Events:
    if len(pieces) == 1:
        return pieces[0]
    *columns, keys = zip(*pieces, strict=True)
    counters = max(map(len, keys))  # They differ where training has just added one.
    padded = [
        np.pad(each, ((0, counters - len(each)), (0, 0), (0, 0))) if len(each) < counters else each
        for each in keys
    ]
    ids, stamps, arrivals, amounts = map(np.concatenate, columns)
    return Events(ids, stamps, arrivals, amounts, np.concatenate(padded, axis=1))
