"""Which column is the label, which is the event time, and what each of the others is."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.errors import UserError, nearest, quoted
from model_store.common.names import JOINED_REQUEST, JOINED_TIME, fold_name, name_words, plain_name
from model_store.common.text import format_table
from model_store.features.cells.values import AS_CATEGORY
from model_store.features.schema import FIELD_TYPES, Schema, make_field
from model_store.features.types.base import Column, Field, Guess
from model_store.features.types.category import CategoryField
from model_store.features.types.number import NumberField
from model_store.features.types.sample import Sample
from model_store.features.types.timestamp import TimeField, find_time_format
from model_store.recipe import Recipe
from training.common.outcomes import join_outcomes
from training.data.inference.guessing import guess_type
from training.data.labels import find_label, read_outcomes
from training.data.log import Log
from training.readers.batch import column_named

_SAMPLE_ROWS = 50_000
_MAX_FIELDS = 1000
# Names as their words, joined.
_HISTORY_WORDS = {"history", "hist", "sequence", "seq"}
_EVENT_TIMES = (
    *("eventtime", "eventtimestamp", "eventts", "impressiontime", "requesttime", "timestamp"),
    *("ts", "time", "datetime", "hour", "date", "dt", "day"),
)


@dataclass
class Role:
    name: str
    role: str
    reason: str
    distinct: int
    missing_share: float


def _with_rare_values(log: Log, sample: Sample) -> Sample:
    """A column that is constant in the sample may not be in the log."""
    others = log.map(lambda batch, _: pc.unique(batch.column(sample.name).fill_null(""))[:1000])
    distinct = pc.unique(pa.chunked_array(list(others)))
    return Sample.of(
        sample.name,
        distinct.take(np.arange(len(distinct)).repeat(2)),
        np.zeros(2 * len(distinct)),
        log.weighted_items,
    )


def _item_keys(sample: Sample, field: Field) -> np.ndarray:
    keys = field.vocabulary_items(sample.first(20_000)).read(AS_CATEGORY).keys
    return np.unique(keys[keys > 0])


def _share_vocabularies(fields: list[Field], samples: dict[str, Sample]) -> None:
    """A history uses the vocabulary of the one category field that its sample's items come from."""
    categories = {field.name: field for field in fields if isinstance(field, CategoryField)}
    for field in (field for field in fields if "shares" in field.options):
        if field.shares:
            field.shares = column_named(
                field.shares, list(categories), f"a category for {field.name!r} to share"
            )
        elif samples and _HISTORY_WORDS.intersection(name_words(field.name)):
            items = _item_keys(samples[field.name], field)
            owners = [
                name
                for name, other in categories.items()
                if np.isin(items, _item_keys(samples[name], other)).mean() > 0.5
            ]
            field.shares = owners[0] if len(owners) == 1 else None


def _find_event_time(log: Log, recipe: Recipe, schema: Schema, samples: dict[str, Sample]) -> None:
    if log.has(JOINED_TIME):
        schema.time = JOINED_TIME
    elif recipe.time:
        schema.time = log.name(recipe.time, "the event time")
    elif recipe.time is None:
        times = {plain_name(field.name) for field in schema.fields if isinstance(field, TimeField)}
        complete = {plain_name(name): name for name, each in samples.items() if each.filled.all()}
        # One day's date is constant, and so no field, but it still orders the days.
        configured = set(map(fold_name, recipe.columns))
        times |= {
            name
            for name in complete.keys() & set(_EVENT_TIMES) - times
            if fold_name(complete[name]) not in configured
            and TimeField.infer(samples[complete[name]])
        }
        named = (complete.get(name) for name in _EVENT_TIMES if name in times)
        schema.time = next(filter(None, named), None)
    if schema.time:
        formats = [
            field.format
            for field in schema.fields
            if fold_name(field.name) == fold_name(schema.time)
        ]
        schema.time_format = formats[0] if formats else find_time_format(samples[schema.time])


