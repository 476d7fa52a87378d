"""A log as it came: parsed, with its columns' roles, its outcomes and its rows' hashes."""

import hashlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from model_store.bundle.lineage import SourceFile
from model_store.bundle.reader import Bundle
from model_store.common.compiled import Doubles
from model_store.common.errors import UserError
from model_store.common.names import JOINED_LABEL, JOINED_TIME, fold_name
from model_store.common.text import format_time
from model_store.entities.counters.values import Counts
from model_store.entities.forgotten import Forgotten
from model_store.entities.memory import Memory
from model_store.features.schema import Schema
from model_store.recipe import Recipe
from training.common.metrics import FEWEST_CLICKS
from training.common.outcomes import Outcomes, join_outcomes
from training.data.inference.further_outcomes import relate_to_clicks
from training.data.inference.outcome_columns import find_outcome_columns
from training.data.inference.role_table import Role, format_roles
from training.data.inference.roles import decide_roles
from training.data.labelled import read_labelled
from training.data.labels import read_event_times, read_outcomes, settled
from training.data.log import Log
from training.data.memory.counting import Counting, counts_before
from training.data.memory.forgotten_rows import without_forgotten_rows
from training.data.memory.joining import JoinedTables, join_tables, open_tables
from training.data.memory.live import add_counted_fields, find_user, require_clock
from training.data.memory.recalling import Recaller
from training.data.memory.table_files import TableFile
from training.history.profile import Profile
from training.history.row_hashes import (
    Contents,
    HashedRows,
    copied_share,
    repeat_share,
)
from training.history.split import find_strays
from training.readers.batch import Batch
from training.readers.reading import Reading

_NAMED_FILES = 100
_FEWEST_MOMENTS = 100


@dataclass
class Inputs:
    train: list[Path]
    recipe: Recipe
    valid: list[Path] | None = None
    test: list[Path] | None = None
    # What to call the training files in the version's lineage, if not by their paths.
    names: list[str] | None = None
    tables: list[TableFile] = field(default_factory=list)
    # The store's tables and forgotten values, and the counters of the lineage to go on with
    memory: Memory | None = None
    lineage_counts: Counts | None = None
    synthetic: bool = False

    def describe_files(self) -> list[SourceFile]:
        files = []
        for path, name in zip(self.train[:_NAMED_FILES], self.names or self.train, strict=False):
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            files.append(SourceFile(name=str(name), bytes=path.stat().st_size, sha256=digest))
        return files


def _heaviest_share(outcomes: Outcomes) -> float:
    """The most that one row has of the clicks or of the impressions, beyond an equal share."""
    amounts = (outcomes.weights, (outcomes.weights * outcomes.labels)[outcomes.labels > 0])
    shares = [each.max() / each.sum() - 1 / len(each) for each in amounts if each.any()]
    return float(max(shares, default=0)) if min(outcomes.class_rows) >= FEWEST_CLICKS else 0.0


@dataclass
class Intake:
    log: Log
    schema: Schema
    outcomes: Outcomes
    hashed_columns: list[str]
    hashed: HashedRows
    # The event times, with any stray one moved to the middle of the log.
    times: Doubles | None
    notes: list[str]
    # The fields that seem to be known only after the click, and why
    outcome_columns: dict[str, str] = field(default_factory=dict)
    tables: JoinedTables = field(default_factory=JoinedTables)
    # With the log's own events, if it has counted fields
    counts: Counts | None = None

    def profile(self, rows: np.ndarray, negative_rate: float) -> Profile:
        """The figures that need no model."""
        outcomes = self.outcomes.take(rows).before_sampling(negative_rate)
        contents, clicked = self.hashed.timed_contents[rows], outcomes.labels > 0
        repeated = repeat_share(contents[clicked]) - repeat_share(contents[~clicked])
        profile = Profile(
            click_rate=outcomes.click_rate,
            repeated_clicks=repeated,
            copied_rows=copied_share(contents),
            heaviest_row=_heaviest_share(outcomes),
        )
        if self.times is not None:
            times = self.times[rows]
            if (moments := len(np.unique(times))) >= _FEWEST_MOMENTS:
                profile.clicked_moments = len(np.unique(times[clicked])) / moments
        return profile

    def time_range(self, rows: np.ndarray) -> tuple[float, float] | None:
        if self.times is None or not rows.any():
            return None
        return float(self.times[rows].min()), float(self.times[rows].max())


def hash_rows(
    log: Log, columns: list[str], labels: Doubles, time: str | None, times: Doubles | None
) -> HashedRows:
    pieces = log.map(lambda batch, rows: Contents.of(batch, columns, labels[rows], time))
    return HashedRows(Contents.join(pieces), times, log.file_starts)


def _without_strays(times: Doubles, column: str) -> tuple[Doubles, list[str]]:
    strays = find_strays(times)
    if not strays.any():
        return times, []
    count = "1 row is" if strays.sum() == 1 else f"{strays.sum():,} rows are"
    note = (
        f"{count} dated far ahead of the rest: {column!r} reaches {format_time(times.max())}, "
        f"while the others end at {format_time(times[~strays].max())}. Such a row is learned, "
        "but does not count as the latest."
    )
    return np.where(strays, np.median(times), times), [note]


