"""Indexers whose heads have no weights: Qwen4's, Kolibri's and MiniMax-M3's."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import fulmen
import fulmen.torch
from fulmen.transformers import _checks
from fulmen.transformers._batches import (
    in_chunks,
    indexer_operands,
    is_observed,
    modeling_of,
    padded,
    places_of,
    select,
    token_counts,
)

# 256 MiB, where a selection needs more than a top-k of the scores.
_SCORES_AT_ONCE = 2**26


def _ones(q: Tensor) -> Tensor:
    return q.new_ones(q.shape[:-1], dtype=torch.float32)


def _range(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device, dtype=torch.int32)


def _tokens_of(groups: Tensor, size: int) -> Tensor:
    """Negative for a group of -1."""
    return (groups[..., None] * size + _range(size, groups)).flatten(-2)


def _scores(q: Tensor, k: Tensor, weights: Tensor, ends: Tensor) -> Any:
    """[B, T, S]. A batch would cost a copy of them, even one of a single sequence."""
    if len(q) > 1:
        return fulmen.torch.indexer_scores(q, k, weights, ends=ends)
    return fulmen.torch.indexer_scores(q[0], k[0], weights[0], ends=ends[0])[None]


def _best(scores: Tensor, count: int, best_first: bool) -> Tensor:
    """With -1 in place of a score of -inf."""
    values, indices = fulmen.topk(scores, min(count, scores.shape[-1]), sorted=best_first)
    return indices.masked_fill_(values == -math.inf, -1)


@torch.no_grad()
def averaged_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Tensor | str:
    """Qwen4: a key is the mean of a group of tokens, and the unfinished group is always seen."""
    if obstacle := _checks.unusual_counts(attention_mask):
        return obstacle
    modeling, (batch, queries, _) = modeling_of(self), hidden_states.shape
    size, width = self.compress_ratio, self.index_head_dim

    def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return modeling.apply_rotary_pos_emb(x, cos=cos, sin=sin, unsqueeze_dim=2)

    heads = self.index_qk_proj(hidden_states).unflatten(-1, (-1, width))
    q = rotated(self.q_layernorm(heads[:, :, :-1]), *position_embeddings)
    # A group keeps its tokens' angles, since it takes those of its first.
    rows = torch.cat([heads[:, :, -1], *(x.expand(batch, -1, -1) for x in position_embeddings)], -1)
    tail = None if cache is None else cache.get_compression_tail(self.layer_idx)
    groups, tail = modeling.prepare_compression_groups(rows, attention_mask, size, tail, **kwargs)
    k = self.k_layernorm(groups[..., :width].float().mean(dim=2).to(heads.dtype))
    k = rotated(k[:, :, None], *groups[:, :, 0, width:].chunk(2, dim=-1))[:, :, 0]
    if cache is not None:
        state = {"group_size": size, "tail": tail, "groups": groups}
        k = cache.update_compressed_states(k, self.layer_idx, attention_mask, queries, **state)

    starts, ends = token_counts(attention_mask, queries)
    first, complete, observed = (
        starts if starts is None else starts // size,
        ends // size,
        is_observed(self),
    )
    chosen = select(q, k, _ones(q), self.token_budget // size, first, complete, observed)
    ranks = _tokens_of(chosen, size).clamp_(min=-1)
    rest = complete[..., None].int() * size + _range(size - 1, ranks)
    ranks = padded(ranks, self.token_budget) if observed else ranks
    ranks = torch.cat([ranks, rest.masked_fill_(rest >= ends[..., None], -1)], dim=-1)
    return places_of(ranks, attention_mask)


def _pool(self: Any, q: Tensor, k: Tensor, ends: Tensor) -> Tensor:
    """Which groups of tokens are a query's candidates, as bool [B, T, groups]."""
    modeling, size = modeling_of(self), self.compression
    count = self.pool_size // size
    groups = nn.functional.pad(k.float(), (0, 0, 0, -k.shape[1] % size)).unflatten(1, (-1, size))
    means = modeling.nvfp4_fake_quantize(groups.mean(dim=2)).bfloat16()
    complete = ends // size
    chosen = select(q, means, _ones(q), count, None, complete)
    # An unfinished group scores 0 and loses every tie, so it gets only a place that is left over.
    unfinished = torch.where((complete < count) & (ends % size > 0), complete, -1)
    lists = torch.cat([chosen, unfinished[..., None].int()], dim=-1)
    pool: Tensor = modeling.build_selection_mask(lists, means.shape[1])
    return pool


