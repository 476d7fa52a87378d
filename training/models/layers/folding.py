"""Exact rewrites of a trained network for inference, written once for every model."""

import copy
import math

import torch
from torch import Tensor, nn

from training.models.layers.basic import Dropout


class Affine(nn.Module):
    """values * scale + shift: what batch norm is, once its statistics are fixed."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    @classmethod
    def of(cls, norm: nn.BatchNorm1d) -> "Affine":
        assert norm.running_var is not None
        assert norm.running_mean is not None
        scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        return cls(scale, (norm.bias if norm.affine else 0) - norm.running_mean * scale)

    def forward(self, values: Tensor) -> Tensor:
        return values * self.scale + self.shift


def linear_from(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(1, 1, bias=bias is not None)
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight.contiguous())
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer


def merge(first: nn.Module, second: nn.Module) -> nn.Module | None:
    """One layer that does what the two do in turn, if there is one."""
    if isinstance(first, nn.Linear) and isinstance(second, Affine):
        weight = first.weight * second.scale[:, None]
        return linear_from(weight, second(first.bias))
    if isinstance(first, Affine) and isinstance(second, nn.Linear):
        return linear_from(second.weight * first.scale, second(first.shift))
    if isinstance(first, Affine) and isinstance(second, Affine):
        return Affine(first.scale * second.scale, second(first.shift))
    return None


def _fold(module: nn.Module, largest_norm: float) -> nn.Module:
    """Fold the children, then let the module rewrite itself through its `folded` method."""
    for name, child in module.named_children():
        setattr(module, name, _fold(child, largest_norm))
    if isinstance(module, Dropout):
        return nn.Identity()
    if isinstance(module, nn.BatchNorm1d):
        return Affine.of(module)
    if isinstance(module, nn.PReLU):  # ONNX Runtime fuses this one into the product before it.
        return nn.LeakyReLU(module.weight.item())
    if isinstance(module, nn.Sequential):
        layers: list[nn.Module] = []
        for child in module:
            for layer in child if isinstance(child, nn.Sequential) else [child]:
                if layers and (merged := merge(layers[-1], layer)):
                    layers[-1] = merged
                elif not isinstance(layer, nn.Identity):
                    layers.append(layer)
        return layers[0] if len(layers) == 1 else nn.Sequential(*layers)
    rewrite = getattr(module, "folded", None)
    return rewrite(largest_norm) if rewrite else module


@torch.no_grad()
def for_inference(network: nn.Module, largest_norm: float = math.inf) -> nn.Module:
    """A folded copy, for field vectors no longer than `largest_norm`.

    Folding runs in float64, so that it adds no rounding of its own.
    """
    folded = _fold(copy.deepcopy(network).cpu().double().eval(), largest_norm).float().eval()
    for tensor in folded.state_dict().values():
        flush_tiny(tensor)
    return folded


def flush_tiny(tensor: Tensor) -> Tensor:
    """Weight decay leaves values whose products are denormal, which slows a CPU many times over."""
    return tensor.masked_fill_(tensor.abs() < 1e-15, 0) if tensor.is_floating_point() else tensor
