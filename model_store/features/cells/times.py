"""Times, in any usual spelling, to epoch seconds. A time without a zone is in UTC."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal
from zoneinfo import ZoneInfo

import numpy as np
from dateutil import parser

from model_store.common.compiled import ByteMatrix, Bytes, DoubleMatrix, Doubles
from model_store.features.cells.values import (
    AMBIGUOUS_DATE,
    KNOWN,
    LEFT_OUT,
    MISSING,
    NOT_A_NUMBER,
    NOT_A_TIME,
    WRONG_ORDER,
    WRONG_UNIT,
    Cells,
)

TimeFormat = Literal["day-first", "month-first", "yymmddhh", "yyyymmdd"]
# "days" are a spreadsheet's. "digits" are yyyymmddhh, perhaps with minutes, seconds and more.
# With "any", a number's size tells its unit, as it can from 1973 on.
TimeUnit = Literal[
    "seconds", "milliseconds", "microseconds", "nanoseconds", "days", "digits", "any"
]
PER_SECOND: dict[TimeUnit, float] = {
    "seconds": 1,
    "milliseconds": 1e3,
    "microseconds": 1e6,
    "nanoseconds": 1e9,
}
SPREADSHEET_DAYS = (20_000, 80_000)  # From 1954 to 2119
YEAR_2200 = 7.3e9
_YEAR_10000 = 2.6e11
_COMPACT = {"yymmddhh": "%y%m%d%H", "yyyymmdd": "%Y%m%d"}
# Epoch seconds reach this in the year 5138; epoch milliseconds passed it in 1973.
_LARGEST_SECONDS = 1e11
_SHORT = 1e8  # Eight digits or fewer
_LONGEST_TEXT = 96
_SPREADSHEET_DAYS_TO_1970 = 25569


_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/. ](\d\d?)[-/. ]")
_MONTH_PLACES: dict[TimeFormat | None, int] = {"month-first": 1, "day-first": 2}
_NAMED_ZONE = re.compile(r"([^A-Za-z]*T?[\d:.]+) ([A-Z]\w+(?:/[\w-]+)+)")
_JAVASCRIPT_ZONE = re.compile(r"(?:GMT|UTC)([+-][\d:]+)(?: \(.*\))?$")
_RESPELLINGS = [
    (re.compile(r"\[[\w/+-]+\]$"), ""),  # Java names the zone after the offset.
    (re.compile(r"(?<= [+-]\d{4}) [A-Z]+$"), ""),  # So does Go.
    (re.compile(r"(?<=/\d{4}):(?=\d\d:)"), " "),  # Web servers
    (re.compile(r" (\d\d)\.(\d\d)\.(\d\d)(?=(\.\d+)? [AP]M)"), r" \1:\2:\3"),  # Oracle
]


def _zone(name: str | None, offset: int | None) -> int:
    """Abbreviations such as CST name several zones, and dateutil would take the machine's."""
    if name and offset is None:
        raise ValueError(name)
    return offset or 0


def _seconds(time: datetime) -> float:
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


def _parse_spelt_out(text: str, format: TimeFormat | None) -> tuple[float, int]:
    def parse(day_first: bool, default: datetime = datetime(2000, 1, 1)) -> datetime:
        return parser.parse(text, default=default, dayfirst=day_first, tzinfos=_zone)

    year_first = text[:4].isdigit()
    day_first = not year_first and (format == "day-first" or (not format and "." in text[:3]))
    time = parse(day_first)
    if time != parse(day_first, datetime(2004, 3, 3)):
        return np.nan, NOT_A_TIME  # A part of the date came from the default.
    if not (year_first or day_first or format == "month-first") and time != parse(True):
        return np.nan, AMBIGUOUS_DATE
    return _seconds(time), KNOWN


def _parse_other(text: str, format: TimeFormat | None, is_strict: bool) -> tuple[float, int]:
    found = _DAY_AND_MONTH.match(text)
    if is_strict and found and format in _MONTH_PLACES and int(found[_MONTH_PLACES[format]]) > 12:
        return np.nan, WRONG_ORDER
    if found := _NAMED_ZONE.fullmatch(text):
        local = datetime.fromisoformat(found[1]).replace(tzinfo=ZoneInfo(found[2]))
        return local.timestamp(), KNOWN
    if is_strict:  # dateutil reads the sign of `GMT+0100` as POSIX does, which is the other way.
        text = _JAVASCRIPT_ZONE.sub(r"\1", text)
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return _parse_spelt_out(text, format)


