"""Whether a number needs more knots, as one does whose particular values each mean something."""

import numpy as np

from model_store.common.compiled import Doubles
from model_store.features.types.number import quantile_knots
from training.common.outcomes import Outcomes

_FINER, _MOST_KNOTS = 6, 256
_DEVIATIONS = 5
_FEWEST_CLICKS = 2  # That a bin is expected to have, and as many rows without


def knot_count(values: Doubles, outcomes: Outcomes, usual: int) -> int:
    """More than `usual` if, beyond chance, no blend of that many follows the click rate."""
    finer = min(_FINER * usual, _MOST_KNOTS)
    is_counted = np.isfinite(values) & (outcomes.weights > 0)
    values, (labels, weights, *_) = values[is_counted], outcomes.take(is_counted)
    places = np.arcsinh(values)
    coarse, fine = (quantile_knots(places, count) for count in (usual, finer))
    if len(fine) <= len(coarse):
        return usual
    bins = np.searchsorted(fine, places)
    total = np.bincount(bins, weights)
    centres, rates = (np.bincount(bins, weights * each) / total for each in (places, labels))
    sizes = total**2 / np.bincount(bins, weights**2)  # As rows of equal weight
    blends = np.column_stack([np.interp(centres, coarse, one) for one in np.eye(len(coarse))])
    root = np.sqrt(sizes)
    fitted = blends @ np.linalg.lstsq(blends * root[:, None], rates * root)[0]
    variances = np.maximum(sizes * fitted * (1 - fitted), _FEWEST_CLICKS)
    misfit = ((sizes * (rates - fitted)) ** 2 / variances).sum()
    freedom = len(fine) - len(coarse)
    return finer if misfit > freedom + _DEVIATIONS * (2 * freedom) ** 0.5 else usual
