"""FlashMLA's functions for MLA, with its arguments and results, on CUDA and CPU tensors.

from fulmen.compat import flash_mla
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen.compat._checks import check_tensor, renaming

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)


@dataclass(eq=False)
class FlashMLASchedMeta:
    """No call reads it: the kernels schedule themselves, so one serves any shapes and lengths."""

    have_initialized: bool = False
    config: object = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Returns (tile_scheduler_metadata, num_splits). Older releases' arguments are not read."""
    return FlashMLASchedMeta(), None


def _mark_empty(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)


def _one_head(name: str, tensor: Tensor, dtype: torch.dtype, layout: str) -> Tensor:
    """Without the dimension before the last, which counts key heads."""
    check_tensor(name, tensor, dtype, layout)
    if tensor.shape[-2] != 1:
        raise ValueError(f"{name}: expected shape [{layout}], got {list(tensor.shape)}")
    return tensor.squeeze(-2)


def _pages(name: str, cache: Tensor, is_fp8: bool) -> Tensor:
    if isinstance(cache, Tensor) and cache.dtype in _BYTES:
        if not is_fp8:
            raise ValueError(f"is_fp8_kvcache: expected True, since {name} is of {cache.dtype}")
        cache = cache.view(torch.uint8)
    dtype = torch.uint8 if is_fp8 else torch.bfloat16
    return _one_head(name, cache, dtype, "pages, page_size, 1, width")


def _lists(name: str, indices: Tensor, q: Tensor) -> Tensor:
    check_tensor(name, indices, torch.int32, "B, next_n, topk")
    if indices.shape[:2] != q.shape[:2]:
        shape = f"[{q.shape[0]}, {q.shape[1]}, topk]"
        raise ValueError(f"{name}: expected shape {shape} from q, got {list(indices.shape)}")
    return indices.flatten(0, 1)


def _query_lengths(name: str, lengths: Tensor | None, q: Tensor) -> Tensor | None:
    """A sequence's queries share one length."""
    if lengths is None:
        return None
    check_tensor(name, lengths, torch.int32, "B")
    if len(lengths) != len(q):
        raise ValueError(f"{name}: expected shape [{len(q)}] from q, got {list(lengths.shape)}")
    return lengths[:, None].expand(q.shape[:2]).flatten()


def _merged_out(out: Tensor | None, q: Tensor, width: int) -> Tensor | None:
    """A view of `out` with B and next_n as one, or None if its strides do not allow that."""
    if out is None:
        return None
    check_tensor("out", out, q.dtype, "B, next_n, H, head_dim_v")
    if (out.shape, out.device) != ((*q.shape[:3], width), q.device):
        expected = f"{[*q.shape[:3], width]} on {q.device}"
        raise ValueError(f"out: expected shape {expected}, got {list(out.shape)} on {out.device}")
    merges = 1 in out.shape[:2] or out.stride(0) == out.shape[1] * out.stride(1)
    return out.flatten(0, 1) if merges else None


