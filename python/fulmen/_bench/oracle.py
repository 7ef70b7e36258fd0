"""The operations in float64 PyTorch, and how far a result is from them. The tests use these too."""

import math

import torch
from torch import Tensor


def in_range(scores: Tensor, starts: Tensor | None, ends: Tensor | None) -> Tensor:
    """Which of [T, S] scores lie in their query's range."""
    positions = torch.arange(scores.shape[1], device=scores.device).expand(scores.shape)
    after_start = positions >= (0 if starts is None else starts[:, None])
    return after_start if ends is None else after_start & (positions < ends[:, None])


def indexer_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    *,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
) -> Tensor:
    keys = k.double().T
    weights = weights.double() * (1 if q_scale is None else q_scale.double())
    scores = keys.new_empty(len(q), len(k))
    for t in range(len(q)):
        scores[t] = weights[t] @ (q[t].double() @ keys).relu_()
    scores *= 1 if k_scale is None else k_scale.double()
    return scores.masked_fill(~in_range(scores, starts, ends), -math.inf)


def select(scores: Tensor, topk: int) -> Tensor:
    """Positions by rank, ties to the lower, and -1 in place of a score of -inf."""
    padded = torch.nn.functional.pad(scores, (0, topk), value=-math.inf)
    values, positions = padded.sort(dim=1, descending=True, stable=True)
    return positions.masked_fill(values == -math.inf, -1)[:, :topk].int()


def ascending(indices: Tensor) -> Tensor:
    """Each row in the order of an unsorted selection: ascending, then the -1s."""
    last = torch.iinfo(indices.dtype).max
    ordered = indices.masked_fill(indices < 0, last).sort(dim=1).values
    return ordered.masked_fill(ordered == last, -1)


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    scale: float,
    value_dim: int = 512,
    sink: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    out = q.new_empty(*q.shape[:2], value_dim, dtype=torch.float64)
    lse = out.new_empty(q.shape[:2])
    for t, listed in enumerate(indices):
        counted = listed if lengths is None else listed[: max(int(lengths[t]), 0)]
        rows = kv[counted[(counted >= 0) & (counted < len(kv))]].double()
        logits = scale * q[t].double() @ rows.T
        lse[t] = logits.logsumexp(dim=1)
        out[t] = logits.softmax(dim=1) @ rows[:, :value_dim]
        if sink is not None and len(rows):
            out[t] *= (lse[t] - sink).sigmoid()[:, None]
    return out, lse


def _worst(errors: Tensor) -> float:
    return float(errors.nan_to_num(math.inf, math.inf).max()) if errors.numel() else 0.0


def row_error(got: Tensor, expected: Tensor) -> float:
    """The worst relative L2 error of a row. Infinities must match, and a NaN is an error of inf."""
    got, expected = got.double(), expected.double()
    distance = torch.where(got == expected, 0, got - expected).norm(dim=-1)
    size = expected.nan_to_num(0, 0, 0).norm(dim=-1)
    return _worst(torch.where(distance == 0, 0, distance / size))


def selection_error(indices: Tensor, scores: Tensor) -> float:
    """How far the best key left out beats the worst key taken, over the row's largest |score|."""
    taken = torch.zeros(len(scores), scores.shape[1] + 1, dtype=torch.bool, device=scores.device)
    taken = taken.scatter_(1, indices.long() + 1, True)[:, 1:]
    worst_taken = scores.masked_fill(~taken, math.inf).amin(dim=1)
    best_left = scores.masked_fill(taken, -math.inf).amax(dim=1)
    size = scores.nan_to_num(0, 0, 0).abs().amax(dim=1)
    return _worst(torch.where(best_left <= worst_taken, 0, (best_left - worst_taken) / size))
