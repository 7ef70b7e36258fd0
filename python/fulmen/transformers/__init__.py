"""Moves a transformers model's indexer and attention onto Fulmen."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from fulmen.transformers import _compressed, _latent

__all__ = ["patch"]

Model = TypeVar("Model", bound=nn.Module)

# Earlier releases have other caches and masks.
LEAST_VERSION = (5, 27)

_FORWARDS: dict[str, Callable[..., Any]] = {
    "DeepseekV32Attention": _latent.attention_forward,
    "DeepseekV32Indexer": _latent.indexer_forward,
    "GlmMoeDsaAttention": _latent.attention_forward,
    "GlmMoeDsaIndexer": _latent.indexer_forward,
    "DeepseekV4Attention": _compressed.attention_forward,
    "DeepseekV4Compressor": _compressed.compressor_forward,
    "DeepseekV4Indexer": _compressed.indexer_forward,
}


def _layers_of(model: nn.Module) -> list[nn.Module]:
    """Not a checkpoint's own code, whose classes may have the same names."""
    return [
        module
        for module in model.modules()
        if type(module).__name__ in _FORWARDS
        and type(module).__module__.startswith("transformers.models.")
    ]


def patch(model: Model) -> Model:
    """Changes a DeepseekV32, GlmMoeDsa or DeepseekV4 model in place, and returns it.

    Its weights and caches stay as they are. It may be float32 or bfloat16, and only in the second
    does it have gradients. It returns no attention weights, and its outputs at padding differ.
    """
    layers = _layers_of(model) if isinstance(model, nn.Module) else []
    if not layers:
        raise TypeError(
            "model: expected one of transformers' DeepseekV32, GlmMoeDsa or DeepseekV4 models, "
            f"got {type(model).__name__}"
        )
    if tuple(map(int, transformers.__version__.split(".")[:2])) < LEAST_VERSION:
        least = ".".join(map(str, LEAST_VERSION))
        raise ImportError(f"expected transformers {least} or later, got {transformers.__version__}")
    if getattr(model, "dtype", None) in (torch.float16, torch.float64):
        raise TypeError(f"model: expected float32 or bfloat16, got {model.dtype}")
    for layer in layers:
        # Accelerate's hooks own `forward`, and call this one.
        name = "_old_forward" if hasattr(layer, "_old_forward") else "forward"
        setattr(layer, name, partial(_FORWARDS[type(layer).__name__], layer))
    return model
