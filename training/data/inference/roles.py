"""Which column is the label, which is the event time, and what each of the others is."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.compiled import Ints
from model_store.common.errors import UserError, nearest, quoted
from model_store.common.names import (
    JOINED_LABEL,
    JOINED_REQUEST,
    JOINED_TIME,
    fold_name,
    name_words,
)
from model_store.features.cells.values import AS_CATEGORY, AS_SEQUENCE
from model_store.features.counted import is_counted_name
from model_store.features.schema import FIELD_TYPES, MAX_FIELDS, Schema, make_field
from model_store.features.types.base import Column, Field, Guess
from model_store.features.types.category import ROW_ID, CategoryField
from model_store.features.types.lists import ListField
from model_store.features.types.number import NumberField
from model_store.features.types.sample import USUAL_MARKERS, Sample
from model_store.recipe import Recipe
from training.data.inference.event_time import choose_event_time
from training.data.inference.further_outcomes import named_outcomes
from training.data.inference.guessing import guess_type, refuse_rounded_ids
from training.data.inference.role_table import Role, notes_on
from training.data.labels import read_outcomes
from training.data.log import Log
from training.readers.batch import Batch, column_named
from training.readers.label_names import find_label
from training.readers.reading import Reading

_SAMPLE_ROWS = 50_000
_SAMPLE_VALUES = 10_000_000
_FEWEST_IDS = 100
# Names as their words, joined.
_HISTORY_WORDS = {"history", "hist", "sequence", "seq"}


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
    keys = field.vocabulary_keys(sample.first(20_000))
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


class Origin(NamedTuple):
    """Where a stored field is from."""

    key: str  # As the log names it
    column: str


Origins = dict[str, Origin]


class _Chooser:
    """What the settings, and the version whose fields are kept, say about each column."""

    def __init__(self, log: Log, reading: Reading, origins: Origins) -> None:
        recipe, base = reading.recipe, reading.schema
        self.origins = {fold_name(name): origin for name, origin in origins.items()}
        self.keys = {fold_name(origin.key) for origin in origins.values()}
        # A retrain takes in all of a table that its version did not have.
        self.new_keys = self.keys - set(map(fold_name, base.stored_fields if base else ()))
        self.log = log
        self.decimals = reading.decimals
        self.has_base = base is not None
        self.inherited = {
            fold_name(field.name): field
            for field in (base.fields if base else ())
            if not field.counted and (not field.table or fold_name(field.name) in self.origins)
        }
        self.configured = recipe.column
        self.optional = set(map(fold_name, recipe.optional))
        self.fixed = {fold_name(name): str(value) for name, value in recipe.training_only.items()}
        for name in [*recipe.columns, *recipe.keep, *recipe.optional, *recipe.training_only]:
            # Inherited settings may speak of columns that a later log lacks.
            ignored = self.configured(name) == "ignore"
            is_inherited = base and (
                ignored or fold_name(name) in self.inherited or name in recipe.keep
            )
            if not (is_inherited or fold_name(name) in self.origins):
                log.name(name, "named in the settings")

    def guess(self, sample: Sample, samples: dict[str, Sample]) -> Guess:
        guess = self._guess(sample)
        name = fold_name(sample.name)
        if name in self.keys and not (
            guess.column and FIELD_TYPES[guess.column.type].rule == AS_CATEGORY
        ):
            is_ignored = self.configured(name) == "ignore"
            return Guess(
                Column(type="category"), "only a table's key" if is_ignored else "a table's key"
            )
        if (origin := self.origins.get(name)) and guess.reason == "text":
            ids = samples[origin.key].distinct
            if ids > _FEWEST_IDS and sample.distinct >= 0.99 * ids:
                return Guess(None, f"a different value for nearly every {origin.key}")
        return guess

    def _guess(self, sample: Sample) -> Guess:
        how = self.configured(sample.name)
        origin = self.origins.get(fold_name(sample.name))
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
        if self.has_base and not (origin and fold_name(origin.key) in self.new_keys):
            return Guess(None, "not a field of the active version")
        if sample.distinct <= 1 and self.log.rows > len(sample.which):
            sample = _with_rare_values(self.log, sample)
        guess = guess_type(sample, sample.name in self.log.numbers)
        is_sampled = self.log.rows > len(sample.which)
        if guess.reason == ROW_ID and is_sampled and self.log.repeat_share(sample.name) > 0.01:
            return Guess(Column(type="category"), "many values, which repeat")
        return guess

    def field(self, sample: Sample, column: Column) -> Field:
        name = sample.name
        known = self.inherited.get(fold_name(name))
        kind = FIELD_TYPES[column.type]
        if kind.rule == AS_CATEGORY and not self.log.has(JOINED_LABEL):
            refuse_rounded_ids(sample, "Export it again as text, or leave it out with --ignore")
        column = column.model_copy()
        if not known or known.type != column.type:
            column.decimal = column.decimal or self.decimals.get(fold_name(name))
            if column.missing is None:
                # Numbers and times know the usual markers already.
                usual = USUAL_MARKERS if kind.rule in (AS_CATEGORY, AS_SEQUENCE) else []
                column.missing = usual + sample.markers or None
        optional = fold_name(name) in self.optional or self.log.is_left_out(name)
        origin = self.origins.get(fold_name(name))
        return kind(
            table=origin.key if origin else None,
            table_column=origin.column if origin else None,
            is_only_a_key=self.configured(name) == "ignore",
            name=known.name if known else name,
            column=self.log.columns.index(name),
            optional=optional or bool(known and known.optional),
            from_value=name in self.log.numbers or bool(known and known.from_value),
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
            elif self.configured(name) != "ignore" and not self.log.has(name):
                if not (known.optional or known.table) and known.serving_value is None:
                    self._refuse_without(known.name)
                ordered.append(make_field(known.model_dump(include=set(Field.model_fields))))
        # So that the order of a file's columns makes no difference to the model.
        return ordered + sorted(
            found.values(), key=lambda f: (not isinstance(f, NumberField), fold_name(f.name))
        )


def _fit_lists(log: Log, field: ListField, is_open: bool) -> list[str]:
    """Says how many lists are cut. Where the length `is_open`, weighted ones get room for all."""

    def count(batch: Batch, _: slice) -> Ints:
        counts = field.item_counts(batch.cells([field.name]))
        return np.asarray(counts[counts > field.length])

    longer = np.concatenate(list(log.map(count)))
    if is_open and len(longer):
        field.length = field.length_for(int(longer.max()), field.weighted)
    cut = (longer > field.length).sum()
    return [f"cuts {cut:,} lists, of up to {longer.max():,} items"] if cut else []


def _samples(log: Log, schema: Schema, recipe: Recipe) -> dict[str, Sample]:
    picked = log.pick(min(_SAMPLE_ROWS, _SAMPLE_VALUES // len(log.columns)))
    labels = log.map(lambda batch, rows: read_outcomes(batch, schema, recipe).labels[picked[rows]])
    sampled_labels = np.concatenate(list(labels))
    samples = {}
    for name, column in log.take(picked, log.columns).items():
        how = recipe.column(name)
        markers = how.missing if isinstance(how, Column) else None
        samples[name] = Sample.of(name, column, sampled_labels, log.weighted_items, markers)
    return samples


def decide_roles(
    log: Log, reading: Reading, origins: Origins | None = None
) -> tuple[Schema, list[Role]]:
    """Infer a schema, or adapt the reading's: its fields stay, and only configured columns join."""
    recipe, base = reading.recipe, reading.schema
    origins = origins or {}
    label, impressions = find_label([n for n in log.columns if n not in origins], recipe, base)
    schema = Schema(label=label, impressions=impressions, fields=[])
    schema.outcomes = named_outcomes(log, reading, schema)
    chooser = _Chooser(log, reading, origins)
    samples = _samples(log, schema, recipe)
    special = {label: "label", impressions: "impressions", JOINED_TIME: "time"}
    special[JOINED_REQUEST] = "ignored"
    special[recipe.weight and log.name(recipe.weight, "the weight")] = "weight"
    special |= {name: "outcome" for name in log.columns if schema.outcome(name)}
    samples = {name: sample for name, sample in samples.items() if not is_counted_name(name)}
    roles, fields = {}, {}
    for name, sample in samples.items():
        guess = Guess(None, "") if name in special else chooser.guess(sample, samples)
        role = special.get(name) or (guess.column.type if guess.column else "ignored")
        roles[name] = Role(
            name, role, guess.reason, sample.distinct, sample.missing_share, not guess.is_sure
        )
        if guess.column:
            fields[name] = chooser.field(sample, guess.column)
    schema.fields = chooser.in_order(list(fields.values()))
    if not 0 < len(schema.request_fields) <= MAX_FIELDS:
        raise UserError(
            f"The log has {len(schema.request_fields)} usable columns beside the label; a model "
            f"takes 1 to {MAX_FIELDS}. Constants and row ids do not count."
        )
    _share_vocabularies(schema.fields, {} if base else samples)
    for field in schema.fields:
        if field.table:
            field.table = schema.field(field.table).name
    own = {n: each for n, each in samples.items() if n not in origins and not schema.outcome(n)}
    choose_event_time(log, reading, schema, own)
    for name, field in fields.items():
        is_open = reading.column(name) is None
        cuts = _fit_lists(log, field, is_open) if isinstance(field, ListField) else []
        roles[name].notes = notes_on(field) + cuts
    if schema.time:
        roles[schema.time].notes.append("the event time")
    return schema, list(roles.values())
