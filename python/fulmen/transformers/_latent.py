"""DeepSeek-V3.2 and GLM-5. Attention runs on the cached latents themselves: the key's expansion
moves to q, and the value's to the output."""

from typing import Any

import torch
from torch import Tensor, nn

from fulmen.transformers._batches import attend, modeling_of, select, token_counts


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
) -> Tensor:
    modeling, queries, rope = modeling_of(self), hidden_states.shape[1], self.qk_rope_head_dim
    rotate = (
        modeling.apply_rotary_pos_emb_interleave if _is_glm(self) else modeling.apply_rotary_pos_emb
    )
    q = self.wq_b(q_resid).unflatten(-1, (self.n_heads, self.head_dim))
    k = self.k_norm(self.wk(hidden_states))[:, :, None]
    q[..., :rope], k[..., :rope] = rotate(
        q[..., :rope], k[..., :rope], *position_embeddings, unsqueeze_dim=2
    )
    k = modeling.prepare_indexer_keys(k[:, :, 0], attention_mask, **kwargs)
    if cache is not None:
        k = cache.update_compressed_states(k, self.layer_idx, attention_mask, queries)
    # The model's positive factors on the scores change no ranking.
    weights = self.weights_proj(hidden_states.to(self.weights_proj.weight.dtype))
    topk = min(self.index_topk, k.shape[1])
    ranks = select(q, k, weights, topk, *token_counts(attention_mask, queries))
    # The indexer's keys leave out the padding, and the attention's do not.
    counts = torch.atleast_2d(attention_mask).int()
    places = torch.searchsorted(counts, ranks.flatten(1), right=True, out_int32=True)
    return places.add_(counts[0, 0] - 1).view_as(ranks)


def _expansions(self: Any, like: Tensor) -> tuple[Tensor, ...]:
    """Each head's matrices from a latent to its key and to its value, as [H, width, rank]."""
    layer = self.kv_b_proj
    if type(layer) is nn.Linear and not hasattr(layer, "_hf_hook"):
        matrix = layer.weight
    else:  # quantized, adapted or offloaded
        matrix = layer(torch.eye(self.kv_lora_rank, dtype=like.dtype, device=like.device)).mT
    widths = [self.qk_nope_head_dim, self.v_head_dim]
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
) -> tuple[Tensor | None, ...]:
    rank, plain = self.kv_lora_rank, self.qk_nope_head_dim
    q_resid = self.q_a_layernorm(self.q_a_proj(hidden_states))
    q = self.q_b_proj(q_resid).unflatten(-1, (-1, self.qk_head_dim))
    projected = self.kv_a_proj_with_mqa(hidden_states)[:, :, None]
    q_rope, k_rope = modeling_of(self).apply_rotary_pos_emb_interleave(
        q[..., plain:], projected[..., rank:], *position_embeddings, unsqueeze_dim=2
    )
    kv = self.kv_a_layernorm(projected[..., :rank]).transpose(1, 2), k_rope.transpose(1, 2)
    if cache is not None:
        kv = cache.update(*kv, self.layer_idx, kwargs=kwargs)

    indices = prev_topk_indices
    if self.indexer is not None:
        indices = self.indexer(
            hidden_states, q_resid, position_embeddings, attention_mask, cache=cache, **kwargs
        )
    if indices is None:
        raise ValueError("prev_topk_indices: expected them for a layer without an indexer")

    to_keys, to_values = _expansions(self, q)
    q = torch.cat(
        [torch.einsum("bthd,hdr->bthr", q[..., :plain], to_keys), q_rope.to(q.dtype)], dim=-1
    )
    out = attend(self, q, torch.cat(kv, dim=-1)[:, 0], indices, rank)
    del q
    out = self.o_proj(torch.einsum("bthr,hdr->bthd", out, to_values).flatten(2))
    return (out, None, indices) if _is_glm(self) else (out, None)
