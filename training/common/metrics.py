"""Measures of ranking and calibration. Labels may be shares of a row's impressions."""

from collections.abc import Sequence

import numpy as np

from model_store.bundle.manifest import Metrics
from model_store.common.compiled import Doubles
from model_store.scoring.scorer import to_logits
from training.common.outcomes import Outcomes

Z_95 = 1.96
# For a normal distribution, the standard deviation over the median absolute one
MAD_TO_DEVIATION = 1.48
# With fewer rows of either outcome, an interval cannot be trusted.
FEWEST_CLICKS = 50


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
    """Figures with their 95% intervals. One that needs both classes is None without them."""
    labels, weights = outcomes.labels, outcomes.weights
    clicks = float(labels @ weights)
    rate = clicks / weights.sum()
    loss = log_loss(probabilities, outcomes)
    entropy = log_loss(np.full(len(probabilities), rate), outcomes) if 0 < rate < 1 else None
    metrics: Metrics = {
        "auc": auc(probabilities, outcomes),
        "auc_interval": auc_interval(probabilities, outcomes),
        "logloss": loss,
        "logloss_interval": ratio_interval(losses(probabilities, labels) * weights, weights),
        "normalised_entropy": entropy and loss / entropy,
        "predicted_over_observed": None,
        "predicted_over_observed_interval": None,
        "rows": len(probabilities),
        "clicks": clicks,
        "too_few": min(outcomes.class_rows) < FEWEST_CLICKS,
    }
    if clicks:
        metrics["predicted_over_observed"] = float(probabilities @ weights) / clicks
        metrics["predicted_over_observed_interval"] = ratio_interval(
            probabilities * weights, labels * weights
        )
    if outcomes.groups is not None:
        metrics["grouped_auc"] = auc(probabilities, outcomes, outcomes.groups)
    return metrics


def ratio_interval(numerators: Doubles, denominators: Doubles) -> tuple[float, float]:
    """A 95% interval for sum(numerators) / sum(denominators), by the delta method on its log."""
    above, below = numerators.sum(), denominators.sum()
    factor = np.exp(Z_95 * np.linalg.norm(numerators / above - denominators / below))
    return float(above / below / factor), float(above / below * factor)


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
    margin = Z_95 * variance**0.5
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


def variance_between(values: Sequence[float]) -> float:
    """How much a series jitters, from its median step, which a lasting change does not move."""
    if len(values) < 3:
        return 0.0
    return float((MAD_TO_DEVIATION * np.median(np.abs(np.diff(values)))) ** 2 / 2)


def logit(share: float) -> float:
    return float(to_logits(np.clip([share], 1e-6, 1 - 1e-6))[0])
