"""A layer's attention from its tokens' positions; include/fulmen/step.h is the contract."""

from typing import Any, Literal, overload

from fulmen._core.arguments import integer, real, shape_of, split_out
from fulmen._core.call import call
from fulmen._core.dtypes import I32
from fulmen._core.frameworks import Array, Shape
from fulmen._ops.attention.sparse import attention_fields
from fulmen._ops.indexer.flat import candidate_fields
from fulmen._ops.kv_cache.formats import KvFormat, kv_format_number, without_head
from fulmen._ops.kv_cache.scales import one_scale


def recent_slots(
    positions: Array,
    block_table: Array,
    page_size: int,
    *,
    count: int = 0,
    ratio: int = 1,
    sequences: Array | None = None,
    out: tuple[Array | None, Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array, Array]:
    """Finds each token's entries in a paged cache that has one for every `ratio` tokens.

    The token at position p sees (p + 1) // ratio entries, and brings the last of them if `ratio`
    divides p + 1. Any T may be B, next_n instead. Returns three int32 arrays:

        indices  [T, count]  the slots of the last entries that it sees, oldest first, then -1
        lengths  [T]         how many it sees, which may be more than `count`
        slots    [T]         the slot of the entry that it brings, or -1

    Args:
        positions: int [T]; negative for padding, which sees nothing.
        block_table: int [B, max_pages], the pages of each sequence.
        sequences: int [T], each token's row of `block_table`. If None, each sequence has T / B
            consecutive tokens.
    """
    indices, lengths, slots = split_out(out, "indices", "lengths", "slots")
    rows: Shape = shape_of(positions)
    sizes: tuple[object, ...] = (integer("page_size", page_size, 1), integer("ratio", ratio, 1))
    lists = (indices, I32, (*rows, integer("count", count, 0)))
    fields = (
        positions,
        block_table,
        sequences,
        *sizes,
        lists,
        (lengths, I32, rows),
        (slots, I32, rows),
    )
    result: tuple[Array, Array, Array] = call("recent_slots", backend, threads, *fields)
    return result


def expand_pools(
    pools: Array,
    positions: Array,
    ratio: int,
    *,
    tail: bool = True,
    block_table: Array | None = None,
    page_size: int = 0,
    sequences: Array | None = None,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Lists the tokens of the pools that an indexer chose, as GLM's k-pool needs.

    Returns int32 [T, n * ratio + ratio - 1]: the positions in each pool, or -1 for one that the
    query does not see, and then those of its unfinished pool. Any T may be B, next_n instead.

    Args:
        pools: int [T, n]. Pool e has the tokens from e * ratio on.
        positions: int [T], of the queries; negative for padding.
        tail: if False, leave out the last ratio - 1 columns.
        block_table, page_size, sequences: as in `recent_slots`, of a cache with a row for every
            token. Its slots are then given in place of the positions.
    """
    ratio = integer("ratio", ratio, 1)
    shape: Shape = shape_of(pools)
    width = (0, *shape)[-1] * ratio + (ratio - 1 if tail else 0)
    inputs = (pools, positions, block_table, sequences, integer("page_size", page_size, 0), ratio)
    result: Array = call(
        "expand_pools", backend, threads, *inputs, (out, I32, (*shape[:-1], width))
    )
    return result


@overload
def sparse_step(
    q: Array, positions: Array, *, return_indices: Literal[False] = False, **keywords: Any
) -> tuple[Array, Array]: ...


@overload
def sparse_step(
    q: Array, positions: Array, *, return_indices: Literal[True], **keywords: Any
) -> tuple[Array, Array, Array]: ...


def sparse_step(  # type: ignore[misc]  # the overloads abbreviate the keywords
    q: Array,
    positions: Array,
    *,
    scale: float,
    kv: Array | None = None,
    block_table: Array | None = None,
    ratio: int = 1,
    index_q: Array | None = None,
    index_q_scale: Array | None = None,
    index_weights: Array | None = None,
    index_cache: Array | None = None,
    topk: int = 0,
    candidates: Array | None = None,
    candidate_size: int = 8,
    window_kv: Array | None = None,
    window_block_table: Array | None = None,
    window: int = 0,
    format: KvFormat | None = None,
    window_format: KvFormat | None = None,
    kv_scale: Array | float | None = None,
    sequences: Array | None = None,
    sink: Array | None = None,
    value_dim: int = 512,
    batch_invariant: bool = False,
    return_indices: bool = False,
    out: tuple[Array | None, ...] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """Runs `recent_slots`, `paged_indexer_topk` and `sparse_attention`, and returns (out, lse).

    Under one softmax, each query attends to the entries of `kv` that it sees, or the indexer's
    `topk` best of them, and to its last `window` tokens. Either cache may be absent, together with
    all that describes it. The caches must already hold what these tokens bring.

    Args:
        q: bfloat16 [T, H, D]. Any T may be B, next_n instead; the results follow q.
        positions: int [T]; negative for padding, which gives 0 and -inf.
        kv: a cache of `kv_cache_shape`, with an entry for every `ratio` tokens.
        block_table: int [B, max_pages], of `kv` and `index_cache`.
        index_q, index_q_scale, index_weights, index_cache: as in `paged_indexer_topk`. The cache
            has the number of pages and the page size of `kv`.
        candidates, candidate_size: as in `indexer_topk`.
        window_kv: a cache of `kv_cache_shape`, with a row for every token.
        window_block_table: int [B, any max_pages], of `window_kv`.
        sequences: int [T], each query's row of the tables. If None, each sequence has T / B
            consecutive queries.
        format, window_format: of `kv` and `window_kv`. Rows of 528 and 288 bytes need it.
        scale, kv_scale, sink, value_dim, batch_invariant: as in `sparse_attention`.
        return_indices: return (out, lse, indices), with the int32 [T, topk] slots that were chosen.
    """
    given = split_out(out, "out", "lse", *(["indices"] if return_indices else []))
    topk = integer("topk", topk, 0)
    entries: tuple[object, ...] = (without_head(kv, "kv"), block_table, integer("ratio", ratio, 1))
    indexer: tuple[object, ...] = (
        index_q,
        index_q_scale,
        index_weights,
        without_head(index_cache, "index_cache"),
        topk,
        *candidate_fields(candidates, candidate_size),
    )
    recent: tuple[object, ...] = (
        without_head(window_kv, "window_kv"),
        window_block_table,
        integer("window", window, 0),
    )
    options: tuple[object, ...] = (sink, real("scale", scale), bool(batch_invariant))
    formats: tuple[object, ...] = (
        kv_format_number("format", format),
        kv_format_number("window_format", window_format),
        one_scale("kv_scale", kv_scale, q),
    )
    indices = (given[2], I32, (*shape_of(q)[:-2], topk)) if return_indices else None
    inputs = (q, positions, sequences, *entries, *indexer, *recent, *options, *formats)
    return call(
        "sparse_step",
        backend,
        threads,
        *inputs,
        *attention_fields(q, value_dim, *given[:2]),
        indices,
    )
