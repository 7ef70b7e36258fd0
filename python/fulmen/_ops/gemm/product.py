"""The block-scaled matrix product; include/fulmen/gemm.h is the contract."""

from dataclasses import dataclass
from typing import Any, Generic

from fulmen._core.arguments import integer, positive
from fulmen._core.call import call
from fulmen._core.dtypes import BF16, F16, I32
from fulmen._core.frameworks import Array, dtype_of
from fulmen._operand import Operand, as_operand, check_packed_size, input_fields, weight_fields


@dataclass(frozen=True, eq=False)
class Chunks(Generic[Array]):
    """Lets `gemm` start while `a` arrives. The bits are those of a call without it.

    Attributes:
        signals: int32, one for each chunk. Its writer makes it nonzero after the chunk's values and
            scales. On a GPU that must be a copy, another device or the host, since the product may
            leave no room for a kernel.
        late: int32 [1], which the caller clears beforehand and reads afterwards. A wait that times
            out stores 1 + its chunk here, and then the results are NaN.
        rows: of `a` in a chunk, counted through all its matrices; best a multiple of 256.
        first: the chunk where work starts, to wrap around at the end; 0 with groups.
        timeout: of each wait, in seconds.
    """

    signals: Array
    late: Array
    rows: int
    first: int = 0
    timeout: float = 60.0


def _chunk_fields(chunks: Chunks[Any] | None) -> tuple[object, ...]:
    if chunks is None:
        return (None,) * 5
    if not isinstance(chunks, Chunks):
        raise TypeError(f"chunks: expected a fulmen.Chunks, got {type(chunks).__name__}")
    if chunks.late is None:
        raise ValueError("chunks.late: expected an array, got none")
    return (
        chunks.signals,
        (chunks.late, I32, (1,)),
        integer("chunks.rows", chunks.rows, 1),
        integer("chunks.first", chunks.first, 0),
        positive("chunks.timeout", chunks.timeout),
    )


def result_dtype(name: str, activations: Operand[Any]) -> int:
    return F16 if dtype_of(name, activations.values) == F16 else BF16


def gemm(
    a: Operand[Array] | Array,
    b: Operand[Array] | Array,
    *,
    bias: Array | None = None,
    row_groups: Array | None = None,
    group_ends: Array | None = None,
    group_counts: Array | None = None,
    expected_rows: int | None = None,
    accumulate: bool = False,
    batch_invariant: bool = False,
    zero_skipped: bool = False,
    chunks: Chunks[Array] | None = None,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Returns a @ b.T + bias as [M, N]: float16 if `a` is, and otherwise bfloat16. An `out` may be
    either, or float32.

    With G matrices in b, one of the three groupings says which of them a row of a takes. A row that
    takes none is zero in a new result. In `out` it is left as it was, unless `zero_skipped`.

    Args:
        a: FP8, bfloat16, float16 or FP4 [M, K], or a batch [B, T, K]; [G, M, K] with
            `group_counts`. The result has the same leading dimensions.
        b: [N, K] or [G, N, K], in any format, packed or not.
        bias: float [N] or [G, N].
        row_groups: int [M], each row's matrix, or -1 for none. A GPU is fastest if they change
            only at multiples of 128 rows.
        group_ends: int [G], where each matrix's run of rows ends.
        group_counts: int [G], how many of the rows of each a[g] take b[g].
        expected_rows: how many rows a group usually has, which guides the choice of tiles.
        accumulate: add to `out`.
        batch_invariant: give a row of `a` the same bits whatever M is, at a cost when M is small.
        chunks: wait for each part of `a` until it is signalled.
    """
    left, right = as_operand("a", a), as_operand("b", b)
    if accumulate and out is None:
        raise ValueError("out: expected an array to accumulate into, got none")
    a_shape = left.shape
    check_packed_size("b", right, a_shape[-1:], "a")
    grouped = row_groups is not None or group_ends is not None or group_counts is not None
    written: Any = call(
        "gemm",
        backend,
        threads,
        *input_fields(left),
        *weight_fields(right),
        bias,
        row_groups,
        group_ends,
        group_counts,
        None if expected_rows is None else integer("expected_rows", expected_rows, 1),
        bool(accumulate),
        bool(batch_invariant),
        bool(zero_skipped),
        (out, result_dtype("a", left), a_shape[:-1] + right.shape[-2:-1], grouped),
        *_chunk_fields(chunks),
    )
    result: Array = written if chunks is None else written[0]
    return result
