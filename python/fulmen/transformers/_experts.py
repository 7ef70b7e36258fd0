"""`experts_implementation="fulmen"`: a module of experts as one call of `moe_layer`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.moe import grouped_mm_experts_forward

import fulmen
from fulmen.transformers import _checks

Gating = dict[str, Any]

# `moe_layer` quantizes activations in runs of this many, and transformers in the weights' blocks.
_FP8_BLOCK_K = 128


def _refuse(module: nn.Module, obstacle: str) -> NoReturn:
    raise NotImplementedError(
        f'{type(module).__name__}: experts_implementation="fulmen" is refused, since {obstacle}'
    )


def _silu(module: Any, limit: float | None = None) -> Gating:
    activation = module.act_fn
    if type(activation) not in (SiLUActivation, nn.SiLU):
        _refuse(module, f"act_fn is a {type(activation).__name__}, and no SiLU")
    if _checks.has_hooks(activation) or _checks.has_own_forward(activation):
        _refuse(module, "act_fn has hooks or a forward of its own")
    return {"limit": limit}


def _clamped_after(module: Any) -> Gating:
    if module.limit is not None:
        _refuse(module, "its limit applies after the activation")
    return _silu(module)


def _offset(limit: float, alpha: float) -> Gating:
    return {"limit": limit, "alpha": alpha, "up_offset": 1.0}


def _configured(module: Any) -> Gating:
    if module.gate_softcap is not None:
        _refuse(module, "its gate has a soft cap")
    if module.swiglu_alpha is not None:
        return _offset(module.limit, module.swiglu_alpha)
    return _clamped_after(module) if module.limit_after_act else _silu(module, module.limit)


# By the owner of transformers' `_apply_gate`. Attributes cannot tell: the same `limit` applies
# before the activation in one model, and after it in another.
_GATINGS: dict[str, Callable[[Any], Gating]] = {
    "_default_apply_gate": _silu,
    "BailingHybridExperts": _clamped_after,
    "BeamExperts": _silu,
    "DeepseekV4Experts": lambda x: _silu(x, x.limit),
    "FP8Experts": _configured,
    "Glm5NextTextExperts": lambda x: {"limit": x.swiglu_limit},
    "GptOssExperts": lambda x: _offset(x.limit, x.alpha) | {"interleaved": True},
    "HYV4Experts": lambda x: {"limit": x.swiglu_limit},
    "HYV4VLExperts": lambda x: {"limit": x.swiglu_limit},
    "MiniMaxM3VLExperts": lambda x: _offset(x.swiglu_limit, x.swiglu_alpha),
    "OpenAIPrivacyFilterExperts": lambda x: _offset(x.limit, x.alpha),
    "Step3p7Experts": _clamped_after,
}


# PyTorch 2.11 cannot trace __qualname__.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _gate_owner(kind: Any) -> str:
    return str(kind._apply_gate.__qualname__).partition(".")[0]


def _gating(module: Any) -> Gating:
    if not module.has_gate:
        _refuse(module, "it has no gate")
    if module.has_post_expert_norm:
        _refuse(module, "it has a norm after each expert")
    gate = type(module)._apply_gate
    owner = _gate_owner(type(module))
    if "_apply_gate" in module.__dict__ or not _checks.is_from_transformers(gate):
        _refuse(module, "_apply_gate is not transformers'")
    if owner not in _GATINGS:
        _refuse(module, f"the _apply_gate of {owner} is no SwiGLU that Fulmen knows")
    gating = _GATINGS[owner](module)
    if module.is_concatenated == gating.get("interleaved", False):
        _refuse(module, "is_concatenated and _apply_gate disagree")
    return gating


def _matrices(module: Any, name: str, x: Tensor) -> Any:
    """[G, N, K], without a copy."""
    weight = getattr(module, name)
    if hasattr(weight, "to_local"):
        _refuse(module, f"{name} is still a DTensor")
    if weight.dtype not in (x.dtype, torch.float8_e4m3fn):
        _refuse(module, f"{name} is {weight.dtype}, and the tokens are {x.dtype}")
    values = weight.detach().mT if module.is_transposed else weight.detach()
    if values.stride(-1) != 1:
        _refuse(module, f"{name} is stored transposed; set its data to data.mT.contiguous().mT")
    if weight.dtype == x.dtype:
        return values
    if module.activation_scheme != "dynamic":
        _refuse(module, f"its activation_scheme is {module.activation_scheme}")
    if module.block_size is None or module.block_size[1] != _FP8_BLOCK_K:
        _refuse(module, f"its block_size is {module.block_size}")
    scales = getattr(module, f"{name}_scale_inv").detach()
    return fulmen.Operand(values, scales, tuple(module.block_size))


def experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Under expert parallelism, an id past this rank's experts is left out, as `moe_layer` does."""
    gating, dtype = _gating(self), hidden_states.dtype
    inputs = hidden_states, top_k_weights, *self.parameters()
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        if self.gate_up_proj.itemsize == 1:
            _refuse(self, "quantized experts have no gradients; call it under torch.no_grad()")
        return grouped_mm_experts_forward(self, hidden_states, top_k_index, top_k_weights)
    if (
        dtype not in (torch.bfloat16, torch.float16)
        or _checks.compute_dtype(hidden_states) != dtype
    ):
        _refuse(self, f"it computes in {_checks.compute_dtype(hidden_states)}, on {dtype} tokens")
    gate_up, down = (_matrices(self, x, hidden_states) for x in ("gate_up_proj", "down_proj"))
    options = dict(gating)
    if self.has_bias:
        options["gate_up_bias"] = self.gate_up_proj_bias.detach()
        options["down_bias"] = self.down_proj_bias.detach()
    if isinstance(gate_up, fulmen.Operand):
        if dtype != torch.bfloat16:
            _refuse(self, f"FP8 experts give bfloat16, and the tokens are {dtype}")
        options["power_of_two"] = self.gate_up_proj_scale_inv.itemsize == 1
    x = hidden_states.detach().contiguous()
    return fulmen.moe_layer(x, top_k_weights.detach(), top_k_index, gate_up, down, **options)
