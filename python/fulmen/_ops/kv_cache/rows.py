"""Writing and reading attention's caches; include/fulmen/kv_cache.h is the contract."""

from fulmen._core.arguments import shape_of
from fulmen._core.call import call
from fulmen._core.dtypes import BF16, U8
from fulmen._core.frameworks import Array, Shape, dtype_of
from fulmen._ops.kv_cache.formats import (
    U8_KV_ROWS,
    KvFormat,
    kv_format_number,
    without_head,
    written_field,
)
from fulmen._ops.kv_cache.scales import one_scale


def kv_append(
    x: Array,
    cache: Array,
    slots: Array,
    *,
    tail: Array | None = None,
    format: KvFormat | None = None,
    scale: Array | float | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Writes each row to its slot, in the cache's format, and returns the cache.

    Any T may be B, next_n instead. An element that is not finite is stored as NaN.

    Args:
        x: float [T, D], or [T, D - R] with a tail.
        cache: as the `kv` of `sparse_attention`.
        slots: int [T], each row's page * page_size + offset. One outside the cache, such as -1,
            is skipped. Two rows must not name one slot.
        tail: [T, R] of x's dtype, the end of each row: its RoPE part, say.
        format: as in `kv_cache_shape`. Rows of 528 and 288 bytes need it.
        scale: a number, or an array of one float, which a cache of dtype e4m3 needs. It divides x.
    """
    options = (kv_format_number("format", format), one_scale("scale", scale, x, "x"))
    call("kv_append", backend, threads, x, tail, slots, *options, written_field("cache", cache))
    return cache


def kv_gather(
    cache: Array,
    slots: Array,
    *,
    format: KvFormat | None = None,
    scale: Array | float | None = None,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Returns bfloat16 [N, D]: the rows in these slots, as attention sees them.

    Args:
        cache: as the `kv` of `sparse_attention`.
        slots: int [N], or [T, n] for a result of [T, n, D]. One outside the cache gives zeros.
        format, scale: as in `kv_append`; here the scale multiplies.
    """
    row: Shape = shape_of(cache)[-1:]
    if dtype_of("cache", cache) == U8:
        for dim, width in U8_KV_ROWS.values():  # a traced size is no key of a dictionary
            if row == (width,):
                row = (dim,)
                break
    rows = (out, BF16, shape_of(slots) + row)
    options = (kv_format_number("format", format), one_scale("scale", scale, cache, "cache"))
    result: Array = call("kv_gather", backend, threads, without_head(cache), slots, *options, rows)
    return result
