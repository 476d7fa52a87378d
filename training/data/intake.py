"""A log as it came: parsed, with its columns' roles, its outcomes and its rows' hashes."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from model_store.bundle.lineage import SourceFile
from model_store.bundle.reader import Bundle
from model_store.common.compiled import Doubles
from model_store.common.names import JOINED_LABEL, JOINED_TIME, fold_name
from model_store.common.text import format_time
from model_store.features.schema import Schema
from model_store.recipe import Recipe
from training.common.metrics import FEWEST_CLICKS
from training.common.outcomes import Outcomes, join_outcomes
from training.data.inference.outcome_columns import find_outcome_columns
from training.data.inference.role_table import format_roles
from training.data.inference.roles import decide_roles
from training.data.labelled import read_labelled
from training.data.labels import read_event_times, read_outcomes
from training.data.log import Log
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
    columns = hashed_columns or []
    if 2 * sum(map(log.has, columns)) <= len(columns):  # Not that lineage's kind of log
        columns = sorted(fold_name(field.name) for field in schema.fields)
    hashed = hash_rows(log, columns, outcomes.labels, schema.time, given_times)
    return Intake(log, schema, outcomes, columns, hashed, times, notes)


def read_log(paths: list[Path], reading: Reading, folder: Path) -> Log:
    def lenient_if_joined(batch: Batch) -> Batch:
        # Joined feedback has keys that no version checked, and nobody can mend it.
        return replace(batch, lenient=batch.has(JOINED_LABEL) and batch.has(JOINED_TIME))

    return Log(map(lenient_if_joined, read_labelled(paths, reading)), folder)


def take_in_new(
    log: Log,
    schema: Schema,
    reading: Reading,
    hashed_columns: list[str] | None,
    say: Callable[[str], None],
) -> Intake:
    """For training: with its notes said, and any new field checked for being an outcome."""
    for note in reading.notes:
        say(note)
    intake = take_in(log, schema, reading.recipe, hashed_columns)
    for note in intake.notes:
        say(note)
    intake.notes[:0] = reading.notes
    intake.outcome_columns = find_outcome_columns(log, schema, intake.outcomes, reading)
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
    log = read_log(inputs.train, reading, workspace / "log")
    schema, roles = decide_roles(log, reading)
    say(format_roles(roles, schema))
    return take_in_new(log, schema, reading, hashed_columns, say)
