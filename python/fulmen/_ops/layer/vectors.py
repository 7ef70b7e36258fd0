"""RMSNorm and RoPE; include/fulmen/rms_norm.h and rope.h are the contracts."""

from typing import Any, Literal

from fulmen._core.arguments import choice, integer, positive, shape_of, split_out
from fulmen._core.call import call
from fulmen._core.dtypes import E4M3, F32, U8
from fulmen._core.frameworks import Array, dtype_of
from fulmen._operand import Encoding, Operand
from fulmen._ops.kv_cache.formats import KvFormat, kv_format_number, written_field
from fulmen._ops.kv_cache.scales import one_scale

ScaleFormat = Literal["f32", "ue8m0"]

_SCALE_FORMATS = {"f32": F32, "ue8m0": U8}


def _encoding(quantize: bool, block_size: int, scale_format: ScaleFormat) -> Encoding | None:
    block = 1, integer("block_size", block_size, 1)
    scales = choice("scale_format", scale_format, _SCALE_FORMATS)
    return Encoding(E4M3, scales, block) if quantize else None


def _output_fields(x: object, encoding: Encoding | None, out: object) -> tuple[object, object]:
    dtype, shape = dtype_of("x", x), shape_of(x)
    if encoding is None:
        return (out, dtype, shape), None
    if len(shape) < 2:
        raise ValueError(f"x: expected at least 2 dimensions to make an Operand, got shape {shape}")
    return encoding.output_fields(out, shape)


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    epsilon: float = 1e-6,
    residual: Array | None = None,
    quantize: bool = False,
    block_size: int = 128,
    scale_format: ScaleFormat = "f32",
    power_of_two: bool = False,
    out: Any = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """Returns x / sqrt(mean(x^2) + epsilon) * weight along the last dimension, in x's dtype.

    With a residual it normalizes `x + residual`, and returns (the result, that sum). A row whose
    sum of squares is not finite in float32 becomes NaN. `out` may hold x or the residual itself.

    Args:
        x: float [..., D], with 1 to 4 dimensions.
        weight: float [D].
        residual: of x's dtype and shape.
        quantize: return an FP8 Operand, with the bits that `quantize_operand` gives of the result.
        block_size: how many elements of a row then share a scale: 32, 64 or 128.
        power_of_two: round those scales up to powers of two, as ue8m0's always are.
    """
    encoding = _encoding(quantize, block_size, scale_format)
    given, given_sum = (out, None) if residual is None else split_out(out, "result", "sum")
    inputs = (x, weight, residual, positive("epsilon", epsilon), block_size, bool(power_of_two))
    total = None if residual is None else (given_sum, dtype_of("x", x), shape_of(x))
    written = call(
        "rms_norm", backend, threads, *inputs, *_output_fields(x, encoding, given), total
    )
    if encoding is None:
        return written
    operand = encoding.result(given, *written[:2])
    return operand if residual is None else (operand, written[2])


def rope(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: bool = False,
    trailing: bool = False,
    inverse: bool = False,
    normalize: bool = False,
    epsilon: float = 1e-6,
    quantize: bool = False,
    block_size: int = 128,
    scale_format: ScaleFormat = "f32",
    power_of_two: bool = False,
    out: Operand[Array] | Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """Returns x with R elements of each vector rotated. With `out=x`, only those are touched.

    Args:
        x: float [T, D], [T, H, D] or [B, n, H, D], with D at most 1024.
        cos, sin: float [P, R / 2].
        positions: int [T] or [B, n], each token's row of those; t if None. A token whose position
            is negative is padding and becomes zero, and one past the tables becomes NaN.
        interleaved: pair elements 2i and 2i + 1, rather than i and i + R / 2.
        trailing: rotate the last R elements, rather than the first. DeepSeek-V4 has both.
        inverse: rotate back.
        normalize: also apply `rms_norm` without a weight to each vector, as V4 does to its queries.
        quantize, block_size, scale_format, power_of_two: as in `rms_norm`.
    """
    encoding = _encoding(quantize, block_size, scale_format)
    flags = bool(interleaved) + 2 * bool(trailing) + 4 * bool(inverse) + 8 * bool(normalize)
    inputs = (
        x,
        cos,
        sin,
        positions,
        flags,
        positive("epsilon", epsilon),
        block_size,
        bool(power_of_two),
    )
    written = call("rope", backend, threads, *inputs, *_output_fields(x, encoding, out))
    return written if encoding is None else encoding.result(out, *written)


def rope_and_append(
    q: Array,
    kv: Array,
    cache: Array,
    slots: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    normalize: bool = False,
    kv_weight: Array | None = None,
    epsilon: float = 1e-6,
    format: KvFormat | None = None,
    scale: Array | float | None = None,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Returns (q rotated, the cache), to which it has appended kv rotated: all that precedes
    attention in DeepSeek-V4 and V4.1. Both have `rope`'s `interleaved` and `trailing`.

    Args:
        q: float [T, H, D], with an even D of at most 1024. T may be B, n.
        kv: [T, D] of q's dtype.
        cache, slots, format, scale: as in `kv_append`.
        cos, sin, positions: as in `rope`.
        normalize: apply `rms_norm` without a weight to each head of q, as V4 does.
        kv_weight: float [D]. If given, kv first goes through `rms_norm` with it.
        out: for the queries. It may be q itself.
    """
    inputs = (q, kv, kv_weight, cos, sin, positions, slots, one_scale("scale", scale, q, "q"))
    options = (kv_format_number("format", format), bool(normalize), positive("epsilon", epsilon))
    outputs = written_field("cache", cache), (out, dtype_of("q", q), shape_of(q))
    _, rotated = call("rope_and_append", backend, threads, *inputs, *options, *outputs)
    return rotated, cache
