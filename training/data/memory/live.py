"""Giving a training log its counted fields."""

from functools import cache
from itertools import chain

import numpy as np

from model_store.common.compiled import DoubleMatrix, KeyMatrix
from model_store.common.errors import UserError, quoted
from model_store.common.names import (
    JOINED_LABEL,
    JOINED_TIME,
    fold_name,
    is_named_like_an_item,
    name_words,
    plain_name,
)
from model_store.entities.counters.feed import Feed, key_fields
from model_store.features.counted import LISTED_CLICKS, Counted, Live
from model_store.features.schema import Schema
from model_store.features.types.base import Field
from model_store.features.types.lists import ListField
from model_store.features.types.number import NumberField
from model_store.recipe import Recipe
from training.data.inference.event_time import by_likelihood
from training.data.inference.role_table import Role
from training.data.log import Log
from training.data.memory.counting import amounts_of
from training.data.memory.recalling import category_keys, clock_times
from training.data.memory.selection import TimedRows, select_counters
from training.history.row_hashes import repeat_share
from training.readers.batch import Batch, column_named
from training.readers.reading import Reading

_MOST_ROWS = 1_000_000
# The feed counts as stopped after this long, or after three times the log's usual longest gap.
_SHORTEST_STOP = 1800
_REPEATING_SHARE = 0.1
_USER_WORDS = (
    "user uid visitor customer member subscriber viewer reader account cookie client device session"
).split()
_FEWEST_USERS = 50


def require_clock(schema: Schema, reading: Reading, cause: str) -> str:
    """The time field that requests carry. In joined feedback, that is not the log's event time."""
    base = reading.schema
    times = {fold_name(each.name): each.name for each in schema.sent_fields if each.type == "time"}
    names = [base and base.clock, schema.time]
    if schema.time == JOINED_TIME:
        names += [reading.recipe.time or None, base and base.time, *by_likelihood(times.values())]
    for name in names:
        if isinstance(name, str) and fold_name(name) in times:
            return times[fold_name(name)]
    raise UserError(
        f"{cause}, so the log needs an event time that is one of its fields. Name it with --time, "
        "and do not ignore it."
    )


def find_user(schema: Schema, roles: list[Role], reading: Reading) -> str | None:
    """By the settings or its name, or else the id with the most values that names no item."""
    names = [field.name for field in key_fields(schema) if not field.table]
    if reading.recipe.user:
        return column_named(reading.recipe.user, names, "a category that names the user")
    if reading.schema and reading.schema.user in names:
        return reading.schema.user
    sizes = {fold_name(role.name): role.distinct for role in roles}
    ids = [
        name
        for name in names
        if sizes.get(fold_name(name), 0) >= _FEWEST_USERS or name in schema.stored_fields
    ]
    ids.sort(key=lambda name: -sizes.get(fold_name(name), 0))
    named = (
        name
        for word in _USER_WORDS
        for name in ids
        if plain_name(name).startswith(word) or word in name_words(name)
    )
    others = (name for name in ids if len(ids) > 1 and not is_named_like_an_item(name))
    return next(chain(named, others), None)


def _latest_rows(log: Log, schema: Schema, negative_rate: float) -> TimedRows:
    seconds = np.concatenate(list(log.map(lambda batch, _: clock_times(batch, schema))))
    rows = np.flatnonzero(~np.isnan(seconds))
    rows = rows[np.argsort(seconds[rows], kind="stable")][-_MOST_ROWS:]
    is_chosen = np.zeros(log.rows, bool)
    is_chosen[rows] = True
    names = {fold_name(field.name) for field in key_fields(schema)}

    def read(batch: Batch, span: slice) -> tuple[KeyMatrix, DoubleMatrix]:
        batch = batch.take(np.flatnonzero(is_chosen[span]))
        return category_keys(batch, schema, names), amounts_of(batch, schema, negative_rate)

    keys, amounts = map(np.concatenate, zip(*log.map(read), strict=True))
    order = np.argsort(np.argsort(rows))
    return TimedRows(schema, keys[order], seconds[rows], amounts[order])


def _describe_feed(timed: TimedRows, recipe: Recipe) -> Live:
    schema, seconds = timed.schema, timed.seconds
    moments = np.unique(seconds)
    before = np.searchsorted(moments, seconds - recipe.live_delay, "right") - 1
    gaps = (seconds - recipe.live_delay - moments[before])[before >= 0]
    if len(gaps) < len(seconds) / 2:
        raise UserError(
            f"Counters see only events that are {recipe.live_delay:g} s older than a row, and most "
            "of this log's rows have none. Give a longer log, or lower `live_delay`."
        )
    assert schema.live
    feed = Feed.of(schema, [])
    keys = timed.keys.take([schema.column_of(each.name) for each in feed.rows.fields], axis=1)
    return schema.live.model_copy(
        update={
            "longest_gap": max(_SHORTEST_STOP, 3 * float(np.quantile(gaps, 0.999))),
            "repeats": repeat_share(feed.contents(keys, seconds)) > _REPEATING_SHARE,
        }
    )


def _field_for(counted: Counted, schema: Schema, place: int) -> Field:
    if not counted.counter.is_list:
        return NumberField(type="number", name=counted.name, column=place, counted=counted)
    if schema.field(item := counted.by[1]).type != "category":
        raise UserError(f"{quoted(counted.name)} lists {quoted(item)}, which must be a category.")
    return ListField(
        type="list",
        name=counted.name,
        column=place,
        counted=counted,
        length=LISTED_CLICKS,
        delimiter="|",
        shares=item,
    )


def add_counted_fields(log: Log, schema: Schema, reading: Reading) -> None:
    """Those that the settings name, or the version has, or else those that prove useful."""
    recipe, base = reading.recipe, reading.schema
    if not (categories := [field.name for field in key_fields(schema)]):
        raise UserError("Counters go by ids and categories, and the log has none.")
    label = schema.label
    if label == JOINED_LABEL:
        label = (base and base.live and base.live.label) or recipe.label or "click"
    schema.live = Live(
        label=label,
        impressions=schema.impressions,
        delay=recipe.live_delay,
        longest_gap=_SHORTEST_STOP,
    )
    timed = cache(lambda: _latest_rows(log, schema, recipe.negative_rate))
    if base and base.live:
        changes = {"delay": recipe.live_delay} | (
            {}
            if schema.label == JOINED_LABEL
            else {"label": label, "impressions": schema.impressions}
        )
        schema.live = base.live.model_copy(update=changes)
    else:
        schema.live = _describe_feed(timed(), recipe)

    if isinstance(recipe.live, list):
        wanted = [Counted.named(name, categories) for name in recipe.live]
    elif base and base.live:
        known = set(map(fold_name, categories))
        wanted = [
            f.counted for f in base.fields if f.counted and known.issuperset(f.counted.counter.by)
        ]
    else:
        wanted = []
    wanted = wanted or select_counters(timed())
    first = max(len(log.columns), *(field.column + 1 for field in schema.fields))
    unique = {each.name: each for each in wanted}.values()
    schema.fields += [_field_for(each, schema, first + at) for at, each in enumerate(unique)]