def _dense(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    width: int,
    out: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    is_f16 = isinstance(q, Tensor) and q.dtype == torch.float16
    check_tensor("q", q, torch.float16 if is_f16 else torch.bfloat16, "B, next_n, H, D")
    check_tensor("k_cache", k_cache, q.dtype, "pages, page_size, key heads, D")
    if not 0 < width <= k_cache.shape[3]:
        raise ValueError(f"head_dim_v: expected 1 to D = {k_cache.shape[3]}, got {width}")
    if block_table is None:
        raise ValueError("block_table: expected a tensor, or else indices, got none")
    merges = _merged_out(out, q, width) is not None
    with renaming(
        k="k_cache",
        v="head_dim_v",
        kv_lengths="cache_seqlens",
        scale="softmax_scale",
        sink="attn_sink",
    ):
        result, lse = fulmen.paged_attention(
            q.contiguous(),
            k_cache,
            k_cache[..., :width],
            block_table,
            cache_seqlens,
            **options,
            out=(out if merges else None, None),
        )
    return result if out is None or merges else out.copy_(result), _mark_empty(lse).mT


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
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decoding by `fulmen.sparse_attention`, or without `indices` by `fulmen.paged_attention`.

    Returns (out, lse): bfloat16 [B, next_n, H, head_dim_v], and float32 [B, H, next_n] in natural
    log without the sink. An empty list gives 0 and +inf.

    Args:
        q: bfloat16 [B, next_n, H, D]. Dense attention also takes float16 throughout.
        k_cache: [pages, page_size, 1, 656 or 584] of any of uint8, int8 and float8_e4m3fn, with
            `is_fp8_kvcache`. Without it, bfloat16 [pages, page_size, 1, D].
        block_table, cache_seqlens: int32 [B, max_pages] and [B], read only without `indices`.
        tile_scheduler_metadata, num_splits: not read.
        softmax_scale: D^-1/2 if None.
        causal: only without `indices`, since with them causality lives there.
        indices: int32 [B, next_n, topk], each page * page_size + offset, or -1.
        attn_sink: float32 [H].
        extra_k_cache, extra_indices_in_kvcache: a second cache and its lists.
        topk_length, extra_topk_length: int32 [B], how much of a sequence's lists counts.
        out: where to write. It may be a slice, such as some of the heads of a larger tensor.
        enable_batch_invariant: give a query the same bits in any batch.
    """
    if indices is None:
        sparse_only = {
            "is_fp8_kvcache": is_fp8_kvcache or None,
            "extra_k_cache": extra_k_cache,
            "extra_indices_in_kvcache": extra_indices_in_kvcache,
            "topk_length": topk_length,
            "extra_topk_length": extra_topk_length,
        }
        for name, value in sparse_only.items():
            if value is not None:
                raise ValueError(f"indices: expected a tensor with {name}, got none")
        options = {
            "scale": softmax_scale,
            "sink": attn_sink,
            "batch_invariant": enable_batch_invariant,
            "causal": causal,
        }
        return _dense(q, k_cache, block_table, cache_seqlens, head_dim_v, out, options)
    if causal:
        raise ValueError("causal: expected False, since indices are given")
    check_tensor("q", q, torch.bfloat16, "B, next_n, H, D")
    kv, lists = _pages("k_cache", k_cache, is_fp8_kvcache), _lists("indices", indices, q)
    lengths = _query_lengths("topk_length", topk_length, q)
    extra_lengths = _query_lengths("extra_topk_length", extra_topk_length, q)
    merged = _merged_out(out, q, head_dim_v)
    extra_kv = extra_lists = None
    if extra_k_cache is not None:
        extra_kv = _pages("extra_k_cache", extra_k_cache, is_fp8_kvcache)
    if extra_indices_in_kvcache is not None:
        extra_lists = _lists("extra_indices_in_kvcache", extra_indices_in_kvcache, q)
    with renaming(
        kv="k_cache",
        scale="softmax_scale",
        value_dim="head_dim_v",
        sink="attn_sink",
        lengths="topk_length",
        extra_kv="extra_k_cache",
        extra_indices="extra_indices_in_kvcache",
        extra_lengths="extra_topk_length",
    ):
        result, lse = fulmen.sparse_attention(
            q.flatten(0, 1),
            kv,
            lists,
            scale=max(q.shape[-1], 1) ** -0.5 if softmax_scale is None else softmax_scale,
            value_dim=head_dim_v,
            sink=attn_sink,
            lengths=lengths,
            extra_kv=extra_kv,
            extra_indices=extra_lists,
            extra_lengths=extra_lengths,
            batch_invariant=enable_batch_invariant,
            out=(merged, None),
        )
    if out is None:
        out = result.unflatten(0, q.shape[:2])
    elif merged is None:
        out.copy_(result.view(out.shape))
    return out, _mark_empty(lse).unflatten(0, q.shape[:2]).mT


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill by `fulmen.sparse_attention`.

    Returns (out, max_logits, lse): bfloat16 [T, H, d_v], then two float32 [T, H] in natural log
    without the sink. An empty list gives 0, -inf and +inf.

    Args:
        q: bfloat16 [T, H, D].
        kv: bfloat16 [S, 1, D].
        indices: int32 [T, 1, topk]; one outside [0, S) is skipped.
        attn_sink: float32 [H].
        topk_length: int32 [T], how much of each list counts.
        out: where to write. It may be a slice, such as some of the heads of a larger tensor.
    """
    check_tensor("q", q, torch.bfloat16, "T, H, D")
    rows = _one_head("kv", kv, torch.bfloat16, "S, 1, D")
    lists = _one_head("indices", indices, torch.int32, "T, 1, topk")
    max_logits = q.new_empty(q.shape[:2], dtype=torch.float32)
    with renaming(scale="sm_scale", value_dim="d_v", sink="attn_sink", lengths="topk_length"):
        out, lse = fulmen.sparse_attention(
            q,
            rows,
            lists,
            scale=sm_scale,
            value_dim=d_v,
            sink=attn_sink,
            lengths=topk_length,
            max_logits=max_logits,
            out=(out, None),
        )
    return out, max_logits, _mark_empty(lse)