@lru_cache(maxsize=1 << 16)
def _parse(text: str, format: TimeFormat | None, is_strict: bool = False) -> tuple[float, int]:
    try:
        if format in _COMPACT and len(text) == 8:
            return _seconds(datetime.strptime(text, _COMPACT[format])), KNOWN
        try:
            return _seconds(datetime.fromisoformat(text)), KNOWN
        except ValueError:
            return _parse_other(text, format, is_strict)
    except (ValueError, ArithmeticError, LookupError, OSError):
        return np.nan, NOT_A_TIME


def _from_days(days: Doubles | float) -> Doubles:
    return np.asarray(np.round((days - _SPREADSHEET_DAYS_TO_1970) * 86400))


def _read_short(
    number: float, format: TimeFormat | None, unit: TimeUnit | None
) -> tuple[float, int]:
    """A number that as epoch seconds would lie around 1970 is more likely a date."""
    if format in _COMPACT:
        return _parse(f"{number:08.0f}", format)
    if SPREADSHEET_DAYS[0] <= number <= SPREADSHEET_DAYS[1]:
        return float(_from_days(number)), KNOWN
    if 19e6 <= number < 21e6 and (date := _parse(f"{number:.0f}", "yyyymmdd"))[1] == KNOWN:
        return date
    return number, NOT_A_TIME if unit and number else KNOWN


def _read_by_size(
    numbers: Doubles, status: Bytes, format: TimeFormat | None, unit: TimeUnit | None
) -> None:
    short = np.flatnonzero(np.abs(numbers) < _SHORT)
    if len(short):
        distinct, which = np.unique(numbers[short], return_inverse=True)
        times = np.array([_read_short(number, format, unit) for number in distinct])
        numbers[short], status[short] = times[which].T
    for _ in ("milliseconds", "microseconds", "nanoseconds"):
        finer = np.abs(numbers) >= _LARGEST_SECONDS
        if not finer.any():
            break
        numbers[finer] /= 1000
    else:
        status[np.abs(numbers) >= _LARGEST_SECONDS] = NOT_A_TIME


def from_digits(numbers: Doubles) -> Doubles:
    """Infinite where they are no such time."""
    with np.errstate(all="ignore"):
        whole = np.round(numbers * 10 ** (13 - np.floor(np.log10(numbers))), 3)
    is_time = (numbers >= 1e9) & (whole >= 19e12) & (whole < 21e12)
    whole = np.where(is_time, whole, 0).astype(np.int64)
    month, day, hour, minute, second = (whole // 100**place % 100 for place in range(4, -1, -1))
    is_time &= (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31) & (hour < 24) & (minute < 60)
    months = (whole // 10**10 - 1970) * 12 + month - 1
    days = months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64) + day - 1
    seconds = ((days * 24 + hour) * 60 + minute) * 60 + second
    return np.where(is_time, seconds, np.where(np.isnan(numbers), np.nan, np.inf))


def _read_in_unit(numbers: Doubles, status: Bytes, unit: TimeUnit) -> None:
    with np.errstate(over="ignore"):
        if unit == "digits":
            numbers[:] = from_digits(numbers)
        else:
            numbers[:] = _from_days(numbers) if unit == "days" else numbers / PER_SECOND[unit]
    status[np.abs(numbers) >= _YEAR_10000] = WRONG_UNIT


def are_settled(numbers: DoubleMatrix, status: ByteMatrix) -> np.ndarray:
    """Which columns, read as numbers, hold only gaps and epoch seconds, so need no `read_times`."""
    plain = (status == MISSING) | (status == LEFT_OUT) | (numbers >= _SHORT) & (numbers < YEAR_2200)
    return np.asarray(plain.all(axis=0))


def read_times(
    cells: Cells,
    column: int,
    numbers: Doubles,
    status: Bytes,
    format: TimeFormat | None,
    unit: TimeUnit | None,
) -> None:
    """Turn a column that was read as numbers into epoch seconds, in place.

    Bundles of release 0.1.0 have no unit. That is "any", with small numbers as seconds, and
    a month past 12 as the day.
    """
    if unit in (None, "any"):
        _read_by_size(numbers, status, format, unit)
    else:
        _read_in_unit(numbers, status, unit)
    rows = np.flatnonzero(status == NOT_A_NUMBER)
    if len(rows):
        spans = zip(cells.starts[rows, column].tolist(), cells.ends[rows, column].tolist())  # noqa: B905
        data = cells.data.data
        texts = (str(data[start:end], "utf-8").strip() for start, end in spans)
        short = (text if len(text) <= _LONGEST_TEXT else "" for text in texts)
        parsed = [_parse(text, format, unit is not None) for text in short]
        numbers[rows], status[rows] = np.array(parsed).T
