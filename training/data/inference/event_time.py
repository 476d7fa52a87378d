"""Which column says when each row happened."""

from collections.abc import Iterable

from model_store.common.errors import UserError, quoted
from model_store.common.names import JOINED_TIME, fold_name, name_words, plain_name
from model_store.features.schema import Schema
from model_store.features.types.base import Column
from model_store.features.types.sample import Sample
from model_store.features.types.time_styles import settle_time
from model_store.features.types.timestamp import TimeField
from model_store.recipe import Recipe
from training.data.log import Log
from training.readers.reading import Reading

# Names as their words, joined; the likeliest first.
_EXACT = (
    *("eventtime", "eventtimestamp", "eventts", "impressiontime", "requesttime", "timestamp"),
    *("ts", "time", "datetime"),
)
_COARSE = ("hour", "date", "dt", "day", "ds")
_EVENT_WORDS = {
    *("event", "impression", "imp", "request", "req", "show", "shown", "served", "display"),
    *(
        "view",
        "exposure",
        "log",
        "logged",
        "click",
        "created",
        "occurred",
        "server",
        "utc",
        "local",
    ),
}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "at", "on", "ms", "epoch"}


def _rank(name: str) -> int | None:
    """None unless all its words speak of an event or a time, as `user_created_at` does not."""
    plain, words = plain_name(name), set(name_words(name))
    if plain in _EXACT:
        return _EXACT.index(plain)
    if plain in _COARSE:
        return len(_EXACT) + 2 + _COARSE.index(plain)
    if words & _TIME_WORDS and words <= _EVENT_WORDS | _TIME_WORDS:
        return len(_EXACT) + bool(words & {"date", "dt"})
    return None


def by_likelihood(names: Iterable[str]) -> list[str]:
    """Those that could name an event time, the likeliest first."""
    ranks = {name: rank for name in names if (rank := _rank(name)) is not None}
    return sorted(ranks, key=ranks.__getitem__)


def _likeliest(recipe: Recipe, schema: Schema, samples: dict[str, Sample]) -> str | None:
    times = {fold_name(field.name) for field in schema.fields if isinstance(field, TimeField)}

    def holds_times(name: str) -> bool:
        # One day's date is constant, and so no field, but it still orders the days.
        is_open = recipe.column(name) is None and name != schema.label
        return fold_name(name) in times or bool(is_open and TimeField.infer(samples[name]))

    found = list(filter(holds_times, by_likelihood(samples)))
    complete = [name for name in found if samples[name].filled.all()]
    if not recipe.windows or complete:
        return next(iter(complete), None)
    if not found:
        raise UserError(
            f"{quoted(next(iter(recipe.windows)))} has a window, but the log has no event time. "
            "Name its column with `time`, or set time = false if every row's window has closed."
        )
    return found[0]  # Reading it names the row that lacks one.


def choose_event_time(
    log: Log, reading: Reading, schema: Schema, samples: dict[str, Sample]
) -> None:
    recipe, base = reading.recipe, reading.schema
    if log.has(JOINED_TIME):
        schema.time = JOINED_TIME
    elif recipe.time:
        schema.time = log.name(recipe.time, "the event time")
    elif recipe.time is None and (not base or base.time):  # A lineage without one stays so.
        schema.time = _likeliest(recipe, schema, samples)
    if schema.time:
        times = (field for field in schema.fields if isinstance(field, TimeField))
        own = (field for field in times if fold_name(field.name) == fold_name(schema.time))
        how = next(own, None) or settle_time(Column(type="time"), samples[schema.time])
        schema.time_format, schema.time_unit = how.format, how.unit
