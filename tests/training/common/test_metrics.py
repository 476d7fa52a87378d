import numpy as np
import pytest
from sklearn import metrics as reference

from training.common import metrics
from training.common.outcomes import Outcomes


def test_metrics_match_scikit_learn():
    random = np.random.default_rng(0)
    scores, weights, groups = (
        random.integers(1, 20, 600) / 20,
        random.random(600),
        random.integers(4, size=600),
    )
    labels = (random.random(600) < scores).astype(float)
    found = metrics.summarise(scores, Outcomes(labels, weights, groups))
    assert found["auc"] == pytest.approx(
        reference.roc_auc_score(labels, scores, sample_weight=weights)
    )
    assert found["logloss"] == pytest.approx(
        reference.log_loss(labels, scores, sample_weight=weights)
    )
    members = [groups == group for group in range(4)]
    each = [
        reference.roc_auc_score(labels[m], scores[m], sample_weight=weights[m]) for m in members
    ]
    assert found["grouped_auc"] == pytest.approx(
        np.average(each, weights=[weights[m].sum() for m in members])
    )
