"""The grouped output projection, on the block-scaled product."""

from typing import Any

from fulmen._core.arguments import shape_of
from fulmen._core.dtypes import I32
from fulmen._core.frameworks import Array, framework_of
from fulmen._operand import Operand, as_operand
from fulmen._ops.gemm.product import gemm, result_dtype

_ALL_ROWS = 1 << 30  # a count is clamped


def _by_group(array: Any) -> Any:
    return array.swapaxes(0, 1)


def _in_groups(a: Operand[Any], b: Operand[Any]) -> Operand[Any]:
    """`a` as [G, T, K], where the heads of a group have become one row."""
    if len(b.shape) != 3:
        raise ValueError(f"b: expected shape (G, N, K), got {b.shape}")
    groups, _, k = b.shape
    if len(a.shape) != 3 or a.shape[1] * a.shape[2] != groups * k or k % max(a.shape[2], 1):
        raise ValueError(
            f"a: expected shape (T, {groups}, {k}) from b, or (T, H, D) with whole heads in each "
            f"group, got {a.shape}"
        )
    tokens, heads, dim = a.shape
    if a.scales is not None:
        if a.block[0] != 1 or (heads != groups and dim % (a.block[1] or k)):
            raise ValueError(f"a: expected blocks of one row that end with a head, got {a.block}")
        if shape_of(a.scales)[:2] != (tokens, heads):
            raise ValueError(
                f"a.scales: expected shape ({tokens}, {heads}, blocks), got {shape_of(a.scales)}"
            )
    if heads != groups:
        a = a.map(lambda x: x.reshape(tokens, groups, heads // groups * x.shape[-1]))
    return a.map(_by_group)


def grouped_linear(
    a: Operand[Array] | Array,
    b: Operand[Array] | Array,
    *,
    accumulate: bool = False,
    batch_invariant: bool = False,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Returns [T, G, N], in which group g is a[:, g] @ b[g].T: DeepSeek-V4's `wo_a`. The formats,
    the result's dtype and the keywords are those of `gemm`.

    Args:
        a: [T, G, K], or attention's [T, H, D] with K / D heads in a group, which is copied if they
            do not lie end to end. Any scales are for blocks of one row, as `rope` makes them.
        b: [G, N, K], packed or not.
    """
    left: Operand[Any] = as_operand("a", a)
    right: Any = as_operand("b", b)
    grouped: Any = _in_groups(left, right)
    framework, shape = framework_of("a", left.values), (left.shape[0], *right.shape[:2])
    if out is None:
        if accumulate:
            raise ValueError("out: expected an array to accumulate into, got none")
        out = framework.empty(left.values, result_dtype("a", left), shape)
    if shape_of(out) != shape:
        raise ValueError(f"out: expected shape {shape}, got {shape_of(out)}")
    counts = framework.empty(left.values, I32, right.shape[:1])
    counts[:] = _ALL_ROWS
    gemm(
        grouped,
        right,
        group_counts=counts,
        accumulate=accumulate,
        batch_invariant=batch_invariant,
        out=_by_group(out),
        backend=backend,
        threads=threads,
    )
    return out
