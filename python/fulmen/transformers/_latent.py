"""The matrices of latent attention. It runs on the cached latents themselves: the key's expansion
moves to q, and the value's to the output."""

from typing import Any

import torch
from torch import Tensor, nn

import fulmen
from fulmen.transformers import _checks


def _is_sharded(layer: nn.Module) -> bool:
    forward = layer.__dict__.get("forward")
    return (
        _checks.is_from_transformers(forward) and getattr(forward, "__name__", "") == "tp_forward"
    )


def more_than_a_matrix(self: Any) -> str | None:
    """Fulmen uses the weight of kv_b_proj, and never calls it on the latents."""
    layer = self.kv_b_proj
    if "expand_kv" in self.__dict__ or not _checks.is_from_transformers(type(self).expand_kv):
        return "expand_kv has been replaced"
    is_fp8 = type(layer).__name__ == "FP8Linear" and _checks.is_from_transformers(type(layer))
    if type(layer) is not nn.Linear and not is_fp8:
        return f"kv_b_proj is a {type(layer).__module__}.{type(layer).__name__}"
    if _checks.has_hooks(layer) or (_checks.has_own_forward(layer) and not _is_sharded(layer)):
        return "kv_b_proj has hooks or a forward of its own"
    if (is_fp8 or _is_sharded(layer)) and torch.is_grad_enabled():
        return "kv_b_proj is quantized or sharded, and has a backward of its own"
    if layer.bias is not None or (is_fp8 and layer.weight.is_meta):
        return "kv_b_proj has a bias, or is both quantized and offloaded"
    if type(layer.weight) not in (Tensor, nn.Parameter) and not _is_sharded(layer):
        return f"the weight of kv_b_proj is a {type(layer.weight).__name__}"
    return None


def _local(weight: Any) -> Tensor:
    local: Tensor = weight.to_local() if hasattr(weight, "to_local") else weight
    return local


def _matrix(layer: Any, like: Tensor) -> Tensor:
    if layer.weight.is_meta:  # offloaded, so only a call brings it
        probed: Tensor = layer(torch.eye(layer.in_features, dtype=like.dtype, device=like.device))
        return probed.mT
    weight = _local(layer.weight)
    if weight.itemsize > 1:
        return weight
    scales, block = _local(layer.weight_scale_inv).detach(), layer.block_size or (None, None)
    operand = fulmen.Operand(weight.detach(), scales, block)
    return fulmen.dequantize(operand, "bf16" if like.dtype == torch.bfloat16 else "f32")


def expansions(self: Any, like: Tensor) -> tuple[Tensor, ...]:
    """Each head's matrices from a latent to its key and to its value, as [H, width, rank]."""
    widths = [self.qk_nope_head_dim, self.v_head_dim]
    matrix = _matrix(self.kv_b_proj, like)
    return tuple(matrix.unflatten(0, (-1, sum(widths))).split(widths, dim=1))
