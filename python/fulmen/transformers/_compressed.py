"""DeepSeek-V4, whose queries attend to a sliding window and to compressed entries."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fulmen.transformers import _checks
from fulmen.transformers._batches import (
    as_set,
    attend,
    is_observed,
    modeling_of,
    select,
    token_counts,
)
from fulmen.transformers._loss import learning

_windows = WeakTensorKeyDictionary()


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


def indexer_forward(
    self: Any,
    hidden_states: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Tensor | str:
    obstacle = _checks.altered("scorer", self.scorer, "DeepseekV4IndexerScorer")
    if obstacle := obstacle or _checks.unusual_counts(attention_mask):
        return obstacle
    scale = self.scorer.softmax_scale * self.scorer.weights_scaling
    if not scale > 0:
        return "the scorer's scale is not positive"
    lesson = kwargs.get("indexer_lesson")
    hidden = hidden_states.detach()
    with learning(kwargs):
        k = _entries(self, "indexer", 1, hidden, attention_mask, cache, kwargs)
        rope = self.rotary_emb(hidden, position_ids=position_ids, layer_type="compress")
        q = self.q_b_proj(q_residual.detach()).unflatten(-1, (self.num_heads, self.head_dim))
        q = modeling_of(self).apply_rotary_pos_emb(q, *rope, unsqueeze_dim=2)
        weights = self.scorer.weights_proj(hidden)
    tokens, observed = token_counts(attention_mask, hidden.shape[1])[1], is_observed(self)
    if lesson is not None:
        lesson.set_student(q, k, weights.float() * scale, tokens > 0)
    with torch.no_grad():
        chosen = select(
            q, k, weights, self.index_topk, None, tokens // self.compress_rate, observed
        )
    return chosen.long() if observed else chosen


def compressor_forward(
    self: Any,
    hidden_states: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    *,
    as_lists: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor] | str:
    """For Fulmen's attention: the entries, and in place of a mask each query's list of them."""
    if not as_lists:
        return ""  # the model's own attention is calling, and has said why
    entries = _entries(
        self, "compressor", self.overlap_groups, hidden_states, attention_mask, cache, kwargs
    )
    if self.indexer is not None:
        chosen = self.indexer(
            hidden_states, q_residual, position_ids, attention_mask, cache, **kwargs
        )
        return entries, as_set(chosen, entries.shape[1]) if is_observed(self.indexer) else chosen
    every = torch.arange(entries.shape[1], device=entries.device, dtype=torch.int32)
    ends = token_counts(attention_mask, hidden_states.shape[1])[1] // self.compress_rate
    return entries, torch.where(every < ends[..., None], every, -1)


def _window(mask: Any, size: int) -> Tensor | str:
    """The keys that an additive mask [B, 1, T, S] lets through, if it is a window with gaps."""
    obstacle = "attention_mask is more than a sliding window"
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[1] != 1:
        return obstacle
    if not mask.is_floating_point() or mask.requires_grad:
        return obstacle
    biases, width = mask[:, 0], mask.shape[-1]
    visible = ~(biases <= torch.finfo(mask.dtype).min)
    first = visible.max(dim=-1, keepdim=True)[1]
    keys = first + torch.arange(min(size, width), device=mask.device)
    listed = (keys < width) & (biases.gather(-1, keys.clamp(max=width - 1)) == 0)
    fits = (listed.sum(dim=-1) == visible.sum(dim=-1)).all()
    if torch.compiler.is_compiling() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        torch._assert_async(fits, "attention_mask: a graph of Fulmen's takes only a sliding window")
    elif not fits:
        return obstacle
    return torch.where(listed, keys, -1).int()


def _shared_window(self: Any, mask: Any) -> Tensor | str:
    """`_window` waits for the device, so the later layers of a step take the first one's result."""
    if torch.compiler.is_compiling() or not isinstance(mask, Tensor):
        return _window(mask, self.sliding_window)
    state = self.sliding_window, None if mask.is_inference() else mask._version
    layer, known_state, lists = _windows.get(mask, (self.layer_idx, None, ""))
    if layer >= self.layer_idx or known_state != state:
        lists = _window(mask, self.sliding_window)
    _windows[mask] = self.layer_idx, state, lists
    return cast(Tensor | str, lists)


def _compressor_obstacle(compressor: Any, masks: dict[str, Tensor]) -> str | None:
    if compressor is None:
        return None
    if "forward" not in compressor.__dict__:
        return "its compressor has not been patched"
    obstacle = _checks.altered("compressor", compressor, "DeepseekV4Compressor")
    return obstacle or _checks.unusual_counts(masks["compression"])


def attention_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    position_ids: Tensor,
    attention_mask: dict[str, Tensor],
    cache: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, None] | str:
    mask = attention_mask["sliding_attention"]
    indices = (
        _checks.unusual_attention(self, hidden_states, kwargs)
        or _compressor_obstacle(self.compressor, attention_mask)
        or _shared_window(self, mask)
    )
    if isinstance(indices, str):
        return indices
    rotate = modeling_of(self).apply_rotary_pos_emb
    cos, sin = position_embeddings[self.rope_layer_type]
    q_residual = self.q_a_norm(self.q_a_proj(hidden_states))
    q = self.q_b_proj(q_residual).unflatten(-1, (-1, self.head_dim))
    q = self.q_b_norm(q.transpose(1, 2)).transpose(1, 2)  # as a hook on it expects
    kv = rotate(self.kv_norm(self.kv_proj(hidden_states))[:, None], cos, sin)
    if cache is not None:
        kv = cache.update(kv, kv, self.layer_idx, kwargs=kwargs)[0]
    kv = kv[:, 0]
    if mask.shape[-1] != kv.shape[1]:
        raise ValueError(f"attention_mask: expected {kv.shape[1]} keys, got {mask.shape[-1]}")
    if self.compressor is not None:
        counts = attention_mask["compression"]
        entries, chosen = self.compressor(
            hidden_states, q_residual, position_ids, counts, cache, as_lists=True, **kwargs
        )
        lists = indices, torch.where(chosen < 0, chosen, chosen + kv.shape[1])
        indices = torch.cat([x.expand(*q.shape[:2], -1) for x in lists], dim=2)
        kv = torch.cat([kv, entries], dim=1)
    q = rotate(q, cos, sin, unsqueeze_dim=2)
    sink = self.sinks.float()
    out, lse = attend(self, q, kv, indices, self.head_dim, sink)
    lesson = kwargs.get("indexer_lesson")
    if lesson is not None and getattr(self.compressor, "indexer", None) is not None:
        lesson.teach(q, entries, lse, chosen, self.scaling, sink)
    grouped = (
        rotate(out, cos, -sin, unsqueeze_dim=2).flatten(2).unflatten(2, (self.config.o_groups, -1))
    )
    return self.o_b_proj(self.o_a_proj(grouped).flatten(2)), None
