"""Adam with an L2 penalty, as one fused call. torch.optim would import the compiler for it."""

import torch
from torch import Tensor


def adam_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: Tensor,
    rate: Tensor,
    penalty: float,
) -> None:
    """`steps` counts this step. It and `rate` are tensors, so that a CUDA graph can replay it."""
    torch._fused_adam_(
        weights,
        gradients,
        means,
        squares,
        [],
        [steps] * len(weights),
        lr=rate,
        beta1=0.9,
        beta2=0.999,
        weight_decay=penalty,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )
