"""Preparing the indexer's queries and keys; include/fulmen/prepare.h is the contract."""

from typing import Any, Literal, overload

from fulmen._core.arguments import choice, positive, shape_of, split_out
from fulmen._core.call import call
from fulmen._core.dtypes import BF16, E4M3, F32, U8
from fulmen._core.frameworks import Array
from fulmen._ops.kv_cache.formats import FP4_BLOCK, Format, key_width, written_field

Norm = Literal["layer", "rms"]

_NORMS = {None: 0, "layer": 1, "rms": 2}
_DTYPES = {"fp8": E4M3, "fp4": U8, "bf16": BF16}


def _options(norm: Norm | None, epsilon: float, *flags: bool) -> tuple[int, float, int]:
    """The flags come in the order of their FM_PREPARE_* bits."""
    bits = sum(1 << bit for bit, flag in enumerate(flags) if flag)
    return choice("norm", norm, _NORMS), positive("epsilon", epsilon), bits


def _output_fields(x: object, format: Format, out: object) -> tuple[object, object]:
    dtype = choice("format", format, _DTYPES)
    values, scales = split_out(out, "values", "scales")
    shape = shape_of(x)
    if format == "fp8":
        return (values, dtype, shape), (scales, F32, shape[:-1])
    if format == "fp4":
        packed, blocks = (shape[:-1] + tuple(d // n for d in shape[-1:]) for n in (2, FP4_BLOCK))
        return (values, dtype, packed), (scales, U8, blocks)
    if scales is not None:
        raise ValueError("out: expected None for the scales, which format bf16 does not have")
    return (values, dtype, shape), None


def _with_scales(result: Any) -> tuple[Any, Any]:
    return result if isinstance(result, tuple) else (result, None)


def indexer_prepare_q(
    x: Array,
    *,
    format: Format = "fp8",
    norm: Norm | None = None,
    norm_weight: Array | None = None,
    norm_bias: Array | None = None,
    epsilon: float = 1e-6,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    interleaved: bool = False,
    trailing: bool = False,
    hadamard: bool = False,
    power_of_two: bool = False,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array | None]:
    """Applies a norm, RoPE and the Hadamard transform, each if asked for, then quantizes.

    Returns (values, scales), which are the indexer's q and q_scale:

        fp8   float8_e4m3fn [T, H, D]  float32 [T, H]
        fp4   uint8 [T, H, D / 2]      uint8 [T, H, D / 32]
        bf16  bfloat16 [T, H, D]       None

    Args:
        x: float [T, H, D], with D of 32, 64, 128 or 256. T may be B, n.
        norm: LayerNorm or RMSNorm, with `epsilon`.
        norm_weight, norm_bias: float [D].
        cos, sin: float [P, R / 2], to rotate R of the elements.
        positions: int [T], each token's row of those; t if None. A token whose position is
            negative is padding and becomes zero, and one past the tables becomes NaN.
        interleaved: pair elements 2i and 2i + 1, rather than i and i + R / 2.
        trailing: rotate the last R elements, rather than the first.
        hadamard: apply the Sylvester transform, times D^-1/2.
        power_of_two: round FP8's scales up to powers of two, as FP4's always are.
    """
    flags: tuple[bool, ...] = (interleaved, trailing, hadamard, power_of_two)
    inputs = (x, norm_weight, norm_bias, cos, sin, positions, *_options(norm, epsilon, *flags))
    outputs = _output_fields(x, format, out)
    return _with_scales(call("indexer_prepare_q", backend, threads, *inputs, *outputs))


@overload
def indexer_prepare_k(
    x: Array, *, cache: None = None, **keywords: Any
) -> tuple[Array, Array | None]: ...


@overload
def indexer_prepare_k(x: Array, *, cache: Array, slots: Array, **keywords: Any) -> Array: ...


def indexer_prepare_k(  # type: ignore[misc]  # the overloads abbreviate the keywords
    x: Array,
    *,
    cache: Array | None = None,
    slots: Array | None = None,
    format: Format | None = None,
    norm: Norm | None = None,
    norm_weight: Array | None = None,
    norm_bias: Array | None = None,
    epsilon: float = 1e-6,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    interleaved: bool = False,
    trailing: bool = False,
    hadamard: bool = False,
    power_of_two: bool = False,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """As `indexer_prepare_q`, for keys [T, D]. With a cache it writes them there, and returns it.

    Args:
        cache: of `indexer_cache_shape`, or DeepGEMM's [pages, page_size, 1, bytes].
        slots: int [T], each key's page * page_size + offset. One outside the cache, such as -1,
            is skipped. Two keys must not name one slot.
        format: if None, the cache's, or else fp8.
    """
    flags: tuple[bool, ...] = (interleaved, trailing, hadamard, power_of_two)
    inputs = (x, norm_weight, norm_bias, cos, sin, positions, *_options(norm, epsilon, *flags))
    if cache is None:
        outputs = _output_fields(x, "fp8" if format is None else format, out)
        result = call("indexer_prepare_k", backend, threads, *inputs, slots, None, *outputs)
        return _with_scales(result)
    if out is not None:
        raise ValueError("out: expected None, since the keys go to the cache")
    field = written_field("cache", cache)
    if format is not None:
        _check_format(x, cache, format)
    call("indexer_prepare_k", backend, threads, *inputs, slots, field, None, None)
    return cache


def _check_format(x: object, cache: object, format: Format) -> None:
    for dim, width in zip(shape_of(x)[-1:], shape_of(cache)[-1:], strict=False):
        if width != (expected := key_width(dim, format)):
            raise ValueError(
                f"cache: expected a last dimension of {expected} for format {format}, got {width}"
            )
