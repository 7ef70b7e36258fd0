"""A mixture-of-experts layer and its steps; include/fulmen/moe.h and moe_layer.h are the
contracts."""

import math
from typing import Any, Literal

from fulmen._core.arguments import choice, integer, positive, real, shape_of, split_out
from fulmen._core.call import call
from fulmen._core.dtypes import BF16, E4M3, F16, I32, NAMES, U8
from fulmen._core.frameworks import Array, Shape, dtype_of
from fulmen._operand import (
    FP8_ACTIVATIONS,
    Encoding,
    Operand,
    as_operand,
    check_packed_size,
    weight_fields,
)
from fulmen._ops.gemm.product import result_dtype

_ACTIVATIONS = {None: None, "e4m3": E4M3, "bf16": BF16, "f16": F16}


def token_encoding(x: Operand[Any]) -> Encoding:
    """C moves a row of scales with each token, and never sees what block they stand for."""
    encoding = Encoding.of(x)
    if encoding is None or encoding.block[0] != 1:
        raise ValueError("x: expected an array, or an Operand with scales for blocks of one row")
    return encoding


def moe_permute(
    x: Operand[Array] | Array,
    ids: Array,
    experts: int,
    *,
    first_expert: int = 0,
    alignment: int = 1,
    quantize: bool = False,
    power_of_two: bool = False,
    out: tuple[Any, Array | None, Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Any, Array, Array, Array]:
    """Copies each token to a row for each of its choices, ordered by expert, token and choice.

    Returns (permuted, rows, group_ends, group_counts). `permuted` has T * k + experts * (alignment
    - 1) rows, and is an Operand if x is one or is quantized. A row that no choice has is zero in a
    new result, and left as it was in `out`. The rest are int32: [T, k], each choice's row or -1;
    [experts], as `gemm` takes it; and [experts], each expert's rows without padding.

    Args:
        x: [T, D] of any dtype but int32, or an Operand with float32 or ue8m0 scales for blocks of
            one row.
        ids: int [T, k].
        experts, first_expert: so many ids, from that one on, are served. Any other goes nowhere.
        alignment: pad each expert's rows to a multiple of this.
        quantize: turn a 16-bit x into FP8 on the way, with a float32 scale for each 128 elements.
        power_of_two: round those scales up to powers of two.
    """
    given, given_rows, *given_groups = split_out(
        out, "permuted", "rows", "group_ends", "group_counts"
    )
    experts, alignment = integer("experts", experts, 0), integer("alignment", alignment, 1)
    choices = shape_of(ids)
    source: Operand[Any] = as_operand("x", x)
    count = math.prod(choices) + experts * (alignment - 1)
    if quantize and (source is x or dtype_of("x", x) not in (BF16, F16)):
        raise ValueError("quantize: expected False, since x is no bfloat16 or float16 array")
    encoding = token_encoding(source) if source is x else FP8_ACTIVATIONS if quantize else None
    if encoding:
        copies = encoding.output_fields(given, (count, *source.shape[-1:]), zeroed=True)
    else:
        dtype = dtype_of("x", x)
        if given is not None and dtype_of("out", given) != dtype:
            raise ValueError(f"out: expected permuted of x's dtype, {NAMES[dtype]}")
        copies = (given, dtype, (count, *shape_of(x)[-1:]), True), None
    written: Any = call(
        "moe_permute",
        backend,
        threads,
        ids,
        source.values,
        source.scales,
        integer("first_expert", first_expert, 0),
        alignment,
        bool(power_of_two),
        *copies,
        (given_rows, I32, choices),
        *((array, I32, (experts,)) for array in given_groups),
    )
    permuted = encoding.result(given, written[0], written[1]) if encoding else written[0]
    return permuted, written[-3], written[-2], written[-1]


def gating_fields(
    limit: float | None, alpha: float, up_offset: float, interleaved: bool
) -> tuple[object, ...]:
    return (
        None if limit is None else positive("limit", limit),
        positive("alpha", alpha),
        real("up_offset", up_offset),
        bool(interleaved),
    )


def swiglu(
    x: Array,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    interleaved: bool = False,
    group_ends: Array | None = None,
    group_counts: Array | None = None,
    quantize: bool = False,
    power_of_two: bool = False,
    out: Operand[Array] | Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """Returns gate * sigmoid(alpha * gate) * (up + up_offset), as [M, I] or [G, M, I] of x's dtype.

    A row that the grouping leaves out is zero in a new result, and left as it was in `out`.

    Args:
        x: float [M, 2 I] or [G, M, 2 I]; a row is I gates and then I ups.
        limit: first clamp gate to at most this, and up to within it: 10 in DeepSeek-V4.
        alpha, up_offset: 1.702 and 1 in gpt-oss, whose limit is 7.
        interleaved: gates and ups alternate instead, as in gpt-oss.
        group_ends: int; only the rows before the largest of these count.
        group_counts: int [G]; only so many rows of each x[g] count.
        quantize: return an FP8 Operand, with a float32 scale for each 128 elements.
        power_of_two: round those scales up to powers of two.
    """
    shape = (*shape_of(x)[:-1], *(width // 2 for width in shape_of(x)[-1:]))
    grouped = group_ends is not None or group_counts is not None
    gating: tuple[object, ...] = gating_fields(limit, alpha, up_offset, interleaved)
    inputs = (x, group_ends, group_counts, *gating, bool(power_of_two))
    if not quantize:
        output = (out, dtype_of("x", x), shape, grouped)
        return call("swiglu", backend, threads, *inputs, output, None)
    outputs = FP8_ACTIVATIONS.output_fields(out, shape, grouped)
    return FP8_ACTIVATIONS.result(out, *call("swiglu", backend, threads, *inputs, *outputs))


def moe_unpermute(
    x: Array,
    rows: Array,
    weights: Array | None = None,
    *,
    addend: Array | None = None,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Returns each token's weighted sum of its rows, [T, D] of x's dtype unless `out` is given in
    another. Sums are in float32, in the order of the choices.

    Args:
        x: float [M, D], or [G, M / G, D].
        rows: int [T, k]. One out of range, such as -1, is left out.
        weights: float [T, k]; 1 if None.
        addend: float [T, D], such as the shared expert's output.
    """
    output = (out, dtype_of("x", x), shape_of(rows)[:1] + shape_of(x)[-1:])
    result: Array = call("moe_unpermute", backend, threads, x, rows, weights, addend, output)
    return result


def moe_layer(
    x: Operand[Array] | Array,
    weights: Array,
    ids: Array,
    gate_up: Operand[Array] | Array,
    down: Operand[Array] | Array,
    *,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    addend: Array | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    interleaved: bool = False,
    activations: Literal["e4m3", "bf16", "f16"] | None = None,
    power_of_two: bool = False,
    first_expert: int = 0,
    expected_rows: int | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Runs `moe_permute`, `gemm`, `swiglu`, `gemm` and `moe_unpermute` as one call.

    Returns [T, H], of `gemm`'s dtype. T may be B, n instead. No token is ever dropped.

    Args:
        x: bfloat16 or float16 [T, H], or an FP8 Operand with a float32 or ue8m0 scale for each 128
            elements.
        weights, ids: float and int [T, k], as `moe_route` gives them.
        gate_up, down: [G, 2 I, H] and [G, H, I], in any format of `gemm`'s b.
        gate_up_bias, down_bias: float [G, 2 I] and [G, H].
        addend: float [T, H], such as the shared expert's output.
        limit, alpha, up_offset, interleaved: as in `swiglu`.
        activations: what enters both products. If None, FP8 if x or gate_up is.
        power_of_two: round FP8 activations' scales up to powers of two.
        first_expert: the id of gate_up[0]. A choice of an expert that is not here is left out.
        expected_rows: how many rows an expert usually gets; T * k / G if None.
        batch_invariant: give a token the same bits in any batch.
    """
    inputs = layer_inputs(
        (x, weights, ids, gate_up, down),
        (gate_up_bias, down_bias, addend),
        gating_fields(limit, alpha, up_offset, interleaved),
        (activations, power_of_two, first_expert, expected_rows, batch_invariant),
    )
    result: Array = call("moe_layer", backend, threads, *inputs, layer_output(x, out))
    return result


def layer_output(x: Any, out: object) -> object:
    tokens = as_operand("x", x)
    return out, result_dtype("x", tokens), tokens.shape


def layer_inputs(
    arrays: tuple[Any, ...],
    addends: tuple[object, ...],
    gating: tuple[object, ...],
    options: tuple[object, ...],
) -> tuple[object, ...]:
    """The fields of fm_moe_layer_args, but for `out`."""
    x, weights, ids, gate_up, down = arrays
    activations, power_of_two, first_expert, expected_rows, batch_invariant = options
    tokens, first, second = (
        as_operand("x", x),
        as_operand("gate_up", gate_up),
        as_operand("down", down),
    )
    if tokens is x and Encoding.of(x) != FP8_ACTIVATIONS._replace(scales=U8):
        FP8_ACTIVATIONS.check("x", x)
    hidden: Shape = tokens.shape[-1:]
    inner: Shape = second.shape[-1:]
    check_packed_size("gate_up", first, (*(2 * size for size in inner), *hidden), "down and x")
    check_packed_size("down", second, hidden + inner, "x")
    return (
        tokens.values,
        tokens.scales,
        ids,
        weights,
        *weight_fields(first),
        *weight_fields(second),
        *addends,
        *gating,
        choice("activations", activations, _ACTIVATIONS),
        bool(power_of_two),
        inner[0] if inner and (first.packed_size or second.packed_size) else None,
        integer("first_expert", first_expert, 0),
        None if expected_rows is None else integer("expected_rows", expected_rows, 1),
        bool(batch_invariant),
    )
