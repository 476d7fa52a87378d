"""Times: a blend of knots over epoch seconds, plus a row each for the UTC hour and weekday."""

import calendar
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from model_store.common.compiled import (
    ByteMatrix,
    DoubleMatrix,
    Doubles,
    FloatMatrix,
    IdMatrix,
    IntMatrix,
    Ints,
    KeyMatrix,
    WritableIds,
    WritableWeights,
    kernel,
)
from model_store.common.names import name_words
from model_store.features.cells.times import TimeFormat, are_settled, read_times
from model_store.features.cells.values import AMBIGUOUS_DATE, AS_NUMBER, KNOWN, Cells, Readings
from model_store.features.types.base import Column, Encoding, EncodingStep, Guess, Place
from model_store.features.types.number import KnottedField

if TYPE_CHECKING:
    from model_store.features.types.sample import Sample

_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "at", "epoch", "stamp", "hour"}
_DATE = r"\d{1,4}[-/. ]+(\d{1,2}|[A-Za-z]{3,9})[-/., ]+\d{1,4}|^[A-Za-z]{3,9}\.? \d{1,2},? \d{4}"
_HOURS, _WEEKDAYS = 24, 7
_EPOCH_WEEKDAY = 3  # 1970 began on a Thursday, and Monday is 0.
_HOUR_SLOT, _WEEKDAY_SLOT = 2, 3
_SOME_TIME = 1_700_000_000
_PARSED_IN_A_SAMPLE = 2000


