"""The sparse functions of SGLang's fork of FlashMLA, the package sgl-flash-mla.

from fulmen.compat.sglang import flash_mla
"""

import math

import torch
from torch import Tensor

from fulmen._core.arguments import choice
from fulmen._ops.kv_cache.formats import FP8_KV_ROWS
from fulmen.compat import flash_mla
from fulmen.compat._checks import check_tensor
from fulmen.compat.flash_mla import FlashMLASchedMeta, get_mla_metadata

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
]

_ROW_BYTES = {name.upper(): width for name, (_, width) in FP8_KV_ROWS.items()}
_SCHEDULE_WIDTH = 8


def get_mla_decoding_metadata(
    seqlens_k: Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns int32 zeros, [1, 8] and [B + 1], which an engine may slice and copy: the kernels need
    no schedule."""
    check_tensor("seqlens_k", seqlens_k, torch.int32, "B")
    return seqlens_k.new_zeros(1, _SCHEDULE_WIDTH), seqlens_k.new_zeros(len(seqlens_k) + 1)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As in `fulmen.compat.flash_mla`, lse in natural log included.

    Args:
        is_fp8_kvcache: True if None.
        use_legacy: not read, since one set of kernels takes every format here.
        kv_format: "V32" or "V4", which the width of `k_cache` must agree with.
        descale_q, descale_k: must be None, since they belong to dense attention in FP8.
    """
    if descale_q is not None or descale_k is not None:
        name = "descale_k" if descale_q is None else "descale_q"
        raise ValueError(f"{name}: expected None, since this module has no dense attention in FP8")
    if kv_format is not None:
        width = choice("kv_format", kv_format, _ROW_BYTES)
        if isinstance(k_cache, Tensor) and k_cache.shape[-1:] != (width,):
            got = list(k_cache.shape)
            raise ValueError(f"k_cache: expected rows of {width} bytes for {kv_format}, got {got}")
    return flash_mla.flash_mla_with_kvcache(
        *(q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits),
        softmax_scale=softmax_scale,
        causal=causal,
        is_fp8_kvcache=is_fp8_kvcache is None or is_fp8_kvcache,
        indices=indices,
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
        enable_batch_invariant=enable_batch_invariant,
    )


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """As in `fulmen.compat.flash_mla`.

    Args:
        use_legacy: not read.
        return_log2_lse: max_logits and lse are in base 2 if True, in natural log if None, and both
            None if False.
    """
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(
        q, kv, indices, sm_scale, d_v, attn_sink, topk_length
    )
    if return_log2_lse is None:
        return out, max_logits, lse
    if not return_log2_lse:
        return out, None, None
    return out, max_logits.div_(math.log(2)), lse.div_(math.log(2))
