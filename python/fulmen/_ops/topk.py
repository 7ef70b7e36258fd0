"""Selection and sorting within rows; include/fulmen/topk.h is the contract."""

from typing import Any, Literal, overload

from fulmen._core.arguments import integer, positive, shape_of, split_out
from fulmen._core.dtypes import F32, I32
from fulmen._core.frameworks import Array, Shape, dtype_of
from fulmen._core.rows import Rows


@overload
def topk(
    x: Array, k: int, *, return_values: Literal[True] = True, **keywords: Any
) -> tuple[Array, Array]: ...


@overload
def topk(x: Array, k: int, *, return_values: Literal[False], **keywords: Any) -> Array: ...


def topk(  # type: ignore[misc]  # the overloads abbreviate the keywords
    x: Array,
    k: int,
    *,
    lengths: Array | None = None,
    starts: Array | None = None,
    ends: Array | None = None,
    largest: bool = True,
    sorted: bool = True,
    relative: bool = False,
    block_table: Array | None = None,
    page_size: int = 0,
    sequences: Array | None = None,
    return_values: bool = True,
    out: object = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """Selects the `k` largest of each row, exactly.

    Returns (values, indices): x's dtype and int32, both [..., k]. A tie goes to the lower index,
    and NaN comes last. A row with fewer than `k` elements is padded with -inf and -1.

    Args:
        x: float [..., N].
        starts, ends, lengths: int [...]. What counts of a row begins at its start, and stops at
            its end or after its length, whichever comes first.
        largest: if False, select the smallest, and pad with +inf.
        sorted: order a row by rank; if False, by ascending index.
        relative: count indices from the row's start.
        block_table: int [B, max_pages]. The element s after the start is then given as its slot,
            block_table[b, s // page_size] * page_size + s % page_size.
        sequences: int [...], each row's b. If None, the rows go to each b in equal runs.
        return_values: if False, return the indices alone.
    """
    rows, row_shape = Rows("x", x), (integer("k", k, 0),)
    if block_table is not None and sequences is None:
        _check_runs(shape_of(x), rows.count, shape_of(block_table))
    inputs: tuple[object, ...] = (
        rows.one_each("starts", starts),
        rows.one_each("ends", ends),
        rows.one_each("lengths", lengths),
        block_table,
        rows.one_each("sequences", sequences),
        integer("page_size", page_size, 0),
        bool(sorted),
        not largest,
        bool(relative),
    )
    if not return_values:
        return rows.call(
            "topk", backend, threads, (*inputs, None), ("indices", out, I32, row_shape)
        )
    given_values, given_indices = split_out(out, "values", "indices")
    values = ("values", given_values, dtype_of("x", x), row_shape)
    indices = ("indices", given_indices, I32, row_shape)
    return rows.call("topk", backend, threads, inputs, values, indices)


def _check_runs(x: Shape, rows: int, table: Shape) -> None:
    """C sees only the merged rows, and would deal [B, next_n] out to any number that divides."""
    if len(x) > 2 and len(table) == 2 and table[0] not in (x[0], rows):
        raise ValueError(f"block_table: expected B = {x[0]} from x, got {table[0]} rows")


def topk_blocks(
    x: Array,
    k: int,
    *,
    block_size: int = 8,
    starts: Array | None = None,
    ends: Array | None = None,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Chooses `k` blocks of each row by their largest scores: the `candidates` of `indexer_topk`.

    Returns int32 [..., k] block numbers, which count from the row's start: ascending, then -1. The
    last block is always chosen, and no other that has nothing above -inf.

    Args:
        x: float32 [..., N].
        starts, ends: int [...], the range of each row that counts.
    """
    rows = Rows("x", x)
    inputs = (
        rows.one_each("starts", starts),
        rows.one_each("ends", ends),
        integer("block_size", block_size, 1),
    )
    indices = ("indices", out, I32, (integer("k", k, 0),))
    result: Array = rows.call("topk_blocks", backend, threads, inputs, indices)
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
