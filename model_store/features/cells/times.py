"""Times, in any usual spelling, to epoch seconds. A time without a zone is in UTC."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal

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
    Cells,
)

TimeFormat = Literal["day-first", "month-first", "yymmddhh", "yyyymmdd"]
_COMPACT = {"yymmddhh": "%y%m%d%H", "yyyymmdd": "%Y%m%d"}
# Epoch seconds reach this in the year 5138; epoch milliseconds passed it in 1973.
_LARGEST_SECONDS = 1e11
_SHORT = 1e8  # Eight digits or fewer
_LONGEST_TEXT = 64
_SPREADSHEET_DAYS_TO_1970 = 25569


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


@lru_cache(maxsize=1 << 16)
def _parse(text: str, format: TimeFormat | None) -> tuple[float, int]:
    try:
        if format in _COMPACT and len(text) == 8:
            return _seconds(datetime.strptime(text, _COMPACT[format])), KNOWN
        try:
            return _seconds(datetime.fromisoformat(text)), KNOWN
        except ValueError:
            return _parse_spelt_out(text, format)
    except (ValueError, ArithmeticError):
        return np.nan, NOT_A_TIME


def _read_short(number: float, format: TimeFormat | None) -> tuple[float, int]:
    """A number that as epoch seconds would lie around 1970 is more likely a date."""
    if format in _COMPACT:
        return _parse(f"{number:08.0f}", format)
    if 20_000 <= number <= 80_000:  # A spreadsheet's count of days, from 1954 to 2119
        return round((number - _SPREADSHEET_DAYS_TO_1970) * 86400), KNOWN
    if 19e6 <= number < 21e6 and (date := _parse(f"{number:.0f}", "yyyymmdd"))[1] == KNOWN:
        return date
    return number, KNOWN


def are_settled(numbers: DoubleMatrix, status: ByteMatrix) -> np.ndarray:
    """Which columns, read as numbers, hold only gaps and epoch seconds, so need no `read_times`."""
    plain = (
        (status == MISSING)
        | (status == LEFT_OUT)
        | (numbers >= _SHORT) & (numbers < _LARGEST_SECONDS)
    )
    return np.asarray(plain.all(axis=0))


def read_times(
    cells: Cells, column: int, numbers: Doubles, status: Bytes, format: TimeFormat | None
) -> None:
    """Turn a column that was read as numbers into epoch seconds, in place."""
    short = np.flatnonzero(np.abs(numbers) < _SHORT)
    if len(short):
        distinct, which = np.unique(numbers[short], return_inverse=True)
        times = np.array([_read_short(number, format) for number in distinct])
        numbers[short], status[short] = times[which].T
    for _ in ("milliseconds", "microseconds", "nanoseconds"):
        finer = np.abs(numbers) >= _LARGEST_SECONDS
        if not finer.any():
            break
        numbers[finer] /= 1000
    else:
        status[np.abs(numbers) >= _LARGEST_SECONDS] = NOT_A_TIME
    rows = np.flatnonzero(status == NOT_A_NUMBER)
    if len(rows):
        spans = zip(cells.starts[rows, column].tolist(), cells.ends[rows, column].tolist())  # noqa: B905
        data = cells.data.data
        texts = (str(data[start:end], "utf-8").strip() for start, end in spans)
        parsed = [_parse(text if len(text) <= _LONGEST_TEXT else "", format) for text in texts]
        numbers[rows], status[rows] = np.array(parsed).T