class _Chooser:
    """What the settings, and the version whose fields are kept, say about each column."""

    def __init__(self, log: Log, recipe: Recipe, base: Schema | None) -> None:
        self.log = log
        self.has_base = base is not None
        self.inherited = {fold_name(field.name): field for field in base.fields} if base else {}
        self.configured = {fold_name(name): how for name, how in recipe.columns.items()}
        self.optional = set(map(fold_name, recipe.optional))
        self.fixed = {fold_name(name): str(value) for name, value in recipe.training_only.items()}
        for name in [*recipe.columns, *recipe.keep, *recipe.optional, *recipe.training_only]:
            # Inherited settings may speak of columns that a later log lacks.
            ignored = self.configured.get(fold_name(name)) == "ignore"
            if not (base and (ignored or fold_name(name) in self.inherited or name in recipe.keep)):
                log.name(name, "named in the settings")

    def guess(self, sample: Sample) -> Guess:
        how = self.configured.get(fold_name(sample.name))
        known = self.inherited.get(fold_name(sample.name))
        if how == "ignore":
            return Guess(None, "configured")
        if known and (how is None or how.type == known.type):
            changes = how.model_dump(exclude_defaults=True) if how else {}
            return Guess(
                Column(**known.model_dump(include=set(Column.model_fields)) | changes), "inherited"
            )
        if how:
            return Guess(FIELD_TYPES[how.type].complete(how, sample), "configured")
        if self.has_base:
            return Guess(None, "not a field of the active version")
        if sample.distinct <= 1 and self.log.rows > len(sample.which):
            sample = _with_rare_values(self.log, sample)
        return guess_type(sample)

    def field(self, name: str, column: Column) -> Field:
        known = self.inherited.get(fold_name(name))
        optional = fold_name(name) in self.optional or self.log.is_left_out(name)
        return FIELD_TYPES[column.type](
            name=known.name if known else name,
            column=self.log.columns.index(name),
            optional=optional or bool(known and known.optional),
            serving_value=self.fixed.get(fold_name(name)),
            **column.model_dump(),
        )

    def _refuse_without(self, name: str) -> None:
        similar = quoted(nearest(name, self.log.columns) or "")
        raise UserError(
            f"The log has no column {quoted(name)}, which is a field of the active version; the "
            f'nearest is {similar}. To go on without it, set it to "ignore" in `columns`. For a '
            "log with other columns altogether, set `inherit` to false."
        )

    def in_order(self, fields: list[Field]) -> list[Field]:
        """With the inherited fields that the log may lack, and new ones last."""
        found = {fold_name(field.name): field for field in fields}
        ordered = []
        for name, known in self.inherited.items():
            if name in found:
                ordered.append(found.pop(name))
            elif self.configured.get(name) != "ignore" and not self.log.has(name):
                if not known.optional and known.serving_value is None:
                    self._refuse_without(known.name)
                ordered.append(make_field(known.model_dump(include=set(Field.model_fields))))
        # So that the order of a file's columns makes no difference to the model.
        return ordered + sorted(
            found.values(), key=lambda f: (not isinstance(f, NumberField), fold_name(f.name))
        )


def decide_roles(log: Log, recipe: Recipe, base: Schema | None = None) -> tuple[Schema, list[Role]]:
    """Infer a schema, or adapt `base`: its fields stay, and only configured columns join them."""
    label, impressions = find_label(log.columns, recipe, base)
    schema = Schema(label=label, impressions=impressions, fields=[])
    chooser = _Chooser(log, recipe, base)
    outcomes = join_outcomes(list(log.map(lambda batch, _: read_outcomes(batch, schema, recipe))))
    picked = log.pick(_SAMPLE_ROWS)
    columns = log.take(picked, log.columns)
    samples = {
        name: Sample.of(name, column, outcomes.labels[picked], log.weighted_items)
        for name, column in columns.items()
    }
    special = {label: "label", impressions: "impressions", JOINED_TIME: "time"}
    special[JOINED_REQUEST] = "ignored"
    special[recipe.weight and log.name(recipe.weight, "the weight")] = "weight"

    roles, fields = [], []
    for name, sample in samples.items():
        column, reason = (None, "") if name in special else chooser.guess(sample)
        role = special.get(name) or (column.type if column else "ignored")
        roles.append(Role(name, role, reason, sample.distinct, sample.missing_share))
        if column:
            fields.append(chooser.field(name, column))
    schema.fields = chooser.in_order(fields)
    if not 0 < len(schema.request_fields) <= _MAX_FIELDS:
        raise UserError(
            f"The log has {len(schema.request_fields)} usable columns beside the label; a model "
            f"takes 1 to {_MAX_FIELDS}. Constants and row ids do not count."
        )
    _share_vocabularies(schema.fields, {} if base else samples)
    _find_event_time(log, recipe, schema, samples)
    return schema, roles


def format_roles(roles: list[Role], schema: Schema) -> str:
    fields = {fold_name(field.name): field for field in schema.fields}
    rows = [("column", "role", "distinct", "missing", "why")]
    for role in roles:
        notes = [role.reason]
        if field := fields.get(fold_name(role.name)):
            if field.optional:
                notes.append("optional")
            if field.serving_value is not None:
                notes.append("training only")
            notes += field.notes
        if role.name == schema.time:
            notes.append("the event time")
        why = "; ".join(filter(None, notes))
        rows.append((role.name, role.role, f"{role.distinct:,}", f"{role.missing_share:.1%}", why))
    return format_table(rows)
