"""The operators as functions, over any batch dimensions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from fulmen.torch._library import IMPLEMENTATIONS, ops


def _run(name: str, *arguments: Any) -> Any:
    """A trip through the dispatcher and back costs more than all the rest of a call, so it is made
    only if something may be watching."""
    if is_compiling():
        return getattr(ops, name).default(*arguments)
    if forward_ad._current_level >= 0:
        tensors = (x for x in arguments if isinstance(x, Tensor))
        if _are_functorch_transforms_active() or any(  # a transform can hide a tangent
            forward_ad.unpack_dual(x).tangent is not None for x in tensors
        ):
            raise NotImplementedError(f"{name}: Fulmen has no forward-mode derivatives")
    watched = (
        type(arguments[0]) is not Tensor
        or arguments[0].is_meta
        or (is_grad_enabled() and _any_requires_grad(*arguments))
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or has_torch_function(arguments)
        or _is_tracing()
    )
    return (getattr(ops, name).default if watched else IMPLEMENTATIONS[name])(*arguments)


def _number(name: str, value: float) -> float:
    """The dispatcher would take a tensor's value, and leave it without a gradient."""
    if isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a number, got a tensor")
    return value


def _each_sequence(function: Callable[..., Any], **arguments: Any) -> Any:
    """`function` for each index of q's first dimension. Vectors serve all of them."""
    count = arguments["q"].shape[0]

    def parts(name: str, x: Any) -> Any:
        if not isinstance(x, Tensor) or x.ndim <= 1:
            return [x] * max(count, 1)
        if x.shape[0] != count:
            raise ValueError(f"{name}: expected q's batch of {count}, got shape {tuple(x.shape)}")
        # An empty batch finds its results' shapes from a sequence of zeros.
        return (x if count else torch.cat([x, x.new_zeros(1, *x.shape[1:])])).unbind()

    def stacked(results: Any) -> Tensor:
        return torch.stack(results) if count else results[0][None][:0]

    with torch.autocast("cpu", enabled=False):  # under float16, it would not stack bfloat16
        named = {name: parts(name, x) for name, x in arguments.items()}
        results = [
            function(**{name: x[i] for name, x in named.items()}) for i in range(max(count, 1))
        ]
        if isinstance(results[0], Tensor):
            return stacked(results)
        return tuple(stacked(part) for part in zip(*results, strict=True))


def indexer_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    *,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    indices: Tensor | None = None,
) -> Any:
    """`fulmen.indexer_scores`, or with `indices` `fulmen.indexer_selected`, with gradients if q and
    k are bfloat16 without scales."""
    if q.ndim > 3:
        keys = {"starts": starts, "ends": ends, "indices": indices}
        scales = {"q_scale": q_scale, "k_scale": k_scale}
        return _each_sequence(indexer_scores, q=q, k=k, weights=weights, **keys, **scales)
    return _run("indexer_scores", q, k, weights, starts, ends, indices, q_scale, k_scale)


def indexer_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    *,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    sorted: bool = False,
    relative: bool = False,
) -> Any:
    """`fulmen.indexer_topk`, which also takes tensors that require gradients."""
    if q.ndim > 3:
        optional = {"q_scale": q_scale, "k_scale": k_scale, "starts": starts, "ends": ends}
        options = {"topk": topk, "sorted": sorted, "relative": relative}
        return _each_sequence(indexer_topk, q=q, k=k, weights=weights, **optional, **options)
    optional_tensors = (q_scale, k_scale, starts, ends)
    return _run("indexer_topk", q, k, weights, topk, *optional_tensors, sorted, relative)


