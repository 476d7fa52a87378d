"""Clicks that were lost during a part of a log, which its overall rate may hide."""

from typing import NamedTuple

import numpy as np

from model_store.common.compiled import Doubles
from training.common.metrics import MAD_TO_DEVIATION
from training.common.outcomes import Outcomes

_PARTS = 10
_FEWEST_PARTS = 5
_LONGEST_RUN = 3
_ERRORS = 3.5


class Stretch(NamedTuple):
    # -log of the most that `ratio` can be, allowing for chance
    shortfall: float
    # Its clicks, over those that the version and the rest of the log suggest
    ratio: float
    first_time: float
    last_time: float


def worst_stretch(probabilities: Doubles, outcomes: Outcomes, times: Doubles) -> Stretch | None:
    """Among the log's tenths, and short runs of them. None if its times are too coarse."""
    counted = outcomes.weights > 0
    probabilities, times = probabilities[counted], times[counted]
    labels, weights, *_ = outcomes.take(counted)
    cuts = np.quantile(times, np.arange(1, _PARTS) / _PARTS)
    parts = np.unique(np.searchsorted(cuts, times, "right"), return_inverse=True)[1]
    clicks = np.bincount(parts, weights * labels)
    predicted = np.bincount(parts, weights * probabilities)
    if len(clicks) < _FEWEST_PARTS or not (level := np.median(clicks / predicted)):
        return None
    expected = predicted * level
    variances = np.bincount(parts, weights**2 * probabilities) * level
    # Parts differ by more than chance where the hour matters, or a few users fill each.
    spread = MAD_TO_DEVIATION * np.median(np.abs(clicks / expected - 1))

    def measure(run: slice) -> Stretch:
        ratio = clicks[run].sum() / expected[run].sum()
        error = max(
            variances[run].sum() ** 0.5 / expected[run].sum(), spread / len(clicks[run]) ** 0.5
        )
        # Fewer clicks vary less.
        most = ratio + _ERRORS * error * max(ratio, 0.25) ** 0.5
        within = times[(parts >= run.start) & (parts < run.stop)]
        return Stretch(float(-np.log(most)), ratio, within.min(), within.max())

    lengths = range(1, _LONGEST_RUN + 1)
    runs = (slice(at, at + n) for n in lengths for at in range(len(clicks) - n + 1))
    return max(map(measure, runs))
