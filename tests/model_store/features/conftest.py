import pytest
import torch


@pytest.fixture(autouse=True)
def _exact_floats():
    """Training in this process turns subnormal floats off, and Hypothesis needs them."""
    torch.set_flush_denormal(False)
