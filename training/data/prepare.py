"""From log files to a schema, a vocabulary and encoded rows on disk."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from model_store.bundle import file_names
from model_store.bundle.manifest import Lineage
from model_store.bundle.reader import Bundle
from model_store.common.names import fold_name
from model_store.features.cells.from_arrow import cells_of
from model_store.features.encoder import Encoder
from model_store.features.schema import Schema
from model_store.recipe import Recipe
from training.common.outcomes import Outcomes, join_outcomes
from training.data.division import Division, divide, require_both_classes
from training.data.encoding import encode_batch
from training.data.inference.roles import decide_roles, format_roles
from training.data.inputs import Inputs
from training.data.labels import read_event_times, read_outcomes
from training.data.leaks import refuse_leaks
from training.data.log import Log
from training.data.rows import Rows, Shards, join_rows
from training.data.split import (
    RESERVED,
    TRAIN,
    VALID,
)
from training.data.vocabulary import build_vocabulary, count_values, index_of, read_vocabulary
from training.readers import read_batches
from training.readers.batch import Batch

_MAX_HELD_ROWS = 500_000
_LEAK_SAMPLE_ROWS = 40_000
_SCALE_SAMPLE_ROWS = 200_000


@dataclass
class Prepared:
    log: Log
    division: Division
    encoder: Encoder
    vocabulary: pa.Table
    train: Shards
    # "valid", and "reserved" and "test" where there are such rows.
    held: dict[str, tuple[Rows, Outcomes]]

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(np.sort(self.division.hashes).data).hexdigest()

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


def _learn_values(
    log: Log, schema: Schema, recipe: Recipe, training: np.ndarray, parent: Bundle | None
) -> pa.Table:
    """Fit the schema's knots and scales, and return the vocabulary."""
    if parent:
        _inherit_scales(schema, parent.schema)
    scaled = [f for f in schema.fields if f.needs_fitting]
    sample = log.take(log.pick(_SCALE_SAMPLE_ROWS, training), [field.name for field in scaled])
    for field in scaled:
        is_event_time = fold_name(field.name) == fold_name(schema.time or "")
        field.fit(cells_of([sample[field.name]]), recipe.knots, is_event_time)
    counted = log.map(
        lambda batch, rows: count_values(batch, schema, np.flatnonzero(training[rows]))
    )
    return build_vocabulary(counted, recipe, _known_values(parent, schema) if parent else None)


def _encode_log(
    log: Log, encoder: Encoder, division: Division, folder: Path
) -> tuple[Shards, dict[str, tuple[Rows, Outcomes]]]:
    folder.mkdir(exist_ok=True)
    training = division.rows(TRAIN)
    masks = {
        "valid": division.rows(VALID),
        "reserved": log.pick(_MAX_HELD_ROWS, division.rows(RESERVED)),
    }

    def encode(batch: Batch, span: slice) -> tuple[Shards, list[Rows]]:
        rows = _rows(encoder, batch, division.outcomes.take(span))
        shard = Shards.saved(rows.take(training[span]), folder / str(span.start))
        return shard, [rows.take(mask[span]) for mask in masks.values()]

    shards, kept = zip(*log.map(encode), strict=True)
    return sum(shards, Shards()), {
        name: (join_rows(pieces[place] for pieces in kept), division.outcomes.take(mask))
        for place, (name, mask) in enumerate(masks.items())
        if mask.any() or name == "valid"
    }


def _encode_files(
    paths: list[Path], encoder: Encoder, recipe: Recipe, lineage: Lineage | None = None
) -> tuple[Rows, Outcomes]:
    """Rows whose times count as seen by `lineage`."""
    rows, outcomes = [], []
    for batch in read_batches(paths, recipe.encoding):
        outcomes.append(read_outcomes(batch, encoder.schema, recipe))
        rows.append(_rows(encoder, batch, outcomes[-1]))
        if lineage and lineage.seen_until is not None and batch.has(encoder.schema.time or ""):
            lineage.seen_until = max(
                lineage.seen_until, read_event_times(batch, encoder.schema).max()
            )
    return join_rows(rows), join_outcomes(outcomes)


def prepare(inputs: Inputs, workspace: Path, say: Callable[[str], None]) -> Prepared:
    recipe = inputs.recipe
    baseline = inputs.baseline
    log = Log(read_batches(inputs.train, recipe.encoding), workspace / "log")
    schema, roles = decide_roles(
        log, recipe, baseline.schema if baseline and inputs.keep_schema else None
    )
    say(format_roles(roles, schema))

    division = divide(log, schema, inputs, say)
    training = division.rows(TRAIN)
    require_both_classes(division.outcomes.take(training), f"the {training.sum()} training rows")
    vocabulary = _learn_values(
        log, schema, recipe, training, baseline if division.lineage.parent else None
    )
    encoder = Encoder(schema, index_of(vocabulary, schema))
    train, held = _encode_log(log, encoder, division, workspace / "shards")
    if inputs.valid:
        held["valid"] = _encode_files(inputs.valid, encoder, recipe, division.lineage)
    if inputs.test:
        held["test"] = _encode_files(inputs.test, encoder, recipe)
    require_both_classes(
        held["valid"][1], f"the {held['valid'][0].size} validation rows; give more rows, or --valid"
    )
    refuse_leaks(schema, train.sample(_LEAK_SAMPLE_ROWS), recipe.keep)

    sizes = ", ".join(f"{rows.size:,} {name}" for name, (rows, _) in held.items())
    how = "time" if division.split.by_time else "row hash"
    say(f"Rows: {train.size:,} training, {sizes} (split by {how}); {len(vocabulary):,} values.")
    return Prepared(log, division, encoder, vocabulary, train, held)
