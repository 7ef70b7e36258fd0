"""The kernels on transformers' batches, whose sequences lie end to end for one call."""

import sys
from collections.abc import Callable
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


def token_counts(cumulative: Tensor, queries: int) -> tuple[Tensor | None, Tensor]:
    """From transformers' running count of real tokens, each query's range among those, [B, T]. It
    is empty for padding. A jump in the count starts a packed sequence. A step of decoding has
    none, and so no starts."""
    counts = torch.atleast_2d(cumulative)[:, -(queries + 1) :]
    steps = counts.diff(dim=1)
    ends = counts[:, 1:].masked_fill(steps == 0, 0)
    if queries == 1 and cumulative.ndim > 1:
        return None, ends
    return torch.where(steps > 1, ends - 1, 0).cummax(dim=1)[0], ends


def places_of(ranks: Tensor, cumulative: Tensor) -> Tensor:
    """The indexer's keys leave out the padding, and the attention's do not."""
    counts = torch.atleast_2d(cumulative).int()
    places = torch.searchsorted(counts, ranks.flatten(1), right=True, out_int32=True)
    return places.add_(counts[0, 0] - 1).view_as(ranks)


def in_chunks(function: Callable[..., Tensor], size: int, *per_query: Tensor) -> Tensor:
    """`function` of `size` queries of each [B, T, ...] at a time, to bound what it allocates."""
    if torch.compiler.is_compiling() or per_query[0].shape[1] <= size:
        return function(*per_query)
    chunks = zip(*(x.split(size, dim=1) for x in per_query), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks], dim=1)


def is_observed(indexer: nn.Module) -> bool:
    """Whether other code than Fulmen's may read or change its selection."""
    return has_hooks(indexer) or has_own_forward(indexer) or "forward" not in indexer.__dict__


def indexer_operands(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """In bfloat16, with the same dot products."""
    q, k = (x.to(compute_dtype(x)) for x in (q, k))
    if q.dtype != torch.bfloat16 or k.dtype != torch.bfloat16:
        return _in_parts(q.float(), 0), _in_parts(k.float(), 1)
    return q, k


def select(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    starts: Tensor | None,
    ends: Tensor,
    best_first: bool = False,
) -> Tensor:
    """[B, T, topk or S] positions in k [B, S, D], then -1."""
    q, k = indexer_operands(q, k)
    (batch, keys), offsets = k.shape[:2], None
    if batch > 1:
        offsets = _offsets(k)
        starts = offsets.expand_as(ends) if starts is None else starts.clamp(0, keys) + offsets
        ends = ends.clamp(0, keys) + offsets
    chosen: Tensor = fulmen.torch.indexer_topk(
        q.flatten(0, 1),
        k.flatten(0, 1),
        weights.flatten(0, 1).float(),
        min(topk, keys),
        starts=None if starts is None else starts.flatten(),
        ends=ends.flatten(),
        sorted=best_first,
    ).unflatten(0, q.shape[:2])
    return chosen if offsets is None else chosen.sub_(offsets[..., None]).clamp_(min=-1)


def padded(lists: Tensor, width: int) -> Tensor:
    return nn.functional.pad(lists, (0, width - lists.shape[-1]), value=-1)


def as_set(indices: Tensor, keys: int) -> Tensor:
    """Lists from elsewhere, as the model's mask reads them: no key twice, and none past the end."""
    ordered = indices.sort(dim=-1)[0]
    repeats = ordered.diff(dim=-1, prepend=ordered[..., :1] - 1) == 0
    return ordered.masked_fill(repeats | (ordered >= keys), -1)


def attend(
    module: Any, q: Tensor, kv: Tensor, indices: Tensor, value_dim: int, sink: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """[B, T, H, value_dim] and lse [B * T, H], from q [B, T, H, D] and places in kv [B, S, D]."""
    rows = indices.expand(*q.shape[:2], -1)
    if kv.shape[0] > 1:
        rows = torch.where(rows < 0, rows, rows + _offsets(kv)[..., None])
    dtype = compute_dtype(q)
    flat = (x.flatten(0, 1) for x in (q.to(dtype), kv.to(dtype), rows))
    out, lse = fulmen.torch.sparse_attention(
        *flat, scale=module.scaling, value_dim=value_dim, sink=sink
    )
    return out.view(*q.shape[:3], value_dim), lse
