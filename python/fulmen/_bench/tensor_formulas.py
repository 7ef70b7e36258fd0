"""Convolution, the epilogue and the reductions in plain PyTorch: in float64 the oracle, and in the
operands' dtype the baseline. The tests use these too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fulmen import Epilogue

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "clip": functional.relu6,
    "abs": torch.abs,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "tanh": torch.tanh,
    "softplus": functional.softplus,
    "elu": functional.elu,
    "power": torch.square,
}
REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "squares": lambda x, axes: x.square().sum(axes),
}


def conv(x: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Channels last, which PyTorch sees as a memory format."""
    function = (torch.conv1d, torch.conv2d, torch.conv3d)[x.ndim - 3]
    return function(x.movedim(-1, 1), weight.movedim(-1, 1), **options).movedim(1, -1)


def finish(y: Tensor, e: Epilogue | None) -> Tensor:
    """With each activation's default alpha and beta."""
    if e is None:
        return y
    rescale = torch.div if e.invert_scales else torch.mul
    y = y if e.scale == 1 else e.scale * y
    for scale in (e.input_scale, e.weight_scale):
        y = y if scale is None else rescale(y, scale.to(y.dtype))
    y = y if e.addend is None else y.add(e.addend.to(y.dtype), alpha=e.addend_scale)
    y = ACTIVATIONS[e.activation](y if e.bias is None else y + e.bias.to(y.dtype))
    y = y if e.multiplier is None else y * e.multiplier.to(y.dtype)
    return y if e.out_scale is None else rescale(y, e.out_scale.to(y.dtype))
