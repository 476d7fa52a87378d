"""What a log says happened: each row's label, weight and time."""

import numpy as np

from model_store.bundle.reader import Bundle
from model_store.common.compiled import Doubles
from model_store.common.errors import UserError, quoted
from model_store.common.names import (
    CLICK_NAMES,
    JOINED_LABEL,
    JOINED_TIME,
    PERHAPS_LABELS,
    fold_name,
    plain_name,
)
from model_store.features.cells.values import AS_BOOLEAN, AS_CATEGORY, AS_NUMBER, KNOWN, LEFT_OUT
from model_store.features.encoder import describe_problem
from model_store.features.schema import Schema
from model_store.features.types.timestamp import read_time_column
from model_store.recipe import Recipe, recipe_of
from training.common.outcomes import Outcomes
from training.readers.batch import Batch, column_named

_IMPRESSIONS = {"impressions", "imps"}


def find_label(columns: list[str], recipe: Recipe, base: Schema | None) -> tuple[str, str | None]:
    """The column of labels or clicks, and that of impressions if there is one."""
    named = {fold_name(name): name for name in columns}
    if JOINED_LABEL in named:
        return JOINED_LABEL, None
    if recipe.label:
        label = column_named(recipe.label, columns, "the label")
    elif base and fold_name(base.label) in named:
        label = named[fold_name(base.label)]
    else:
        found = [name for name in columns if plain_name(name) in CLICK_NAMES]
        found = found or [name for name in columns if plain_name(name) in PERHAPS_LABELS]
        if len(found) != 1:
            cause = "Several columns could be" if found else "No column is named as"
            names = ", ".join(map(quoted, (found or columns)[:50]))
            raise UserError(f"{cause} the label. Choose one with --label: {names}.")
        label = found[0]
    if recipe.impressions:
        return label, column_named(recipe.impressions, columns, "impressions")
    if base and base.impressions and fold_name(label) == fold_name(base.label):
        return label, named.get(fold_name(base.impressions))
    counted = [name for name in columns if plain_name(name) in _IMPRESSIONS]
    return label, counted[0] if counted and plain_name(label) == "clicks" else None


def _check(batch: Batch, name: str, good: np.ndarray, wanted: str) -> None:
    if not good.all():
        row = int(np.argmin(good))
        text = batch.cells([name]).text(row, 0).strip()
        found = f"has the value {quoted(text)}" if text else "has no value"
        raise batch.error(row, f"column {quoted(name)} {found}; {wanted}")


def _numbers(batch: Batch, name: str, rule: int = AS_NUMBER) -> Doubles:
    if not batch.ragged:
        batch.require(name)
    return batch.cells([name]).read(rule).numbers[:, 0]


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
        labels = np.where(labels == -1, 0, _numbers(batch, schema.label, AS_BOOLEAN))
        wanted = "a label is 0/1, -1/1, true/false or yes/no (for counts, set `impressions`)"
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
    _, seconds, status = read_time_column(cells, schema.time_format)
    if status.max() > LEFT_OUT:
        row = int(np.argmax(status > LEFT_OUT))
        raise batch.error(row, describe_problem(schema.time, status[row, 0], cells.text(row, 0)))
    wanted = "every row needs its event time (or set time = false)"
    _check(batch, schema.time, status[:, 0] == KNOWN, wanted)
    return seconds[:, 0]


def schema_for_labelled(bundle: Bundle, columns: list[str], recipe: Recipe) -> Schema:
    """A version's schema, with the label and the event time that these columns offer."""
    schema = bundle.schema
    if schema.label == JOINED_LABEL:  # Trained on feedback; logs still have their own label.
        own = {"label": bundle.outcome or "", "impressions": recipe_of(bundle).impressions}
        schema = schema.model_copy(update=own)
    label, impressions = find_label(columns, recipe, schema)
    names = set(map(fold_name, columns))
    times = [name for name in (JOINED_TIME, schema.time) if name and fold_name(name) in names]
    return schema.model_copy(
        update={"label": label, "impressions": impressions, "time": next(iter(times), None)}
    )
