"""Dense attention; include/fulmen/paged_attention.h and paged_append.h are the contracts."""

from fulmen._core.arguments import integer, positive, shape_of, split_out
from fulmen._core.call import call
from fulmen._core.dtypes import BF16, E4M3, F32
from fulmen._core.frameworks import Array, dtype_of
from fulmen._ops.attention import contiguous
from fulmen._ops.kv_cache.scales import one_scale


def _options(
    scale: float | None,
    soft_cap: float | None,
    window: int | None,
    window_after: int | None,
    causal: bool,
    batch_invariant: bool,
    fp8_probabilities: bool,
) -> tuple[object, ...]:
    return (
        None if scale is None else positive("scale", scale),
        None if soft_cap is None else positive("soft_cap", soft_cap),
        None if window is None else integer("window", window, 1),
        None if window_after is None else integer("window_after", window_after, 1),
        bool(causal),
        bool(batch_invariant),
        bool(fp8_probabilities),
    )


def _outputs(q: object, v: object, out: object) -> tuple[object, object]:
    given_out, given_lse = split_out(out, "out", "lse")
    dtype, rows = dtype_of("q", q), shape_of(q)[:-1]
    width = shape_of(v)[-1:]
    return (given_out, BF16 if dtype == E4M3 else dtype, rows + width), (given_lse, F32, rows)


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array | None = None,
    kv_lengths: Array | None = None,
    q_offsets: Array | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    q_scale: Array | float | None = None,
    kv_scales: Array | None = None,
    window: int | None = None,
    window_after: int | None = None,
    soft_cap: float | None = None,
    sink: Array | None = None,
    page_indptr: Array | None = None,
    page_indices: Array | None = None,
    last_page_lengths: Array | None = None,
    batch_invariant: bool = False,
    fp8_probabilities: bool = False,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Attends from each sequence's queries, which are its last tokens, to its keys in a cache.

    Returns (out, lse): [T, Hq, V] of q's dtype, and float32 [T, Hq] in natural log without the
    sink. For an FP8 q, out is bfloat16 unless it is given in float16. A query that sees nothing
    gets 0 and -inf. T may be B, n instead; the results follow q.

    Args:
        q: bfloat16, float16 or float8_e4m3fn [T, Hq, D].
        k_cache, v_cache: [pages, page_size, Hkv, D or V] of q's dtype or FP8. Pass an HND cache
            transposed. D and V are multiples of 8, up to 576 and 512. The values may be a view
            of the keys, as in MLA.
        block_table: int [B, max_pages]. A page number out of range masks its keys.
        kv_lengths: int [B], the queries' own keys included.
        q_offsets: int [B + 1], each sequence's first row of q, and the end of the last. If None,
            each has T / B rows.
        scale: multiplies the logits; D^-1/2 if None.
        causal: hide the keys after a query's position.
        q_scale: a number, or an array of one float, which multiplies an FP8 q.
        kv_scales: float [pages, Hkv, 2], which multiply an FP8 cache's keys and its values.
        window: how many keys back a query sees, its own included.
        window_after: how many keys past its position a query sees, unless `causal`.
        soft_cap: turns a logit into soft_cap * tanh(logit / soft_cap).
        sink: float [Hq]; multiplies the output by sigmoid(lse - sink).
        page_indptr, page_indices, last_page_lengths: FlashInfer's page lists, in place of
            `block_table` and `kv_lengths`.
        batch_invariant: give a query the same bits in any batch, at a cost when queries are few.
        fp8_probabilities: with an FP8 q, let Hopper round the probabilities to FP8 too. That is
            the fastest mode. It moves a row of out by up to 4% on normal data, but not lse.
    """
    if block_table is None and page_indptr is None:
        raise ValueError("block_table: expected one, or else page_indptr, got none")
    paging: tuple[object, ...] = (
        block_table,
        kv_lengths,
        page_indptr,
        page_indices,
        last_page_lengths,
        None,
    )
    arrays: tuple[object, ...] = (
        q,
        k_cache,
        v_cache,
        q_offsets,
        *paging,
        one_scale("q_scale", q_scale, q),
        kv_scales,
        sink,
    )
    options: tuple[object, ...] = _options(
        scale, soft_cap, window, window_after, causal, batch_invariant, fp8_probabilities
    )
    fields = (*arrays, *options, *_outputs(q, v_cache, out))
    result: tuple[Array, Array] = call("paged_attention", backend, threads, *fields)
    return result


def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    kv_lengths: Array | None = None,
    scale: float | None = None,
    q_scale: Array | float | None = None,
    kv_scales: Array | None = None,
    block_size: int | None = None,
    window: int | None = None,
    window_after: int | None = None,
    soft_cap: float | None = None,
    sink: Array | None = None,
    batch_invariant: bool = False,
    fp8_probabilities: bool = False,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """`paged_attention` over contiguous keys and values, with its results, dtypes and options.

    Args:
        q: a batch [B, n, Hq, D], or [T, Hq, D], which is one sequence unless it has offsets. A
            batch is copied if B and n do not step through memory as one.
        k, v: a batch [B, S, Hkv, D or V], or [S, Hkv, D or V] likewise.
        causal: hide the keys after a query's position. The last query stands at the last key.
        q_offsets, kv_offsets: int [B + 1], where each of the packed sequences starts, and the
            end of the last.
        kv_lengths: int [B], how many of a batch's S keys count.
        kv_scales: float, of FP8 keys and then of values: [2] for the whole tensors, [Hkv, 2] for
            each head, or a batch's [B, Hkv, 2].
        block_size: so many keys along S share a scale, whichever packed sequences they are in.
            `kv_scales` is then [B, ceil(S / block_size), Hkv, 2], without B if k has none.
    """
    contiguous.check_sequences(q, k, q_offsets, kv_offsets, kv_lengths)
    q = contiguous.with_merged_rows(q)
    k, v, kv_scales = contiguous.as_pages(k, v, kv_scales, block_size)
    paging: tuple[object, ...] = (None, kv_lengths, None, None, None, kv_offsets)
    arrays: tuple[object, ...] = (
        q,
        k,
        v,
        q_offsets,
        *paging,
        one_scale("q_scale", q_scale, q),
        kv_scales,
        sink,
    )
    options: tuple[object, ...] = _options(
        scale, soft_cap, window, window_after, causal, batch_invariant, fp8_probabilities
    )
    fields = (*arrays, *options, *_outputs(q, v, out))
    result: tuple[Array, Array] = call("paged_attention", backend, threads, *fields)
    return result


def _written(name: str, array: object) -> object:
    return array, dtype_of(name, array), shape_of(array)


def paged_append(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    kv_scales: Array | None = None,
    live_rows: Array | None = None,
    fixed_scales: bool = False,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Writes each token's keys and values to its slot, and returns (k_cache, v_cache).

    T may be B, n instead. An element that is not finite is stored as NaN.

    Args:
        k, v: float [T, Hkv, D or V].
        k_cache, v_cache: as in `paged_attention`.
        slots: int [T], each token's page * page_size + offset. One outside the cache, such as
            -1, is skipped. Two tokens must not name one slot.
        kv_scales: float32 [pages, Hkv, 2] for FP8 caches, which the call maintains. A larger token
            raises its page's scales and rescales the other live rows.
        live_rows: int [pages], how many leading rows of each page matter before this call: 0 for a
            page that starts afresh, which needs no clearing. Maintained scales need it, unless
            page_size is 1.
        fixed_scales: only read `kv_scales`, which may then be a broadcast view, and saturate.
    """
    maintained = kv_scales is not None and not fixed_scales
    scales = (None, _written("kv_scales", kv_scales)) if maintained else (kv_scales, None)
    caches = _written("k_cache", k_cache), _written("v_cache", v_cache)
    inputs = (k, v, slots, live_rows, bool(fixed_scales))
    call("paged_append", backend, threads, *inputs, *scales, *caches)
    return k_cache, v_cache
