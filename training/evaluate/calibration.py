"""Platt scaling on held-out rows, held near what the training rows say when those are few."""

from collections.abc import Sequence

import numpy as np

from model_store.bundle.manifest import Calibration
from model_store.common.compiled import Doubles
from model_store.scoring.scorer import sigmoid, to_probabilities
from training.common.metrics import MAD_TO_DEVIATION
from training.common.outcomes import Outcomes

# Prior standard deviations. A thousand held-out rows alone would put the level off by a tenth.
_SCALE_SPREAD = 0.2
_SCALE_DRIFT = 0.05  # From a parent's scale
_LEVEL_SPREAD = 0.03
_SMALLEST_SCALE = 0.01
_FEWEST_BIASES = 3
_LEAST_SPREAD = 0.02

ScoredRows = tuple[Doubles, Outcomes]  # Logits, and what happened


def _newton(logits: Doubles, outcomes: Outcomes, prior: Doubles, precision: Doubles) -> Doubles:
    """The most probable (scale, shift)."""
    inputs = np.stack([logits, np.ones(len(logits))])
    weights = outcomes.weights / outcomes.weights.mean()
    found = prior.copy()
    for _ in range(100):
        predicted = to_probabilities(logits, Calibration(scale=found[0], shift=found[1]))
        slope = inputs @ (weights * (predicted - outcomes.labels)) + precision * (found - prior)
        curve = (inputs * weights * predicted * (1 - predicted)) @ inputs.T + np.diag(precision)
        step = np.linalg.solve(curve, slope)
        found -= step / max(1.0, 2 * np.abs(step).max())
        if np.abs(step).max() < 1e-9:
            break
    return found


def _centre(logits: Doubles, outcomes: Outcomes) -> tuple[float, float]:
    """The logit about which scaling keeps the predicted clicks, and the variance of their level."""
    spreads = outcomes.weights / outcomes.weights.mean() * sigmoid(logits) * sigmoid(-logits)
    return float(np.average(logits, weights=spreads)), float(1 / spreads.sum())


def level_shift(logits: Doubles, outcomes: Outcomes, scale: float) -> float:
    """The shift at which predicted and observed clicks are equal."""
    return float(_newton(logits, outcomes, np.array([scale, 0.0]), np.array([1e12, 1e-3]))[1])


def calibrate(
    held: ScoredRows,
    recent: ScoredRows,
    train: ScoredRows,
    negative_rate: float,
    parent: Calibration | None = None,
    daily_variance: float = 0.0,
) -> Calibration:
    """`held` is the validation rows scored by a model that has not learned from them, and sets the
    scale. `recent` and `train` are scored by the final model, and set the shift.

    `daily_variance` is how much the click rate, in logits, moves from one log to the next and back.
    """
    centre = _centre(*held)[0]
    prior = np.array([parent.scale if parent else 1.0, centre])
    precision = np.array([(_SCALE_DRIFT if parent else _SCALE_SPREAD) ** -2, 1e-3])
    scale = max(_newton(held[0] - centre, held[1], prior, precision)[0], _SMALLEST_SCALE)
    expected = level_shift(*train, scale)
    gap = level_shift(*recent, scale) - expected
    # Recent rows that disagree beyond chance are believed.
    chance = max(_centre(*recent)[1], daily_variance)
    spread = max(_LEVEL_SPREAD**2, gap**2 - 3 * chance)
    shift = expected + gap * spread / (spread + chance)
    return Calibration(scale=scale, shift=shift + np.log(negative_rate))


def lasting_shift(biases: Sequence[float]) -> float:
    """What each version has missed the next log by, in logits, as far as that is beyond chance.

    On a news site, for one, each expects too much of the items that were fresh when it learned.
    """
    if len(biases) < _FEWEST_BIASES:
        return 0.0
    usual = float(np.median(biases))
    # The standard error of a median, whose spread one accepted change does not widen
    spread = max(MAD_TO_DEVIATION * np.median(np.abs(np.subtract(biases, usual))), _LEAST_SPREAD)
    error = 1.25 * spread / len(biases) ** 0.5
    return usual * max(1 - (2 * error / usual) ** 2, 0) if usual else 0.0
