"""The operators as functions, over any batch dimensions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad, _are_functorch_transforms_active, _len_torch_dispatch_stack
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
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise NotImplementedError(f"{name}: Fulmen has no forward-mode derivatives")
    watched = (
        type(arguments[0]) is not Tensor
        or arguments[0].is_meta
        or (is_grad_enabled() and _any_requires_grad(*arguments))
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or has_torch_function(arguments)
    )
    return (getattr(ops, name).default if watched else IMPLEMENTATIONS[name])(*arguments)


def _each_sequence(function: Callable[..., Any], q: Tensor, *rest: Any, **options: Any) -> Any:
    """`function` for each index of q's first dimension. Vectors serve all of them."""
    if q.shape[0] == 0:
        raise ValueError(f"q: expected a batch of at least one sequence, got {tuple(q.shape)}")

    def parts(x: Any) -> Any:
        if not isinstance(x, Tensor) or x.ndim == 1:
            return [x] * q.shape[0]
        if x.shape[0] != q.shape[0]:
            raise ValueError(f"expected q's batch of {q.shape[0]}, got shape {tuple(x.shape)}")
        return x.unbind()

    columns = [parts(x) for x in (q, *rest)]
    named = {name: parts(x) for name, x in options.items()}
    results = [
        function(*(x[i] for x in columns), **{name: x[i] for name, x in named.items()})
        for i in range(q.shape[0])
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results)
    return tuple(torch.stack(part) for part in zip(*results, strict=True))


def indexer_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    indices: Tensor | None = None,
) -> Any:
    """`fulmen.indexer_scores`, or with `indices` `fulmen.indexer_selected`, with gradients."""
    if q.ndim > 3:
        return _each_sequence(
            indexer_scores, q, k, weights, starts=starts, ends=ends, indices=indices
        )
    return _run("indexer_scores", q, k, weights, starts, ends, indices)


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
) -> Any:
    """`fulmen.indexer_topk`, which also takes tensors that require gradients."""
    if q.ndim > 3:
        options = {"q_scale": q_scale, "k_scale": k_scale, "starts": starts, "ends": ends}
        return _each_sequence(indexer_topk, q, k, weights, topk, **options, sorted=sorted)
    return _run("indexer_topk", q, k, weights, topk, q_scale, k_scale, starts, ends, sorted)


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    scale: float,
    value_dim: int = 512,
    sink: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Any:
    """`fulmen.sparse_attention`, with gradients if q and the matrix kv are bfloat16."""
    if q.ndim > 3:
        options = {"scale": scale, "value_dim": value_dim, "sink": sink, "lengths": lengths}
        return _each_sequence(sparse_attention, q, kv, indices, **options)
    return _run("sparse_attention", q, kv, indices, sink, lengths, scale, value_dim)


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
    if q.ndim > 3:
        return _each_sequence(
            attention_mass, q, k, lse, scale=scale, starts=starts, ends=ends, indices=indices
        )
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
        query_weights: float32 [T], for a weighted sum in place of the mean.
    """
    if query_weights is None:
        ones = q.new_ones(q.shape[:-2], dtype=torch.float32)
        query_weights = ones / max(ones.numel(), 1)
    teacher = (attention_q.detach(), attention_k.detach(), attention_lse.detach())
    if q.ndim > 3:
        options = {
            "starts": starts,
            "ends": ends,
            "indices": indices,
            "query_weights": query_weights,
        }
        return _each_sequence(
            indexer_loss, q, k, weights, *teacher, attention_scale=attention_scale, **options
        ).sum()
    inputs = (q, k, weights, starts, ends, indices, *teacher, attention_scale)
    if is_grad_enabled():
        return _run("indexer_loss_gradients", *inputs, query_weights)[0]
    return (_run("indexer_loss", *inputs) * query_weights).sum()
