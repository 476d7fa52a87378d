"""Which column is the label, which is the event time, and what each of the others is."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.errors import UserError
from model_store.impressions import JOINED_TIME
from model_store.recipe import Recipe
from model_store.schema import Column, Field, Schema, fold_name
from model_store.tables import format_table
from training.data import kinds
from training.data.integers import name_words
from training.data.kinds import Sample, Verdict
from training.data.log import Log
from training.data.outcomes import find_label, join_outcomes, plain_name, read_outcomes

_SAMPLE_ROWS = 50_000
_DEFAULT_BUCKETS = 1 << 18
_MAX_FIELDS = 1000
# Names as their words, joined.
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


def _share_vocabularies(fields: list[Field], samples: dict[str, Sample], log: Log) -> None:
    """A history uses the vocabulary of the one category field that its items come from."""
    categories = {field.name: field for field in fields if field.type == "category"}
    for field in (field for field in fields if field.type == "list"):
        if field.shares:
            field.shares = log.name(field.shares, f"shared by {field.name}")
            if field.shares not in categories:
                raise UserError(f"{field.name!r} can share only a category field's embeddings.")
        elif {"history", "hist", "sequence", "seq"}.intersection(name_words(field.name)):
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
        times = {
            plain_name(field.name): field.name for field in schema.fields if field.type == "time"
        }
        named = (times[name] for name in _EVENT_TIMES if name in times)
        schema.time = next((name for name in named if samples[name].filled.all()), None)
    if schema.time:
        formats = [field.format for field in schema.fields if field.name == schema.time]
        schema.time_format = formats[0] if formats else kinds.time_format(samples[schema.time])


def decide_roles(log: Log, recipe: Recipe, base: Schema | None = None) -> tuple[Schema, list[Role]]:
    """Infer a schema, or adapt `base`: its fields stay, and only configured columns join them."""
    label, impressions = find_label(log.columns, recipe, base)
    schema = Schema(label=label, impressions=impressions, fields=[])
    outcomes = log.map(lambda batch, _: read_outcomes(batch, schema, recipe))
    picked = log.pick(_SAMPLE_ROWS)
    labels = join_outcomes(list(outcomes)).labels[picked]
    columns = log.take(picked, log.columns)
    samples = {name: Sample.of(name, column, labels) for name, column in columns.items()}

    inherited = {fold_name(field.name): field for field in base.fields} if base else {}
    ignored = {fold_name(name) for name, how in recipe.columns.items() if how == "ignore"}
    optional = set(map(fold_name, recipe.optional))
    absent = [
        field for name, field in inherited.items() if not log.has(name) and name not in ignored
    ]
    for name in [*recipe.columns, *recipe.keep, *recipe.optional, *recipe.training_only]:
        if not base or not (
            fold_name(name) in ignored or fold_name(name) in inherited or name in recipe.keep
        ):
            log.name(name, "named in the settings")
    configured = {fold_name(name): how for name, how in recipe.columns.items()}
    fixed = {fold_name(name): str(value) for name, value in recipe.training_only.items()}
    special = {label: "label", impressions: "impressions", JOINED_TIME: "time"}
    special[recipe.weight and log.name(recipe.weight, "the weight")] = "weight"

    def decide(sample: Sample) -> Verdict:
        how = configured.get(fold_name(sample.name))
        known = inherited.get(fold_name(sample.name))
        if how == "ignore":
            return None, "configured"
        if known and (how is None or how.type == known.type):
            before = {key: getattr(known, key) for key in Column.model_fields}
            return Column(
                **before | (how.model_dump(exclude_defaults=True) if how else {})
            ), "inherited"
        if how:
            return _completed(how, sample), "configured"
        if base:
            return None, "not a field of the active version"
        if sample.distinct <= 1 and log.rows > len(labels):
            sample = _with_rare_values(log, sample)
        column, reason = kinds.judge(sample)
        if column and column.type == "list":
            column.weighted = log.weighted_items
        return column, reason

    roles = []
    for name, sample in samples.items():
        column, reason = (None, "") if name in special else decide(sample)
        role = special.get(name) or (column.type if column else "ignored")
        roles.append(Role(name, role, reason, sample.distinct, sample.missing_share))
        if column:
            known = inherited.get(fold_name(name))
            schema.fields.append(
                Field(
                    name=known.name if known else name,
                    optional=fold_name(name) in optional
                    or log.is_left_out(name)
                    or bool(known and known.optional),
                    serving_value=fixed.get(fold_name(name)),
                    **column.model_dump(),
                )
            )
    for field in absent:
        if not field.optional and field.serving_value is None:
            log.name(field.name, "a field of the active version")
        schema.fields.append(field.model_copy())
    if not 0 < len(schema.request_fields) <= _MAX_FIELDS:
        raise UserError(
            f"The log has {len(schema.request_fields)} usable columns beside the label; a model "
            f"takes 1 to {_MAX_FIELDS}. Constants and row ids do not count."
        )
    if base:
        order = list(inherited)
        schema.fields.sort(
            key=lambda f: order.index(n) if (n := fold_name(f.name)) in order else len(order)
        )
    else:
        _share_vocabularies(schema.fields, samples, log)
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
