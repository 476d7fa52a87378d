"""`ctrserve evaluate`: some versions on the same labelled rows."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from model_store.bundle.manifest import Metrics
from model_store.bundle.reader import Bundle
from model_store.bundle.verdict import Evidence
from model_store.common.compiled import DoubleMatrix, Doubles
from model_store.common.errors import UserError
from model_store.common.names import are_other_outcomes
from model_store.features.schema import Schema
from model_store.recipe import Recipe
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer
from training.common.metrics import FEWEST_CLICKS, summarise
from training.common.outcomes import Outcomes, join_outcomes
from training.data.as_served import recalling
from training.data.encoding import encode_batch
from training.data.labelled import read_labelled
from training.data.labels import read_event_times, read_outcomes, schema_for_labelled, settled
from training.data.log import map_in_threads
from training.evaluate.gate import LossChange, weigh
from training.history.history import History, learned_by
from training.history.row_hashes import Contents, HashedRows
from training.readers.batch import Batch
from training.readers.label_names import schema_for_logs
from training.readers.reading import Reading


@dataclass
class Difference:
    """One version's log loss over the first one's, less 1, on the rows that neither has learned."""

    version: str
    compared_with: str
    rows: int
    clicked_rows: int
    too_few: bool
    logloss_change: float | None = None
    logloss_change_interval: tuple[float, float] | None = None


@dataclass
class Evaluation:
    # With `learned_rows`: how many of the rows the version has been trained or calibrated on.
    metrics: dict[str, Metrics]
    differences: list[Difference]
    notes: list[str]


class _Scored(NamedTuple):
    probabilities: DoubleMatrix  # The click's first
    contents: Contents
    times: Doubles | None


def _score(scorer: Scorer, batch: Batch, recipe: Recipe, labels: Doubles) -> _Scored:
    schema = schema_for_labelled(scorer.bundle, batch.table.column_names, recipe)
    times = None
    with suppress(UserError):  # Rows without their times can still be scored.
        times = read_event_times(batch, schema) if schema.time else None
    columns = scorer.bundle.manifest.lineage.hashed_columns
    contents = Contents.of(batch, columns, labels, schema.time)
    return _Scored(scorer.score_all(encode_batch(scorer.encoder, batch)), contents, times)


def _times_of(pieces: Sequence[_Scored]) -> Doubles | None:
    times = [piece.times for piece in pieces if piece.times is not None]
    return np.concatenate(times) if len(times) == len(pieces) else None


def _learned(store: Store, bundle: Bundle, pieces: Sequence[_Scored]) -> np.ndarray:
    rows = HashedRows(Contents.join(piece.contents for piece in pieces), _times_of(pieces))
    return learned_by(bundle, History.of(store, bundle), rows)


def _outcome_metrics(
    schema: Schema, scores: list[Doubles], outcomes: Outcomes
) -> dict[str, Metrics]:
    """For those that the files have labels of."""
    metrics = {}
    for outcome, own in zip(schema.outcomes, scores, strict=True):
        found = outcomes.of(outcome.name)
        if (is_known := found.weights > 0).any():
            metrics[outcome.name] = summarise(own[is_known], found.take(is_known))
    return metrics


def _difference(version: str, baseline: str, evidence: Evidence) -> Difference:
    too_few = min(evidence.clicked_rows, evidence.unclicked_rows) < FEWEST_CLICKS
    difference = Difference(version, baseline, evidence.rows, evidence.clicked_rows, too_few)
    if evidence.rows:
        change = LossChange.of(evidence)
        difference.logloss_change = change.value
        difference.logloss_change_interval = change.low, change.high
    return difference


def evaluate_files(
    store: Store, scorers: list[Scorer], paths: list[Path], recipe: Recipe
) -> Evaluation:
    """`recipe` describes these files: their label, encoding, weights, sampling and groups."""
    first = scorers[0].bundle
    for scorer in scorers:
        if not recipe.label and are_other_outcomes(first.outcome, scorer.bundle.outcome):
            raise UserError(
                f"{first.version} predicts {first.outcome!r} and {scorer.version} "
                f"{scorer.bundle.outcome!r}. Evaluate them apart, or choose one with --label."
            )

    by_name = {each.name: each for scorer in scorers for each in scorer.bundle.schema.outcomes}
    further = list(by_name.values())

    def score(batch: Batch) -> tuple[Outcomes, list[_Scored]]:
        schema = schema_for_labelled(first, batch.table.column_names, recipe)
        schema.outcomes = further
        outcomes = read_outcomes(batch, schema, recipe)
        own = (recall(batch) if recall else batch for recall in recallers)
        pairs = zip(scorers, own, strict=True)
        return outcomes, [_score(scorer, rows, recipe, outcomes.labels) for scorer, rows in pairs]

    reading = Reading.for_version(first, recipe)
    with ExitStack() as stack:
        recallers = [
            stack.enter_context(recalling(store, each.bundle, paths, recipe)) for each in scorers
        ]
        pieces, scored = zip(*map_in_threads(score, read_labelled(paths, reading)), strict=True)
    times = _times_of([own[0] for own in scored])
    schema = schema_for_logs(first).model_copy(update={"outcomes": further})
    outcomes = settled(join_outcomes(list(pieces)), schema, times).before_sampling(
        recipe.negative_rate
    )
    if not outcomes.weights.any():
        raise UserError("Every row has a weight of 0.")
    evaluation = Evaluation({}, [], reading.notes)
    for scorer, recall in zip(scorers, recallers, strict=True):
        evaluation.notes += [
            f"{scorer.version}: {note}" for note in (recall.notes if recall else ())
        ]
    scores, learned = {}, {}
    for scorer, own in zip(scorers, zip(*scored, strict=True), strict=True):
        name = scorer.version
        scores[name], *others = np.hstack([piece.probabilities for piece in own])
        learned[name] = _learned(store, scorer.bundle, own)
        evaluation.metrics[name] = summarise(scores[name], outcomes) | {
            "learned_rows": int(learned[name].sum())
        }
        if figures := _outcome_metrics(scorer.bundle.schema, others, outcomes):
            evaluation.metrics[name]["outcomes"] = figures
        if name != first.version:
            rows = ~(learned[name] | learned[first.version])
            evidence = weigh(scores[name][rows], scores[first.version][rows], outcomes.take(rows))
            evaluation.differences.append(_difference(name, first.version, evidence))
    return evaluation
