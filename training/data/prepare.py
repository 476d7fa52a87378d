"""From log files to a schema, a vocabulary and encoded rows on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from model_store.bundle import file_names
from model_store.bundle.lineage import Lineage
from model_store.bundle.reader import Bundle
from model_store.common.names import fold_name
from model_store.features.cells.from_arrow import cells_of
from model_store.features.encoder import Encoder
from model_store.features.schema import Schema
from model_store.features.types.number import NumberField
from model_store.features.types.timestamp import TimeField
from model_store.recipe import Recipe
from training.common.outcomes import Outcomes, join_outcomes
from training.data.division import Division, Retrain, divide, require_both_classes
from training.data.encoding import encode_batch
from training.data.intake import Inputs, Intake
from training.data.knots import knot_count
from training.data.labelled import read_labelled
from training.data.labels import read_event_times, read_outcomes, settled
from training.data.leaks import refuse_leaks
from training.data.log import Log
from training.data.memory.counting import walking_forward
from training.data.memory.forgotten_rows import without_forgotten_values
from training.data.memory.recalling import Recaller
from training.data.rows import Rows, Shards, join_rows
from training.data.vocabulary import (
    add_counts,
    carry_counts,
    choose_vocabulary,
    count_values,
    index_of,
    read_vocabulary,
)
from training.history.split import (
    RESERVED,
    SKIPPED,
    TRAIN,
    VALID,
)
from training.readers.batch import Batch
from training.readers.reading import Reading

_MAX_HELD_ROWS = 500_000
_LEAK_SAMPLE_ROWS = 40_000
_SCALE_SAMPLE_ROWS = 200_000
_RECENT_ROWS = 50_000
_WEEK = 7 * 86400
# Knots from fewer rows than this are chosen anew each time that the rows have doubled.
_ENOUGH_FOR_KNOTS = 50_000


@dataclass
class Prepared:
    intake: Intake
    division: Division
    encoder: Encoder
    vocabulary: pa.Table
    train: Shards
    # "valid", and "reserved" and "test" where there are such rows.
    held: dict[str, tuple[Rows, Outcomes]]
    # A sample of the log's own training and validation rows, if there are replayed ones too.
    recent: Rows | None

    @property
    def own_validation(self) -> bool:
        """Whether the validation rows came out of the log, and so may be trained on in the end."""
        return bool(self.division.rows(VALID).any())

    @property
    def schema(self) -> Schema:
        return self.encoder.schema

    @property
    def valid(self) -> Rows:
        return self.held["valid"][0]


def _rows(encoder: Encoder, batch: Batch, outcomes: Outcomes) -> Rows:
    ids, slot_weights, _ = encode_batch(encoder, batch)
    return Rows(
        ids, slot_weights, outcomes.labels.astype(np.float32), outcomes.weights.astype(np.float32)
    )


def _inherit_scales(schema: Schema, parent: Schema) -> None:
    before = {field.name: field for field in parent.fields}
    for field in schema.fields:
        old = before.get(field.name)
        if old and old.type == field.type:
            field.inherit(old)


def _known_values(parent: Bundle, schema: Schema) -> pa.Table:
    """The parent's vocabulary, numbered by the new schema's fields."""
    places = {f.name: at for at, f in enumerate(schema.fields) if f.has_vocabulary and not f.shares}
    moved = np.array([places.get(field.name, -1) for field in parent.schema.fields], np.int32)
    known = read_vocabulary(parent.path / file_names.VOCABULARY)
    fields = moved[known["field"].to_numpy()]
    return known.set_column(0, "field", [fields]).filter(fields >= 0)


def _fit_scales(intake: Intake, division: Division, recipe: Recipe, parent: Bundle | None) -> None:
    log, schema, lineage = intake.log, intake.schema, division.lineage
    training = division.rows(TRAIN)
    unfitted = [field for field in schema.fields if field.needs_fitting]
    if parent:
        _inherit_scales(schema, parent.schema)
        knot_rows = parent.manifest.lineage.knot_rows or rows_learned(parent)
        lineage.knot_rows = knot_rows
        if knot_rows >= _ENOUGH_FOR_KNOTS or training.sum() < 2 * knot_rows:
            return
        unfitted = [field for field in unfitted if field.ordered_rows]
    lineage.knot_rows = int(training.sum())
    picked = log.pick(_SCALE_SAMPLE_ROWS, training)
    sample = log.take(picked, [field.name for field in unfitted])
    outcomes = division.outcomes.take(picked)
    for field in unfitted:
        is_event_time = fold_name(field.name) == fold_name(schema.time or "")
        cells, knots = cells_of([sample[field.name]]), recipe.knots
        # A stored or counted number follows its key, whose own rows learn what is particular to it.
        if recipe.fit.adapt and isinstance(field, NumberField) and not field.is_recalled:
            knots = knot_count(field.read(cells).numbers.ravel(), outcomes, knots)
        field.fit(cells, knots, is_event_time)


def rows_learned(bundle: Bundle) -> int:
    """Where its lineage kept no account, an estimate from its validation rows."""
    return bundle.manifest.lineage.rows or int(10 * bundle.manifest.metrics["valid"]["rows"])


def _learn_vocabulary(
    intake: Intake, division: Division, recipe: Recipe, parent: Bundle | None
) -> pa.Table:
    def count(rows: np.ndarray) -> pa.Table:
        by_batch = intake.log.map(
            lambda batch, span: count_values(batch, intake.schema, np.flatnonzero(rows[span]))
        )
        return add_counts(by_batch, recipe)

    training = division.rows(TRAIN)
    counts = count(training & ~division.counted)
    if parent:
        replayed = count(training & division.counted)
        counts = carry_counts(counts, _known_values(parent, intake.schema), replayed)
    return choose_vocabulary(counts, recipe)


def _known_by_heart(division: Division) -> np.ndarray:
    """The replayed rows of a first log that is shorter than a week, and too large to replay whole.

    The first fit memorised their rare values. Their weekday would tell a retrain on which rows to
    trust those values, and it would do so again on that day of every week. So they take the
    weekday of the new rows, which outnumber them.
    """
    rows = (division.log_numbers == 1) & ~division.new
    first = next(iter(division.lineage.sources), None)
    if not first or first.first_time is None or first.last_time is None:
        return np.zeros(len(rows), bool)
    is_short = first.last_time - first.first_time < _WEEK
    return np.asarray(rows & (is_short and rows.sum() < first.rows))


def encode_log(
    log: Log, encoder: Encoder, division: Division, labels: Outcomes, folder: Path
) -> tuple[Shards, dict[str, tuple[Rows, Outcomes]]]:
    """The training rows and the held ones, each with its entry of `labels`."""
    folder.mkdir(exist_ok=True)
    training = division.rows(TRAIN)
    by_heart = _known_by_heart(division)
    event_time, latest = fold_name(encoder.schema.time or ""), division.lineage.seen_until
    masks = {
        "valid": division.rows(VALID),
        "reserved": log.pick(_MAX_HELD_ROWS, division.rows(RESERVED)),
    }
    if (training & ~division.new).any():
        masks["recent"] = log.pick(_RECENT_ROWS, division.new & ~division.rows(RESERVED))

    def encode(batch: Batch, span: slice) -> tuple[Shards, list[Rows]]:
        used = np.flatnonzero(division.sides[span] != SKIPPED)
        places = span.start + used
        batch = batch.take(used) if len(used) < len(batch) else batch
        rows = _rows(encoder, batch, labels.take(places))
        for field, place in zip(encoder.schema.fields, encoder.schema.places, strict=True):
            if isinstance(field, TimeField) and fold_name(field.name) == event_time and latest:
                field.set_weekday(rows.ids, place, by_heart[places], latest)
        shard = Shards.saved(rows.take(training[places]), folder / str(span.start))
        return shard, [rows.take(mask[places]) for mask in masks.values()]

    shards, kept = zip(*log.map(encode), strict=True)
    return sum(shards, Shards()), {
        name: (join_rows(pieces[place] for pieces in kept), division.outcomes.take(mask))
        for place, (name, mask) in enumerate(masks.items())
        if mask.any() or name == "valid"
    }


def _encode_files(
    paths: list[Path],
    encoder: Encoder,
    recipe: Recipe,
    recall: Recaller,
    say: Callable[[str], None],
    lineage: Lineage | None = None,
) -> tuple[Rows, Outcomes]:
    """Rows whose times count as seen by `lineage`."""
    rows, outcomes, times = [], [], []
    reading = Reading(recipe, encoder.schema)
    has_windows = any(each.window for each in encoder.schema.outcomes)
    for batch in read_labelled(paths, reading):
        outcomes.append(read_outcomes(batch, encoder.schema, recipe))
        rows.append(_rows(encoder, recall(batch), outcomes[-1]))
        if (lineage or has_windows) and batch.has(encoder.schema.time or ""):
            times.append(read_event_times(batch, encoder.schema))
    if lineage and lineage.seen_until is not None:
        lineage.seen_until = max([lineage.seen_until, *(each.max() for each in times)])
    for note in reading.notes + recall.notes:
        say(f"In {paths[0]}: {note}")
    seconds = np.concatenate(times) if len(times) == len(rows) else None
    return join_rows(rows), settled(join_outcomes(outcomes), encoder.schema, seconds)


def prepare(
    intake: Intake,
    inputs: Inputs,
    workspace: Path,
    say: Callable[[str], None],
    retrain: Retrain | None = None,
) -> Prepared:
    recipe, schema = inputs.recipe, intake.schema
    parent = retrain.parent if retrain else None
    own_rows = intake.log.rows
    division = divide(intake, inputs, retrain)
    training = division.rows(TRAIN)
    require_both_classes(division.outcomes.take(training), f"the {training.sum()} training rows")
    _fit_scales(intake, division, recipe, parent)
    vocabulary = _learn_vocabulary(intake, division, recipe, parent)
    if inputs.memory:
        vocabulary = without_forgotten_values(vocabulary, schema, inputs.memory.forgotten)
    encoder = Encoder(schema, index_of(vocabulary, schema))
    train, held = encode_log(intake.log, encoder, division, division.outcomes, workspace / "shards")
    recent = held.pop("recent")[0] if "recent" in held else None
    if inputs.valid:
        recall = Recaller(schema, intake.tables.get, intake.counts)
        held["valid"] = _encode_files(inputs.valid, encoder, recipe, recall, say, division.lineage)
    if inputs.test:
        batches = read_labelled(inputs.test, Reading(recipe, schema))
        recall = walking_forward(
            schema, intake.tables.get, intake.counts, batches, recipe, workspace / "testing"
        )
        held["test"] = _encode_files(inputs.test, encoder, recipe, recall, say)
    require_both_classes(
        held["valid"][1], f"the {held['valid'][0].size} validation rows; give more rows, or --valid"
    )
    refuse_leaks(schema, train.sample(_LEAK_SAMPLE_ROWS), recipe.keep, intake.outcome_columns)

    replayed = training[own_rows:].sum()
    of_which = f" ({replayed:,} replayed from earlier logs)" if replayed else ""
    sizes = ", ".join(f"{rows.size:,} {name}" for name, (rows, _) in held.items())
    how = "time" if division.by_time else "row hash"
    say(
        f"Rows: {train.size:,} training{of_which}, {sizes} (split by {how}); "
        f"{len(vocabulary):,} values."
    )
    return Prepared(intake, division, encoder, vocabulary, train, held, recent)
