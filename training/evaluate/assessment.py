"""A fitted model's calibration, and its figures on the held-out rows."""

from typing import NamedTuple

from model_store.bundle.manifest import Calibration, Metrics
from model_store.scoring.scorer import to_probabilities
from training.common.metrics import reliability, summarise
from training.data.prepare import Prepared
from training.evaluate.calibration import calibrate
from training.fit.strategies.adaptation import Fitted

_TRAINING_SAMPLE_ROWS = 20_000


class Assessment(NamedTuple):
    calibration: Calibration
    metrics: dict[str, Metrics]
    reliability: list[tuple[float, float]]


def assess(fitted: Fitted, data: Prepared, negative_rate: float) -> Assessment:
    sample = data.train.sample(_TRAINING_SAMPLE_ROWS)
    final = {name: (fitted.model.logits(rows), found) for name, (rows, found) in data.held.items()}
    held = final["valid"]
    twin_scores = {}
    if fitted.validated is not fitted.model:
        # Validation figures must be those of a model that has not learned the rows.
        held = fitted.validated.logits(data.valid), held[1]
        on_train = fitted.validated.logits(sample), sample.outcomes
        own = calibrate(held, held, on_train, negative_rate)
        twin_scores["valid"] = to_probabilities(held[0], own)
    if fitted.teachers_logits is not None:
        held = fitted.teachers_logits, held[1]
    on_train = fitted.model.logits(sample), sample.outcomes
    calibration = calibrate(held, final["valid"], on_train, negative_rate)

    scores = {name: to_probabilities(logits, calibration) for name, (logits, _) in final.items()}
    scored = {
        name: (twin_scores.get(name, scores[name]), outcomes.before_sampling(negative_rate))
        for name, (_, outcomes) in final.items()
        if outcomes.weights.any()
    }
    metrics = {name: summarise(*pair) for name, pair in scored.items()}
    return Assessment(calibration, metrics, reliability(*scored.get("test", scored["valid"])))
