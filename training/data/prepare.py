"""From log files to a schema, a vocabulary and encoded rows on disk."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from model_store import bundle as files
from model_store.bundle import Bundle, Lineage
from model_store.encoder import Encoder
from model_store.errors import UserError
from model_store.recipe import Recipe
from model_store.schema import Schema, fold_name
from training.data import scales
from training.data.encoding import encode_batch
from training.data.leaks import refuse_leaks
from training.data.log import Log
from training.data.outcomes import Outcomes, join_outcomes, read_event_times, read_outcomes
from training.data.roles import decide_roles, format_roles
from training.data.rows import Rows, Shards, join_rows, save_rows
from training.data.split import RESERVED, TRAIN, VALID, content_hashes, row_hashes, split_rows
from training.data.vocabulary import build_vocabulary, count_values, index_of, read_vocabulary
from training.readers import read_batches
from training.readers.batch import Batch

_MAX_HELD_ROWS = 500_000
_LEAK_SAMPLE_ROWS = 40_000


@dataclass
class Inputs:
    """What a training run starts from."""

    train: list[Path]
    recipe: Recipe
    valid: list[Path] | None = None
    test: list[Path] | None = None
    # The version that a gate will compare with.
    rival: Bundle | None = None
    keep_schema: bool = False
    warm_start: bool = False


@dataclass
class Prepared:
    encoder: Encoder
    vocabulary: pa.Table
    train: Shards
    # "valid", and "test" and "reserved" where there are such rows.
    held: dict[str, tuple[Rows, Outcomes]]
    # The reserved rows that a gate may use, and the raw log to score the rival on.
    log: Log
    fair: np.ndarray
    lineage: Lineage
    fingerprint: str
    # Whether the validation rows came out of the log, and so may be trained on in the end.
    own_validation: bool
    valid_hashes: np.ndarray
    # Hashes of validation rows that the parent's lineage was fitted on in the end.
    fitted_before: np.ndarray

    @property
    def schema(self) -> Schema:
        return self.encoder.schema

    @property
    def valid(self) -> Rows:
        return self.held["valid"][0]


def _rows(encoder: Encoder, batch: Batch, outcomes: Outcomes) -> Rows:
    ids, weights, _ = encode_batch(encoder, batch)
    return Rows(
        ids, weights, outcomes.labels.astype(np.float32), outcomes.weights.astype(np.float32)
    )


def _require_both_classes(outcomes: Outcomes, where: str, schema: Schema, first: str = "") -> None:
    for share, kind in ((outcomes.labels, "clicks"), (1 - outcomes.labels, "rows without a click")):
        if not share @ outcomes.weights:
            raise UserError(
                f"There are no {kind} in {where} ({len(share)} rows; label "
                f"{schema.label!r}{first}). Training needs both, so give it more rows."
            )


def _inherit_scales(schema: Schema, parent: Schema) -> None:
    before = {field.name: field for field in parent.fields}
    for field in schema.fields:
        old = before.get(field.name)
        if old and (old.type, old.slots) == (field.type, field.slots):
            field.knots, field.means, field.deviations = old.knots, old.means, old.deviations


def _known_values(parent: Bundle, schema: Schema) -> pa.Table:
    """The parent's vocabulary, numbered by the new schema's fields."""
    places = {f.name: at for at, f in enumerate(schema.fields) if f.has_vocabulary and not f.shares}
    moved = np.array([places.get(field.name, -1) for field in parent.schema.fields], np.int32)
    known = read_vocabulary(parent.path / files.VOCABULARY)
    fields = moved[known["field"].to_numpy()]
    return known.set_column(0, "field", [fields]).filter(fields >= 0)


def prepare(inputs: Inputs, workspace: Path, say: Callable[[str], None]) -> Prepared:
    recipe, rival = inputs.recipe, inputs.rival
    log = Log(read_batches(inputs.train, recipe.encoding), workspace / "log")
    schema, roles = decide_roles(
        log, recipe, rival.schema if rival and inputs.keep_schema else None
    )
    say(format_roles(roles, schema))

    before = rival.manifest.lineage if rival else None
    names = before.hashed_columns if before else sorted(fold_name(f.name) for f in schema.fields)
    outcomes = join_outcomes(list(log.map(lambda batch, _: read_outcomes(batch, schema, recipe))))
    first_label = next(log.map(lambda batch, _: (batch.cells([schema.label]).text(0, 0), batch)))
    where = ", ".join(map(str, inputs.train[:3]))
    _require_both_classes(
        outcomes, where, schema, f" is {first_label[0]!r} from {first_label[1].place(0)} on"
    )
    contents = log.map(lambda batch, rows: content_hashes(batch, names, outcomes.labels[rows]))
    hashes = row_hashes(np.concatenate(list(contents)))
    times = None
    if schema.time:
        times = np.concatenate(list(log.map(lambda batch, _: read_event_times(batch, schema))))
    split = split_rows(
        hashes, times, reserve=recipe.reserve, validate=not inputs.valid, rival=before
    )
    sides = split.sides
    parent = rival if inputs.warm_start else None
    fitted_before = np.load(parent.path / files.FITTED) if parent else hashes[:0]
    if parent and not inputs.valid:
        fresh = (sides == VALID) & ~np.isin(hashes, fitted_before)
        if 2 * fresh.sum() >= (sides == VALID).sum():
            sides[(sides == VALID) & ~fresh] = TRAIN
        else:
            say(f"{parent.version} has learned the validation rows, so this is a cold start.")
            parent, fitted_before = None, hashes[:0]
    training = sides == TRAIN
    _require_both_classes(outcomes.take(training), "the training rows", schema)

    if parent:
        _inherit_scales(schema, parent.schema)
    scaled = [f for f in schema.fields if not (f.has_vocabulary or f.buckets or f.knots or f.means)]
    sample = log.take(log.pick(scales.SAMPLE_ROWS, training), [field.name for field in scaled])
    for field in scaled:
        is_event_time = fold_name(field.name) == fold_name(schema.time or "")
        scales.fit_scale(field, sample[field.name], recipe.knots, is_event_time)
    counted = log.map(
        lambda batch, rows: count_values(batch, schema, np.flatnonzero(training[rows]))
    )
    vocabulary = build_vocabulary(
        counted, recipe, _known_values(parent, schema) if parent else None
    )
    encoder = Encoder(schema, index_of(vocabulary, schema))

    masks = {"valid": sides == VALID, "reserved": log.pick(_MAX_HELD_ROWS, sides == RESERVED)}
    (workspace / "shards").mkdir(exist_ok=True)

    def write_shard(batch: Batch, span: slice) -> tuple[Shards, list[Rows]]:
        rows = _rows(encoder, batch, outcomes.take(span))
        shard, path = Shards.of(rows.take(training[span])), workspace / "shards" / str(span.start)
        save_rows(next(iter(shard)), path)
        shard.parts = [path] if shard.size else []
        return shard, [rows.take(mask[span]) for mask in masks.values()]

    shards, kept = zip(*log.map(write_shard), strict=True)
    train = sum(shards, Shards())
    held = {
        name: (join_rows(pieces), outcomes.take(mask))
        for (name, mask), pieces in zip(masks.items(), zip(*kept, strict=True), strict=True)
        if mask.any() or name == "valid"
    }
    seen_times = [] if times is None else [times[sides != RESERVED].max()]
    for name, paths in (("valid", inputs.valid), ("test", inputs.test)):
        pieces = []
        for batch in read_batches(paths, recipe.encoding) if paths else ():
            found = read_outcomes(batch, schema, recipe)
            pieces.append((_rows(encoder, batch, found), found))
            if name == "valid" and schema.time:
                seen_times.append(read_event_times(batch, schema).max())
        if pieces:
            held[name] = (
                join_rows(rows for rows, _ in pieces),
                join_outcomes([o for _, o in pieces]),
            )
    _require_both_classes(held["valid"][1], "the validation rows", schema)
    refuse_leaks(schema, train.sample(_LEAK_SAMPLE_ROWS), recipe.keep)

    if parent and before and before.seen_until is not None:
        seen_times.append(before.seen_until)
    lineage = Lineage(
        parent=parent.version if parent else None,
        hashed_columns=names,
        reserved=split.hash_reserved and (not parent or parent.manifest.lineage.reserved),
        seen_until=max(seen_times, default=None),
    )
    sizes = ", ".join(f"{rows.size:,} {name}" for name, (rows, _) in held.items())
    how = "time" if split.by_time else "row hash"
    say(f"Rows: {train.size:,} training, {sizes} (split by {how}); {len(vocabulary):,} values.")
    fingerprint = hashlib.sha256(np.sort(hashes).data).hexdigest()
    return Prepared(
        encoder,
        vocabulary,
        train,
        held,
        log,
        split.fair,
        lineage,
        fingerprint,
        not inputs.valid,
        hashes[masks["valid"]],
        fitted_before,
    )
