"""Which column is the label, which is the event time, and what each of the others is."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.errors import UserError
from model_store.common.text_tables import format_table
from model_store.features.schema import Column, Field, Schema, fold_name
from model_store.features.types.integers import name_words
from model_store.feedback.log import JOINED_TIME
from model_store.recipe import Recipe
from training.data.inference import guessing as kinds
from training.data.inference.guessing import Sample, Verdict
from training.data.labels import find_label, join_outcomes, plain_name, read_outcomes
from training.data.log import Log
from training.readers.batch import column_named

_SAMPLE_ROWS = 50_000
_DEFAULT_BUCKETS = 1 << 18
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
        sample.name, distinct.take(np.arange(len(distinct)).repeat(2)), np.zeros(2 * len(distinct))
    )


def _completed(column: Column, sample: Sample) -> Column:
    """Fill in what a configured type leaves open."""
    column = column.model_copy()
    if column.type in ("list", "vector"):
        column.delimiter = column.delimiter or kinds.find_delimiter(sample)
        longest = max(int(kinds.item_counts(sample, column.delimiter).max()), 1)
        cap = kinds.MAX_LIST_LENGTH if column.type == "list" else longest
        column.length = column.length or min(longest, cap)
    elif column.type == "time":
        column.format = column.format or kinds.time_format(sample)
    elif column.type == "hashed":
        column.buckets = column.buckets or _DEFAULT_BUCKETS
    return column


def _share_vocabularies(fields: list[Field], samples: dict[str, Sample]) -> None:
    """A history uses the vocabulary of the one category field that its sample's items come from."""
    categories = {field.name: field for field in fields if field.type == "category"}
    for field in (field for field in fields if field.type == "list"):
        if field.shares:
            field.shares = column_named(
                field.shares, list(categories), f"a category for {field.name!r} to share"
            )
        elif samples and _HISTORY_WORDS.intersection(name_words(field.name)):
            items = kinds.item_keys(samples[field.name], field)
            owners = [
                name
                for name, other in categories.items()
                if np.isin(items, kinds.item_keys(samples[name], other)).mean() > 0.5
            ]
            field.shares = owners[0] if len(owners) == 1 else None


def _find_event_time(log: Log, recipe: Recipe, schema: Schema, samples: dict[str, Sample]) -> None:
    if log.has(JOINED_TIME):
        schema.time = JOINED_TIME
    elif recipe.time:
        schema.time = log.name(recipe.time, "the event time")
    elif recipe.time is None:
        times = {plain_name(field.name) for field in schema.fields if field.type == "time"}
        complete = {plain_name(name): name for name, each in samples.items() if each.filled.all()}
        named = (complete.get(name) for name in _EVENT_TIMES if name in times)
        schema.time = next(filter(None, named), None)
    if schema.time:
        formats = [
            field.format
            for field in schema.fields
            if fold_name(field.name) == fold_name(schema.time)
        ]
        schema.time_format = formats[0] if formats else kinds.time_format(samples[schema.time])


class _Chooser:
    """What the settings, and the version whose fields are kept, say about each column."""

    def __init__(self, log: Log, recipe: Recipe, base: Schema | None) -> None:
        self.log, self.has_base = log, base is not None
        self.inherited = {fold_name(field.name): field for field in base.fields} if base else {}
        self.configured = {fold_name(name): how for name, how in recipe.columns.items()}
        self.optional = set(map(fold_name, recipe.optional))
        self.fixed = {fold_name(name): str(value) for name, value in recipe.training_only.items()}
        for name in [*recipe.columns, *recipe.keep, *recipe.optional, *recipe.training_only]:
            # Inherited settings may speak of columns that a later log lacks.
            ignored = self.configured.get(fold_name(name)) == "ignore"
            if not (base and (ignored or fold_name(name) in self.inherited or name in recipe.keep)):
                log.name(name, "named in the settings")

    def judge(self, sample: Sample) -> Verdict:
        how, known = (
            self.configured.get(fold_name(sample.name)),
            self.inherited.get(fold_name(sample.name)),
        )
        if how == "ignore":
            return None, "configured"
        if known and (how is None or how.type == known.type):
            changes = how.model_dump(exclude_defaults=True) if how else {}
            return Column(
                **known.model_dump(include=set(Column.model_fields)) | changes
            ), "inherited"
        if how:
            return _completed(how, sample), "configured"
        if self.has_base:
            return None, "not a field of the active version"
        if sample.distinct <= 1 and self.log.rows > len(sample.which):
            sample = _with_rare_values(self.log, sample)
        column, reason = kinds.judge(sample)
        if column and column.type == "list":
            column.weighted = self.log.weighted_items
        return column, reason

    def field(self, name: str, column: Column) -> Field:
        known = self.inherited.get(fold_name(name))
        optional = fold_name(name) in self.optional or self.log.is_left_out(name)
        return Field(
            name=known.name if known else name,
            column=self.log.columns.index(name),
            optional=optional or bool(known and known.optional),
            serving_value=self.fixed.get(fold_name(name)),
            **column.model_dump(),
        )

    def in_order(self, fields: list[Field]) -> list[Field]:
        """With the inherited fields that the log may lack, and new ones last."""
        found, ordered = {fold_name(field.name): field for field in fields}, []
        for name, known in self.inherited.items():
            if name in found:
                ordered.append(found.pop(name))
            elif self.configured.get(name) != "ignore" and not self.log.has(name):
                if not known.optional and known.serving_value is None:
                    self.log.name(known.name, "a field of the active version")
                ordered.append(known.model_copy())
        # So that the order of a file's columns makes no difference to the model.
        return ordered + sorted(
            found.values(), key=lambda f: (f.type != "number", fold_name(f.name))
        )


def decide_roles(log: Log, recipe: Recipe, base: Schema | None = None) -> tuple[Schema, list[Role]]:
    """Infer a schema, or adapt `base`: its fields stay, and only configured columns join them."""
    label, impressions = find_label(log.columns, recipe, base)
    schema, chooser = (
        Schema(label=label, impressions=impressions, fields=[]),
        _Chooser(log, recipe, base),
    )
    outcomes = join_outcomes(list(log.map(lambda batch, _: read_outcomes(batch, schema, recipe))))
    picked = log.pick(_SAMPLE_ROWS)
    columns = log.take(picked, log.columns)
    samples = {
        name: Sample.of(name, column, outcomes.labels[picked]) for name, column in columns.items()
    }
    special = {label: "label", impressions: "impressions", JOINED_TIME: "time"}
    special[recipe.weight and log.name(recipe.weight, "the weight")] = "weight"

    roles, fields = [], []
    for name, sample in samples.items():
        column, reason = (None, "") if name in special else chooser.judge(sample)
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
            notes += [
                "optional" * field.optional,
                "training only" * (field.serving_value is not None),
                f"last {field.length} items" * (field.type == "list"),
                f"shares {field.shares}" * bool(field.shares),
            ]
        notes.append("the event time" * (role.name == schema.time))
        why = "; ".join(filter(None, notes))
        rows.append((role.name, role.role, f"{role.distinct:,}", f"{role.missing_share:.1%}", why))
    return format_table(rows)
