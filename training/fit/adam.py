"""PyTorch's fused Adam, on tensors that the caller holds."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam


class AdamState(NamedTuple):
    """One tensor's moments, and how many steps it has taken."""

    mean: Tensor
    square: Tensor
    steps: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "AdamState":
        return cls(torch.zeros_like(weight), torch.zeros_like(weight), weight.new_zeros(()))


@torch.no_grad()
def adam_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    states: list[AdamState],
    rate: Tensor,
    penalty: float,
) -> None:
    """The functional form, since the table's lazy update brings other rows at each step.

    `rate` is a tensor, so that a CUDA graph can replay the step after it has changed.
    """
    means, squares, steps = map(list, zip(*states, strict=True))
    adam(
        weights,
        gradients,
        means,
        squares,
        [],
        steps,
        fused=True,
        amsgrad=False,
        beta1=0.9,
        beta2=0.999,
        lr=rate,
        weight_decay=penalty,
        eps=1e-8,
        maximize=False,
    )
