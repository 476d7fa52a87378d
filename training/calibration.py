"""Platt scaling on held-out rows, held near what the training rows say when those are few."""

from collections.abc import Callable

import numpy as np

from model_store.bundle import Calibration
from model_store.compiled import Doubles
from model_store.scorer import sigmoid, to_probabilities
from training.data.outcomes import Outcomes
from training.data.rows import Rows

# Prior standard deviations. A thousand held-out rows alone would put the level off by a tenth.
_SCALE_SPREAD = 0.2
_LEVEL_SPREAD = 0.03
_SMALLEST_SCALE = 0.01

Logits = Callable[[Rows], Doubles]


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


def _shift(logits: Doubles, outcomes: Outcomes, scale: float) -> float:
    """The shift at which predicted and observed clicks are equal."""
    return float(_newton(logits, outcomes, np.array([scale, 0.0]), np.array([1e12, 1e-3]))[1])


def calibrate(
    model: Logits, validated: Logits, train: Rows, valid: Rows, negative_rate: float
) -> Calibration:
    """The scale is fitted for the model that has not learned from `valid`, then the shift for the
    final one. Last, the down-sampling of negatives is undone."""
    held = validated(valid)
    centre, chance = _centre(held, valid.outcomes)
    scale = _newton(
        held - centre, valid.outcomes, np.array([1.0, centre]), np.array([_SCALE_SPREAD**-2, 1e-3])
    )[0]
    scale = max(scale, _SMALLEST_SCALE)
    expected = _shift(model(train), train.outcomes, scale)
    gap = _shift(held if model == validated else model(valid), valid.outcomes, scale) - expected
    # Validation rows that disagree beyond chance are believed.
    spread = max(_LEVEL_SPREAD**2, gap**2 - 3 * chance)
    shift = expected + gap * spread / (spread + chance)
    return Calibration(scale=scale, shift=shift + np.log(negative_rate))
