"""A log of several days, or of several times the usual size, in parts that can be checked."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from model_store.bundle.lineage import Lineage, SourceLog
from model_store.common.compiled import Doubles, Ints
from model_store.common.text import format_time
from model_store.registry.jobs import Finding
from model_store.scoring.scorer import Scorer
from training.data.intake import Intake
from training.evaluate.data_check import check_log
from training.evaluate.profiling import Measured
from training.history.profile import Profile

_RECENT_LOGS = 7
_MOST_PARTS = 31
_SMALLEST_SHARE = 0.3
_FEWEST_ROWS = 2500
_GROSS_SURPRISE = 0.5
_DAY = 86400


class LogPart(NamedTuple):
    name: str
    rows: np.ndarray
    # Such a part varies more than the earlier logs did.
    is_smaller: bool


def _numbers_by_time(times: Doubles, recent: list[SourceLog]) -> Ints | None:
    spans = [log.last_time - log.first_time for log in recent if log.last_time and log.first_time]
    moments = np.unique(times)
    if not spans or len(moments) < 2:
        return None
    step = np.diff(moments).min()  # A day, if the log has only dates.
    span = moments[-1] - moments[0] + step
    is_larger = len(times) >= 1.5 * np.median([log.rows for log in recent])
    as_usual = round(span / (np.median(spans) + step)) if is_larger else 1
    # On a quiet site, a few users make up a day.
    days = round(span / _DAY) if len(times) / (span / _DAY) >= _FEWEST_ROWS else 1
    count = min(max(as_usual, days), _MOST_PARTS)
    return np.asarray((times - moments[0] + step / 2) * count // span, np.int64)


def _numbers_by_place(places: Ints, file_starts: Sequence[int], usual_rows: float) -> Ints:
    count = min(round(len(places) / usual_rows), _MOST_PARTS)
    files = np.searchsorted(file_starts, places, "right")
    if 1 < len(np.unique(files)) < 2 * count and count > 1:
        return files
    return np.arange(len(places)) * count // len(places)


def parts_of(intake: Intake, rows: np.ndarray, lineage: Lineage) -> Iterator[LogPart]:
    """A day's log of the usual size has none."""
    if not (recent := lineage.sources[-_RECENT_LOGS:]):
        return
    usual_rows = float(np.median([log.rows for log in recent]))
    places = np.flatnonzero(rows)
    numbers = None if intake.times is None else _numbers_by_time(intake.times[rows], recent)
    if numbers is None:
        numbers = _numbers_by_place(places, intake.hashed.file_starts, usual_rows)
    found, sizes = np.unique(numbers, return_counts=True)
    is_smaller = bool(np.median(sizes) < usual_rows / 2)
    found = found[sizes >= _SMALLEST_SHARE * min(usual_rows, np.median(sizes))]
    for number in found if len(found) > 1 else ():
        part = np.zeros(len(rows), bool)
        part[own := places[numbers == number]] = True
        if times := intake.time_range(part):
            name = f"its rows from {format_time(times[0])} to {format_time(times[1])}"
        else:
            name = f"its rows {own[0] + 1:,} to {own[-1] + 1:,}"
        yield LogPart(name, part, is_smaller)


def check_part(
    part: LogPart, now: Measured, earlier: list[Profile], scorer: Scorer
) -> list[Finding]:
    """Less the checks that a part may fail only for being a part."""
    unfair = {"unseen", "volume"}  # The later a part, the more of its ids are new.
    if part.is_smaller:
        unfair |= {"outlier", "distribution"}
        if abs(now.profile.surprise or 0) < _GROSS_SURPRISE:
            unfair.add("click_rate")
    return [
        finding.model_copy(update={"message": f"in {part.name}, {finding.message}"})
        for finding in check_log(now, earlier, scorer)
        if finding.check not in unfair
    ]
