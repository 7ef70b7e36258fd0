"""Selection and sorting within rows; include/fulmen/topk.h is the contract."""

from fulmen._core.arguments import integer, positive, split_out
from fulmen._core.dtypes import F32, I32
from fulmen._core.frameworks import Array, dtype_of
from fulmen._core.rows import Rows


def topk(
    x: Array,
    k: int,
    *,
    lengths: Array | None = None,
    largest: bool = True,
    sorted: bool = True,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Selects the `k` largest of each row, exactly.

    Returns (values, indices): x's dtype and int32, both [..., k]. A tie goes to the lower index,
    and NaN comes last. A row with fewer than `k` elements is padded with -inf and -1.

    Args:
        x: float [..., N].
        lengths: int [...], how much of each row counts.
        largest: if False, select the smallest, and pad with +inf.
        sorted: order a row by rank; if False, by ascending index.
    """
    given_values, given_indices = split_out(out, "values", "indices")
    rows, row_shape = Rows("x", x), (integer("k", k, 0),)
    inputs = (rows.one_each("lengths", lengths), bool(sorted), not largest)
    values = ("values", given_values, dtype_of("x", x), row_shape)
    indices = ("indices", given_indices, I32, row_shape)
    result: tuple[Array, Array] = rows.call("topk", backend, threads, inputs, values, indices)
    return result


def topk_logprobs(
    logits: Array,
    k: int,
    *,
    temperature: float = 1.0,
    temperatures: Array | None = None,
    lengths: Array | None = None,
    sorted: bool = True,
    out: tuple[Array | None, Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array, Array]:
    """Selects as `topk` does, and gives log_softmax(logits / temperature) at those indices.

    Returns (logprobs, indices, lse): float32 [..., k], int32 [..., k], and each row's float32
    log-sum-exp [...]. A NaN logit is left out of the sum.

    Args:
        logits: float [..., N].
        temperature: from 2^-64 to 2^64.
        temperatures: float [...], one for each row. One outside that range, as a greedy
            request's 0 is, gives way to `temperature`.
    """
    given_logprobs, given_indices, given_lse = split_out(out, "logprobs", "indices", "lse")
    rows, row_shape = Rows("logits", logits), (integer("k", k, 0),)
    inputs = (
        rows.one_each("lengths", lengths),
        rows.one_each("temperatures", temperatures),
        positive("temperature", temperature),
        bool(sorted),
    )
    outputs = (
        ("logprobs", given_logprobs, F32, row_shape),
        ("indices", given_indices, I32, row_shape),
        ("lse", given_lse, F32, ()),
    )
    logprobs, indices, lse = rows.call("topk_logprobs", backend, threads, inputs, *outputs)
    return logprobs, indices, lse


def argsort(
    x: Array,
    *,
    descending: bool = False,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Returns the stable order of each row as int32 [..., N], with NaN last in either direction.

    Args:
        x: float [..., N].
    """
    rows = Rows("x", x)
    indices = ("indices", out, I32, rows.row_shape)
    result: Array = rows.call("argsort", backend, threads, (bool(descending),), indices)
    return result
