"""The indexer's scores, which DeepGEMM calls MQA logits."""

import torch
from torch import Tensor

import fulmen
from fulmen._core.arguments import integer
from fulmen.compat._checks import check_tensor, renaming

# DeepGEMM starts each row on a 1024-byte boundary, and the kernels that engines run next may count
# on that.
ROW_ALIGNMENT = 256
SCRATCH_ELEMENTS = 1 << 26


def _empty_logits(like: Tensor, rows: int, width: int) -> Tensor:
    padded = width + -width % ROW_ALIGNMENT
    return like.new_empty((rows, padded), dtype=torch.float32)[:, :width]


def _check_per_query(name: str, tensor: Tensor, dtype: torch.dtype, layout: str, q: Tensor) -> None:
    check_tensor(name, tensor, dtype, layout)
    if len(tensor) != len(q):
        raise ValueError(f"{name}: expected {len(q)} rows like q, got {len(tensor)}")


def _scores_from_starts(
    q: Tensor, k: Tensor, weights: Tensor, k_scale: Tensor, starts: Tensor, ends: Tensor, width: int
) -> Tensor:
    """Scores some rows at a time at their keys' positions, then shifts each to its start."""
    logits = _empty_logits(q, len(q), width)
    step = max(SCRATCH_ELEMENTS // (len(k) + width), 1)
    scratch = _empty_logits(q, min(step, len(q)), len(k) + width)
    windows = scratch.unfold(1, width, 1)
    for first in range(0, len(q), step):
        rows = slice(first, first + step)
        count = min(step, len(q) - first)
        fulmen.indexer_scores(
            q[rows],
            k,
            weights[rows],
            k_scale=k_scale,
            starts=starts[rows],
            ends=ends[rows],
            keep_outside=True,
            out=scratch[:count, : len(k)],
        )
        logits[rows] = windows[torch.arange(count, device=q.device), starts[rows].clamp(0, len(k))]
    return logits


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
    check_tensor("q", q, torch.float8_e4m3fn, "T, H, D")
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise TypeError(f"kv: expected a tuple (keys, scales), got {type(kv).__name__}")
    k, k_scale = kv
    starts, ends = cu_seq_len_k_start, cu_seq_len_k_end
    check_tensor("kv[0]", k, torch.float8_e4m3fn, "S, D")
    check_tensor("kv[1]", k_scale, torch.float32, "S")
    _check_per_query("weights", weights, torch.float32, "T, H", q)
    _check_per_query("cu_seq_len_k_start", starts, torch.int32, "T", q)
    _check_per_query("cu_seq_len_k_end", ends, torch.int32, "T", q)
    width = integer("max_seqlen_k", max_seqlen_k, 0)
    if width and clean_logits:
        raise ValueError("clean_logits: expected False, since max_seqlen_k is given")
    with renaming(k="kv[0]", k_scale="kv[1]", starts="cu_seq_len_k_start", ends="cu_seq_len_k_end"):
        if width:
            return _scores_from_starts(q, k, weights, k_scale, starts, ends, width)
        logits = _empty_logits(q, len(q), len(k))
        return fulmen.indexer_scores(
            q,
            k,
            weights,
            k_scale=k_scale,
            starts=starts,
            ends=ends,
            keep_outside=not clean_logits,
            out=logits,
        )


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
    check_tensor("q", q, torch.float8_e4m3fn, "B, next_n, H, D")
    batch, next_n, _, dim = q.shape
    check_tensor("kv_cache", kv_cache, torch.uint8, "pages, page_size, 1, D + 4")
    if kv_cache.shape[2:] != (1, dim + 4):
        shape = list(kv_cache.shape)
        raise ValueError(f"kv_cache: expected shape [pages, page_size, 1, {dim + 4}], got {shape}")
    _check_per_query("block_table", block_table, torch.int32, "B, max_pages", q)
    if indices is not None:
        _check_per_query("indices", indices, torch.int32, "B", q)
    lengths = _query_lengths(context_lens, batch, next_n)
    width = integer("max_context_len", max_context_len, 0)
    with renaming(cache="kv_cache", lengths="context_lens"):
        return fulmen.paged_indexer_scores(
            q.flatten(0, 1),
            kv_cache,
            weights,
            block_table,
            lengths.flatten(),
            max_length=width,
            keep_outside=not clean_logits,
            out=_empty_logits(q, batch * next_n, width),
        )
