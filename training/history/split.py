"""Which rows train, which validate, and which stay unseen so that a gate can trust them."""

from typing import NamedTuple

import numpy as np

from model_store.common.compiled import Doubles, Keys

TRAIN, VALID, RESERVED, SKIPPED = range(4)
_HELD_SHARE = 0.1
_MAX_VALID_ROWS = 200_000
_DAY = 86400


def _latest(times: Doubles, among: np.ndarray, share: float) -> np.ndarray | None:
    """About the latest share of the rows, or None if the times are too coarse to part them."""
    cut = np.quantile(times[among], 1 - share, method="lower")
    for later in (among & (times > cut), among & (times >= cut)):
        if share / 4 <= later.sum() / among.sum() <= 0.5:
            return np.asarray(later)
    return None


def in_reserved_band(hashes: Keys) -> np.ndarray:
    """A tenth of the rows, and the same ones in any file."""
    return np.asarray(hashes / 2.0**64 < _HELD_SHARE)


def find_strays(times: Doubles) -> np.ndarray:
    """The few rows, if any, whose times lie far after all the others: a wrong clock, or a typo."""
    ordered = np.sort(times)
    few = max(len(times) // 100, 1)
    if len(times) < 20 * few:
        return np.zeros(len(times), bool)
    tail = ordered[-few - 1 :]
    far = max((tail[0] - ordered[few]) / 4, 2 * _DAY)
    gaps = np.flatnonzero(np.diff(tail) > far)
    return np.asarray(times > (tail[gaps[0]] if len(gaps) else np.inf))


class Split(NamedTuple):
    sides: np.ndarray
    by_time: bool


def split_rows(
    hashes: Keys, times: Doubles | None, *, reserve: bool, validate: bool, is_retrain: bool
) -> Split:
    nothing = np.zeros(len(hashes), bool)
    latest = None if times is None else _latest(times, ~nothing, _HELD_SHARE)
    by_time = latest is not None  # Unless there are no times, or they are too coarse.
    if latest is None:
        reserved = in_reserved_band(hashes) if reserve else nothing
    else:
        # The next log will bring later rows, so only a comparison made now needs any held back.
        reserved = latest if is_retrain else nothing
    sides = np.where(reserved, RESERVED, TRAIN).astype(np.uint8)

    if validate:
        share = min(_HELD_SHARE, _MAX_VALID_ROWS / len(hashes))
        valid = _latest(times, ~reserved, share) if by_time and times is not None else None
        if valid is None:
            valid = (hashes / 2.0**64 >= 1 - share) & ~reserved
        sides[valid] = VALID
    return Split(sides, by_time)
