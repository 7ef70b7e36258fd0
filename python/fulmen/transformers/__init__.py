"""Moves a transformers model's indexer and attention onto Fulmen.

Importing this also registers `experts_implementation="fulmen"`.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fulmen._core.arguments import real
from fulmen.transformers import _attention, _checks, _compressed, _experts, _loss, _unweighted
from fulmen.transformers._lightning import Rope, k_pool_forward, latent_forward, scaled_forward

__all__ = ["patch", "unpatch"]

Model = TypeVar("Model", bound=nn.Module)

# Earlier releases have other caches and masks.
LEAST_VERSION = (5, 27)

# Each forward returns its result, or before it has changed anything, an obstacle in words.
_LIGHTNING: dict[str, Callable[..., Any]] = {
    "AXK2Indexer": partial(latent_forward, Rope(interleaved=False)),
    "DeepseekV32Indexer": partial(latent_forward, Rope(interleaved=False)),
    "DeepseekV4Indexer": _compressed.indexer_forward,
    "Dots3NoteTextIndexer": partial(latent_forward, Rope(interleaved=True)),
    "GlmMoeDsaIndexer": partial(latent_forward, Rope(interleaved=True)),
    "HYV4Indexer": partial(latent_forward, Rope(interleaved=True, trailing=True)),
    "HYV4VLIndexer": partial(latent_forward, Rope(interleaved=True, trailing=True)),
    "MistralLarge4TextIndexer": partial(scaled_forward, Rope(interleaved=True)),
}
_UNWEIGHTED: dict[str, Callable[..., Any]] = {
    "Kolibri1_1Indexer": _unweighted.pooled_forward,
    "MiniMaxM3VLIndexer": _unweighted.blocks_forward,
    "Qwen4ExpTextQSAIndexer": _unweighted.averaged_forward,
    "Qwen4MoeTextQSAIndexer": _unweighted.averaged_forward,
    "Qwen4TextQSAIndexer": _unweighted.averaged_forward,
}
# Any other layer that has an indexer, or shares one, runs `_attention.attention_forward`.
_FORWARDS: dict[str, Callable[..., Any]] = {
    **_LIGHTNING,
    **_UNWEIGHTED,
    "DeepseekV4Attention": _compressed.attention_forward,
    "DeepseekV4Compressor": _compressed.compressor_forward,
    "Glm5NextTextIndexer": k_pool_forward,
}

transformers.AttentionInterface.register(_attention.IMPLEMENTATION, _attention.interface)
ALL_EXPERTS_FUNCTIONS.register("fulmen", _experts.experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register("fulmen", _experts.experts_forward)


def _is_sparse(layer: nn.Module) -> bool:
    return getattr(layer, "indexer", None) is not None or getattr(layer, "skip_topk", False)


def _layers_of(model: nn.Module) -> list[nn.Module]:
    """Not a checkpoint's own code, whose classes may have the same names."""
    return [
        module
        for module in (model.modules() if isinstance(model, nn.Module) else ())
        if (type(module).__name__ in _FORWARDS or _is_sparse(module))
        and type(module).__module__.startswith("transformers.models.")
    ]


def _forward(kind: str, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    own_forward = type(layer).forward
    if "past_key_values" in kwargs:
        kwargs.setdefault("cache", kwargs.pop("past_key_values"))
    result: Any = f"it is a {type(layer).__name__}"
    if _checks.is_from_transformers(own_forward):
        forward: Callable[..., Any] = _FORWARDS.get(kind, _attention.attention_forward)
        result = forward(layer, *args, **kwargs)
    if not isinstance(result, str):
        return result
    if "indexer_lesson" in kwargs:
        raise ValueError(f"indexer_loss: {kind} would run without Fulmen, since {result}")
    if result and not torch.compiler.is_compiling():
        warnings.warn(f"{kind} runs without Fulmen, since {result}", stacklevel=1)
    return own_forward(layer, *args, **kwargs)


def _check_forwards(layers: list[nn.Module]) -> None:
    for layer in layers:
        if _checks.has_own_forward(layer):
            raise TypeError(f"model: got a {type(layer).__name__} whose forward has been replaced")


def _check_indexers(layers: list[nn.Module], needs_loss: bool) -> None:
    indexers = (getattr(layer, "indexer", None) for layer in layers)
    for kind in (type(indexer) for indexer in indexers if indexer is not None):
        # A user's own indexer keeps its code, and the attention takes its lists.
        if kind.__name__ not in _FORWARDS and kind.__module__.startswith("transformers."):
            raise TypeError(f"model: got a {kind.__name__}, which Fulmen does not reproduce")
        if needs_loss and kind.__name__ not in _LIGHTNING:
            raise TypeError(
                f"indexer_loss: expected a lightning indexer with no k-pool, got a {kind.__name__}"
            )


def patch(model: Model, *, indexer_loss: float | None = None) -> Model:
    """Changes a model with an indexer in place, and returns it. If it refuses, nothing changes.

    Its weights and caches stay as they are. It may be float32 or bfloat16, and only in the second
    does it have gradients. Its outputs at padding differ. A layer that is asked for what Fulmen
    would not reproduce, such as a hook on `kv_b_proj`, warns and runs the model's own code.

    Args:
        indexer_loss: a weight. In training mode the output then has an `indexer_loss`, the mean
            over tokens and indexers of `fulmen.indexer_loss`, and its `loss` includes that times
            this weight. Unless the weight is 0, a backward pass that leaves it out raises.
    """
    layers = _layers_of(model)
    if not layers:
        raise TypeError(
            f"model: expected a transformers model with an indexer, got {type(model).__name__}"
        )
    if tuple(map(int, transformers.__version__.split(".")[:2])) < LEAST_VERSION:
        least = ".".join(map(str, LEAST_VERSION))
        raise ImportError(f"expected transformers {least} or later, got {transformers.__version__}")
    if getattr(model, "dtype", None) in (torch.float16, torch.float64):
        raise TypeError(f"model: expected float32 or bfloat16, got {model.dtype}")
    _check_indexers(layers, indexer_loss is not None)
    _check_forwards(layers)
    if indexer_loss is not None and not 0 <= real("indexer_loss", indexer_loss) < math.inf:
        raise ValueError(f"indexer_loss: expected a weight of 0 or more, got {indexer_loss}")
    for layer in layers:
        # Accelerate's hooks own `forward`, and call this one.
        name = "_old_forward" if hasattr(layer, "_old_forward") else "forward"
        setattr(layer, name, partial(_forward, type(layer).__name__, layer))
    _loss.remove_from(model)
    if indexer_loss is not None:
        _loss.add_to(model, indexer_loss)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch` in place, and returns the model. One that is not patched stays as it is."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    _check_forwards(_layers_of(model))
    for module in model.modules():
        if _checks.is_patched(module.__dict__.get("forward")):
            del module.forward
        if _checks.is_patched(module.__dict__.get("_old_forward")):
            module.__dict__["_old_forward"] = MethodType(type(module).forward, module)
    _loss.remove_from(model)
    return model
