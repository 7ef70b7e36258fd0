"""Products of tensors; include/fulmen/contract.h is the contract."""

from collections.abc import Sequence
from typing import Any

from fulmen._core.arguments import shape_of, split_out
from fulmen._core.call import call
from fulmen._core.frameworks import Array, Shape
from fulmen._ops.tensor.epilogue import Epilogue, epilogue_fields, result_field
from fulmen._ops.tensor.reduce import Reductions


def _result_shape(equation: str, a: object, b: object) -> Shape:
    """C names what is wrong with an equation that this gets wrong."""
    operands, _, result = equation.partition("->")
    left, _, right = operands.partition(",")
    sizes = dict(zip(right, shape_of(b), strict=False)) | dict(zip(left, shape_of(a), strict=False))
    return tuple(sizes.get(letter, 1) for letter in result[:8])


def contract(
    equation: str,
    a: Array,
    b: Array,
    *,
    a_addend: Array | None = None,
    a_multiplier: Array | None = None,
    b_addend: Array | None = None,
    b_multiplier: Array | None = None,
    epilogue: Epilogue | None = None,
    row_reductions: Sequence[str] = (),
    out: object = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """The einsum of two operands, such as "gmk,gnk->gnm", with the dtypes of `grouped_conv`.

    Each letter stands in two or three of the tensors. The operands are (a + a_addend) *
    a_multiplier and likewise b, with those arrays broadcast.

    Args:
        row_reductions: names as in `reduce`. The call then returns (result, *reductions), which
            are over the result's last dimension.
    """
    if not isinstance(equation, str):
        raise TypeError(f"equation: expected a string, got {type(equation).__name__}")
    equation = equation.replace(" ", "")
    rows: Reductions = Reductions("row_reductions", row_reductions)
    shape: Shape = _result_shape(equation, a, b)
    given, *given_rows = split_out(out, "result", *row_reductions) if row_reductions else (out,)
    inputs: tuple[object, ...] = (a, b, a_addend, a_multiplier, b_addend, b_multiplier, equation)
    outputs: tuple[object, ...] = (
        result_field(given, shape, a=a, b=b),
        *rows.fields(given_rows, (*shape[:-1], 1), shape[:-1]),
    )
    written: Any = call(
        "contract", backend, threads, *inputs, *epilogue_fields("epilogue", epilogue), *outputs
    )
    return (
        (written[0], *rows.results(written[1:], given_rows, shape[:-1]))
        if row_reductions
        else written
    )


def chained_matmul(
    a: Array,
    b: Array,
    c: Array,
    *,
    hidden_epilogue: Epilogue | None = None,
    epilogue: Epilogue | None = None,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """epilogue(hidden_epilogue(a @ b) @ c), with the dtypes of `grouped_conv`.

    Args:
        a, b, c: [B, M, K], [B, K, N] and [B, N, O].
        hidden_epilogue: on [B, M, N], which is then rounded to the type of a and b's products.
    """
    epilogues = (
        *epilogue_fields("hidden_epilogue", hidden_epilogue),
        *epilogue_fields("epilogue", epilogue),
    )
    y = result_field(out, shape_of(a)[:2] + shape_of(c)[2:3], a=a, b=b, c=c)
    result: Array = call("chained_matmul", backend, threads, a, b, c, *epilogues, y)
    return result
