"""A fitted model's calibration, and its figures on the held-out rows."""

from typing import NamedTuple

from model_store.bundle.manifest import Calibration, Metrics
from model_store.common.compiled import Doubles
from model_store.scoring.scorer import to_probabilities
from training.common.metrics import logit, reliability, summarise, variance_between
from training.data.division import Retrain
from training.data.prepare import Prepared
from training.data.rows import Rows
from training.evaluate.calibration import ScoredRows, calibrate, lasting_shift
from training.evaluate.stopped_feed import level_without_counters
from training.fit.strategies.adaptation import Fitted
from training.fit.strategies.distillation import Teacher

_TRAINING_SAMPLE_ROWS = 20_000


class Assessment(NamedTuple):
    calibration: Calibration
    lasting_shift: float
    metrics: dict[str, Metrics]
    reliability: list[tuple[float, float]]
    # Of the validation rows, from a model that has not learned them
    held_logits: Doubles


def _from_lineage(retrain: Retrain | None) -> tuple[Calibration | None, float]:
    """The parent's calibration, and the click rate's variance between the earlier logs."""
    if not (retrain and retrain.parent):
        return None, 0.0
    rates = [logit(profile.click_rate) for profile in retrain.profiles]
    return retrain.parent.manifest.calibration, variance_between(rates)


def assess(
    fitted: Fitted, data: Prepared, negative_rate: float, retrain: Retrain | None
) -> Assessment:
    def scored(model: Teacher, rows: Rows) -> ScoredRows:
        return model.logits(rows), rows.outcomes

    sample = data.train.sample(_TRAINING_SAMPLE_ROWS)
    held = valid = fitted.model.logits(data.valid), data.held["valid"][1]
    has_learned_valid = fitted.stand_in is not fitted.model
    if has_learned_valid:
        held = fitted.stand_in.logits(data.valid), held[1]
    recent_rows = fitted.like_next_log or data.recent
    recent = scored(fitted.model, recent_rows) if recent_rows else valid
    calibration = calibrate(
        held, recent, scored(fitted.model, sample), negative_rate, *_from_lineage(retrain)
    )

    profiles = retrain.profiles if retrain and retrain.parent else []
    shift = lasting_shift([each.bias for each in profiles if each.bias is not None])
    calibration.shift += shift
    if data.schema.live:
        level_without_counters(fitted.model, data.schema, sample, calibration)
        valid = fitted.model.logits(data.valid), valid[1]
    final = {
        name: valid if name == "valid" else (fitted.model.logits(rows), found)
        for name, (rows, found) in data.held.items()
    }
    scores = {name: to_probabilities(logits, calibration) for name, (logits, _) in final.items()}
    if has_learned_valid:
        own = calibrate(held, held, scored(fitted.stand_in, sample), negative_rate)
        scores["valid"] = to_probabilities(held[0], own)
    judged = {
        name: (scores[name], outcomes.before_sampling(negative_rate))
        for name, (_, outcomes) in final.items()
        if outcomes.weights.any()
    }
    metrics = {name: summarise(*pair) for name, pair in judged.items()}
    metrics["valid"]["estimate"] = has_learned_valid
    curve = reliability(*judged.get("test", judged["valid"]))
    return Assessment(calibration, shift, metrics, curve, held[0])
