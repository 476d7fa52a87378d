import numpy as np
import pytest

from training.evaluate.calibration import lasting_shift


def test_a_miss_that_recurs_is_allowed_for_and_one_jump_is_not():
    assert lasting_shift([-0.06, -0.08, -0.07, 0.9, -0.05, -0.07]) == pytest.approx(-0.06, abs=0.01)
    assert lasting_shift([0.01, 0.9, -0.01]) == lasting_shift([0.3, 0.3]) == 0


def test_chance_alone_seldom_moves_the_level():
    days = np.random.default_rng(0).normal(0, 0.05, (300, 10))
    assert np.mean([abs(lasting_shift(list(each))) for each in days]) < 0.005
