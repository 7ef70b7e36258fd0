"""DeepSeek-V4, whose queries attend to a sliding window and to compressed entries."""

from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen.transformers._batches import attend, modeling_of, select, token_counts


def _entries(
    module: Any, name: str, overlap: int, hidden: Tensor, counts: Tensor, cache: Any, kwargs: Any
) -> Tensor:
    """All so far of a compressor or an indexer, by the model's own arithmetic: [B, entries, D]."""
    modeling = modeling_of(module)
    tail = None if cache is None else cache.get_compression_tail(module.layer_idx, name=name)
    sources = module.kv_proj(hidden), module.gate_proj(hidden), module.position_bias
    pooled, positions, tail, groups = modeling.compress_kv(
        *sources, counts, tail=tail, overlap_groups=overlap, **kwargs
    )
    pooled = module.kv_norm(pooled)
    rope = module.rotary_emb(pooled, position_ids=positions, layer_type="compress")
    entries: Tensor = modeling.apply_rotary_pos_emb(pooled[:, None], *rope)[:, 0]
    if cache is not None:
        state = {"group_size": module.compress_rate, "name": name, "tail": tail, "groups": groups}
        entries = cache.update_compressed_states(
            entries, module.layer_idx, counts, hidden.shape[1], **state
        )
    return entries


def _complete_entries(module: Any, hidden: Tensor, counts: Tensor) -> Tensor:
    complete: Tensor = token_counts(counts, hidden.shape[1])[1] // module.compress_rate
    return complete


@torch.no_grad()
def indexer_forward(
    self: Any,
    hidden_states: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Tensor:
    k = _entries(self, "indexer", 1, hidden_states, attention_mask, cache, kwargs)
    rope = self.rotary_emb(hidden_states, position_ids=position_ids, layer_type="compress")
    q = self.q_b_proj(q_residual).unflatten(-1, (self.num_heads, self.head_dim))
    q = modeling_of(self).apply_rotary_pos_emb(q, *rope, unsqueeze_dim=2)
    ends = _complete_entries(self, hidden_states, attention_mask)
    weights = self.scorer.weights_proj(hidden_states)
    return select(q, k, weights, min(self.index_topk, k.shape[1]), torch.zeros_like(ends), ends)


def compressor_forward(
    self: Any,
    hidden_states: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """The entries, and in place of a mask each query's list of them."""
    entries = _entries(
        self, "compressor", self.overlap_groups, hidden_states, attention_mask, cache, kwargs
    )
    if self.indexer is not None:
        return entries, self.indexer(
            hidden_states, q_residual, position_ids, attention_mask, cache, **kwargs
        )
    every = torch.arange(entries.shape[1], device=entries.device, dtype=torch.int32)
    ends = _complete_entries(self, hidden_states, attention_mask)
    return entries, torch.where(every < ends[..., None], every, -1)


def _window(mask: Tensor, size: int) -> Tensor:
    """The keys that the model's additive mask [B, 1, T, S] lets through."""
    biases, keys = fulmen.topk(mask[:, 0], min(size, mask.shape[-1]), sorted=False)
    return keys.masked_fill_(biases != 0, -1)


def attention_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    position_ids: Tensor,
    attention_mask: dict[str, Tensor],
    cache: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    rotate = modeling_of(self).apply_rotary_pos_emb
    cos, sin = position_embeddings[self.rope_layer_type]
    q_residual = self.q_a_norm(self.q_a_proj(hidden_states))
    q = self.q_b_norm(self.q_b_proj(q_residual).unflatten(-1, (-1, self.head_dim)))
    kv = rotate(self.kv_norm(self.kv_proj(hidden_states))[:, None], cos, sin)
    if cache is not None:
        kv = cache.update(kv, kv, self.layer_idx, kwargs=kwargs)[0]
    kv = kv[:, 0]
    indices = _window(attention_mask["sliding_attention"], self.sliding_window).expand(
        kv.shape[0], -1, -1
    )
    if self.compressor is not None:
        entries, chosen = self.compressor(
            hidden_states, q_residual, position_ids, attention_mask["compression"], cache, **kwargs
        )
        indices = torch.cat([indices, torch.where(chosen < 0, chosen, chosen + kv.shape[1])], dim=2)
        kv = torch.cat([kv, entries], dim=1)
    out = attend(
        self, rotate(q, cos, sin, unsqueeze_dim=2), kv, indices, self.head_dim, self.sinks.float()
    )
    grouped = (
        rotate(out, cos, -sin, unsqueeze_dim=2).flatten(2).unflatten(2, (self.config.o_groups, -1))
    )
    return self.o_b_proj(self.o_a_proj(grouped).flatten(2)), None
