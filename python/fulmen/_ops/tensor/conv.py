"""Convolution; include/fulmen/conv.h is the contract."""

from collections.abc import Sequence

from fulmen._core.arguments import integer, shape_of
from fulmen._core.call import call
from fulmen._core.frameworks import Array, Shape
from fulmen._ops.tensor.epilogue import Epilogue, epilogue_fields, result_field

MOST_SPATIAL = 3


def _steps(name: str, given: object, spatial: int, least: int) -> list[int]:
    values = given if isinstance(given, list | tuple) else [given] * spatial
    if len(values) != spatial:
        raise ValueError(f"{name}: expected one number or {spatial}, got {len(values)}")
    return [integer(name, value, least) for value in values]


def grouped_conv(
    x: Array,
    weight: Array,
    *,
    groups: int = 1,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    epilogue: Epilogue | None = None,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """PyTorch's convolution over 1 to 3 dimensions, channels last. Returns [N, spatial..., K].

    The operands are float32, bfloat16, float16, FP8 or int8. The result has the widest of their
    types, but bfloat16 from FP8 and float32 from int8, unless `out` gives any other of them.

    Args:
        x: [N, spatial..., C].
        weight: [K, spatial..., C / groups].
    """
    sizes: Shape = shape_of(x)
    taps: Shape = shape_of(weight)
    spatial = min(max(len(sizes) - 2, 1), MOST_SPATIAL)
    steps: tuple[list[int], ...] = (
        _steps("stride", stride, spatial, 1),
        _steps("padding", padding, spatial, 0),
        _steps("dilation", dilation, spatial, 1),
    )
    # C names what is wrong with a shape that this gets wrong.
    positions: list[int] = [
        max((size + 2 * pad - apart * (count - 1) - 1) // step + 1, 0)
        for size, count, step, pad, apart in zip(sizes[1:], taps[1:], *steps, strict=False)
    ]
    numbers: list[int] = [
        (each + [0] * MOST_SPATIAL)[d] for each in steps for d in range(MOST_SPATIAL)
    ]
    inputs: tuple[object, ...] = (
        x,
        weight,
        integer("groups", groups, 1),
        *numbers,
        *epilogue_fields("epilogue", epilogue),
    )
    y = result_field(out, (*sizes[:1], *positions, *taps[:1]), x=x, weight=weight)
    result: Array = call("grouped_conv", backend, threads, *inputs, y)
    return result
