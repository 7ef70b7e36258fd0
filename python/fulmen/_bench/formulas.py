"""The trained operations as plain PyTorch that autograd can follow. In float64 they are the oracle
of the gradients, and in bfloat16 the baseline. The tests use these too."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from fulmen._bench.oracle import in_range

Formula = Callable[..., Tensor | tuple[Tensor, ...]]
Chunk = TypeVar("Chunk")

INDEXER_INPUTS = ("q", "k", "weights")
# The inputs that have no row for each query.
SHARED = ("k", "kv", "sink", "attention_k")


def _listed(k: Tensor, indices: Tensor) -> Tensor:
    rows = k.index_select(0, indices.clamp(0, len(k) - 1).flatten())
    return rows.view(*indices.shape, *k.shape[1:])


def _counted(
    like: Tensor, keys: int, starts: Tensor | None, ends: Tensor | None, indices: Tensor | None
) -> Tensor:
    """Which of [T, S] or [T, n] are the query's keys."""
    if indices is None:
        return in_range(like, starts, ends)
    first = 0 if starts is None else starts.clamp(min=0)[:, None]
    return (indices >= first) & (
        indices < (keys if ends is None else ends.clamp(max=keys)[:, None])
    )


def scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    z = q @ (k if indices is None else _listed(k, indices)).mT
    result = (weights[:, None].to(z.dtype) @ z.relu())[:, 0]
    if starts is None and ends is None and indices is None:
        return result
    return result.masked_fill(~_counted(result, len(k), starts, ends, indices), -math.inf)


def attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    value_dim: int = 512,
    sink: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    rows = _listed(kv, indices)
    counted = ((indices >= 0) & (indices < len(kv)) & in_range(indices, None, lengths))[:, None]
    empty = ~counted.any(dim=2)
    # An empty list is masked afterwards, since a softmax of nothing has a gradient of NaN.
    logits = (scale * q @ rows.mT).masked_fill(~counted & ~empty[..., None], -math.inf)
    out, lse = logits.softmax(dim=2) @ rows[..., :value_dim], logits.logsumexp(dim=2)
    if sink is not None:
        out = out * (lse - sink).sigmoid()[..., None]
    return out.masked_fill(empty[..., None], 0), lse.masked_fill(empty, -math.inf)


def attention_logits(q: Tensor, k: Tensor, scale: float, indices: Tensor | None = None) -> Tensor:
    """[T, A, S], or [T, A, n]."""
    k = k if k.ndim == 3 else k[:, None]
    keys, formula = (
        (k, "tgae,sge->tgas") if indices is None else (_listed(k, indices), "tgae,tsge->tgas")
    )
    return torch.einsum(formula, scale * q.unflatten(1, (k.shape[1], -1)), keys).flatten(1, 2)


def mass(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    scale: float,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    shift = lse.masked_fill(lse == -math.inf, math.inf)[..., None]
    summed = (attention_logits(q, k, scale, indices) - shift).exp().sum(dim=1)
    return summed.masked_fill(~_counted(summed, len(k), starts, ends, indices), 0)


def loss(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    attention_q: Tensor,
    attention_k: Tensor,
    attention_lse: Tensor,
    attention_scale: float,
    **keys: Tensor | None,
) -> Tensor:
    target = mass(attention_q, attention_k, attention_lse, attention_scale, **keys)
    target = (target / target.sum(dim=1, keepdim=True)).nan_to_num(0)
    logits = scores(q, k, weights, **keys).to(target.dtype)
    logs = logits.clamp(min=torch.finfo(logits.dtype).min / 2).log_softmax(dim=1)
    return (target.xlogy(target) - target * logs).sum(dim=1)


def widened(inputs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: x.detach().double() if isinstance(x, Tensor) and x.is_floating_point() else x
        for name, x in inputs.items()
    }


def of_queries(inputs: dict[str, Any], rows: slice) -> dict[str, Any]:
    return {
        name: x[rows] if isinstance(x, Tensor) and name not in SHARED else x
        for name, x in inputs.items()
    }


def run_forward(
    formula: Formula,
    inputs: dict[str, Any],
    trained: Sequence[str],
    grad_outputs: Sequence[Tensor],
    rows: slice,
) -> Callable[..., tuple[Tensor, ...]]:
    """Runs the formula on some queries, and returns the call that runs their backward."""
    chunk = of_queries(inputs, rows)
    leaves = {name: chunk[name].detach().requires_grad_() for name in trained}
    result = formula(**chunk | leaves)
    outputs = (result if isinstance(result, tuple) else (result,))[: len(grad_outputs)]
    given = [g[rows].to(output.dtype) for g, output in zip(grad_outputs, outputs, strict=True)]
    return partial(torch.autograd.grad, outputs, list(leaves.values()), given)


def joined(
    trained: Sequence[str], of_chunk: Callable[[Chunk], tuple[Tensor, ...]], chunks: Sequence[Chunk]
) -> tuple[Tensor, ...]:
    """The chunks' gradients: summed for a shared input, and otherwise end to end."""
    parts = [[part] for part in of_chunk(chunks[0])]
    for chunk in chunks[1:]:
        for name, so_far, part in zip(trained, parts, of_chunk(chunk), strict=True):
            so_far.append(so_far.pop() + part if name in SHARED else part)
    return tuple(torch.cat(so_far) if len(so_far) > 1 else so_far[0] for so_far in parts)


def gradients(
    formula: Formula,
    inputs: dict[str, Any],
    trained: Sequence[str],
    grad_outputs: Sequence[Tensor],
    chunks: Sequence[slice] = (slice(None),),
) -> tuple[Tensor, ...]:
    """Those of the `trained` inputs, given those of the first outputs, some queries at a time."""
    forward = partial(run_forward, formula, inputs, trained, grad_outputs)
    return joined(trained, lambda rows: forward(rows)(), chunks)
