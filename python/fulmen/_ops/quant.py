"""Quantization; include/fulmen/quant.h is the contract."""

from typing import Any, Literal, overload

from fulmen._core.arguments import choice, integer, positive, shape_of, split_out
from fulmen._core.call import call
from fulmen._core.dtypes import BF16, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, F16, F32, I32, NAMES, U8
from fulmen._core.frameworks import Array, dtype_of
from fulmen._operand import Block, Encoding, Operand, as_operand, checked_block, weight_fields

_FORMATS = {"e4m3": E4M3, "e5m2": E5M2, "fp4": U8, "int4": I32}
_FLOATS = {"f32": F32, "bf16": BF16, "f16": F16}
_COUNTERPARTS = {E4M3: E4M3_FNUZ, E5M2: E5M2_FNUZ, E4M3_FNUZ: E4M3, E5M2_FNUZ: E5M2}


def quantize(
    x: Array,
    *,
    block_size: int | None = None,
    power_of_two: bool = False,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Quantizes to FP8, so that `values * scales` approximates `x`.

    Returns (values, scales): float8_e4m3fn [..., D], and float32 [...] or, with a block size,
    [..., ceil(D / block_size)].

    Args:
        x: float [..., D], with 1 to 4 dimensions.
        block_size: how many elements of a row share a scale; the whole row if None.
        power_of_two: round each scale up to a power of two.
    """
    given_values, given_scales = split_out(out, "values", "scales")
    shape = shape_of(x)
    scales_shape = shape[:-1]
    if block_size is not None:
        block_size = integer("block_size", block_size, 1)
        scales_shape += tuple(-(-width // block_size) for width in shape[-1:])
    inputs = (x, block_size, bool(power_of_two))
    outputs = (given_values, E4M3, shape), (given_scales, F32, scales_shape)
    result: tuple[Array, Array] = call("quantize", backend, threads, *inputs, *outputs)
    return result


def quantize_operand(
    x: Array,
    format: Literal["e4m3", "e5m2", "fp4", "int4"],
    block: Block,
    *,
    scale_format: Literal["f32", "bf16", "f16", "ue8m0"] = "f32",
    power_of_two: bool = False,
    least_amax: float = 1e-4,
    out: Operand[Array] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Operand[Array]:
    """Quantizes a matrix, or G of them, to an operand of `gemm`.

    A block's scale is its largest magnitude over the format's, rounded up. An element that is not
    finite becomes NaN; in FP4 and int4, which have none, so does its whole block.

    Args:
        x: float [R, K] or [G, R, K].
        block: how many rows, and how many elements of each, share a scale; None is all.
        power_of_two: round each scale up to a power of two, as ue8m0's always are.
        least_amax: a block's largest magnitude counts as at least this.
    """
    encoding: Encoding = Encoding(
        choice("format", format, _FORMATS),
        choice("scale_format", scale_format, _FLOATS | {"ue8m0": U8}),
        checked_block(block),
    )
    inputs = (x, *encoding.block, bool(power_of_two), positive("least_amax", least_amax))
    outputs = encoding.output_fields(out, shape_of(x))
    return encoding.result(out, *call("quantize_operand", backend, threads, *inputs, *outputs))


def dequantize(
    x: Operand[Array] | Array,
    format: Literal["f32", "bf16", "f16"] = "bf16",
    *,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Returns the elements of an operand that is not packed, [R, K] or [G, R, K]: each value times
    its scale in float32, then rounded to the format."""
    operand, dtype = as_operand("x", x), choice("format", format, _FLOATS)
    if out is not None and dtype_of("out", out) != dtype:
        raise ValueError(f"out: expected dtype {NAMES[dtype]} for format {format}, got {out.dtype}")
    output = (out, dtype, operand.shape)
    result: Array = call("dequantize", backend, threads, *weight_fields(operand), output)
    return result


@overload
def convert_fp8(
    x: Array,
    scales: None = None,
    *,
    saturate: bool = False,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array: ...
@overload
def convert_fp8(
    x: Array,
    scales: Array,
    *,
    saturate: bool = False,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]: ...
def convert_fp8(
    x: Any,
    scales: Any = None,
    *,
    saturate: bool = False,
    out: Any = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """Converts float8_e4m3fn or float8_e5m2 to AMD's FNUZ counterpart, or back.

    Without scales it returns values of the same meaning. With them it returns (values, scales) of
    the same products. To FNUZ, the values keep their bits and the scales double. From FNUZ, the
    scales stay, and only magnitudes in FNUZ's two least binades round.

    Args:
        x: any FP8, with 1 to 4 dimensions.
        scales: float or ue8m0, which comes back as uint8, of any shape.
        saturate: give a value that does not fit the largest magnitude that does, and not NaN.
    """
    given_values, given_scales = (
        (out, None) if scales is None else split_out(out, "values", "scales")
    )
    dtype = _COUNTERPARTS.get(dtype_of("x", x), E4M3)  # the library refuses any other x
    outputs = (
        (given_values, dtype, shape_of(x)),
        None if scales is None else (given_scales, dtype_of("scales", scales), shape_of(scales)),
    )
    return call("convert_fp8", backend, threads, x, scales, bool(saturate), *outputs)
