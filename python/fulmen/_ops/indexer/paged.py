"""The indexer over a paged cache; include/fulmen/paged_indexer.h is the contract."""

import math
from typing import Any, Literal, overload

from fulmen._core.arguments import integer, shape_of
from fulmen._core.call import call
from fulmen._core.dtypes import F32
from fulmen._core.frameworks import Array
from fulmen._ops.indexer.flat import candidate_fields, choice_fields, selection_fields
from fulmen._ops.kv_cache.formats import without_head


def paged_indexer_scores(
    q: Array,
    cache: Array,
    weights: Array,
    block_table: Array,
    lengths: Array,
    *,
    q_scale: Array | None = None,
    sequences: Array | None = None,
    max_length: int | None = None,
    keep_outside: bool = False,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Scores each query's keys as `indexer_scores` does, and returns float32 [T, max_length].

    Any T below may be B, next_n instead; the result follows q. Keys on a page that is out of range
    score -inf.

    Args:
        q: [T, H, D], in float8_e4m3fn for an FP8 cache and bfloat16 for a bf16 one. An FP4 cache
            takes either, or FP4 as uint8 [T, H, D / 2].
        cache: of `indexer_cache_shape`, or DeepGEMM's [pages, page_size, 1, bytes].
        weights: float [T, H].
        block_table: int [B, max_pages], the pages of each sequence.
        lengths: int [T], how many of its sequence's keys each query sees.
        q_scale: float [T, H], or the uint8 [T, H, D / 32] that an FP4 q requires.
        sequences: int [T], each query's row of `block_table`. If None, each sequence has T / B
            consecutive queries.
        max_length: the result's width; max_pages * page_size if None.
        keep_outside: leave the scores past a length unwritten, rather than -inf.
    """
    if max_length is None:
        max_length = math.prod(shape_of(block_table)[1:2] + shape_of(cache)[1:2])
    scores = (out, F32, (*shape_of(q)[:-2], integer("max_length", max_length, 0)))
    inputs = (q, without_head(cache), weights, q_scale, block_table, lengths, sequences)
    keep = bool(keep_outside)
    result: Array = call("paged_indexer_scores", backend, threads, *inputs, keep, scores)
    return result


@overload
def paged_indexer_topk(
    q: Array,
    cache: Array,
    weights: Array,
    block_table: Array,
    lengths: Array,
    topk: int,
    *,
    q_scale: Array | None = None,
    sequences: Array | None = None,
    candidates: Array | None = None,
    candidate_size: int = 8,
    sorted: bool = False,
    slots: bool = False,
    return_values: Literal[False] = False,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array: ...


@overload
def paged_indexer_topk(
    q: Array,
    cache: Array,
    weights: Array,
    block_table: Array,
    lengths: Array,
    topk: int,
    *,
    q_scale: Array | None = None,
    sequences: Array | None = None,
    candidates: Array | None = None,
    candidate_size: int = 8,
    sorted: bool = False,
    slots: bool = False,
    return_values: Literal[True],
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]: ...


def paged_indexer_topk(
    q: Array,
    cache: Array,
    weights: Array,
    block_table: Array,
    lengths: Array,
    topk: int,
    *,
    q_scale: Array | None = None,
    sequences: Array | None = None,
    candidates: Array | None = None,
    candidate_size: int = 8,
    sorted: bool = False,
    slots: bool = False,
    return_values: bool = False,
    out: object = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """Selects each query's `topk` best keys, exactly, from the arrays of `paged_indexer_scores`.

    Returns int32 [T, topk] positions in the sequence, ascending, then -1 where it has too few keys.
    A tie goes to the lower position.

    Args:
        candidates, candidate_size: as in `indexer_topk`.
        sorted: order a row by descending score.
        slots: give each position's page * page_size + offset in its place, for `sparse_attention`.
        return_values: return (values, indices), with the float32 scores padded by -inf.
    """
    inputs = (q, without_head(cache), weights, q_scale, block_table, lengths, sequences)
    options = (bool(sorted), bool(slots), *candidate_fields(candidates, candidate_size))
    outputs = selection_fields(shape_of(q)[:-2], topk, return_values, out)
    return call("paged_indexer_topk", backend, threads, *inputs, *options, *outputs, None)


def paged_indexer_topk_and_blocks(
    q: Array,
    cache: Array,
    weights: Array,
    block_table: Array,
    lengths: Array,
    topk: int,
    blocks: int,
    *,
    q_scale: Array | None = None,
    sequences: Array | None = None,
    candidate_size: int = 8,
    slots: bool = False,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Returns `paged_indexer_topk`'s indices, and the blocks of `indexer_topk_and_blocks`."""
    inputs = (q, without_head(cache), weights, q_scale, block_table, lengths, sequences)
    fields = choice_fields(shape_of(q)[:-2], topk, blocks, candidate_size, out)
    indices, chosen = call(
        "paged_indexer_topk", backend, threads, *inputs, False, bool(slots), *fields
    )
    return indices, chosen
