"""Sparse attention on the engines' tensors, for the formats that Fulmen shares with them."""

from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen._ops.kv_cache.formats import FP8_KV_ROWS
from fulmen.engines._hooks import Declined, decline_if, require_device

VALUE_DIM = 512


def _readable(kv: Tensor, q: Tensor) -> Tensor:
    if kv.dtype == torch.bfloat16 and kv.shape[-1] == q.shape[-1]:
        return kv
    if kv.itemsize == 1 and (q.shape[-1], kv.shape[-1]) in FP8_KV_ROWS.values():
        return kv.view(torch.uint8)
    raise Declined(f"cache rows of {kv.shape[-1]} {kv.dtype}")


def attend(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    value_dim: int = VALUE_DIM,
    extra_kv: Tensor | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`fulmen.sparse_attention`, for the calls that its Hopper kernels take."""
    require_device(q)
    if q.dtype != torch.bfloat16 or q.shape[-1] not in (512, 576):
        raise Declined(f"queries of {q.shape[-1]} {q.dtype}")
    decline_if(value_dim != VALUE_DIM, "values that are not 512 wide")
    kv, extra_kv = _readable(kv, q), None if extra_kv is None else _readable(extra_kv, q)
    result: tuple[Any, Any] = fulmen.sparse_attention(
        q, kv, indices, extra_kv=extra_kv, out=(out, None), **options
    )
    return result


def v4_prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = VALUE_DIM,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
    batch_invariant: bool,
) -> tuple[Tensor, None, None]:
    """`flash_mla_sparse_fwd` as V4 calls it. V4 reads no statistics, so there are none."""
    decline_if(attn_sink is None or q.shape[-1] != 512, "calls other than DeepSeek-V4's")
    result, _ = attend(
        q,
        kv.squeeze(1),
        indices.squeeze(1),
        scale=sm_scale,
        value_dim=d_v,
        sink=attn_sink,
        lengths=topk_length,
        batch_invariant=batch_invariant,
        out=out,
    )
    return result, None, None


def v4_decode(
    q: Tensor,
    k_cache: Tensor,
    block_table: object,
    cache_seqlens: object,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    batch_invariant: bool,
    **others: object,
) -> tuple[Tensor, None]:
    """`flash_mla_with_kvcache` as V4 calls it, with each token a sequence of its own."""
    if indices is None or attn_sink is None or others or q.shape[1::2] != (1, 512):
        raise Declined("calls other than DeepSeek-V4's")
    extra_indices = extra_indices_in_kvcache
    result, _ = attend(
        q.squeeze(1),
        k_cache,
        indices.squeeze(1),
        scale=softmax_scale,
        value_dim=head_dim_v,
        sink=attn_sink,
        lengths=topk_length,
        extra_kv=extra_k_cache,
        extra_indices=None if extra_indices is None else extra_indices.squeeze(1),
        extra_lengths=extra_topk_length,
        batch_invariant=batch_invariant,
        out=None if out is None else out.squeeze(1),
    )
    return result.unsqueeze(1), None
