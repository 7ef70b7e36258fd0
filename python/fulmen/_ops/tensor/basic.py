"""Softmax, sums and matrix products; include/fulmen/basic.h is the contract."""

from fulmen._core.arguments import shape_of
from fulmen._core.call import call
from fulmen._core.frameworks import Array, Shape, broadcast, dtype_of
from fulmen._core.rows import Rows


def softmax(
    x: Array,
    *,
    log: bool = False,
    lengths: Array | None = None,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Returns the softmax of each row, of x's dtype unless `out` is given in float32.

    An element that is -inf or past the length gives 0, even if its whole row is so.

    Args:
        x: float [..., N].
        log: return the logarithm, in which such an element gives -inf.
        lengths: int [...], how much of each row counts.
    """
    rows = Rows("x", x)
    inputs = (rows.one_each("lengths", lengths), bool(log))
    dtype = dtype_of("x", x) if out is None else dtype_of("out", out)
    output = ("out", out, dtype, rows.row_shape)
    result: Array = rows.call("softmax", backend, threads, inputs, output)
    return result


def _common_shape(a: Shape, b: Shape) -> Shape:
    """Not NumPy's function, which would fix the sizes that a traced graph leaves open."""
    sizes = []
    for m, n in zip((1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b, strict=True):
        if m != 1 and n != 1 and m != n:
            raise ValueError(f"b: expected a shape that broadcasts with a's {a}, got {b}")
        sizes.append(n if m == 1 else m)
    return tuple(sizes)


def add(
    a: Array,
    b: Array,
    *,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Returns the IEEE sum a + b, with NumPy's broadcasting, in 1 to 4 dimensions.

    Args:
        a: float.
        b: of a's dtype.
    """
    dtype, shape, other = dtype_of("a", a), shape_of(a), shape_of(b)
    if len(shape) != len(other) or shape != other:
        shape = _common_shape(shape, other)
        a, b = broadcast("a", a, shape), broadcast("b", b, shape)
    result: Array = call("add", backend, threads, a, b, (out, dtype, shape))
    return result


def matmul(
    a: Array,
    b: Array,
    *,
    batch_invariant: bool = False,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Returns a @ b as [M, N], of a's dtype unless `out` is given in float32.

    Sums are in float32, and no input is rounded to a narrower type such as tf32.

    Args:
        a: float [M, K], with any strides.
        b: [K, N] of a's dtype, with any strides.
        batch_invariant: give a row of `a` the same bits whatever M is, at a cost when M is small.
    """
    dtype = dtype_of("a", a) if out is None else dtype_of("out", out)
    shape: Shape = shape_of(a)[:1] + shape_of(b)[-1:]
    fields = (a, b, bool(batch_invariant), (out, dtype, shape))
    result: Array = call("plain_matmul", backend, threads, *fields)
    return result