def take_in(log: Log, schema: Schema, recipe: Recipe, hashed_columns: list[str] | None) -> Intake:
    """A lineage hashes the same columns of every log, so that it knows a row again."""
    outcomes = join_outcomes(list(log.map(lambda batch, _: read_outcomes(batch, schema, recipe))))
    given_times = times = None
    notes: list[str] = []
    if schema.time:
        given_times = np.concatenate(
            list(log.map(lambda batch, _: read_event_times(batch, schema)))
        )
        times, notes = _without_strays(given_times, schema.time)
    outcomes = settled(outcomes, schema, times)
    columns = hashed_columns or []
    if 2 * sum(map(log.has, columns)) <= len(columns):  # Not that lineage's kind of log
        columns = sorted(fold_name(field.name) for field in schema.fields if not field.is_recalled)
    hashed = hash_rows(log, columns, outcomes.labels, schema.time, given_times)
    return Intake(log, schema, outcomes, columns, hashed, times, notes)


def read_log(paths: list[Path], reading: Reading, folder: Path, forgotten: Forgotten | None) -> Log:
    def lenient_if_joined(batch: Batch) -> Batch:
        # Joined feedback has keys that no version checked, and nobody can mend it.
        return replace(batch, lenient=batch.has(JOINED_LABEL) and batch.has(JOINED_TIME))

    batches = map(lenient_if_joined, read_labelled(paths, reading))
    return Log(
        without_forgotten_rows(batches, forgotten, reading) if forgotten else batches, folder
    )


class Arranged(NamedTuple):
    """A log with its tables joined, and each column's role."""

    log: Log
    schema: Schema
    roles: list[Role]
    tables: JoinedTables


def arrange(
    inputs: Inputs, reading: Reading, workspace: Path, say: Callable[[str], None]
) -> Arranged:
    memory = inputs.memory
    log = read_log(inputs.train, reading, workspace / "log", memory.forgotten if memory else None)
    shutil.rmtree(workspace / "tables", ignore_errors=True)  # From a run that was interrupted
    tables = open_tables(inputs.tables, log, reading, memory, workspace / "tables")
    for staged in tables.staged:
        staged.table.manifest.synthetic = inputs.synthetic
        for note in staged.notes:
            say(note)
    origins = join_tables(log, tables, reading, say) if tables.by_key else {}
    schema, roles = decide_roles(log, reading, origins)
    if reading.recipe.live:
        schema.clock = require_clock(schema, reading, "Counters go by time")
    elif schema.recalls:
        with suppress(UserError):
            schema.clock = require_clock(schema, reading, "")
    if reading.recipe.live or schema.recalls:
        schema.user = find_user(schema, roles, reading)
        for role in roles:
            if fold_name(role.name) == fold_name(schema.user or ""):
                role.notes.append("the user")
    return Arranged(log, schema, roles, tables)


def _count(
    arranged: Arranged, inputs: Inputs, reading: Reading, folder: Path, say: Callable[[str], None]
) -> Counts:
    log, schema, _, tables = arranged
    add_counted_fields(log, schema, reading)
    say(f"Counters: {', '.join(field.name for field in schema.counted_fields)}.")
    earlier = counts_before(log, schema, [inputs.lineage_counts])
    earlier.feed.synthetic = inputs.synthetic
    counting = Counting(
        earlier, tables.get, inputs.memory.forgotten if inputs.memory else None, folder
    )
    batches = log.map(lambda batch, _: batch)
    if inputs.valid:
        batches = chain(batches, read_labelled(inputs.valid, Reading(inputs.recipe, schema)))
    counting.add_batches(batches, schema, inputs.recipe)
    log.change(Recaller(schema, tables.get, counting.counts).with_counted)
    return counting.counts


def take_in_new(
    arranged: Arranged,
    inputs: Inputs,
    reading: Reading,
    hashed_columns: list[str] | None,
    workspace: Path,
    say: Callable[[str], None],
) -> Intake:
    """For training: with its notes said, new fields checked for being outcomes, and counters."""
    log, schema, _, tables = arranged
    for note in reading.notes:
        say(note)
    intake = take_in(log, schema, reading.recipe, hashed_columns)
    intake.notes += relate_to_clicks(log, schema, intake.outcomes, reading.schema)
    for note in intake.notes:
        say(note)
    intake.notes[:0] = reading.notes
    intake.outcome_columns = find_outcome_columns(log, schema, intake.outcomes, reading)
    intake.tables = tables
    if reading.recipe.live and intake.outcomes.has_both_classes:
        intake.counts = _count(arranged, inputs, reading, workspace / "counting", say)
    return intake


def read_intake(
    inputs: Inputs,
    workspace: Path,
    say: Callable[[str], None],
    fields_of: Bundle | None = None,
    hashed_columns: list[str] | None = None,
) -> Intake:
    """With `fields_of`, that version's fields are kept."""
    reading = Reading(inputs.recipe, fields_of.schema if fields_of else None)
    arranged = arrange(inputs, reading, workspace, say)
    say(format_roles(arranged.roles, arranged.schema))
    return take_in_new(arranged, inputs, reading, hashed_columns, workspace, say)
