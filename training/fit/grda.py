"""Generalised regularised dual averaging (Chao and Cheng, 2019), which drives weights to zero."""

import torch
from torch import Tensor


class GRDA:
    """v -= rate * gradient; threshold = c * sqrt(rate) * (t * rate)^mu; w = shrink(v, threshold)"""

    def __init__(self, weights: list[Tensor], rate: float, c: float, mu: float) -> None:
        self.weights = weights
        self.rate, self.c, self.mu = rate, c, mu
        self.accumulated = [weight.detach().clone() for weight in weights]
        self.steps = 0

    @classmethod
    def reaching(
        cls, weights: list[Tensor], threshold: float, steps: int, rate: float, mu: float
    ) -> "GRDA":
        """With c chosen so that a run of this length ends at this threshold."""
        return cls(weights, rate, threshold / (rate**0.5 * (steps * rate) ** mu), mu)

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        self.steps += 1
        threshold = self.c * self.rate**0.5 * (self.steps * self.rate) ** self.mu
        for weight, accumulated, gradient in zip(
            self.weights, self.accumulated, gradients, strict=True
        ):
            accumulated -= self.rate * gradient
            weight.copy_(torch.nn.functional.softshrink(accumulated, threshold))
