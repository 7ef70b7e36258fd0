"""Quantization; include/fulmen/quant.h is the contract."""

from fulmen._arguments import integer, shape_of, split_out
from fulmen._call import call
from fulmen._dtypes import E4M3, F32
from fulmen._frameworks import Array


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
        x: float32, bfloat16 or float16 [..., D], with 1 to 4 dimensions.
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