@torch.no_grad()
def pooled_forward(
    self: Any,
    query_states: Tensor,
    key_states: Tensor,
    attention_mask: Tensor,
    index_pool: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | str:
    """Kolibri: the attention's own q and k in NVFP4, which bfloat16 holds exactly. The first and
    the latest tokens are always seen, and in a long context the rest come from a pool."""
    if obstacle := _checks.unusual_counts(attention_mask, packed=False):
        return obstacle
    if not self.head_weight > 0:
        return "head_weight is not positive"
    keys, sinks, local = key_states.shape[2], self.num_sink_tokens, self.num_local_tokens
    budget = self.topk + sinks + local
    if keys <= budget:
        return ""  # the model's own code lists them all, without a score
    rounded = modeling_of(self).nvfp4_fake_quantize
    q = rounded(query_states[:, : self.num_heads].transpose(1, 2)).bfloat16()
    positions = _range(keys, q)
    padding = keys + attention_mask[:, :1] - attention_mask[:, -1:]
    k = key_states[:, 0].take_along_dim((padding + positions).clamp_(max=keys - 1)[..., None], 1)
    ends = token_counts(attention_mask, q.shape[1])[1]
    if self.is_pool_source and keys > self.pool_size:
        index_pool = _pool(self, q, k, ends)
    k, observed = rounded(k).bfloat16(), is_observed(self)

    def from_pool(q: Tensor, ends: Tensor, pool: Tensor) -> Tensor:
        scores = _scores(q, k, _ones(q), ends)
        ends = ends[..., None]
        outside = ~pool.repeat_interleave(self.compression, dim=-1)[..., :keys] & (ends > budget)
        always = ((positions < sinks) | (positions >= ends - local)) & (positions < ends)
        scores.masked_fill_(outside, -math.inf).masked_fill_(always, math.inf)
        return _best(scores, budget, observed)

    if index_pool is not None:
        size = max(_SCORES_AT_ONCE // (len(k) * keys), 1)
        ranks = in_chunks(from_pool, size, q, ends, index_pool)
    else:
        rest = select(
            q, k, _ones(q), self.topk, torch.full_like(ends, sinks), ends - local, observed
        )
        ends = ends[..., None].int()
        first, latest = positions[:sinks], ends - local + positions[:local]
        always = torch.where(first < ends, first, -1), latest.masked_fill_(latest < sinks, -1)
        ranks = torch.cat([*always, rest], dim=-1)
    return places_of(ranks, attention_mask), index_pool


@torch.no_grad()
def blocks_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor] | str:
    """MiniMax-M3: each head takes the blocks with the largest q . k, and the query's latest."""
    if obstacle := _checks.unusual_counts(attention_mask, packed=False):
        return obstacle
    if self.config._attn_implementation not in ("eager", "sdpa"):
        return ""  # the attention has said why
    (batch, queries, _), width, size = hidden_states.shape, self.head_dim, self.block_size
    q = self.q_norm(self.q_proj(hidden_states).unflatten(-1, (-1, width)))
    k = self.k_norm(self.k_proj(hidden_states)[:, :, None])
    angles = (x[..., :width] for x in position_embeddings)
    q, k = modeling_of(self).apply_rotary_pos_emb(q, k, *angles, unsqueeze_dim=2)
    # Blocks count the padding too.
    first = attention_mask[:, :1]
    counts = first + _range(attention_mask.shape[1], first)
    k = k[:, :, 0]
    if cache is not None:
        k = cache.update_compressed_states(k, self.layer_idx, counts, queries)
    q, k = indexer_operands(q, k)
    keys, heads = k.shape[1], q.shape[2]
    steps = attention_mask.diff(dim=1)
    is_padding = steps.gather(1, (_range(keys, k) - first).clamp_(max=steps.shape[1] - 1)) <= 0
    ends = counts[:, -queries:]

    def best_blocks(q: Tensor, ends: Tensor) -> Tensor:
        q = q.flatten(1, 2)
        pairs = torch.stack([q, -q], dim=2)  # z = relu(z) - relu(-z)
        signs = _range(2, q).float().mul_(-2).add_(1).expand(pairs.shape[:-1])
        ends = ends.repeat_interleave(heads, dim=1)
        scores = _scores(pairs, k, signs, ends)
        scores.masked_fill_(is_padding[:, None], -math.inf)
        maxima = nn.functional.max_pool1d(scores, size, ceil_mode=True)
        latest = _range(maxima.shape[-1], q) > (ends[..., None] - 1) // size - self.local_blocks
        maxima.masked_fill_(latest & (maxima > -math.inf), math.inf)
        best = _best(maxima, self.topk_blocks, is_observed(self))
        return best.view(batch, -1, heads, best.shape[-1])

    at_once = max(_SCORES_AT_ONCE // (batch * heads * keys), 1)
    blocks = in_chunks(best_blocks, at_once, q, ends).transpose(1, 2)
    tokens = _tokens_of(blocks, size).clamp_(min=-1)
    hidden = is_padding.gather(1, tokens.flatten(1).clamp(0, keys - 1)).view_as(tokens)
    return blocks, tokens.masked_fill_(hidden | (tokens >= ends[:, None, :, None]), -1)
