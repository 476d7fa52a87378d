"""What a log says happened: each row's label, weight and time."""

import numpy as np

from model_store.bundle.reader import Bundle
from model_store.common.compiled import Doubles
from model_store.common.errors import quoted
from model_store.common.names import (
    JOINED_TIME,
    fold_name,
)
from model_store.features.cells.labels import LABEL_FORMS, read_labels
from model_store.features.cells.values import AS_CATEGORY, AS_NUMBER, KNOWN, LEFT_OUT
from model_store.features.encoder import describe_problem
from model_store.features.schema import Schema
from model_store.features.types.time_styles import read_time_column
from model_store.recipe import Recipe
from training.common.outcomes import Outcomes
from training.readers.batch import Batch
from training.readers.label_names import find_label, schema_for_logs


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
    if recipe.weight:
        given = _numbers(batch, recipe.weight)
        good = np.isfinite(given) & (given >= 0)
        _check(batch, recipe.weight, good, "a weight must be a number of at least 0")
        weights = weights * given
    if not recipe.group:
        return Outcomes(labels, weights)
    batch.require(recipe.group)
    return Outcomes(labels, weights, batch.cells([recipe.group]).read(AS_CATEGORY).keys[:, 0])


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
