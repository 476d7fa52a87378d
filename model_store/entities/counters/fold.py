"""The one fold that makes counters, for training and for serving.

An entry holds one key's decayed sums up to one second, so the sums at any moment are in the key's
last entry before it. Entries up to the *horizon* are settled: only each key's last one is kept.
"""

import numpy as np

from model_store.common.compiled import (
    DoubleMatrix,
    FloatMatrix,
    Int,
    Ints,
    KeyMatrix,
    WritableDoubles,
    WritableKeys,
    helper,
    kernel,
)
from model_store.features.counted import HALF_LIVES

_RATES = np.log(0.5) / np.array(list(HALF_LIVES.values()), np.float64)
SPANS = len(_RATES)
# An entry's sums: impressions for each half-life, clicks likewise, seconds since the first event
AGE = 2 * SPANS
SUMS = AGE + 1
# A key's totals at some moment also have the seconds since its last event.
IDLE = SUMS


@helper
def _is_same_key(index: KeyMatrix, at: int) -> bool:
    return at > 0 and index[at, 0] == index[at - 1, 0] and index[at, 1] == index[at - 1, 1]


@helper
def _gap(index: KeyMatrix, at: int) -> int:
    return np.int64(index[at, 2]) - np.int64(index[at - 1, 2])  # type: ignore[return-value]


@kernel
def fold(
    index: KeyMatrix, sources: Ints, amounts: DoubleMatrix, horizon: Int
) -> tuple[KeyMatrix, FloatMatrix]:
    """Sorted (key, key, stamp) triples to entries. Each adds its source's row of `amounts`."""
    entries = np.empty(index.shape, np.uint64)
    sums = np.empty((len(index), SUMS), np.float32)
    running = np.zeros(SUMS)
    size = 0
    for at in range(len(index)):
        if not _is_same_key(index, at):
            running[:] = 0
            size += 1
        elif _gap(index, at):
            gap = _gap(index, at)
            for span in range(SPANS):
                decay = np.exp(gap * _RATES[span])
                running[span] *= decay
                running[SPANS + span] *= decay
            running[AGE] += gap
            size += int(np.int64(index[at, 2]) > horizon)
        for column in range(AGE):
            running[column] += amounts[sources[at], column]
        running[AGE] = max(running[AGE], amounts[sources[at], AGE])
        for column in range(3):
            entries[size - 1, column] = index[at, column]
        for column in range(SUMS):
            sums[size - 1, column] = running[column]
    return entries[:size], sums[:size]


@kernel
def unfold(index: KeyMatrix, sums: FloatMatrix) -> DoubleMatrix:
    """What each entry added to the one before, so that several runs can be folded together."""
    amounts = sums.astype(np.float64)
    for at in range(len(index)):
        if _is_same_key(index, at):
            for span in range(SPANS):
                decay = np.exp(_gap(index, at) * _RATES[span])
                amounts[at, span] -= sums[at - 1, span] * decay
                amounts[at, SPANS + span] -= sums[at - 1, SPANS + span] * decay
    return amounts


@kernel
def add_totals(
    index: KeyMatrix, sums: FloatMatrix, found: Ints, wanted: KeyMatrix, totals: WritableDoubles
) -> None:
    """Add the entries that were found, decayed to the stamps that were wanted."""
    for query, at in enumerate(found):
        if at >= 0:
            idle = np.int64(wanted[query, 2]) - np.int64(index[at, 2])
            for span in range(SPANS):
                decay = np.exp(idle * _RATES[span])
                totals[query, span] += sums[at, span] * decay
                totals[query, SPANS + span] += sums[at, SPANS + span] * decay
            totals[query, AGE] = max(totals[query, AGE], idle + np.float64(sums[at, AGE]))
            totals[query, IDLE] = min(totals[query, IDLE], idle)


@kernel
def add_clicks(index: KeyMatrix, found: Ints, stamps: WritableKeys, items: WritableKeys) -> None:
    """Keep each list's latest clicks, oldest first. `index` has (key, stamp, item) triples."""
    length = items.shape[1]
    for query, last in enumerate(found):
        for at in range(last, max(last - length, -1), -1):
            if index[at, 0] != index[last, 0]:
                break
            stamp, item = index[at, 1], index[at, 2]
            earlier = 0
            while earlier < length and (stamps[query, earlier], items[query, earlier]) < (
                stamp,
                item,
            ):
                earlier += 1
            is_listed = (
                earlier < length
                and stamps[query, earlier] == stamp
                and items[query, earlier] == item
            )
            if earlier and not is_listed:
                for place in range(earlier - 1):
                    stamps[query, place] = stamps[query, place + 1]
                    items[query, place] = items[query, place + 1]
                stamps[query, earlier - 1], items[query, earlier - 1] = stamp, item
