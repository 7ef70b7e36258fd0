"""What becomes of a convolution's or a contraction's sums; include/fulmen/epilogue.h is the
contract."""

from dataclasses import dataclass
from typing import Any

from fulmen._core.arguments import choice, real
from fulmen._core.dtypes import BF16, F16, F32, I8
from fulmen._core.frameworks import Shape, dtype_of

# In the order of their numbers, each with its default alpha and beta.
_DEFAULTS = {
    None: (0, 0),
    "relu": (0, 0),
    "leaky_relu": (0.01, 0),
    "clip": (0, 6),
    "abs": (0, 0),
    "sigmoid": (0, 0),
    "silu": (0, 0),
    "gelu": (0, 0),
    "tanh": (0, 0),
    "softplus": (0, 0),
    "elu": (1, 0),
    "power": (2, 0),
}
ACTIVATIONS = {name: number for number, name in enumerate(_DEFAULTS)}


@dataclass(frozen=True, kw_only=True)
class Epilogue:
    """A result is worked out in float32 as

        y   = sum * scale * input_scale * weight_scale + addend_scale * addend + bias
        out = activation(y) * multiplier * out_scale

    The arrays are optional, and are broadcast to the result's shape.

    Attributes:
        activation: "relu", "leaky_relu" (by alpha, 0.01 if None), "clip" (to alpha and beta, 0 and
            6), "abs", "sigmoid", "silu", "gelu", "tanh", "softplus", "elu" (by alpha, 1) or
            "power" (alpha, 2).
        invert_scales: divide by input_scale, weight_scale and out_scale.
    """

    input_scale: Any = None
    weight_scale: Any = None
    addend: Any = None
    bias: Any = None
    multiplier: Any = None
    out_scale: Any = None
    scale: float = 1.0
    addend_scale: float = 1.0
    activation: str | None = None
    alpha: float | None = None
    beta: float | None = None
    invert_scales: bool = False


def epilogue_fields(name: str, e: Epilogue | None) -> tuple[object, ...]:
    if e is None:
        return (None,) * 12
    if not isinstance(e, Epilogue):
        raise TypeError(f"{name}: expected an Epilogue, got {type(e).__name__}")
    # C would take either 0 to mean 1.
    scale, addend_scale = real("scale", e.scale), real("addend_scale", e.addend_scale)
    if scale == 0:
        raise ValueError("scale: expected a number other than 0, got 0")
    addend = e.addend if addend_scale else None
    alpha, beta = choice("activation", e.activation, _DEFAULTS)
    return (
        *(e.input_scale, e.weight_scale, addend, e.bias, e.multiplier, e.out_scale),
        *(scale, addend_scale),
        real("alpha", alpha if e.alpha is None else e.alpha),
        real("beta", beta if e.beta is None else e.beta),
        *(ACTIVATIONS[e.activation], bool(e.invert_scales)),
    )


def result_field(given: object, shape: Shape, **operands: object) -> tuple[object, int, Shape]:
    """Unless it is given, a result has the type of the products, or float32 if those are of
    integers."""
    if given is not None:
        return given, dtype_of("out", given), shape
    dtypes = {dtype_of(name, x) for name, x in operands.items()}
    if F32 in dtypes or dtypes >= {BF16, F16} or dtypes == {I8}:
        return None, F32, shape
    return None, F16 if F16 in dtypes else BF16, shape
