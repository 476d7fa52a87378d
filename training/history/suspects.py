"""The rows of logs that were held as suspect, so that a later log cannot bring them back in."""

from pathlib import Path

import numpy as np

from model_store.common.errors import UserError
from model_store.common.files import replacing
from model_store.registry.paths import created
from model_store.registry.store import Store
from training.common.keys import are_among
from training.history.row_hashes import HashedRows


def set_aside(store: Store, job_id: str, rows: HashedRows, chosen: np.ndarray) -> None:
    times = np.empty(0) if rows.times is None else rows.times[chosen]
    created(store.paths.suspects)
    with replacing(store.paths.suspect(job_id)) as file:
        np.savez(file, ids=rows.ids[chosen], times=times)


def _rows_of_suspect(path: Path, rows: HashedRows, is_feedback: bool) -> np.ndarray | None:
    """The rows that a log has of a suspect one, if it has all or a stretch of it unchanged.

    A mended copy of a suspect log shares most of its rows, yet none of them is suspect.
    """
    with np.load(path) as suspect:
        ids, times = suspect["ids"], suspect["times"]
    shared = are_among(rows.ids, ids)
    if not shared.any():
        return None
    if is_feedback:  # It is never mended, though a slower worker's rows may have been added.
        return shared
    if rows.times is None or not len(times):
        return shared if shared.sum() == len(ids) else None
    meanwhile = (rows.times >= times.min()) & (rows.times <= times.max())
    first, last = rows.times[shared].min(), rows.times[shared].max()
    # A cut may fall among the rows of one moment.
    between = (times > first) & (times < last)
    is_stretch = between.any() and are_among(ids[between], rows.ids).all()
    has_no_other = meanwhile.sum() == shared.sum()
    return shared if has_no_other and (is_stretch or shared.sum() == len(ids)) else None


def find_suspects(store: Store, rows: HashedRows, is_feedback: bool) -> dict[Path, np.ndarray]:
    found = {
        path: _rows_of_suspect(path, rows, is_feedback) for path in store.paths.suspect_files()
    }
    return {path: shared for path, shared in found.items() if shared is not None}


def held_rows(
    store: Store, job_id: str, rows: HashedRows, known: np.ndarray, is_feedback: bool
) -> np.ndarray:
    """The rows that a job held, which are all that accepting it approves."""
    path = store.paths.suspect(job_id)
    if path.exists():
        with np.load(path) as suspect:
            ids = suspect["ids"]
        held = are_among(rows.ids, ids)
        if held.any() if is_feedback else held.sum() == len(ids):
            return held
    elif known.all():  # It was held for bringing nothing new.
        return known
    raise UserError(f"The log has changed since job {job_id}. Nothing was trained; send it anew.")
