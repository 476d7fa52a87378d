"""Measures of ranking and calibration. Labels may be shares of a row's impressions."""

import numpy as np

from model_store.bundle.manifest import Metrics
from model_store.common.compiled import Doubles
from training.common.outcomes import Outcomes

_RESAMPLES = 1000
# Rows are resampled in this many fixed random blocks, so that the cost does not grow with them.
_BLOCKS = 2000


def _group_aucs(scores: Doubles, outcomes: Outcomes, groups: np.ndarray) -> tuple[Doubles, Doubles]:
    """The AUC and weight of each group that has both classes. Ties count half."""
    order = np.lexsort((scores, groups))
    scores, groups = scores[order], groups[order]
    new_group = np.concatenate([[True], groups[1:] != groups[:-1]])
    ties = np.flatnonzero(new_group | np.concatenate([[True], scores[1:] != scores[:-1]]))
    clicks = np.add.reduceat((outcomes.labels * outcomes.weights)[order], ties)
    others = np.add.reduceat(((1 - outcomes.labels) * outcomes.weights)[order], ties)
    firsts = np.flatnonzero(new_group[ties])
    group = np.cumsum(new_group[ties]) - 1
    below = np.cumsum(others) - others
    wins = np.add.reduceat(clicks * (below - below[firsts][group] + others / 2), firsts)
    clicks, others = np.add.reduceat(clicks, firsts), np.add.reduceat(others, firsts)
    both = clicks * others > 0
    return wins[both] / (clicks * others)[both], (clicks + others)[both]


def auc(scores: Doubles, outcomes: Outcomes, groups: np.ndarray | None = None) -> float | None:
    """With groups, the mean of their AUCs, weighted by their impressions."""
    groups = np.zeros(len(scores), np.uint8) if groups is None else groups
    aucs, weights = _group_aucs(scores, outcomes, groups)
    return float(np.average(aucs, weights=weights)) if len(aucs) else None


def losses(probabilities: Doubles, labels: Doubles) -> Doubles:
    return -(labels * np.log(probabilities) + (1 - labels) * np.log1p(-probabilities))


def log_loss(probabilities: Doubles, outcomes: Outcomes) -> float:
    return float(np.average(losses(probabilities, outcomes.labels), weights=outcomes.weights))


def summarise(probabilities: Doubles, outcomes: Outcomes) -> Metrics:
    """A figure that needs both classes is None without them."""
    clicks = float(outcomes.labels @ outcomes.weights)
    rate = clicks / outcomes.weights.sum()
    loss = log_loss(probabilities, outcomes)
    entropy = log_loss(np.full(len(probabilities), rate), outcomes) if 0 < rate < 1 else None
    metrics: Metrics = {
        "auc": auc(probabilities, outcomes),
        "logloss": loss,
        "normalised_entropy": entropy and loss / entropy,
        "predicted_over_observed": float(probabilities @ outcomes.weights) / clicks
        if clicks
        else None,
        "rows": len(probabilities),
        "clicks": clicks,
    }
    if outcomes.groups is not None:
        metrics["grouped_auc"] = auc(probabilities, outcomes, outcomes.groups)
    return metrics


def ratio_interval(numerators: Doubles, denominators: Doubles) -> tuple[float, float]:
    """A 95% bootstrap interval for sum(numerators) / sum(denominators), keeping rows paired."""
    random = np.random.default_rng(0)
    count = min(len(numerators), _BLOCKS)
    blocks = random.permutation(len(numerators)) % count
    draws = random.multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    above, below = (
        draws @ np.bincount(blocks, numerators),
        draws @ np.bincount(blocks, denominators),
    )
    low, high = np.quantile(above / np.maximum(below, 1e-12), [0.025, 0.975])
    return float(low), float(high)


def auc_interval(scores: Doubles, outcomes: Outcomes) -> tuple[float, float] | None:
    """A 95% interval from DeLong's variance."""
    value = auc(scores, outcomes)
    if value is None:
        return None
    ranks = np.unique(scores, return_inverse=True)[1]
    clicks, others = outcomes.labels * outcomes.weights, (1 - outcomes.labels) * outcomes.weights
    variance = 0.0
    for own, opposite, expected in ((clicks, others, value), (others, clicks, 1 - value)):
        mass = np.bincount(ranks, opposite)
        beaten = (np.cumsum(mass) - mass / 2)[ranks] / opposite.sum()
        variance += float(((own * (beaten - expected)) ** 2).sum() / own.sum() ** 2)
    margin = 1.96 * variance**0.5
    return max(value - margin, 0.0), min(value + margin, 1.0)


def reliability(probabilities: Doubles, outcomes: Outcomes) -> list[tuple[float, float]]:
    """(mean prediction, click rate) for up to ten groups of equal size, by prediction."""
    groups = np.array_split(np.argsort(probabilities), min(max(len(probabilities) // 50, 1), 10))
    return [
        (
            float(probabilities[rows] @ weights / weights.sum()),
            float(outcomes.labels[rows] @ weights / weights.sum()),
        )
        for rows in groups
        if (weights := outcomes.weights[rows]).any()
    ]
