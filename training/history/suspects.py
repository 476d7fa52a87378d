"""The rows of logs that were held as suspect, so that a later log cannot bring them back in."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import Doubles, KeyMatrix, Keys
from model_store.common.errors import UserError
from model_store.common.files import replacing
from model_store.registry.paths import created
from model_store.registry.store import Store
from training.common.keys import are_among
from training.history.row_hashes import HashedRows, Run

# A copy in which fewer rows have changed than this share of its clicks has not been mended.
_STILL_THE_SAME = 0.03


def set_aside(
    store: Store,
    job_id: str,
    rows: HashedRows,
    suspect: np.ndarray,
    others: np.ndarray,
    clicks: int,
    checks: Collection[str],
) -> None:
    """`others` are the log's new rows that passed, and `clicks` those of the suspect ones."""
    record = _Suspect(
        ids=rows.ids[suspect],
        times=np.empty(0) if rows.times is None else rows.times[suspect],
        runs=np.array(rows.runs(suspect), np.uint64).reshape(-1, 2),
        other_ids=rows.ids[others],
        # Taking one row out mends a log that a bot has spoilt.
        leeway=0 if "outlier" in checks else int(_STILL_THE_SAME * clicks),
        was_late="late" in checks,
    )
    created(store.paths.suspects)
    with replacing(store.paths.suspect(job_id)) as file:
        np.savez(file, **record._asdict())


class _Suspect(NamedTuple):
    ids: Keys
    times: Doubles
    runs: KeyMatrix
    other_ids: Keys
    leeway: int  # How many rows a copy may change and still be the same
    was_late: bool

    @classmethod
    def load(cls, path: Path) -> "_Suspect":
        with np.load(path) as arrays:
            return cls._make(arrays[name] for name in cls._fields)

    def as_it_came(self, rows: HashedRows) -> np.ndarray | None:
        """Its rows, if the log has all of its files or stretches unchanged."""
        found = rows.rows_of(map(Run._make, self.runs.tolist()))
        return found if found.sum() >= len(self.ids) else None


def _rows_of_suspect(path: Path, rows: HashedRows, is_feedback: bool) -> np.ndarray | None:
    """The rows that a log has of a suspect one, if it has all or a stretch of it much as it was.

    A mended copy of a suspect log shares most of its rows, yet none of them is suspect.
    """
    suspect = _Suspect.load(path)
    if (whole := suspect.as_it_came(rows)) is not None:
        return whole
    ids, times = suspect.ids, suspect.times
    shared = rows.shared_with(ids)
    if not shared.any():
        return None
    if is_feedback:  # It is never mended, though a slower worker's rows may have been added.
        return shared
    few = suspect.leeway
    has_all = shared.sum() >= len(ids) - few
    if rows.times is None or not len(times):
        return shared if has_all else None
    meanwhile = (rows.times >= times.min()) & (rows.times <= times.max())
    if has_all and meanwhile.sum() <= shared.sum() + few:
        return np.asarray(meanwhile)
    first, last = rows.times[shared].min(), rows.times[shared].max()
    # A cut may fall among the rows of one moment.
    between = (times > first) & (times < last)
    is_stretch = between.any() and are_among(ids[between], rows.ids).all()
    return shared if is_stretch and meanwhile.sum() == shared.sum() else None


def find_suspects(store: Store, rows: HashedRows, is_feedback: bool) -> dict[Path, np.ndarray]:
    found = {
        path: _rows_of_suspect(path, rows, is_feedback) for path in store.paths.suspect_files()
    }
    return {path: shared for path, shared in found.items() if shared is not None}


def replaces_suspect(store: Store, times: tuple[float, float] | None) -> bool:
    """Whether these are about the times of a log that was held, so that it was asked for."""
    if not times:
        return False
    for path in store.paths.suspect_files():
        with np.load(path) as suspect:
            held = suspect["times"]
            if len(held) and not suspect["was_late"]:
                slack = np.ptp(held) / 10
                if held.min() - slack <= times[0] and times[1] <= held.max() + slack:
                    return True
    return False


def held_rows(
    store: Store, job_id: str, rows: HashedRows, known: np.ndarray, is_feedback: bool
) -> np.ndarray:
    """The rows that a job held, which are all that accepting it approves."""
    path = store.paths.suspect(job_id)
    if path.exists():
        suspect = _Suspect.load(path)
        if (held := suspect.as_it_came(rows)) is None:
            held = are_among(rows.ids, suspect.ids)
        if known[held].sum() > held.sum() / 2:
            raise UserError(f"Most rows of job {job_id} have been learned since, from another log.")
        if held.any() if is_feedback else held.sum() >= len(suspect.ids):
            return np.asarray(held | are_among(rows.ids, suspect.other_ids))
    elif known.all():  # It was held for bringing nothing new.
        return known
    raise UserError(f"The log has changed since job {job_id}. Nothing was trained; send it anew.")
