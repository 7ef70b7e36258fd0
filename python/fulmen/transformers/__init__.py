"""Moves a transformers model's indexer and attention onto Fulmen."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from fulmen.transformers import _checks, _compressed, _latent

__all__ = ["patch"]

Model = TypeVar("Model", bound=nn.Module)

# Earlier releases have other caches and masks.
LEAST_VERSION = (5, 27)

# Each returns its result, or before it has changed anything, an obstacle in words.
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


def _forward(kind: str, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    own_forward = type(layer).forward
    if "past_key_values" in kwargs:
        kwargs.setdefault("cache", kwargs.pop("past_key_values"))
    result: Any = f"it is a {type(layer).__name__}"
    if _checks.is_from_transformers(own_forward):
        result = _FORWARDS[kind](layer, *args, **kwargs)
    if not isinstance(result, str):
        return result
    if result and not torch.compiler.is_compiling():
        warnings.warn(f"{kind} runs without Fulmen, since {result}", stacklevel=1)
    return own_forward(layer, *args, **kwargs)


def patch(model: Model) -> Model:
    """Changes a DeepseekV32, GlmMoeDsa or DeepseekV4 model in place, and returns it.

    Its weights and caches stay as they are. It may be float32 or bfloat16, and only in the second
    does it have gradients. Its outputs at padding differ. A layer that is asked for what Fulmen
    would not reproduce, such as a hook on `kv_b_proj`, warns and runs the model's own code.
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
        if _checks.has_own_forward(layer):
            raise TypeError(f"model: got a {type(layer).__name__} whose forward has been replaced")
    for layer in layers:
        # Accelerate's hooks own `forward`, and call this one.
        name = "_old_forward" if hasattr(layer, "_old_forward") else "forward"
        setattr(layer, name, partial(_forward, type(layer).__name__, layer))
    return model
