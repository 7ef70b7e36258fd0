"""Lightning indexers with a key for each token, as DeepSeek-V3.2's, or for each pool, as GLM's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fulmen
from fulmen.transformers import _checks
from fulmen.transformers._batches import (
    is_observed,
    modeling_of,
    padded,
    places_of,
    select,
    token_counts,
)
from fulmen.transformers._loss import learning


class Rope(NamedTuple):
    """All that tells these indexers apart and does not show in their modules."""

    interleaved: bool
    trailing: bool = False


def _rotated(self: Any, rope: Rope, q: Tensor, k: Tensor, angles: Any) -> tuple[Tensor, Tensor]:
    modeling, width = modeling_of(self), self.qk_rope_head_dim
    rotate = (
        modeling.apply_rotary_pos_emb_interleave
        if rope.interleaved
        else modeling.apply_rotary_pos_emb
    )
    part = int(rope.trailing)
    cut = self.head_dim - width if rope.trailing else width
    qs, ks = (list(x.split([cut, self.head_dim - cut], dim=-1)) for x in (q, k))
    qs[part], ks[part] = rotate(qs[part], ks[part], *angles, unsqueeze_dim=2)
    return torch.cat(qs, dim=-1), torch.cat(ks, dim=-1)


def _keys(self: Any, hidden: Tensor) -> Any:
    k = self.wk(hidden)
    if getattr(self.k_norm, "weight", hidden).dtype == hidden.dtype:
        k = self.k_norm(k)
    else:  # a norm that is kept in float32
        k = self.k_norm(k.to(self.k_norm.weight.dtype)).to(hidden.dtype)
    return k[:, :, None]


def _select(
    rope: Rope, self: Any, hidden: Tensor, q: Tensor, angles: Any, counts: Tensor, **kwargs: Any
) -> Tensor:
    cache, lesson, queries = kwargs.pop("cache"), kwargs.get("indexer_lesson"), hidden.shape[1]
    k = _keys(self, hidden)
    if getattr(self, "use_rope", True):
        q, k = _rotated(self, rope, q, k, angles)
    k = k[:, :, 0]
    weights = self.weights_proj(hidden.to(self.weights_proj.weight.dtype))
    starts, ends = token_counts(counts, queries)
    if lesson is not None:
        scale = self.softmax_scale * self.n_heads**-0.5
        lesson.set_student(q, k, weights.float() * scale, ends > 0)
    with torch.no_grad():
        k = modeling_of(self).prepare_indexer_keys(k, counts, **kwargs)
        if cache is not None:
            k = cache.update_compressed_states(k, self.layer_idx, counts, queries)
        # The model's positive factors on the scores change no ranking.
        observed = is_observed(self)
        ranks = select(q, k, weights, self.index_topk, starts, ends, observed)
    return places_of(padded(ranks, self.index_topk) if observed else ranks, counts)


def _obstacle(self: Any, counts: Any) -> str | None:
    return (
        _checks.unusual_counts(counts)
        if self.softmax_scale > 0
        else "softmax_scale is not positive"
    )


def latent_forward(
    rope: Rope,
    self: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Tensor | str:
    """With queries from the attention's latent."""
    if obstacle := _obstacle(self, attention_mask):
        return obstacle
    with learning(kwargs):
        q = self.wq_b(q_resid.detach()).unflatten(-1, (self.n_heads, self.head_dim))
        inputs = hidden_states.detach(), q, position_embeddings, attention_mask
        return _select(rope, self, *inputs, cache=cache, **kwargs)


def scaled_forward(
    rope: Rope,
    self: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Tensor | str:
    """With queries from the hidden states, which grow with the position."""
    if obstacle := _obstacle(self, attention_mask):
        return obstacle
    hidden = hidden_states.detach()
    with learning(kwargs):
        q = self.wq_b(self.q_input_norm(hidden)).unflatten(-1, (self.n_heads, self.head_dim))
        q = self.softmax_scaling(q, position_ids, head_dim_first=False)
        inputs = hidden, q, position_embeddings, attention_mask
        return _select(rope, self, *inputs, cache=cache, **kwargs)


@torch.no_grad()
def k_pool_forward(
    self: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Tensor | str:
    """A key pools `index_kpool` tokens, and choosing it lists them all."""
    if obstacle := _obstacle(self, attention_mask):
        return obstacle
    (batch, queries, _), size, counts = hidden_states.shape, self.index_kpool, attention_mask
    gates = nn.functional.linear(hidden_states, self.index_kpool_compress_gate)
    rows = torch.cat([self.k_norm(self.wk(hidden_states)), gates], dim=-1)
    tail = None if cache is None else cache.get_compression_tail(self.layer_idx)
    groups, tail = modeling_of(self).prepare_compression_groups(rows, counts, size, tail, **kwargs)
    keys, gates = groups.flatten(0, 2).chunk(2, dim=-1)
    k = fulmen.compress(keys, gates, self.index_kpool_compress_ape.detach(), normalize=False)
    k = k.to(rows.dtype).unflatten(0, (batch, -1))
    if cache is not None:
        state = {"group_size": size, "tail": tail, "groups": groups}
        k = cache.update_compressed_states(k, self.layer_idx, counts, queries, **state)

    q = self.wq_b(q_resid).unflatten(-1, (self.n_heads, self.head_dim))
    weights = self.weights_proj(hidden_states.to(self.weights_proj.weight.dtype))
    starts, ends = token_counts(counts, queries)
    first, budget = None if starts is None else starts // size, self.index_topk // size
    observed = is_observed(self)
    pools = select(q, k, weights, budget, first, ends // size, observed)
    pools = padded(pools, budget) if observed else pools
    ranks = fulmen.expand_pools(pools, ends - 1, size, tail=self.index_kpool_always_select_tail)
    return places_of(ranks, counts)
