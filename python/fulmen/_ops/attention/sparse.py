"""Attention; include/fulmen/attention.h, attention_backward.h and merge.h are the contracts."""

import math
from typing import Any

from fulmen._core.arguments import integer, real, shape_of, split_out
from fulmen._core.call import call
from fulmen._core.dtypes import BF16, F32
from fulmen._core.frameworks import Array, Shape, dtype_of, reshaped
from fulmen._core.gradients import gradient_field, is_deterministic
from fulmen._ops.kv_cache.formats import KvFormat, kv_format_number, without_head
from fulmen._ops.kv_cache.scales import one_scale


def attention_fields(q: object, value_dim: int, out: object, lse: object) -> tuple[object, object]:
    rows: Shape = shape_of(q)[:-1]
    dtype = F32 if getattr(q, "itemsize", 0) == 4 else BF16
    return (out, dtype, (*rows, integer("value_dim", value_dim, 1))), (lse, F32, rows)


def sparse_attention(
    q: Array,
    kv: Array,
    indices: Array,
    *,
    scale: float,
    value_dim: int = 512,
    sink: Array | None = None,
    lengths: Array | None = None,
    extra_kv: Array | None = None,
    extra_indices: Array | None = None,
    extra_lengths: Array | None = None,
    format: KvFormat | None = None,
    extra_format: KvFormat | None = None,
    q_scale: Array | float | None = None,
    kv_scale: Array | float | None = None,
    batch_invariant: bool = False,
    fp8_probabilities: bool = False,
    max_logits: Array | None = None,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Attends from each query to the rows of `kv` that its list names.

    Returns (out, lse): bfloat16 [T, H, value_dim], or float32 if q is, and float32 [T, H] in
    natural log without the sink. An empty list gives 0 and -inf. Any T may be B, next_n instead;
    the results follow q.

    Args:
        q: bfloat16 [T, H, D]; or FP8 (e4m3), with `kv` in FP8 [S, D] or [pages, page_size, D]; or
            float32, with a float32 matrix as `kv`, which is exact but slow.
        kv: bfloat16 [S, D], a cache of `kv_cache_shape`, or FlashMLA's [pages, page_size, 1,
            bytes]. A row is a key, and its first `value_dim` elements are the value.
        indices: int [T, n], each a row, or page * page_size + offset. One outside `kv` is
            skipped, and a duplicate counts twice.
        scale: multiplies the logits.
        sink: float [H]; multiplies the output by sigmoid(lse - sink).
        lengths: int [T], how much of each list counts.
        extra_kv, extra_indices, extra_lengths: a second cache and its lists, under the same
            softmax.
        format, extra_format: of the two caches, as in `kv_cache_shape`. Rows of 528 and 288 bytes
            need it.
        q_scale, kv_scale: each a number, or an array of one float. They multiply an FP8 (e4m3) q,
            and such a `kv` and `extra_kv`.
        batch_invariant: give a query the same bits in any batch, at a cost when queries are few.
        fp8_probabilities: with an FP8 q, let Hopper round the probabilities to FP8 too. That is
            faster, and moves a row of out by 2% to 4%.
        max_logits: float32 [T, H], which receives the largest logits.
    """
    given_out, given_lse = (None, None) if out is None else split_out(out, "out", "lse")
    out_field, lse_field = attention_fields(q, value_dim, given_out, given_lse)
    # One flat call, since tuples of fields would add a microsecond to every step of decoding.
    results = call(
        "sparse_attention",
        backend,
        threads,
        q,
        without_head(kv, "kv"),
        indices,
        lengths,
        None if extra_kv is None else without_head(extra_kv, "extra_kv"),
        extra_indices,
        extra_lengths,
        sink,
        None if q_scale is None else one_scale("q_scale", q_scale, q),
        None if kv_scale is None else one_scale("kv_scale", kv_scale, q),
        real("scale", scale),
        bool(batch_invariant),
        bool(fp8_probabilities),
        0 if format is None else kv_format_number("format", format),
        0 if extra_format is None else kv_format_number("extra_format", extra_format),
        out_field,
        lse_field,
        None if max_logits is None else (max_logits, F32, shape_of(q)[:-1]),
    )
    return results[0], results[1]


def sparse_attention_backward(
    q: Array,
    kv: Array,
    indices: Array,
    output: Array,
    lse: Array,
    grad_output: Array,
    *,
    scale: float,
    sink: Array | None = None,
    lengths: Array | None = None,
    grad_lse: Array | None = None,
    deterministic: bool = False,
    out: tuple[Array | None, Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array, Array | None]:
    """The gradients of `sparse_attention`'s inputs, for a kv of [S, D].

    Returns (grad_q, grad_kv, grad_sink), the last being None without a sink. Each has its input's
    shape. The first two are bfloat16, unless grad_kv is given as float32, which grad_sink is.

    Args:
        output, lse: what `sparse_attention` returned.
        grad_output, grad_lse: their gradients, in the same dtypes.
        deterministic: give the same bits every time, as `torch.use_deterministic_algorithms` does.
    """
    inputs = (q, kv, indices, lengths, sink, output, lse, grad_output, grad_lse)
    options = (real("scale", scale), is_deterministic(q, deterministic))
    given_q, given_kv, given_sink = split_out(out, "grad_q", "grad_kv", "grad_sink")
    outputs = (
        (given_q, BF16, shape_of(q)),
        gradient_field("grad_kv", given_kv, BF16, kv),
        None if sink is None and given_sink is None else (given_sink, F32, shape_of(q)[-2:-1]),
    )
    results = call("sparse_attention_backward", backend, threads, *inputs, *options, *outputs)
    return results[0], results[1], None if sink is None else results[2]


def _with_one_t(name: str, parts: Any) -> Any:
    shape = shape_of(parts)
    return reshaped(name, parts, (*shape[:1], math.prod(shape[1:3]), *shape[3:]))


def merge_attention(
    parts: Array,
    parts_lse: Array,
    *,
    sink: Array | None = None,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Turns the results of attention over P separate sets of keys into those over all of them.

    Returns (out, lse): [T, H, V] of the parts' dtype, unless it is given in another, and float32
    [T, H] without the sink. A part whose lse is infinite is empty, and is not read.

    Args:
        parts: float [P, T, H, V], computed without a sink. T may be B, n instead.
        parts_lse: float32 [P, T, H], in natural log.
        sink: float [H]; multiplies the output by sigmoid(lse - sink).
    """
    given_out, given_lse = split_out(out, "out", "lse")
    dtype = dtype_of("parts", parts) if given_out is None else dtype_of("out", given_out)
    shape: Shape = shape_of(parts)[1:]
    if len(shape) == 4:
        parts, parts_lse = _with_one_t("parts", parts), _with_one_t("parts_lse", parts_lse)
    fields = (parts, parts_lse, sink, (given_out, dtype, shape), (given_lse, F32, shape[:-1]))
    result: tuple[Array, Array] = call("merge_attention", backend, threads, *fields)
    return result
