"""DeepSeek-V3.2 and GLM-5. Attention runs on the cached latents themselves: the key's expansion
moves to q, and the value's to the output."""

from typing import Any

import torch
from torch import Tensor, nn

from fulmen.transformers import _checks
from fulmen.transformers._batches import (
    as_set,
    attend,
    is_observed,
    modeling_of,
    select,
    token_counts,
)


def _is_glm(module: Any) -> bool:
    return bool(module.config.model_type == "glm_moe_dsa")


@torch.no_grad()
def indexer_forward(
    self: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Tensor | str:
    if obstacle := _checks.unusual_counts(attention_mask):
        return obstacle
    if not self.softmax_scale > 0:
        return "softmax_scale is not positive"
    modeling, queries, rope = modeling_of(self), hidden_states.shape[1], self.qk_rope_head_dim
    rotate = (
        modeling.apply_rotary_pos_emb_interleave if _is_glm(self) else modeling.apply_rotary_pos_emb
    )
    q = self.wq_b(q_resid).unflatten(-1, (self.n_heads, self.head_dim))
    k = self.k_norm(self.wk(hidden_states))[:, :, None]
    q_rope, k_rope = rotate(q[..., :rope], k[..., :rope], *position_embeddings, unsqueeze_dim=2)
    q, k = torch.cat([q_rope, q[..., rope:]], dim=-1), torch.cat([k_rope, k[..., rope:]], dim=-1)
    del q_rope
    k = modeling.prepare_indexer_keys(k[:, :, 0], attention_mask, **kwargs)
    if cache is not None:
        k = cache.update_compressed_states(k, self.layer_idx, attention_mask, queries)
    # The model's positive factors on the scores change no ranking.
    weights = self.weights_proj(hidden_states.to(self.weights_proj.weight.dtype))
    ranks = select(self, q, k, weights, *token_counts(attention_mask, queries))
    if is_observed(self):
        ranks = nn.functional.pad(ranks, (0, self.index_topk - ranks.shape[-1]), value=-1)
    # The indexer's keys leave out the padding, and the attention's do not.
    counts = torch.atleast_2d(attention_mask).int()
    places = torch.searchsorted(counts, ranks.flatten(1), right=True, out_int32=True)
    return places.add_(counts[0, 0] - 1).view_as(ranks)


def _is_sharded(layer: nn.Module) -> bool:
    forward = layer.__dict__.get("forward")
    return (
        _checks.is_from_transformers(forward) and getattr(forward, "__name__", "") == "tp_forward"
    )


def _more_than_a_matrix(self: Any) -> str | None:
    """Fulmen uses the weight of kv_b_proj, and never calls it on the latents."""
    layer = self.kv_b_proj
    if "expand_kv" in self.__dict__ or not _checks.is_from_transformers(type(self).expand_kv):
        return "expand_kv has been replaced"
    is_fp8 = type(layer).__name__ == "FP8Linear" and _checks.is_from_transformers(type(layer))
    if type(layer) is not nn.Linear and not is_fp8:
        return f"kv_b_proj is a {type(layer).__module__}.{type(layer).__name__}"
    if _checks.has_hooks(layer) or (_checks.has_own_forward(layer) and not _is_sharded(layer)):
        return "kv_b_proj has hooks or a forward of its own"
    if (is_fp8 or _is_sharded(layer)) and torch.is_grad_enabled():
        return "kv_b_proj is quantized or sharded, and has a backward of its own"
    if layer.bias is not None or (is_fp8 and layer.weight.is_meta):
        return "kv_b_proj has a bias, or is both quantized and offloaded"
    if type(layer.weight) not in (Tensor, nn.Parameter) and not _is_sharded(layer):
        return f"the weight of kv_b_proj is a {type(layer.weight).__name__}"
    return None


def _local(weight: Any) -> Tensor:
    local: Tensor = weight.to_local() if hasattr(weight, "to_local") else weight
    return local


def _matrix(layer: Any, like: Tensor) -> Tensor:
    if layer.weight.is_meta:  # offloaded, so only a call brings it
        probed: Tensor = layer(torch.eye(layer.in_features, dtype=like.dtype, device=like.device))
        return probed.mT
    weight = _local(layer.weight)
    if weight.itemsize > 1:
        return weight
    scales = _local(layer.weight_scale_inv).float()
    for dim, size in enumerate(layer.block_size or ()):
        scales = scales.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
    return (weight.float() * scales).to(like.dtype)


def _expansions(self: Any, like: Tensor) -> tuple[Tensor, ...]:
    """Each head's matrices from a latent to its key and to its value, as [H, width, rank]."""
    widths = [self.qk_nope_head_dim, self.v_head_dim]
    matrix = _matrix(self.kv_b_proj, like)
    return tuple(matrix.unflatten(0, (-1, sum(widths))).split(widths, dim=1))


def attention_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    position_ids: Tensor | None = None,
    prev_topk_indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor | None, ...] | str:
    obstacle = _checks.unusual_attention(self, hidden_states, kwargs) or _more_than_a_matrix(self)
    if obstacle:
        return obstacle
    if self.indexer is None and prev_topk_indices is None:
        raise ValueError("prev_topk_indices: expected them for a layer without an indexer")
    rank, plain = self.kv_lora_rank, self.qk_nope_head_dim
    q_resid = self.q_a_layernorm(self.q_a_proj(hidden_states))
    q = self.q_b_proj(q_resid).unflatten(-1, (-1, self.qk_head_dim))
    projected = self.kv_a_proj_with_mqa(hidden_states)
    q_rope, k_rope = modeling_of(self).apply_rotary_pos_emb_interleave(
        q[..., plain:], projected[:, :, None, rank:], *position_embeddings, unsqueeze_dim=2
    )
    kv = self.kv_a_layernorm(projected[..., :rank])[:, None], k_rope.transpose(1, 2)
    if cache is not None:
        kv = cache.update(*kv, self.layer_idx, kwargs=kwargs)

    indices: Any = prev_topk_indices
    if self.indexer is not None:
        indices = self.indexer(
            hidden_states=hidden_states,
            q_resid=q_resid,
            position_embeddings=position_embeddings,
            attention_mask=attention_mask,
            cache=cache,
            **kwargs,
        )
    is_foreign = self.indexer is None or is_observed(self.indexer)
    lists = as_set(indices, kv[0].shape[2]) if is_foreign else indices

    to_keys, to_values = _expansions(self, q)
    q = torch.cat(
        [torch.einsum("bthd,hdr->bthr", q[..., :plain], to_keys), q_rope.to(q.dtype)], dim=-1
    )
    out = attend(self, q, torch.cat(kv, dim=-1)[:, 0], lists, rank)
    del q
    out = self.o_proj(torch.einsum("bthr,hdr->bthd", out, to_values).flatten(2))
    return (out, None, indices) if _is_glm(self) else (out, None)
