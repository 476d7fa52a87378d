"""Whether a log follows on from those before it in time."""

from collections.abc import Iterator

import numpy as np

from model_store.bundle.reader import Bundle
from model_store.common.compiled import Doubles
from model_store.common.text import format_time
from model_store.registry.jobs import Finding
from training.data.intake import Intake

_LONGEST_GAP = 60 * 86400


def _leap(times: Doubles | None, rows: np.ndarray) -> tuple[str, str] | None:
    """Such as a clock that was a year ahead for some hours."""
    if times is None or len(moments := np.unique(times[rows])) < 2:
        return None
    at = np.argmax(gaps := np.diff(moments))
    if gaps[at] <= max(_LONGEST_GAP, 10 * (gaps.sum() - gaps[at])):
        return None
    return format_time(moments[at]), format_time(moments[at + 1])


def check_times(intake: Intake, rows: np.ndarray, bundle: Bundle) -> Iterator[Finding]:
    times, seen_until = intake.time_range(rows), bundle.manifest.lineage.seen_until
    if times is None or seen_until is None:
        return
    assert intake.hashed.times is not None
    # As given, since after a pause a few truly new rows can look like strays.
    first, last = times[0], float(intake.hashed.times[rows].max())
    learned = f"{bundle.version} has learned rows up to {format_time(seen_until)}"
    if last < seen_until:
        yield Finding(
            check="late",
            message=f"it is late: its new rows end at {format_time(last)}, and {learned}",
        )
    elif intake.schema.time == bundle.schema.time and first - seen_until > max(
        _LONGEST_GAP, 10 * (last - first)
    ):
        yield Finding(check="gap", message=f"it begins only at {format_time(first)}, and {learned}")
    elif leap := _leap(intake.times, rows):
        yield Finding(check="gap", message=f"its times leap from {leap[0]} to {leap[1]}")
