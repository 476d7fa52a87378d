import numpy as np
import pytest

from model_store.recipe import GateSettings
from training.common.outcomes import Outcomes
from training.evaluate.gate import judge
from training.synthetic import shop


@pytest.mark.parametrize(
    ("new", "active", "reason"),
    [
        (lambda p: p, lambda p: p**1.2, "is calibrated"),
        (lambda p: p, lambda p: p, "is calibrated"),
        (lambda p: (p + p.mean()) / 2, lambda p: p, "beyond the margin"),
        (lambda p: p * 0.8, lambda p: p * 0.5, "not calibrated"),
        (lambda p: p * 0 + p.mean(), lambda p: 1 - p, "check the labels"),
    ],
)
def test_the_gate_rules(new, active, reason):
    table, truth = shop().sample(20_000)
    outcomes = Outcomes(table["click"].to_numpy().astype(float), np.ones(len(truth)))
    verdict = judge(new(truth), active(truth), outcomes, GateSettings())
    assert reason in verdict.reason
    assert verdict.passed == (reason == "is calibrated")
