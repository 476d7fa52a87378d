"""Whether a column holds times, and how it writes them."""

from typing import TYPE_CHECKING

import numpy as np

from model_store.common.compiled import Doubles
from model_store.common.names import name_words
from model_store.features.cells.times import (
    PER_SECOND,
    SPREADSHEET_DAYS,
    YEAR_2200,
    TimeFormat,
    TimeUnit,
    from_digits,
    read_times,
)
from model_store.features.cells.values import AMBIGUOUS_DATE, AS_NUMBER, KNOWN, Cells, Readings
from model_store.features.types.base import Column, Guess

if TYPE_CHECKING:
    from model_store.features.types.sample import Sample

_DATE_WORDS = {"date", "datetime", "timestamp", "birthdate", "birthday", "birth", "dob", "born"}
_TIME_WORDS = _DATE_WORDS | {"time", "ts", "dt", "at", "epoch", "stamp", "hour"}
_DATE = (
    r"\d{1,4}[-/. ]+(\d{1,2}|[A-Za-z]{3,9})[-/., ]+\d{1,4}|\d{8}T\d{4}"
    r"|[A-Za-z]{3,9}\.? +\d{1,2},? (\d{4}|\d\d:\d\d)"
)
_YEAR_1980, _YEAR_2000 = 3.2e8, 9.5e8
_PARSED_IN_A_SAMPLE = 2000


def is_named_like_a_time(name: str) -> bool:
    words = name_words(name)
    return bool(_TIME_WORDS.intersection(words)) and words[-1] != "id"


def read_time_column(cells: Cells, how: Column) -> Readings:
    """Its `numbers` are epoch seconds."""
    read = cells.read(AS_NUMBER, how.gap_keys)
    read_times(cells, 0, read.numbers[:, 0], read.status[:, 0], how.format, how.unit)
    return read


def _parse_some(sample: "Sample", how: Column) -> tuple[Doubles, np.ndarray]:
    _, seconds, status = read_time_column(sample.some_filled(_PARSED_IN_A_SAMPLE), how)
    return seconds[:, 0], status[:, 0]


def _find_unit(sample: "Sample") -> TimeUnit:
    numbers = sample.read(AS_NUMBER).numbers
    sizes = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
    if len(sizes) < sample.filled.sum() / 2 or not len(sizes):
        return "any"
    if SPREADSHEET_DAYS[0] <= sizes.min() and sizes.max() <= SPREADSHEET_DAYS[1]:
        return "days"
    if np.isfinite(from_digits(sizes)).all() and len(sizes) > 1:
        return "digits"
    # Not the largest, which may be a year 9999 that means "never".
    large = np.quantile(sizes, 0.9)
    unit = next((unit for unit, count in PER_SECOND.items() if large / count < YEAR_2200), None)
    if not unit:
        return "any"
    seconds = sizes / PER_SECOND[unit]
    others = (seconds > _YEAR_2000 / 1000) & (seconds < YEAR_2200 / 1000) | (seconds > 1e12)
    is_mixed = others.any() and (seconds[~others] > _YEAR_2000).all()
    return "any" if is_mixed else unit


def _find_format(sample: "Sample") -> TimeFormat | None:
    """The one reading that the values allow, where their spelling alone does not tell."""
    candidates: list[TimeFormat] = []
    if sample.share(sample.matching(r"^\d{8}(\.0+)?$")) > 0.9:
        compact: list[TimeFormat] = ["yyyymmdd", "yymmddhh"]
        for format in compact:
            seconds, status = _parse_some(sample, Column(type="time", format=format))
            if (status == KNOWN).all() and seconds.min() > -2.3e9 and seconds.max() < 4e9:
                candidates.append(format)
        if len(candidates) == 2:
            return "yymmddhh" if "hour" in name_words(sample.name) else "yyyymmdd"
    else:
        over_12 = r"(1[3-9]|[23]\d)"
        if sample.matching(rf"^{over_12}[-/ ]\d\d?[-/ ]").any():
            candidates.append("day-first")
        if sample.matching(rf"^\d\d?[-/. ]{over_12}[-/. ]").any():
            candidates.append("month-first")
    return candidates[0] if len(candidates) == 1 else None


def settle_time(column: Column, sample: "Sample") -> Column:
    """With its format and its unit, where those are open."""
    format = column.format or _find_format(sample)
    unit = column.unit or ("any" if format else _find_unit(sample))
    column = column.model_copy(update={"format": format, "unit": unit})
    if unit in PER_SECOND:
        seconds = sample.read(AS_NUMBER).numbers / PER_SECOND[unit]
        column.early |= bool(((seconds != 0) & (seconds < _YEAR_1980)).any())
    return column


def guess_time(sample: "Sample") -> Guess | None:
    """Numbers are times only under a name that says so, since ids can look the same."""
    words = name_words(sample.name)
    _, numbers, status = sample.read(AS_NUMBER)
    numeric = sample.share(status == KNOWN) > 0.9
    is_named = is_named_like_a_time(sample.name)
    if numeric and not is_named:
        return None
    is_date = sample.matching(rf"^(\w{{3}},? )?({_DATE})")
    if not numeric and sample.share(is_date | (is_named & (status == KNOWN))) < 0.9:
        return None
    is_dotted = sample.share(sample.matching(r"^\d{1,3}([.-]\d{1,3}){2,3}(\.\*)?$")) > 0.5
    if is_dotted and not (is_named or "day" in words):
        return None  # Versions and addresses
    column = settle_time(Column(type="time"), sample)
    seconds, status = _parse_some(sample, column)
    readable = (status == KNOWN) | (status == AMBIGUOUS_DATE)
    if numeric and not column.format:
        # Small numbers are durations or counts, unless the name says that they are dates.
        is_dated = bool(_DATE_WORDS.intersection(words))
        readable &= np.nanmedian(np.abs(numbers)) > 1e8 or (is_dated and column.unit == "days")
        readable &= (seconds > (-2.3e9 if is_dated else 3e8)) & (seconds < 4.2e9)
    # Dates that cannot be read stay times under a name that says so, and encoding reports them.
    is_unread = is_named and not is_dotted and sample.share(is_date) > 0.9
    return Guess(column, "times") if readable.mean() > 0.9 or is_unread else None
