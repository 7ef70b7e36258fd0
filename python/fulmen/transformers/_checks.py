"""Whether a layer's call is one that Fulmen computes exactly as the model's own code would.

Each check returns an obstacle in words, or None. A layer with an obstacle runs that code.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

# What a layer may be given that changes nothing in it, or reaches the model's own helpers.
_HARMLESS = frozenset(
    (
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "indexer_lesson",
        "input_ids",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "use_cache",
    )
)
_USUAL = {"is_causal": True, "output_attentions": False}


def is_from_transformers(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("transformers.")


def is_patched(forward: Any) -> bool:
    return isinstance(forward, partial) and forward.func.__module__ == __package__


def has_hooks(module: nn.Module) -> bool:
    """The tracker under PyTorch's counters hooks every module, but changes none."""
    own = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    everywhere = (
        hooks._global_forward_hooks,
        hooks._global_forward_pre_hooks,
        hooks._global_backward_hooks,
        hooks._global_backward_pre_hooks,
    )
    return any(len(table) for table in own) or any(
        getattr(hook, "__module__", "") != "torch.utils.module_tracker"
        for table in everywhere
        for hook in table.values()
    )


def has_own_forward(module: Any) -> bool:
    """Other than Fulmen's, or than Accelerate's that only moves tensors."""
    forward = module.__dict__.get("forward")
    hook = getattr(module, "_hf_hook", None)
    if type(hook).__name__ == "AlignDevicesHook" and isinstance(forward, partial):
        forward = module._old_forward
    is_the_classes = getattr(forward, "__func__", None) is type(module).forward
    return not (forward is None or is_the_classes or is_patched(forward))


def altered(name: str, module: nn.Module, kind: str) -> str | None:
    """For a module that Fulmen would not call, or whose result it would give in another form."""
    if type(module).__name__ != kind or not is_from_transformers(type(module).forward):
        return f"{name} is a {type(module).__name__}"
    if has_hooks(module) or has_own_forward(module):
        return f"{name} has hooks or a forward of its own"
    return None


def unusual_option(options: dict[str, Any]) -> str | None:
    for name, value in options.items():
        if name not in _HARMLESS and value is not None and value is not _USUAL.get(name):
            return f"it was given {name}"
    return None


def unusual_counts(counts: Any, packed: bool = True) -> str | None:
    if (
        isinstance(counts, Tensor)
        and (counts.ndim == 2 or (packed and counts.ndim == 1))
        and counts.dtype in (torch.int32, torch.int64)
    ):
        return None
    return "attention_mask is no running count of tokens"


def compute_dtype(x: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def unusual_attention(module: Any, hidden: Tensor, options: dict[str, Any]) -> str | None:
    config = module.config
    if module.training and module.attention_dropout:
        raise ValueError(f"attention_dropout: expected 0, got {module.attention_dropout}")
    if compute_dtype(hidden) not in (torch.float32, torch.bfloat16):
        return f"it computes in {compute_dtype(hidden)}"
    if config._attn_implementation not in (None, "eager", "sdpa"):
        return f"attn_implementation is {config._attn_implementation}"
    configured = {name: getattr(config, name, None) for name in _USUAL}
    return unusual_option(configured | options)
