"""Which rows train, which validate, and which stay unseen so that a gate can trust them."""

import hashlib
from dataclasses import dataclass

import numpy as np

from model_store.bundle.manifest import Lineage
from model_store.common.compiled import Doubles, Keys
from model_store.common.names import fold_name
from model_store.features.cells.values import AS_CATEGORY, AS_NUMBER, KNOWN, NOT_A_NUMBER
from training.readers.batch import Batch

TRAIN, VALID, RESERVED = range(3)
HELD_SHARE = 0.1
_MAX_VALID_ROWS = 200_000


def _scramble(keys: Keys) -> Keys:
    keys = (keys ^ keys >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    keys = (keys ^ keys >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return keys ^ keys >> np.uint64(32)


def content_hashes(batch: Batch, columns: list[str], labels: Doubles) -> Keys:
    """A hash of each row that ignores the file's format, its column order and spellings.

    Stored versions rely on it to know which rows they never saw, so it never changes.
    """
    cells = batch.cells(columns)
    _, numbers, status = cells.read(AS_NUMBER)
    keys = cells.read(AS_CATEGORY).keys
    keys[status != NOT_A_NUMBER] = 0
    np.copyto(keys, ~(numbers + 0.0).view(np.uint64), where=status == KNOWN)
    salts = b"".join(hashlib.sha256(fold_name(name).encode()).digest()[:8] for name in columns)
    keys ^= np.frombuffer(salts, "<u8")
    return np.asarray(_scramble(keys).sum(axis=1, dtype=np.uint64) + labels.view(np.uint64))


def row_hashes(contents: Keys) -> Keys:
    """Number identical rows apart, or a common row would fall wholly on one side of the split."""
    order = np.argsort(contents, kind="stable")
    ordered = contents[order]
    places = np.arange(len(contents), dtype=np.uint64)
    is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    copies = places - np.maximum.accumulate(np.where(is_first, places, 0))
    hashes = np.empty_like(contents)
    hashes[order] = _scramble(_scramble(ordered) + copies)
    return hashes


def _latest(times: Doubles, among: np.ndarray, share: float) -> np.ndarray | None:
    """About the latest share of the rows, or None if the times are too coarse to part them."""
    cut = np.quantile(times[among], 1 - share, method="lower")
    for later in (among & (times > cut), among & (times >= cut)):
        if share / 4 <= later.sum() / among.sum() <= 0.5:
            return np.asarray(later)
    return None


@dataclass
class Split:
    sides: np.ndarray
    by_time: bool
    hash_reserved: bool
    # The reserved rows that the baseline's lineage has not seen either.
    gate_rows: np.ndarray


def _unseen_by(
    baseline: Lineage, in_reserved_band: np.ndarray, times: Doubles | None
) -> np.ndarray:
    unseen = in_reserved_band.copy() if baseline.reserved else np.zeros_like(in_reserved_band)
    if baseline.seen_until is not None and times is not None:
        unseen |= times > baseline.seen_until
    return unseen


def split_rows(
    hashes: Keys, times: Doubles | None, *, reserve: bool, validate: bool, baseline: Lineage | None
) -> Split:
    draws = hashes / 2.0**64  # Even between 0 and 1, and the same for a row in any file
    in_reserved_band = draws < HELD_SHARE
    nothing = np.zeros(len(hashes), bool)

    # Times can part the rows unless they are too coarse, or the baseline kept no account of them.
    latest = None
    if times is not None and (not baseline or baseline.seen_until is not None):
        latest = _latest(times, ~nothing, HELD_SHARE)
    by_time = latest is not None

    if latest is None:
        reserved = in_reserved_band if reserve else nothing
    else:
        # The next log will bring later rows, so only a comparison made now needs any held back.
        reserved = latest if baseline else nothing
    sides = np.where(reserved, RESERVED, TRAIN).astype(np.uint8)

    if validate:
        share = min(HELD_SHARE, _MAX_VALID_ROWS / len(hashes))
        valid = _latest(times, ~reserved, share) if by_time and times is not None else None
        if valid is None:
            valid = (draws >= 1 - share) & ~reserved
        sides[valid] = VALID

    gate_rows = reserved & _unseen_by(baseline, in_reserved_band, times) if baseline else nothing
    return Split(sides, by_time, hash_reserved=reserve and not by_time, gate_rows=gate_rows)
