"""The kernels on transformers' batches, whose sequences lie end to end for one call."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

import fulmen.torch

# Of each number's three bfloat16 parts, the products that are not below fp32's rounding.
_PRODUCTS = ((2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0))


def modeling_of(module: nn.Module) -> Any:
    """The file of transformers that defines a module, or the class that FSDP's stands in for."""
    names = (kind.__module__ for kind in type(module).__mro__)
    return sys.modules[next(name for name in names if name.startswith("transformers.models."))]


def _in_parts(x: Tensor, side: int) -> Tensor:
    parts = []
    for _ in range(3):
        parts.append(x.bfloat16())
        x = x - parts[-1]
    return torch.cat([parts[product[side]] for product in _PRODUCTS], dim=-1)


def _offsets(keys: Tensor) -> Tensor:
    return (
        torch.arange(keys.shape[0], device=keys.device, dtype=torch.int32)[:, None] * keys.shape[1]
    )


def token_counts(cumulative: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """From transformers' running count of real tokens, each query's range among those, [B, T]. It
    is empty for padding, and a jump in the count starts a packed sequence."""
    counts = torch.atleast_2d(cumulative)[:, -(queries + 1) :]
    steps = counts.diff(dim=1)
    ends = counts[:, 1:].masked_fill(steps == 0, 0)
    return torch.where(steps > 1, ends - 1, 0).cummax(dim=1)[0], ends


def select(
    q: Tensor, k: Tensor, weights: Tensor, topk: int, starts: Tensor, ends: Tensor
) -> Tensor:
    """[B, T, topk] positions in k [B, S, D], then -1."""
    if q.dtype != torch.bfloat16 or k.dtype != torch.bfloat16:
        q, k = _in_parts(q.float(), 0), _in_parts(k.float(), 1)
    offsets = _offsets(k)
    starts, ends = ((x.clamp(0, k.shape[1]) + offsets).int().flatten() for x in (starts, ends))
    chosen = fulmen.torch.indexer_topk(
        q.flatten(0, 1), k.flatten(0, 1), weights.flatten(0, 1), topk, starts=starts, ends=ends
    )
    positions: Tensor = chosen.unflatten(0, q.shape[:2]) - offsets[..., None]
    return positions.clamp_(min=-1)


def attend(
    module: Any, q: Tensor, kv: Tensor, indices: Tensor, value_dim: int, sink: Tensor | None = None
) -> Tensor:
    """[B, T, H, value_dim], from q [B, T, H, D] and positions in kv [B, S, D]."""
    if module.training and module.attention_dropout:
        raise ValueError(f"attention_dropout: expected 0, got {module.attention_dropout}")
    rows = indices.int()
    if kv.shape[0] > 1:
        rows = torch.where(rows < 0, rows, rows + _offsets(kv)[..., None])
    flat = (x.flatten(0, 1) for x in (q, kv.to(q.dtype), rows))
    out: Tensor = fulmen.torch.sparse_attention(
        *flat, scale=module.scaling, value_dim=value_dim, sink=sink
    )[0]
    return out.view(*q.shape[:3], value_dim)
