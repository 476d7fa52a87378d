import numpy as np
import pytest

from model_store.scoring.scorer import sigmoid
from training.common.outcomes import Outcomes
from training.data.knots import knot_count


@pytest.mark.parametrize("rows", [0, 1, 300, 100_000])
@pytest.mark.parametrize("base", [-6, -2, 0])
def test_only_a_number_whose_values_each_matter_gets_more_knots(rows, base):
    random = np.random.default_rng(rows)
    amounts = random.integers(120, size=rows)

    def count(logits):
        clicks = 1.0 * (random.random(rows) < sigmoid(base + logits))
        return knot_count(1.0 * amounts, Outcomes(clicks, np.ones(rows)), 16)

    assert count(np.zeros(rows)) == count(np.sin(amounts / 20)) == 16
    if rows > 300:
        assert count(random.normal(0, 1.5, 120)[amounts]) == 96
