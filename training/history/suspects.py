"""The rows of logs that were held as suspect, so that a later log cannot bring them back in."""

from pathlib import Path

import numpy as np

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


def find_suspects(store: Store, rows: HashedRows, is_feedback: bool) -> dict[Path, np.ndarray]:
    """For each suspect log that this one contains unchanged, its rows.

    A mended copy of a suspect log shares most of its rows, yet none of them is suspect.
    """
    found = {}
    for path in store.paths.suspect_files():
        with np.load(path) as suspect:
            ids, times = suspect["ids"], suspect["times"]
        expected = len(ids)
        if rows.times is not None and len(times):
            # This log may begin or end partway through the suspect one.
            times = times[(times >= rows.times.min()) & (times <= rows.times.max())]
            if not len(times):
                continue
            expected = len(times)
            meanwhile = (rows.times >= times.min()) & (rows.times <= times.max())
            # Joined feedback is never mended, though a slower worker's rows may have been added.
            if meanwhile.sum() != expected and not is_feedback:
                continue
        shared = are_among(rows.ids, ids)
        if shared.any() and (is_feedback or shared.sum() == expected):
            found[path] = shared
    return found
