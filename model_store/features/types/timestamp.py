"""Times: a blend of knots over epoch seconds, plus a row each for the UTC hour and weekday."""

import calendar
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from model_store.common.compiled import (
    ByteMatrix,
    DoubleMatrix,
    FloatMatrix,
    IdMatrix,
    IntMatrix,
    Ints,
    KeyMatrix,
    WritableIds,
    WritableWeights,
    kernel,
)
from model_store.features.cells.times import PER_SECOND, are_settled, read_times
from model_store.features.cells.values import (
    KNOWN,
    WRONG_UNIT,
    Cells,
    Readings,
)
from model_store.features.types.base import Column, Encoding, EncodingStep, Guess, Place
from model_store.features.types.number import KnottedField
from model_store.features.types.time_styles import guess_time, read_time_column, settle_time

if TYPE_CHECKING:
    from model_store.features.types.sample import Sample

_HOURS, _WEEKDAYS = 24, 7
_EPOCH_WEEKDAY = 3  # 1970 began on a Thursday, and Monday is 0.
_HOUR_SLOT, _WEEKDAY_SLOT = 2, 3
_EARLY_1970 = 5e6
_SOME_TIME = 1_700_000_000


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


class TimeField(KnottedField):
    """Its own rows are the missing row, the knots, 24 hours and 7 weekdays."""

    options = ("format", "unit", "early")
    moves_with_time = True

    @classmethod
    def infer(cls, sample: "Sample") -> Guess | None:
        return guess_time(sample)

    @classmethod
    def complete(cls, column: Column, sample: "Sample") -> Column:
        return settle_time(column, sample)

    @property
    def notes(self) -> list[str]:
        return [each for each in (self.format, self.unit) if each not in (None, "any")]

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
        return read_time_column(cells, self)

    def _read_in_place(self, batch: Encoding, column: int) -> None:
        seconds, status = batch.numbers[:, column], batch.status[:, column]
        # Seconds in place of milliseconds, or a year in place of either, would pass for 1970.
        is_modern = self.unit in PER_SECOND and not self.early
        is_number = seconds >= 1000
        read_times(batch.cells, column, seconds, status, self.format, self.unit)
        if is_modern:
            status[is_number & (seconds < _EARLY_1970)] = WRONG_UNIT

    @classmethod
    def encoder(cls, fields: list[Self], places: list[Place], index: KeyMatrix) -> EncodingStep:
        blend_knots = super().encoder(fields, places, index)
        plan = np.array(places)
        knot_counts = np.array([len(field.knots) for field in fields])
        by_column = {place.column: field for field, place in zip(fields, places, strict=True)}

        def encode(batch: Encoding) -> None:
            _, _, seconds, status, ids, slot_weights = batch
            settled = are_settled(seconds, status)
            for column, field in by_column.items():
                if not settled[column] or field.unit not in (None, "any", "seconds"):
                    field._read_in_place(batch, column)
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
