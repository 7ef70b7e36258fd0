"""The sparse functions of `sglang.kernels.ops.attention.flash_mla_interface`, which has other
defaults and another order of arguments than the package that it wraps.

    from fulmen.compat.sglang import flash_mla_interface
"""

from torch import Tensor

from fulmen.compat.sglang import flash_mla
from fulmen.compat.sglang.flash_mla import FlashMLASchedMeta

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[Tensor, Tensor] | tuple[FlashMLASchedMeta, None]:
    """Returns (tile_scheduler_metadata, num_splits): tensors if there are lengths. No call reads
    them."""
    if cache_seqlens is None:
        return flash_mla.get_mla_metadata()
    return flash_mla.get_mla_decoding_metadata(cache_seqlens, num_q_tokens_per_head_k=1, h_k=1)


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
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    kv_format: str | None = None,
    *,
    use_legacy: bool = True,
    heads_per_group: int = 0,
) -> tuple[Tensor, Tensor]:
    """As in `fulmen.compat.sglang.flash_mla`. Packed tokens, `heads_per_group`, are refused."""
    if heads_per_group:
        raise ValueError(f"heads_per_group: expected 0, got {heads_per_group}")
    return flash_mla.flash_mla_with_kvcache(
        *(q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits),
        *(softmax_scale, causal, is_fp8_kvcache, indices, attn_sink),
        *(extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length),
        kv_format=kv_format,
        descale_q=descale_q,
        descale_k=descale_k,
    )


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    use_legacy: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """As in `fulmen.compat.flash_mla`, but with `use_legacy`, max_logits and lse are in base 2."""
    base_2 = True if use_legacy else None
    return flash_mla.flash_mla_sparse_fwd(
        q, kv, indices, sm_scale, d_v, attn_sink, topk_length, return_log2_lse=base_2
    )