def _strays(kv: Tensor, indices: Tensor, lengths: Tensor | None) -> Tensor:
    """Which queries of a batch list an index past their sequence's keys."""
    past = indices >= math.prod(kv.shape[indices.ndim - 2 : -1])
    if lengths is not None:
        past &= torch.arange(past.shape[-1], device=past.device) < lengths[..., None]
    return past.any(-1)


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    scale: float,
    value_dim: int = 512,
    sink: Tensor | None = None,
    lengths: Tensor | None = None,
    extra_kv: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_lengths: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    batch_invariant: bool = False,
    fp8_probabilities: bool = False,
    paged: bool = False,
) -> Any:
    """`fulmen.sparse_attention`, with gradients if q and kv are bfloat16 and there is no extra_kv.

    In a batch, each sequence has its own kv, and an index past its keys makes the query's results
    NaN: it may have been meant as a slot of a cache.

    Args:
        paged: kv is one cache for all of q [B, next_n, H, D], as `fulmen.sparse_attention` has it.
    """
    scale = _number("scale", scale)
    if q.ndim <= 3 or paged:
        extra = (extra_kv, extra_indices, extra_lengths)
        lists = (q, kv, indices, sink, lengths, scale)
        fp8 = (q_scale, kv_scale, fp8_probabilities)
        return _run("sparse_attention", *lists, value_dim, *extra, batch_invariant, *fp8)
    out, lse = _each_sequence(
        sparse_attention,
        q=q,
        kv=kv,
        indices=indices,
        scale=scale,
        value_dim=value_dim,
        sink=sink,
        lengths=lengths,
        extra_kv=extra_kv,
        extra_indices=extra_indices,
        extra_lengths=extra_lengths,
        q_scale=q_scale,
        kv_scale=kv_scale,
        batch_invariant=batch_invariant,
        fp8_probabilities=fp8_probabilities,
    )
    strays = _strays(kv, indices, lengths)
    if extra_kv is not None and extra_indices is not None:
        strays |= _strays(extra_kv, extra_indices, extra_lengths)
    factor = torch.where(strays, math.nan, 1.0)[..., None]
    return out * factor[..., None].to(out.dtype), lse * factor.to(lse.dtype)


def attention_mass(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    *,
    scale: float,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    indices: Tensor | None = None,
) -> Any:
    """`fulmen.attention_mass`. It is a target, so it is detached."""
    scale = _number("scale", scale)
    if q.ndim > 3:
        keys = {"starts": starts, "ends": ends, "indices": indices}
        return _each_sequence(attention_mass, q=q, k=k, lse=lse, scale=scale, **keys)
    return _run(
        "attention_mass", q.detach(), k.detach(), lse.detach(), starts, ends, indices, scale
    )


def indexer_loss(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    attention_q: Tensor,
    attention_k: Tensor,
    attention_lse: Tensor,
    *,
    attention_scale: float,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    indices: Tensor | None = None,
    query_weights: Tensor | None = None,
) -> Any:
    """The mean of `fulmen.indexer_loss` over all queries. Its gradients are found in the same pass,
    and the main attention gets none.

    Args:
        query_weights: float [T], for a weighted sum in place of the mean.
    """
    if query_weights is None:
        ones = q.new_ones(q.shape[:-2], dtype=torch.float32)
        query_weights = ones / max(ones.numel(), 1)
    if query_weights.shape not in (q.shape[:-2], q.shape[-3:-2]):
        raise ValueError(
            f"query_weights: expected shape {tuple(q.shape[:-2])}, got {tuple(query_weights.shape)}"
        )
    scale = _number("attention_scale", attention_scale)
    if q.ndim > 3:
        return _each_sequence(
            indexer_loss,
            q=q,
            k=k,
            weights=weights,
            attention_q=attention_q,
            attention_k=attention_k,
            attention_lse=attention_lse,
            attention_scale=scale,
            starts=starts,
            ends=ends,
            indices=indices,
            query_weights=query_weights,
        ).sum()
    teacher = (attention_q.detach(), attention_k.detach(), attention_lse.detach())
    inputs = (q, k, weights, starts, ends, indices, *teacher, scale)
    if is_grad_enabled():
        # A copy, since the backward keeps the loss and callers scale theirs in place.
        return _run("indexer_loss_gradients", *inputs, query_weights)[0].clone()
    return (_run("indexer_loss", *inputs) * query_weights).sum()
