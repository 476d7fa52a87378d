"""Measuring a log with a version that has not learned it."""

from typing import NamedTuple

import numpy as np

from model_store.bundle import file_names
from model_store.common.compiled import Doubles, IdMatrix
from model_store.common.names import fold_name
from model_store.features.drift import MISSING_BUCKET, UNSEEN_BUCKET, count_buckets
from model_store.features.types.base import Field
from model_store.scoring.scorer import Scorer
from training.common.metrics import auc, logit, variance_between
from training.common.outcomes import Outcomes
from training.data.encoding import encode_with_gaps
from training.data.intake import Intake
from training.evaluate.scoring import some_of
from training.evaluate.stretches import Stretch, worst_stretch
from training.history.profile import FieldProfile, Profile
from training.readers.batch import Batch

_SAMPLE_ROWS = 100_000
_BLOCKS = 40
# In clicks: how much evidence it takes to move a value's rate halfway from the average.
_SHRINKAGE = 5.0


class Measured(NamedTuple):
    profile: Profile
    # How many independent rows of equal weight would give as sure a click rate
    effective_rows: float
    sampled_rows: int
    # The standard error of an AUC near 0.5, on the sampled rows
    auc_error: float
    worst_stretch: Stretch | None


def profile_field(field: Field, counts: Doubles, in_training: Doubles) -> FieldProfile:
    """From its counts in the version's drift buckets."""
    shares = counts / counts.sum()
    profile = FieldProfile(missing=shares[MISSING_BUCKET])
    known = slice(UNSEEN_BUCKET + 1 if field.has_vocabulary else UNSEEN_BUCKET, None)
    if field.has_vocabulary:
        profile.unseen = shares[UNSEEN_BUCKET]
    if not field.moves_with_time:
        profile.commonest = shares[known].max()
        if field.ordered_rows and counts[known].any() and in_training[known].any():
            before = in_training[known] / in_training[known].sum()
            profile.rank = float(np.average(np.cumsum(before) - before / 2, weights=counts[known]))
    return profile


def profile_training_rows(scorer: Scorer) -> dict[str, FieldProfile]:
    counts = scorer.mapped(file_names.DRIFT_COUNTS)
    fields = zip(scorer.bundle.schema.fields, counts, strict=True)
    return {field.name: profile_field(field, own, own) for field, own in fields}


def _own_auc(values: list[np.ndarray], outcomes: Outcomes) -> float | None:
    """What the click rates of the log's own values can tell, each half scoring the other."""
    rate = outcomes.click_rate
    weights = outcomes.weights / outcomes.weights.mean()
    surplus = (outcomes.labels - rate) * weights
    half = np.random.default_rng(0).integers(2, size=len(weights))
    scores = np.zeros(len(weights))
    for column in values:
        codes = 2 * np.unique(column, return_inverse=True)[1]
        size = codes.max() + 2
        expected = np.bincount(codes + half, weights, size) * rate * (1 - rate)
        effects = np.bincount(codes + half, surplus, size) / (expected + _SHRINKAGE)
        scores += effects[codes + 1 - half]
    return auc(scores, outcomes)


def _effective_rows(outcomes: Outcomes, times: Doubles | None) -> float:
    """Fewer than there are if weights differ, or if neighbours click alike, as one user's do."""
    weights, rate = outcomes.weights, outcomes.click_rate
    independent = float(weights.sum() ** 2 / (weights @ weights))
    order = np.arange(len(weights)) if times is None else np.argsort(times, kind="stable")
    blocks = [
        outcomes.take(rows)
        for rows in np.array_split(order[weights[order] > 0], _BLOCKS)
        if len(rows)
    ]
    variance = variance_between([block.click_rate for block in blocks]) / len(blocks)
    return min(independent, rate * (1 - rate) / variance) if variance else independent


def _effective_impressions(probabilities: Doubles, outcomes: Outcomes) -> float:
    """A row of counts is many trials, so only the version's error on it makes it less sure."""
    weights, rate = outcomes.weights, outcomes.click_rate
    level = rate / np.average(probabilities, weights=weights)
    errors = weights * (outcomes.labels - level * probabilities) / weights.sum()
    return float(rate * (1 - rate) / (errors @ errors)) if rate and errors.any() else weights.sum()


def measure_log(scorer: Scorer, intake: Intake, rows: np.ndarray, negative_rate: float) -> Measured:
    schema = scorer.bundle.schema
    buckets = scorer.mapped(file_names.DRIFT_BUCKETS)
    chosen = some_of(intake.log, rows, _SAMPLE_ROWS)

    def measure(batch: Batch, span: slice) -> tuple[Doubles, IdMatrix, list[np.ndarray]] | None:
        if not chosen[span].any():
            return None
        batch = batch.take(np.flatnonzero(chosen[span]))
        encoded = encode_with_gaps(scorer.encoder, batch)
        ids = encoded.ids[:, schema.main_slots]
        # Unseen values share one id, so categories are told apart by their keys.
        values = [
            field.vocabulary_keys(batch.cells([field.name]))[:, -1]
            if field.has_vocabulary
            else ids[:, column]
            for column, field in enumerate(schema.fields)
        ]
        return scorer.score(encoded), ids, values

    scores, ids, values = zip(*filter(None, intake.log.map(measure)), strict=True)
    probabilities = np.concatenate(scores)
    counts = count_buckets(np.concatenate(ids), np.arange(len(schema.fields)), buckets)
    in_training = scorer.mapped(file_names.DRIFT_COUNTS)
    every_row = intake.outcomes.take(rows).before_sampling(negative_rate)
    sampled = intake.outcomes.take(chosen).before_sampling(negative_rate)
    predicted = float(np.average(probabilities, weights=sampled.weights))
    times = intake.time_range(rows)
    stretch = None
    if intake.times is not None:
        stretch = worst_stretch(probabilities, sampled, intake.times[chosen])
    used = {fold_name(field.name) for field in intake.schema.fields}
    surprise = logit(every_row.click_rate) - logit(predicted)
    lineage = scorer.bundle.manifest.lineage
    profile = Profile(
        **intake.profile(rows, negative_rate).model_dump(exclude_unset=True),
        rows=len(every_row.labels),
        seconds=times and times[1] - times[0],
        surprise=surprise,
        bias=surprise + lineage.lasting_shift if lineage.parent else None,
        shortfall=stretch and stretch.shortfall,
        auc=auc(probabilities, sampled),
        own_auc=_own_auc(list(map(np.concatenate, zip(*values, strict=True))), sampled),
        fields={
            field.name: profile_field(field, counts[column], in_training[column])
            for column, field in enumerate(schema.fields)
            if fold_name(field.name) in used and field.serving_value is None and not field.counted
        },
    )
    effective_rows = _effective_rows(
        every_row, None if intake.times is None else intake.times[rows]
    )
    if intake.schema.impressions:
        effective_rows = max(effective_rows, _effective_impressions(probabilities, sampled))
    auc_error = (sum(1 / max(count, 1) for count in sampled.class_rows) / 12) ** 0.5
    return Measured(profile, effective_rows, len(probabilities), auc_error, stretch)
