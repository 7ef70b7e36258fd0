"""The indexer's scores, which DeepGEMM calls MQA logits."""

from typing import NamedTuple

import torch
from torch import Tensor

import fulmen
from fulmen._core.arguments import choice, integer
from fulmen._ops.kv_cache.formats import FP4_BLOCK
from fulmen.compat._checks import check_tensor, renaming
from fulmen.compat.deep_gemm._layout import align

# DeepGEMM starts each row on such a boundary, in bytes, and the kernels that engines run next may
# count on that.
ROW_ALIGNMENT = 1024
SCRATCH_ELEMENTS = 1 << 26
FP4_DIM = 4 * FP4_BLOCK  # whose scales fill an int32

_FP4_DTYPES = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)
_DTYPES = {dtype: dtype for dtype in (torch.float32, torch.bfloat16)}


class Vectors(NamedTuple):
    """Queries or keys as Fulmen takes them."""

    values: Tensor
    scales: Tensor | None


def _pair(name: str, pair: object) -> tuple[Tensor, Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name}: expected a tuple (values, scales), got {type(pair).__name__}")
    return pair[0], pair[1]


def _fp4(name: str, values: Tensor, scales: Tensor, leading: str) -> Vectors:
    """DeepGEMM packs a vector's four ue8m0 scales into an int32."""
    if isinstance(values, Tensor) and values.dtype in _FP4_DTYPES:
        values = values.view(torch.uint8)
    elif isinstance(values, Tensor):
        raise TypeError(f"{name}[0]: expected FP4 as int8, since q[1] is given, got {values.dtype}")
    check_tensor(f"{name}[0]", values, torch.uint8, f"{leading}, D / 2")
    check_tensor(f"{name}[1]", scales, torch.int32, leading)
    if values.shape != (*scales.shape, FP4_DIM // 2):
        shapes = f"{[*scales.shape, FP4_DIM // 2]} from {name}[1], got {list(values.shape)}"
        raise ValueError(f"{name}[0]: expected shape {shapes}")
    return Vectors(values, scales[..., None].view(torch.uint8))


def _fp8(name: str, q: Tensor, leading: str) -> Vectors:
    check_tensor(name, q, torch.float8_e4m3fn, f"{leading}, D")
    return Vectors(q, None)


def queries_of(q: object, leading: str) -> Vectors:
    """Of a pair, which is FP4 if it has scales."""
    values, scales = _pair("q", q)
    return _fp8("q[0]", values, leading) if scales is None else _fp4("q", values, scales, leading)


def _keys_of(kv: object, q: Vectors) -> Vectors:
    values, scales = _pair("kv", kv)
    if q.scales is not None:
        return _fp4("kv", values, scales, "S")
    check_tensor("kv[0]", values, torch.float8_e4m3fn, "S, D")
    check_tensor("kv[1]", scales, torch.float32, "S")
    return Vectors(values, scales)


def _empty_logits(
    like: Tensor, rows: int, width: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    return like.new_empty((rows, align(width, ROW_ALIGNMENT // dtype.itemsize)), dtype=dtype)[
        :, :width
    ]


def _rounded(logits: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == logits.dtype:
        return logits
    return _empty_logits(logits, len(logits), logits.shape[1], dtype).copy_(logits)


def _check_per_query(name: str, tensor: Tensor, dtype: torch.dtype, layout: str, q: Tensor) -> None:
    check_tensor(name, tensor, dtype, layout)
    if len(tensor) != len(q):
        raise ValueError(f"{name}: expected {len(q)} rows like q, got {len(tensor)}")


def _weights_dtype(weights: object) -> torch.dtype:
    return _DTYPES.get(getattr(weights, "dtype", torch.float32), torch.float32)


def _scores_from_starts(
    q: Vectors, k: Vectors, weights: Tensor, starts: Tensor, ends: Tensor, logits: Tensor
) -> Tensor:
    """Scores some rows at a time at their keys' positions, then shifts each to its start."""
    (queries, width), keys = logits.shape, len(k.values)
    step = max(SCRATCH_ELEMENTS // max(keys + width, 1), 1)
    scratch = _empty_logits(logits, min(step, queries), keys + width)
    windows = scratch.unfold(1, width, 1)
    for first in range(0, queries, step):
        rows = slice(first, first + step)
        count = min(step, queries - first)
        fulmen.indexer_scores(
            q.values[rows],
            k.values,
            weights[rows],
            q_scale=None if q.scales is None else q.scales[rows],
            k_scale=k.scales,
            starts=starts[rows],
            ends=ends[rows],
            keep_outside=True,
            out=scratch[:count, :keys],
        )
        places = torch.arange(count, device=logits.device), starts[rows].clamp(0, keys)
        logits[rows] = windows[places]
    return logits


def flat_logits(
    q: Vectors,
    kv: object,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    clean_logits: bool,
    width: int | None,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """With a width, each row begins at its range's start."""
    k, dtype = _keys_of(kv, q), choice("logits_dtype", logits_dtype, _DTYPES)
    _check_per_query("weights", weights, _weights_dtype(weights), "T, H", q.values)
    _check_per_query("cu_seq_len_k_start", starts, torch.int32, "T", q.values)
    _check_per_query("cu_seq_len_k_end", ends, torch.int32, "T", q.values)
    if width is not None and clean_logits:
        raise ValueError("clean_logits: expected False, since max_seqlen_k is given")
    with renaming(k="kv[0]", k_scale="kv[1]", starts="cu_seq_len_k_start", ends="cu_seq_len_k_end"):
        if width is not None:
            logits = _empty_logits(q.values, len(weights), width, dtype)
            return _scores_from_starts(q, k, weights, starts, ends, logits)
        logits = fulmen.indexer_scores(
            q.values,
            k.values,
            weights,
            q_scale=q.scales,
            k_scale=k.scales,
            starts=starts,
            ends=ends,
            keep_outside=not clean_logits,
            out=_empty_logits(q.values, len(weights), len(k.values)),
        )
    return _rounded(logits, dtype)


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Returns the float32 [T, S] of `fulmen.indexer_scores`, in padded rows.

    Args:
        q: float8_e4m3fn [T, H, D].
        kv: the keys, float8_e4m3fn [S, D], and their scales, float32 [S].
        weights: float32 [T, H].
        cu_seq_len_k_start: int32 [T], the first key of each query's range.
        cu_seq_len_k_end: int32 [T], one past its last key.
        clean_logits: set the scores outside a range to -inf, rather than leave them arbitrary.
        max_seqlen_k: if not 0, the result is [T, max_seqlen_k], and each row begins at its range's
            start. It needs `clean_logits=False`.
    """
    ranges, width = (cu_seq_len_k_start, cu_seq_len_k_end), integer("max_seqlen_k", max_seqlen_k, 0)
    return flat_logits(_fp8("q", q, "T, H"), kv, weights, *ranges, clean_logits, width or None)


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """Returns [T, max_seqlen_k] as `fp8_mqa_logits` does: each row begins at its range's start, and
    is arbitrary past its end.

    Args:
        q: (float8_e4m3fn [T, H, D], None), or FP4 as (int8 [T, H, 64], int32 [T, H]), with a
            vector's four ue8m0 scales in each int32.
        kv: as in `fp8_mqa_logits`, or with an FP4 q, (int8 [S, 64], int32 [S]).
        weights: float32 or bfloat16 [T, H].
        logits_dtype: float32, or bfloat16, to which the finished scores are rounded.
        schedule_meta: not read.
    """
    ranges, width = (cu_seq_len_k_start, cu_seq_len_k_end), integer("max_seqlen_k", max_seqlen_k, 0)
    return flat_logits(queries_of(q, "T, H"), kv, weights, *ranges, False, width, logits_dtype)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Returns zeros in the schedule's shape, int32 [num_sms + 1, 2]: the kernels need none."""
    check_tensor("context_lens", context_lens, torch.int32, "B, next_n", "B")
    integer("block_kv", block_kv, 1)
    return context_lens.new_zeros((integer("num_sms", num_sms, 0) + 1, 2))


def _query_lengths(context_lens: Tensor, batch: int, next_n: int) -> Tensor:
    check_tensor("context_lens", context_lens, torch.int32, "B, next_n", "B")
    if context_lens.shape not in ((batch, next_n), (batch,)):
        raise ValueError(
            f"context_lens: expected shape [{batch}, {next_n}] or [{batch}] from q, "
            f"got {list(context_lens.shape)}"
        )
    if context_lens.ndim == 2 or next_n == 1:
        return context_lens
    behind = torch.arange(next_n - 1, -1, -1, dtype=torch.int32, device=context_lens.device)
    return context_lens.clamp(min=0)[:, None] - behind


def paged_logits(
    q: Vectors,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    indices: Tensor | None,
    max_context_len: int,
    clean_logits: bool,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    batch, next_n, _, key_bytes = q.values.shape
    dtype = choice("logits_dtype", logits_dtype, _DTYPES)
    check_tensor("kv_cache", kv_cache, torch.uint8, f"pages, page_size, 1, {key_bytes + 4}")
    if kv_cache.shape[2:] != (1, key_bytes + 4):
        shapes = f"[pages, page_size, 1, {key_bytes + 4}], got {list(kv_cache.shape)}"
        raise ValueError(f"kv_cache: expected shape {shapes}")
    _check_per_query("block_table", block_table, torch.int32, "B, max_pages", q.values)
    if indices is not None:
        _check_per_query("indices", indices, torch.int32, "B", q.values)
    lengths = _query_lengths(context_lens, batch, next_n)
    width = integer("max_context_len", max_context_len, 0)
    with renaming(cache="kv_cache", lengths="context_lens"):
        logits = fulmen.paged_indexer_scores(
            q.values.flatten(0, 1),
            kv_cache,
            weights,
            block_table,
            lengths.flatten(),
            q_scale=None if q.scales is None else q.scales.flatten(0, 1),
            max_length=width,
            keep_outside=not clean_logits,
            out=_empty_logits(q.values, batch * next_n, width),
        )
    return _rounded(logits, dtype)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Returns float32 [B * next_n, max_context_len] from `fulmen.paged_indexer_scores`, padded too.

    Args:
        q: float8_e4m3fn [B, next_n, H, D].
        kv_cache: uint8 [pages, page_size, 1, D + 4].
        weights: float32 [B * next_n, H].
        context_lens: int32 [B, next_n], how many keys each query sees. Or [B], as older releases
            took: the last query's count, with one fewer for each query before it.
        block_table: int32 [B, max_pages].
        schedule_meta: not read.
        clean_logits: set the scores past a length to -inf, rather than leave them arbitrary.
        indices: int32 [B], which tells DeepGEMM's scheduler the rows that share a sequence. Not
            read: each row uses its own row of `block_table`.
    """
    arrays = (_fp8("q", q, "B, next_n, H"), kv_cache, weights, context_lens, block_table, indices)
    return paged_logits(*arrays, max_context_len, clean_logits)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits`, whose scores past a length are arbitrary, with the formats of
    `fp8_fp4_mqa_logits`. An FP4 cache is uint8 [pages, page_size, 1, 68]."""
    arrays = (queries_of(q, "B, next_n, H"), kv_cache, weights, context_lens, block_table, indices)
    return paged_logits(*arrays, max_context_len, False, logits_dtype)
