"""Manifold-constrained hyper-connections; include/fulmen/mhc.h is the contract."""

from typing import Any

from fulmen._core.arguments import integer, positive, shape_of, split_out
from fulmen._core.call import call
from fulmen._core.dtypes import F32
from fulmen._core.frameworks import Array, Shape, dtype_of


def _collapsed_shape(streams: object) -> Shape:
    return shape_of(streams)[:-2] + shape_of(streams)[-1:]


def _epsilons(norm_epsilon: float, epsilon: float) -> tuple[float, float]:
    return positive("norm_epsilon", norm_epsilon), positive("epsilon", epsilon)


def mhc_pre(
    streams: Array,
    fn: Array,
    scale: Array,
    base: Array,
    *,
    previous_pre: Array | None = None,
    norm_epsilon: float = 1e-6,
    epsilon: float = 1e-6,
    iterations: int = 20,
    out: tuple[Array | None, Array | None, Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array, Array, Array]:
    """Collapses each token's streams to a sublayer's input, and makes the gates for `mhc_post`.

    Returns (x, pre, post, comb): [T, D] of the streams' dtype, and float32 [T, S], [T, S] and
    [T, S, S].

    Args:
        streams: float [T, S, D], with S at most 4. T may be B, n.
        fn: float32 [2 S + S * S, S * D].
        scale, base: float [3] and [2 S + S * S].
        previous_pre: float32 [T, S], the weights of x in place of `pre`. DeepSeek-V4.1 passes the
            previous sublayer's, and at first 1 for stream 0 and 0 for the others.
        norm_epsilon, epsilon, iterations: a configuration's `rms_norm_eps`, `hc_eps` and
            `hc_sinkhorn_iters`.
    """
    x, pre, post, comb = split_out(out, "x", "pre", "post", "comb")
    gates = shape_of(streams)[:-1]
    result: tuple[Array, Array, Array, Array] = call(
        "mhc_pre",
        backend,
        threads,
        *(streams, fn, scale, base, previous_pre),
        *_epsilons(norm_epsilon, epsilon),
        integer("iterations", iterations, 1),
        (x, dtype_of("streams", streams), _collapsed_shape(streams)),
        (pre, F32, gates),
        (post, F32, gates),
        (comb, F32, gates + gates[-1:]),
    )
    return result


def mhc_post(
    streams: Array,
    x: Array,
    post: Array,
    comb: Array,
    *,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Returns the next streams, of which the jth is post[j] * x + sum_i comb[i, j] * streams[i].
    `out` may be `streams` itself.

    Args:
        x: the sublayer's output, [T, D] of the streams' dtype.
        post, comb: from `mhc_pre` of these streams.
    """
    output = out, dtype_of("streams", streams), shape_of(streams)
    result: Array = call("mhc_mix", backend, threads, streams, comb, x, post, output)
    return result


def mhc_head(
    streams: Array,
    fn: Array,
    scale: Array,
    base: Array,
    *,
    norm_epsilon: float = 1e-6,
    epsilon: float = 1e-6,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Collapses the streams after DeepSeek-V4's last layer. It is the x of `mhc_pre`, from fn
    [S, S * D], scale [1] and base [S]."""
    written: Any = call(
        "mhc_pre",
        backend,
        threads,
        *(streams, fn, scale, base, None, *_epsilons(norm_epsilon, epsilon), None),
        (out, dtype_of("streams", streams), _collapsed_shape(streams)),
        *((None, F32, shape_of(streams)[:-1]), None, None),
    )
    result: Array = written[0]
    return result


def mhc_collapse(
    streams: Array,
    pre: Array,
    *,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Returns sum_i pre[i] * streams[i] as [T, D], as after DeepSeek-V4.1's last layer.

    Args:
        pre: float32 [T, S], from the last `mhc_pre`.
    """
    dtype = dtype_of("streams", streams)
    shape: Shape = shape_of(streams)
    if dtype_of("pre", pre) != F32 or shape_of(pre) != shape[:-1]:
        raise ValueError(f"pre: expected float32 {shape[:-1]}, got {pre.dtype} {shape_of(pre)}")
    if out is not None and shape_of(out) != _collapsed_shape(streams):
        raise ValueError(f"out: expected shape {_collapsed_shape(streams)}, got {shape_of(out)}")
    output = None if out is None else out[..., None, :], dtype, (*shape[:-2], 1, *shape[-1:])
    written = call("mhc_mix", backend, threads, streams, pre[..., None], None, None, output)
    result: Array = written[..., 0, :] if out is None else out
    return result


def mhc_project(
    x: Array,
    fn: Array,
    *,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Returns (x @ fn.T, each row's sum of squares) as float32 [T, N] and [T]: the first step of
    `mhc_pre`, for a caller that has its own gates.

    Args:
        x: float [T, K]. T may be B, n.
        fn: float32 [N, K], with N at most 32.
    """
    products, squares = split_out(out, "products", "squares")
    tokens = shape_of(x)[:-1]
    outputs = (products, F32, tokens + shape_of(fn)[:1]), (squares, F32, tokens)
    result: tuple[Array, Array] = call("mhc_project", backend, threads, x, fn, *outputs)
    return result