@kernel
def _encode_calendar(
    seconds: DoubleMatrix,
    status: ByteMatrix,
    places: IntMatrix,
    knot_counts: Ints,
    ids: WritableIds,
    slot_weights: WritableWeights,
) -> None:
    for field, (column, slot, missing_row, _) in enumerate(places):
        first_hour = missing_row + 1 + knot_counts[field]
        for record in range(len(seconds)):
            if status[record, column] == KNOWN:
                hours = np.int64(np.floor(seconds[record, column] / 3600))
                weekday = (hours // _HOURS + _EPOCH_WEEKDAY) % _WEEKDAYS
                ids[record, slot + _HOUR_SLOT] = first_hour + hours % _HOURS
                ids[record, slot + _WEEKDAY_SLOT] = first_hour + _HOURS + weekday
                slot_weights[record, slot + _HOUR_SLOT] = 1
                slot_weights[record, slot + _WEEKDAY_SLOT] = 1


def read_time_column(cells: Cells, format: TimeFormat | None) -> Readings:
    """Its `numbers` are epoch seconds."""
    read = cells.read(AS_NUMBER)
    read_times(cells, 0, read.numbers[:, 0], read.status[:, 0], format)
    return read


def _parse_some(sample: "Sample", format: TimeFormat | None) -> tuple[Doubles, np.ndarray]:
    _, seconds, status = read_time_column(sample.some_filled(_PARSED_IN_A_SAMPLE), format)
    return seconds[:, 0], status[:, 0]


def find_time_format(sample: "Sample") -> TimeFormat | None:
    """The one reading that the values allow, where their spelling alone does not tell."""
    candidates: list[TimeFormat] = []
    if sample.share(sample.matching(r"^\d{8}(\.0+)?$")) > 0.9:
        compact: list[TimeFormat] = ["yyyymmdd", "yymmddhh"]
        for format in compact:
            seconds, status = _parse_some(sample, format)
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


class TimeField(KnottedField):
    """Its own rows are the missing row, the knots, 24 hours and 7 weekdays."""

    options = ("format",)
    moves_with_time = True

    @classmethod
    def infer(cls, sample: "Sample") -> Guess | None:
        """Numbers are times only under a name that says so, since ids can look the same."""
        words = name_words(sample.name)
        _, numbers, status = sample.read(AS_NUMBER)
        numeric = sample.share(status == KNOWN) > 0.9
        if numeric and not (_TIME_WORDS.intersection(words) and words[-1] != "id"):
            return None
        if not numeric and sample.share(sample.matching(rf"^(\w{{3}},? )?({_DATE})")) < 0.9:
            return None
        if sample.share(sample.matching(r"^\d{1,3}([.-]\d{1,3}){2,3}(\.\*)?$")) > 0.5:
            return None  # Versions and addresses
        format = find_time_format(sample)
        seconds, status = _parse_some(sample, format)
        readable = (status == KNOWN) | (status == AMBIGUOUS_DATE)
        if numeric and not format:
            # Small numbers are durations or counts, unless the name says that they are dates.
            dated = {"date", "datetime", "timestamp"}.intersection(words)
            readable &= bool(dated) or np.nanmedian(numbers) > 1e8
            readable &= (seconds > 3e8) & (seconds < 4.2e9)
        return Guess(Column(type="time", format=format), "times") if readable.mean() > 0.9 else None

    @classmethod
    def complete(cls, column: Column, sample: "Sample") -> Column:
        return column.model_copy(update={"format": column.format or find_time_format(sample)})

    def fit(self, cells: Cells, knots: int, is_event_time: bool) -> None:
        if is_event_time:
            # Requests come after every logged event, so only its hour and weekday carry over.
            self.knots = [0.0]
        else:
            super().fit(cells, knots, is_event_time)

    @property
    def slots(self) -> int:
        return 4

    @property
    def own_rows(self) -> int:
        return super().own_rows + _HOURS + _WEEKDAYS

    @property
    def cycles(self) -> list[range]:
        first_weekday = self.own_rows - _WEEKDAYS
        return [range(first_weekday - _HOURS, first_weekday), range(first_weekday, self.own_rows)]

    @property
    def largest_total_weight(self) -> float:
        return 3

    def read(self, cells: Cells) -> Readings:
        return read_time_column(cells, self.format)

    @classmethod
    def encoder(cls, fields: list[Self], places: list[Place], index: KeyMatrix) -> EncodingStep:
        blend_knots = super().encoder(fields, places, index)
        plan = np.array(places)
        knot_counts = np.array([len(field.knots) for field in fields])
        formats = {place.column: field.format for field, place in zip(fields, places, strict=True)}

        def encode(batch: Encoding) -> None:
            cells, _, seconds, status, ids, slot_weights = batch
            settled = are_settled(seconds, status)
            for column, format in formats.items():
                if not settled[column]:
                    read_times(cells, column, seconds[:, column], status[:, column], format)
            blend_knots(batch)
            _encode_calendar(seconds, status, plan, knot_counts, ids, slot_weights)

        return encode

    def set_weekday(self, ids: np.ndarray, place: Place, rows: np.ndarray, seconds: float) -> None:
        """Give these encoded rows the weekday of that time."""
        first_weekday = place.missing_row + 1 + len(self.knots) + _HOURS
        weekday = (int(seconds // 86400) + _EPOCH_WEEKDAY) % _WEEKDAYS
        ids[rows, place.first_slot + _WEEKDAY_SLOT] = first_weekday + weekday

    def explain(self, number: float, rows: np.ndarray, slot_weights: np.ndarray) -> dict[str, Any]:
        first_hour = 1 + len(self.knots)
        weekday = rows[_WEEKDAY_SLOT] - first_hour - _HOURS
        return {
            "hour": int(rows[_HOUR_SLOT]) - first_hour,
            "weekday": calendar.day_name[int(weekday)],
        }

    def magnitudes(self, ids: IdMatrix, slot_weights: FloatMatrix) -> list[np.ndarray]:
        return [*super().magnitudes(ids, slot_weights), ids[:, _HOUR_SLOT], ids[:, _WEEKDAY_SLOT]]

    def draw(self, random: np.random.Generator, draw_category: Callable[[], str]) -> Any:
        seconds = super().draw(random, draw_category) or _SOME_TIME
        return datetime.fromtimestamp(seconds, UTC).isoformat()

    def make_example(self, category: str) -> Any:
        return "2025-01-31T18:30:00Z"
