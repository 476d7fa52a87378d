"""What a log says happened: each row's label, weight and time."""

import numpy as np

from model_store.bundle.reader import Bundle
from model_store.common.compiled import Doubles
from model_store.common.errors import quoted
from model_store.common.names import (
    JOINED_LABEL,
    JOINED_TIME,
    fold_name,
)
from model_store.features.cells.labels import LABEL_FORMS, read_labels
from model_store.features.cells.values import (
    AS_CATEGORY,
    AS_NUMBER,
    KNOWN,
    LEFT_OUT,
    MISSING,
    NOT_A_NUMBER,
)
from model_store.features.encoder import describe_problem
from model_store.features.schema import Schema
from model_store.features.types.time_styles import read_time_column
from model_store.recipe import Recipe
from training.common.outcomes import Outcomes
from training.readers.batch import Batch, matching
from training.readers.label_names import find_label, schema_for_logs

# What databases and languages write for a time that never came
_NO_YEAR = "(0000|0001|1900|1969|1970|9999)"
_NEVER = rf"^\s*(NaT\s*$|{_NO_YEAR}[-/.]\d\d[-/.]|\w+[-/. ]+\w+[-/., ]+{_NO_YEAR}\b)"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = rf"^\s*\d+[-/.]\w+[-/.]\d+|\b{_MONTH}\w*\b.*\b\d{{4}}\b"
_SMALLEST_EPOCH = 1e8


def _check(batch: Batch, name: str, good: np.ndarray, wanted: str) -> None:
    if not good.all():
        row = int(np.argmin(good))
        text = batch.cells([name]).text(row, 0).strip()
        found = f"has the value {quoted(text)}" if text else "has no value"
        raise batch.error(row, f"column {quoted(name)} {found}; {wanted}")


def _numbers(batch: Batch, name: str) -> Doubles:
    if not batch.ragged:
        batch.require(name)
    return batch.cells([name]).read(AS_NUMBER).numbers[:, 0]


def read_as_times(batch: Batch, name: str) -> tuple[Doubles, np.ndarray, np.ndarray]:
    """A label's numbers, which cells are blank, and which hold the time at which it came."""
    _, numbers, status = batch.cells([name]).read(AS_NUMBER).flat()
    is_blank = (status == MISSING) | (status == LEFT_OUT)
    is_time = numbers >= _SMALLEST_EPOCH
    if (status == NOT_A_NUMBER).any():
        column = batch.column(name)
        is_blank |= matching(column, _NEVER)
        is_time |= matching(column, _DATE) & ~is_blank
    return numbers, is_blank, is_time


def _read_further(batch: Batch, name: str, impressions: Doubles | None) -> Doubles:
    """NaN where it is blank."""
    numbers, is_blank, is_time = read_as_times(batch, name)
    if impressions is None:
        labels = np.where(is_time, 1.0, read_labels(batch.cells([name])))
        wanted = f"{LABEL_FORMS}, or the time at which it came"
    else:
        labels = np.where((numbers >= 0) & (numbers <= impressions), numbers / impressions, np.nan)
        wanted = "it must lie between 0 and the row's impressions"
    _check(batch, name, is_blank | ~np.isnan(labels), wanted)
    return np.asarray(labels)


def _with_blanks_read(labels: Doubles, clicks: Doubles) -> Doubles:
    """A blank is unknown only in a column that writes its zeros."""
    is_blank = np.isnan(labels)
    if is_blank.all():
        return labels
    if not (labels == 0).any():
        return np.nan_to_num(labels)
    if is_blank[clicks == 0].all():  # It is filled in only for clicks.
        return np.where(clicks == 0, 0, labels)
    return labels


def settled(outcomes: Outcomes, schema: Schema, times: Doubles | None) -> Outcomes:
    """For a whole log. A row whose window was open at the log's end has no label yet.

    Not even a positive one, since keeping those alone would raise the rate.
    """
    if schema.label == JOINED_LABEL:  # Joined feedback comes settled, by the clock.
        return outcomes
    also = {}
    for outcome in schema.outcomes:
        labels = outcomes.also[outcome.name]
        labels = _with_blanks_read(labels, outcomes.labels)
        if outcome.window and times is not None:
            labels = np.where(times + outcome.window > times.max(), np.nan, labels)
        also[outcome.name] = labels
    return outcomes._replace(also=also)


def read_outcomes(batch: Batch, schema: Schema, recipe: Recipe) -> Outcomes:
    labels = _numbers(batch, schema.label)
    if schema.impressions:
        weights = _numbers(batch, schema.impressions)
        good = np.isfinite(weights) & (weights > 0)
        _check(batch, schema.impressions, good, "impressions must be a number above 0")
        good = (labels >= 0) & (labels <= weights)
        _check(batch, schema.label, good, "clicks must lie between 0 and the row's impressions")
        labels = labels / weights
    else:
        labels = read_labels(batch.cells([schema.label]))
        wanted = f"{LABEL_FORMS} (for counts, set `impressions`)"
        _check(batch, schema.label, ~np.isnan(labels), wanted)
        weights = np.ones(len(batch))
    impressions = weights if schema.impressions else None
    also = {each.name: _read_further(batch, each.name, impressions) for each in schema.outcomes}
    if recipe.weight:
        given = _numbers(batch, recipe.weight)
        good = np.isfinite(given) & (given >= 0)
        _check(batch, recipe.weight, good, "a weight must be a number of at least 0")
        weights = weights * given
    if not recipe.group:
        return Outcomes(labels, weights, None, also)
    batch.require(recipe.group)
    groups = batch.cells([recipe.group]).read(AS_CATEGORY).keys[:, 0]
    return Outcomes(labels, weights, groups, also)


def read_event_times(batch: Batch, schema: Schema) -> Doubles:
    assert schema.time
    cells = batch.cells([schema.time])
    _, seconds, status = read_time_column(cells, schema.time_column)
    if status.max() > LEFT_OUT:
        row = int(np.argmax(status > LEFT_OUT))
        raise batch.error(row, describe_problem(schema.time, status[row, 0], cells.text(row, 0)))
    wanted = "every row needs its event time (or set time = false)"
    _check(batch, schema.time, status[:, 0] == KNOWN, wanted)
    return seconds[:, 0]


def schema_for_labelled(bundle: Bundle, columns: list[str], recipe: Recipe) -> Schema:
    """A version's schema, with the label and the event time that these columns offer."""
    schema = schema_for_logs(bundle)
    label, impressions = find_label(columns, recipe, schema)
    names = set(map(fold_name, columns))
    times = [name for name in (JOINED_TIME, schema.time) if name and fold_name(name) in names]
    changes = {"label": label, "impressions": impressions, "time": next(iter(times), None)}
    if changes["time"] == JOINED_TIME:
        changes |= {"time_format": None, "time_unit": "seconds"}
    return schema.model_copy(update=changes)
