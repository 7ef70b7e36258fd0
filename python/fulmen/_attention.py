"""Attention; include/fulmen/attention.h is the contract."""

from fulmen._arguments import integer, real, shape_of, split_out
from fulmen._call import call
from fulmen._dtypes import BF16, F32
from fulmen._frameworks import Array, Shape


def sparse_attention(
    q: Array,
    kv: Array,
    indices: Array,
    *,
    scale: float,
    value_dim: int = 512,
    sink: Array | None = None,
    lengths: Array | None = None,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Attends from each query to the rows of `kv` that its list names.

    Returns (out, lse): bfloat16 [T, H, value_dim], and float32 [T, H] in natural log without the
    sink. An empty list gives 0 and -inf.

    Args:
        q: bfloat16 [T, H, D].
        kv: bfloat16 [S, D]; a row is a key, and its first `value_dim` elements are the value.
        indices: int32 [T, n]; one outside [0, S) is skipped, and a duplicate counts twice.
        scale: multiplies the logits.
        sink: float32 [H]; multiplies the output by sigmoid(lse - sink).
        lengths: int32 [T], how much of each list counts.
    """
    given_out, given_lse = split_out(out, "out", "lse")
    rows: Shape = shape_of(q)[:2]
    inputs = (q, kv, indices, lengths, sink, real("scale", scale))
    outputs = (given_out, BF16, (*rows, integer("value_dim", value_dim, 1))), (given_lse, F32, rows)
    result: tuple[Array, Array] = call("sparse_attention", backend, threads, *inputs, *outputs)
    return result
