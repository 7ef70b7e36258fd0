"""The kernels on transformers' batches, whose sequences lie end to end for one call."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

import fulmen.torch
from fulmen.transformers._checks import compute_dtype, has_hooks, has_own_forward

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
    with torch.autocast("cpu", enabled=False):  # which would refuse bfloat16 under float16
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


def is_observed(indexer: nn.Module) -> bool:
    """Whether other code than Fulmen's may read or change its selection."""
    return has_hooks(indexer) or has_own_forward(indexer) or "forward" not in indexer.__dict__


def select(
    indexer: Any, q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor
) -> Tensor:
    """[B, T, topk] positions in k [B, S, D], then -1. An observer gets them best first."""
    q, k = (x.to(compute_dtype(x)) for x in (q, k))
    if q.dtype != torch.bfloat16 or k.dtype != torch.bfloat16:
        q, k = _in_parts(q.float(), 0), _in_parts(k.float(), 1)
    offsets = _offsets(k)
    starts, ends = ((x.clamp(0, k.shape[1]) + offsets).flatten() for x in (starts, ends))
    chosen = fulmen.torch.indexer_topk(
        q.flatten(0, 1),
        k.flatten(0, 1),
        weights.flatten(0, 1).float(),
        min(indexer.index_topk, k.shape[1]),
        starts=starts,
        ends=ends,
        sorted=is_observed(indexer),
    )
    positions: Tensor = chosen.unflatten(0, q.shape[:2]) - offsets[..., None]
    return positions.clamp_(min=-1)


def as_set(indices: Tensor, keys: int) -> Tensor:
    """Lists from elsewhere, as the model's mask reads them: no key twice, and none past the end."""
    ordered = indices.sort(dim=-1)[0]
    repeats = ordered.diff(dim=-1, prepend=ordered[..., :1] - 1) == 0
    return ordered.masked_fill(repeats | (ordered >= keys), -1)


def attend(
    module: Any, q: Tensor, kv: Tensor, indices: Tensor, value_dim: int, sink: Tensor | None = None
) -> Tensor:
    """[B, T, H, value_dim], from q [B, T, H, D] and positions in kv [B, S, D]."""
    rows = indices.expand(*q.shape[:2], -1)
    if kv.shape[0] > 1:
        rows = torch.where(rows < 0, rows, rows + _offsets(kv)[..., None])
    dtype = compute_dtype(q)
    flat = (x.flatten(0, 1) for x in (q.to(dtype), kv.to(dtype), rows))
    out: Tensor = fulmen.torch.sparse_attention(
        *flat, scale=module.scaling, value_dim=value_dim, sink=sink
    )[0]
    return out.view(*q.shape[:3], value_dim)
