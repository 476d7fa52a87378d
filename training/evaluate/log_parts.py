"""A log that is several times the usual, in parts of the usual size."""

from collections.abc import Iterator, Sequence

import numpy as np

from model_store.bundle.lineage import Lineage, SourceLog
from model_store.common.compiled import Doubles, Ints
from model_store.common.text import format_time
from training.data.intake import Intake

_RECENT_LOGS = 7
_MOST_PARTS = 31
_SMALLEST_SHARE = 0.3


def _numbers_by_time(times: Doubles, recent: list[SourceLog]) -> Ints | None:
    spans = [log.last_time - log.first_time for log in recent if log.last_time and log.first_time]
    moments = np.unique(times)
    if not spans or len(moments) < 2:
        return None
    step = np.diff(moments).min()  # A day, if the log has only dates.
    span = moments[-1] - moments[0] + step
    count = min(round(span / (np.median(spans) + step)), _MOST_PARTS)
    return np.asarray((times - moments[0] + step / 2) * count // span, np.int64)


def _numbers_by_place(places: Ints, file_starts: Sequence[int], usual_rows: float) -> Ints:
    count = min(round(len(places) / usual_rows), _MOST_PARTS)
    files = np.searchsorted(file_starts, places, "right")
    if 1 < len(np.unique(files)) < 2 * count and count > 1:
        return files
    return np.arange(len(places)) * count // len(places)


def usual_parts(
    intake: Intake, rows: np.ndarray, lineage: Lineage
) -> Iterator[tuple[str, np.ndarray]]:
    """Each one's name and rows. A log of the usual size has none."""
    if not (recent := lineage.sources[-_RECENT_LOGS:]):
        return
    usual_rows = float(np.median([log.rows for log in recent]))
    places = np.flatnonzero(rows)
    numbers = None if intake.times is None else _numbers_by_time(intake.times[rows], recent)
    if numbers is None:
        numbers = _numbers_by_place(places, intake.hashed.file_starts, usual_rows)
    found, sizes = np.unique(numbers, return_counts=True)
    found = found[sizes >= _SMALLEST_SHARE * usual_rows]
    for number in found if len(found) > 1 else ():
        part = np.zeros(len(rows), bool)
        part[own := places[numbers == number]] = True
        if times := intake.time_range(part):
            yield f"its rows from {format_time(times[0])} to {format_time(times[1])}", part
        else:
            yield f"its rows {own[0] + 1:,} to {own[-1] + 1:,}", part
