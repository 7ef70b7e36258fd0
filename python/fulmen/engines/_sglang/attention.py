"""Sparse attention."""

from typing import Any

import torch
from torch import Tensor

from fulmen.engines._attention import attend, v4_decode, v4_prefill
from fulmen.engines._hooks import decline_if, require_class
from fulmen.engines._sglang.settings import is_batch_invariant, require_whole_context


def _attend(backend: Any, q: Tensor, kv: Tensor, indices: Tensor, **options: Any) -> Tensor:
    require_class(backend, "DeepseekSparseAttnBackend")
    require_whole_context()
    return attend(q, kv, indices, batch_invariant=is_batch_invariant(), **options)[0]


def flashmla_bf16(
    self: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    page_table_1: Tensor,
    sm_scale: float,
    topk_length: Tensor | None = None,
    attn_sink: Tensor | None = None,
    allow_small_heads: bool = False,
) -> Tensor:
    if topk_length is not None and len(topk_length) != len(q_all):
        topk_length = None
    return _attend(
        self,
        q_all,
        kv_cache.squeeze(1),
        page_table_1,
        scale=sm_scale,
        value_dim=v_head_dim,
        lengths=topk_length,
        sink=attn_sink,
    )


def flashmla_fp8(
    self: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    sm_scale: float,
    layer: Any,
    metadata: Any,
    page_table_1: Tensor,
    forward_batch: object,
    dcp_partial: bool = False,
) -> Tensor:
    decline_if(not self.dsa_kv_cache_store_fp8, "a bfloat16 cache that it would quantize")
    # q may have more heads than the layer, and more rows than the batch.
    q = q_all[: len(metadata.dsa_cache_seqlens_int32), : layer.tp_q_head_num]
    out = q.new_empty((len(q_all), q.shape[1], v_head_dim))
    _attend(
        self,
        q,
        kv_cache.view(-1, self.physical_page_size, self.kv_cache_dim),
        page_table_1[: len(q)],
        scale=sm_scale,
        value_dim=v_head_dim,
        out=out[: len(q)],
    )
    out[len(q) :] = 0
    return out.unsqueeze(1)


def flash_attention(
    self: Any,
    q_rope: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    q_nope: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    sm_scale: float,
    logit_cap: float,
    page_size: int,
) -> Tensor:
    decline_if(logit_cap, "capped logits")
    # Rows past the lengths pad the batch, and their lists hold only -1.
    lengths = cache_seqlens[: len(q_nope)] if len(cache_seqlens) >= len(q_nope) else None
    return _attend(
        self,
        torch.cat((q_nope, q_rope), dim=-1),
        kv_cache.squeeze(1),
        page_table,
        scale=sm_scale,
        value_dim=v_head_dim,
        lengths=lengths,
    )


def _require_v4_kernels(use_legacy: bool) -> None:
    decline_if(not use_legacy, "the caches of Blackwell's kernels")
    require_whole_context()


def sparse_fwd(*args: Any, use_legacy: bool = True, **kwargs: Any) -> object:
    _require_v4_kernels(use_legacy)
    return v4_prefill(*args, **kwargs, batch_invariant=is_batch_invariant())


def with_kvcache(*args: Any, use_legacy: bool = True, **kwargs: Any) -> object:
    _require_v4_kernels(use_legacy)
    return v4_decode(*args, **kwargs, batch_invariant=is_batch_invariant())
