from types import SimpleNamespace

import numpy as np
import pytest

from model_store.recipe import GateSettings
from model_store.scoring.scorer import sigmoid, to_logits
from training.common.metrics import losses
from training.common.outcomes import Outcomes
from training.evaluate.gate import Gate
from training.synthetic import shop

BASELINE = SimpleNamespace(version="v1", id="an id")


def rows(count, seed=0):
    table, truth = shop().sample(count, seed)
    return truth, Outcomes(table["click"].to_numpy().astype(float), np.ones(count))


@pytest.mark.parametrize(
    ("count", "new", "active", "verdict", "words"),
    [
        (20_000, lambda p: p, lambda p: p**1.2, "better", "lower than v1's"),
        (20_000, lambda p: p, lambda p: p, "better", "level within the margin of 1.00%"),
        (20_000, lambda p: (p + p.mean()) / 2, lambda p: p, "worse", "leaves its rows out"),
        (20_000, lambda p: p * 0.8, lambda p: p * 0 + p.mean(), "undecided", "not calibrated"),
        (20_000, lambda p: p * 0.8, lambda p: p * 0.5, "better", "and v1 scores"),
        (400, lambda p: p**0.8, lambda p: p**1.3, "undecided", "too few to rule out"),
        (100, lambda p: p, lambda p: p**3, "undecided", "too few to tell"),
    ],
)
def test_the_verdicts(count, new, active, verdict, words):
    truth, outcomes = rows(count)
    found = Gate(BASELINE, GateSettings()).judge(new(truth), active(truth), outcomes)
    assert (found.verdict, found.passed, found.compared_with) == (
        verdict,
        verdict == "better",
        "v1",
    )
    assert words in found.reason
    assert found.figures["new"]["rows"] == found.figures["active"]["rows"] == count


def test_labels_that_a_person_accepted_must_still_be_learnable():
    truth, outcomes = rows(20_000)
    gate = Gate(BASELINE, GateSettings(), doubts_labels=True)
    assert "check the labels" in gate.judge(truth * 0 + truth.mean(), 1 - truth, outcomes).reason


def test_evidence_adds_up_without_more_false_passes():
    """Ten daily looks at a candidate that is worse by just the margin, and at one that is level."""
    random = np.random.default_rng(0)
    truth = rows(200_000)[0]

    def blurred(size):
        return sigmoid(to_logits(truth) + size * random.normal(size=len(truth)))

    def expected_loss(scores):
        return losses(scores, truth).mean()

    baseline, worse, level = blurred(0.2), blurred(0.33), blurred(0.2)
    margin = expected_loss(worse) / expected_loss(baseline) - 1

    def day_of_passing(candidate):
        gate = Gate(BASELINE, GateSettings(margin=margin, calibration=1))
        for day in range(10):
            at = random.integers(len(truth), size=2000)
            outcomes = Outcomes((random.random(2000) < truth[at]).astype(float), np.ones(2000))
            verdict = gate.judge(candidate[at], baseline[at], outcomes)
            if verdict.verdict != "undecided":
                return day if verdict.passed else None
            gate.earlier = verdict.evidence
        return None

    assert np.mean([day_of_passing(worse) is not None for _ in range(300)]) < 0.065
    passes = [day_of_passing(level) for _ in range(100)]
    assert passes.count(0) < 65
    assert passes.count(None) < 10
