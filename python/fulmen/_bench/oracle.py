"""The operations in float64 PyTorch, and how far a result is from them. The tests use these too."""

import math

import torch
from torch import Tensor

from fulmen._bench import formats, kv_formats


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


def paged_indexer_scores(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    q_scale: Tensor | None = None,
    sequences: Tensor | None = None,
) -> Tensor:
    q = formats.decode(q, q_scale)
    pages, page_size, _ = cache.shape
    scores = q.new_full((len(q), block_table.shape[1] * page_size), -math.inf)
    for t in range(len(q)):
        sequence = t * len(block_table) // len(q) if sequences is None else int(sequences[t])
        if 0 <= sequence < len(block_table):
            table, row = block_table[sequence], slice(t, t + 1)
            exists = (table >= 0) & (table < pages)
            keys = formats.decode(*formats.from_pages(cache[table * exists], q.shape[-1]))
            scores[row] = indexer_scores(q[row], keys, weights[row], ends=lengths[row])
            scores[t].masked_fill_(~exists.repeat_interleave(page_size), -math.inf)
    return scores


def hadamard_matrix(like: Tensor) -> Tensor:
    """Sylvester's, scaled to be orthogonal, for vectors like these."""
    matrix = like.new_ones(1, 1)
    while len(matrix) < like.shape[-1]:
        matrix = torch.cat([matrix.repeat(1, 2), torch.cat([matrix, -matrix], dim=1)])
    return matrix / math.sqrt(len(matrix))


def prepare_v32(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
) -> Tensor:
    """DeepSeek-V3.2's steps before quantization, on [T, H, D] and in its dtype."""
    if norm_weight is not None and norm_bias is not None:
        x = torch.layer_norm(x, x.shape[-1:], eps=1e-6) * norm_weight + norm_bias
    cos, sin = cos[positions, None], sin[positions, None]
    a, b, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1) @ hadamard_matrix(x)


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


def listed_rows(kv: Tensor, indices: Tensor, lengths: Tensor | None, t: int) -> Tensor:
    """The rows that query t attends to."""
    counted = indices[t] if lengths is None else indices[t, : max(int(lengths[t]), 0)]
    return kv_formats.read(kv, counted[(counted >= 0) & (counted < math.prod(kv.shape[:-1]))])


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
    q_scale: Tensor | float = 1,
    kv_scale: Tensor | float = 1,
) -> tuple[Tensor, Tensor]:
    out = q.new_empty(*q.shape[:2], value_dim, dtype=torch.float64)
    lse = out.new_empty(q.shape[:2])
    for t in range(len(q)):
        rows = listed_rows(kv, indices, lengths, t).double()
        if extra_kv is not None and extra_indices is not None:
            rows = torch.cat([rows, listed_rows(extra_kv, extra_indices, extra_lengths, t)])
        rows = rows * kv_scale
        logits = scale * (q[t].double() * q_scale) @ rows.T
        lse[t] = logits.logsumexp(dim=1)
        out[t] = logits.softmax(dim=1) @ rows[:, :value_dim]
        if sink is not None and len(rows):
            out[t] *= (lse[t] - sink).sigmoid()[:, None]
    return out, lse


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Of one sequence: its last queries [n, Hq, D], and its keys and values [L, Hkv, D or V]."""
    grouped = q.double().unflatten(1, (k.shape[1], -1))
    logits = torch.einsum("nhgd,shd->nhgs", grouped, k.double()) * (scale or q.shape[2] ** -0.5)
    if soft_cap:
        logits = soft_cap * (logits / soft_cap).tanh()
    positions = torch.arange(len(k) - len(q), len(k), device=q.device)
    back = (positions[:, None] - torch.arange(len(k), device=q.device))[:, None, None]
    hidden = (back < 0) & causal | (back >= (window or math.inf))
    logits = logits.masked_fill(hidden, -math.inf)
    weights = logits.softmax(dim=3).masked_fill(hidden, 0)
    out = torch.einsum("nhgs,shv->nhgv", weights, v.double()).flatten(1, 2)
    lse = logits.logsumexp(dim=3).flatten(1)
    return out if sink is None else out * (lse - sink).sigmoid()[..., None], lse


def paged_rows(cache: Tensor, pages: Tensor, kv_scales: Tensor | None, which: int) -> Tensor:
    """What these pages of a dense cache mean, in order. `which` is 0 for keys and 1 for values."""
    rows = cache.view(torch.uint8)[pages].view(cache.dtype).double()
    if kv_scales is not None:
        rows *= kv_scales[pages, None, :, which, None]
    return rows.flatten(0, 1)


def rotate_trailing(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on the last elements, in neighbouring pairs."""
    rest, pairs = x.tensor_split([x.shape[-1] - 2 * cos.shape[-1]], dim=-1)
    a, b = pairs[..., 0::2], pairs[..., 1::2]
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1)
    return torch.cat([rest, turned.flatten(-2)], dim=-1)


def compress_windows(
    x: Tensor, gate: Tensor, bias: Tensor, norm_weight: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    """The entries [..., E, D] of whole windows [..., E * ratio, C], with a row of cos and sin for
    each, in x's dtype. A C of 2 D overlaps them, and the first then has none before it."""
    x, logits = x.unflatten(-2, (-1, len(bias))), gate.unflatten(-2, (-1, len(bias))) + bias
    dim = len(norm_weight)

    def overlapped(windows: Tensor, missing: float) -> Tensor:
        before = torch.nn.functional.pad(windows[..., :dim], (0, 0, 0, 0, 1, -1), value=missing)
        return torch.cat([before, windows[..., dim:]], dim=-2)

    if x.shape[-1] > dim:
        x, logits = overlapped(x, 0), overlapped(logits, -math.inf)
    pooled = (x * logits.softmax(dim=-2)).sum(dim=-2)
    return rotate_trailing(torch.rms_norm(pooled, (dim,), eps=1e-6) * norm_weight, cos, sin)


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


def indexer_topk_error(indices: Tensor, own_scores: Tensor, scores: Tensor) -> float:
    """A tolerance would hide a wrong choice among close scores, so this first demands the exact
    top-k of the back end's own."""
    exact = torch.equal(indices, ascending(select(own_scores, indices.shape[1])))
    return selection_error(indices, scores) if exact else math.inf
