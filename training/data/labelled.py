"""A log's batches with their labels in one form, and without the rows that say nothing."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from model_store.common.compiled import Doubles
from model_store.common.errors import UserError, quoted
from model_store.features.cells.from_json import keys_of_markers
from model_store.features.cells.values import AS_NUMBER, LEFT_OUT, MISSING
from model_store.features.types.time_styles import is_named_like_a_time
from training.data.labels import read_as_times
from training.readers import read_batches
from training.readers.batch import Batch
from training.readers.label_names import find_label
from training.readers.reading import Reading

_DASHES = ("-", "--")


def _counted(batch: Batch, clicks: str, impressions: str, reading: Reading) -> Batch:
    """Reports leave a count of 0 blank, and list what was never shown."""
    _, numbers, status = batch.cells([clicks, impressions]).read(
        AS_NUMBER, keys_of_markers(_DASHES)
    )
    is_blank = (status == MISSING) | (status == LEFT_OUT)
    is_empty = (is_blank | (numbers == 0)).all(axis=1)
    was_blank = is_blank[:, 0]
    if was_blank.any():
        batch = batch.with_column(clicks, pc.if_else(was_blank, "0", batch.column(clicks)))
    reading.count("Rows skipped as having no impressions", is_empty.sum())
    reading.count("Blank counts of clicks, read as 0", (was_blank & ~is_empty).sum())
    return batch.without(is_empty)


class _Labels:
    """For one file, whose labels are all of one kind."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._negatives: dict[float, Callable[[], str]] = {}
        self._are_times: bool | None = None

    def _check_negatives(self, batch: Batch, numbers: Doubles) -> None:
        for value in (-1, 0):
            if value not in self._negatives and (numbers == value).any():
                self._negatives[value] = partial(batch.place, int(np.argmax(numbers == value)))
        if len(self._negatives) > 1:
            raise UserError(
                f"{batch.path}: column {quoted(self._name)} has both -1 ({self._negatives[-1]()}) "
                f"and 0 ({self._negatives[0]()}). A label has two values; if one of these means "
                "that a row was never shown or has no label, remove those rows."
            )

    def as_binary(self, batch: Batch) -> Batch:
        """A click may be recorded as the time at which it came."""
        numbers, is_blank, is_time = read_as_times(batch, self._name)
        is_blank |= numbers == 0
        if self._are_times is None:
            is_likely = is_time.any() or is_named_like_a_time(self._name)
            self._are_times = bool(is_likely and (is_time | is_blank).all())
        if not self._are_times:
            self._check_negatives(batch, numbers)
            return batch
        column = pc.if_else(is_time, "1", pc.if_else(is_blank, "0", batch.column(self._name)))
        return batch.with_column(self._name, column)


def _of_one_file(batches: Iterator[Batch], reading: Reading) -> Iterator[Batch]:
    first = next(batches)
    label, impressions = find_label(first.table.column_names, reading.recipe, reading.schema)
    labels = _Labels(label)
    for batch in chain([first], batches):
        if not batch.has(label) or not batch.has(impressions or label):
            yield batch  # Reading its outcomes names the row.
        elif impressions:
            yield _counted(batch, label, impressions, reading)
        else:
            yield labels.as_binary(batch)


def read_labelled(paths: list[Path], reading: Reading) -> Iterator[Batch]:
    rows = 0
    for _, batches in groupby(read_batches(paths, reading), attrgetter("path")):
        for batch in filter(len, _of_one_file(batches, reading)):
            rows += len(batch)
            yield batch
    if not rows:
        raise UserError("No row of the log has any impressions.")
