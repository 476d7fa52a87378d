"""A log's rows, divided for training and for what the new version may claim not to have seen."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from model_store.bundle import file_names
from model_store.bundle.manifest import Lineage
from model_store.common.compiled import Keys
from model_store.common.errors import UserError, quoted
from model_store.common.names import fold_name
from model_store.features.schema import Schema
from training.common.outcomes import Outcomes, join_outcomes
from training.data.inputs import Inputs
from training.data.labels import read_event_times, read_outcomes
from training.data.log import Log
from training.data.split import (
    RESERVED,
    TRAIN,
    VALID,
    Split,
    content_hashes,
    row_hashes,
    split_rows,
)


@dataclass
class Division:
    """Where each row of the log goes, and what the new version's lineage will have seen."""

    outcomes: Outcomes
    hashes: Keys
    split: Split
    lineage: Lineage
    # Hashes of validation rows that the parent's lineage was fitted on in the end.
    fitted_before: Keys

    def rows(self, side: int) -> np.ndarray:
        return np.asarray(self.split.sides == side)


def require_both_classes(outcomes: Outcomes, where: str) -> None:
    for share, kind in ((outcomes.labels, "clicks"), (1 - outcomes.labels, "rows without a click")):
        if not share @ outcomes.weights:
            raise UserError(f"There are no {kind} in {where}. Training needs both kinds.")


def _validate_on_both_classes(sides: np.ndarray, outcomes: Outcomes, hashes: Keys) -> None:
    """With few clicks, chance may leave none for validation; a tenth of them then moves there."""
    for share in (outcomes.labels, 1 - outcomes.labels):
        members = share * outcomes.weights > 0
        spare = np.flatnonzero(members & (sides == TRAIN))
        if len(spare) > 1 and not members[sides == VALID].any():
            sides[spare[np.argsort(hashes[spare])[: len(spare) // 10 + 1]]] = VALID


def divide(log: Log, schema: Schema, inputs: Inputs, say: Callable[[str], None]) -> Division:
    outcomes = join_outcomes(
        list(log.map(lambda batch, _: read_outcomes(batch, schema, inputs.recipe)))
    )
    if np.ptp(outcomes.labels) == 0:
        first = next(log.map(lambda batch, _: batch))
        label = quoted(first.cells([schema.label]).text(0, 0))
        require_both_classes(
            outcomes, f"{first.path}, where {schema.label!r} is {label} from {first.place(0)} on"
        )
    baseline = inputs.baseline.manifest.lineage if inputs.baseline else None
    names = (
        baseline.hashed_columns if baseline else sorted(fold_name(f.name) for f in schema.fields)
    )
    contents = log.map(lambda batch, rows: content_hashes(batch, names, outcomes.labels[rows]))
    hashes = row_hashes(np.concatenate(list(contents)))
    times = None
    if schema.time:
        times = np.concatenate(list(log.map(lambda batch, _: read_event_times(batch, schema))))
    split = split_rows(
        hashes, times, reserve=inputs.recipe.reserve, validate=not inputs.valid, baseline=baseline
    )
    if not inputs.valid:
        _validate_on_both_classes(split.sides, outcomes, hashes)
    seen_until = None if times is None else times[split.sides != RESERVED].max()
    lineage = Lineage(hashed_columns=names, reserved=split.hash_reserved, seen_until=seen_until)
    division = Division(outcomes, hashes, split, lineage, hashes[:0])
    if inputs.baseline and baseline and inputs.warm_start:
        fitted = np.load(inputs.baseline.path / file_names.FITTED)
        learned = division.rows(VALID) & np.isin(hashes, fitted)
        if 2 * learned.sum() > division.rows(VALID).sum():
            say(f"{inputs.baseline.version} has learned the validation rows, so this starts cold.")
        else:
            split.sides[learned] = TRAIN
            division.fitted_before = fitted
            lineage.parent = inputs.baseline.version
            lineage.reserved = lineage.reserved and baseline.reserved
            lineage.seen_until = max(filter(None, (seen_until, baseline.seen_until)), default=None)
    return division
