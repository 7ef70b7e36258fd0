"""A matrix with its scales; `fm_operand` in include/fulmen/gemm.h is the contract.

Pickled operands name this module, so it does not move.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from fulmen._core.arguments import integer, shape_of
from fulmen._core.dtypes import E4M3, F32, FP4_PAIR_NAME, I32, NAMES, U8, UE8M0_NAME
from fulmen._core.frameworks import Array, Shape, dtype_of, framework_of

Block = tuple[int | None, int | None]

PLAIN_LAYOUT = 0
ELEMENTS_PER_ITEM = {U8: 2, I32: 8}
# What `state_dict` records: the layout, the block's two sizes, R, K, and how many arrays go with
# the values. The format's first version ends before the last of those.
_RECORD_SHAPE = (6,)
_FIRST_RECORD_SHAPE = (5,)


def checked_block(block: object) -> Block:
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise TypeError(f"block: expected a pair (rows, elements of a row), got {block!r}")
    rows, k = block
    return (
        None if rows is None else integer("block", rows, 1),
        None if k is None else integer("block", k, 1),
    )


def _check_array(name: str, array: Any, look_alike: str) -> None:
    """C sees both kinds of byte as one, so it would take the one for the other."""
    framework = framework_of(name, array)
    if framework.numbers.get(array.dtype) == U8 and str(array.dtype).endswith(look_alike):
        raise TypeError(f"{name}: got dtype {array.dtype}; are values and scales swapped?")


@dataclass(frozen=True, eq=False)
class Operand(Generic[Array]):
    """A matrix of R rows of K elements, or G of them. Each is a value times its block's scale.

    Attributes:
        values: float8_e4m3fn, float8_e5m2, bfloat16 or float16 [R, K]; FP4 as uint8 or
            float4_e2m1fn_x2 [R, K / 2], even elements in the low nibble; or int4 as int32
            [R, K / 8], each value + 8 from the lowest nibble up. G comes first, here and in
            `scales`.
        scales: float, or ue8m0 as uint8 or float8_e8m0fnu, with one for each
            block: [ceil(R / block[0]), ceil(K / block[1])], in any strides. A dimension whose block
            is None may be left out, so one scale for the tensor is [1] or [].
        block: how many rows, and how many elements of each, share a scale; None is all. The
            second is a multiple of 32, except in NVFP4: FP4 under float8_e4m3fn scales in (1, 16).
        layout: 0 as checkpoints have it, or else the version of the format that `pack` wrote.
        packed_size: (R, K) of a packed operand, whose arrays have other shapes.
        global_scale: float, which multiplies NVFP4's elements: [] or [1] for all, [G] for each
            matrix, or [R] or [G, R] for each row.
        zero_points: int32 [ceil(R / 8), blocks], for int4 in blocks of one row. Each has those of
            eight rows from the lowest nibble up, which are taken from the codes in place of 8.
    """

    values: Array
    scales: Array | None = None
    block: Block = (None, None)
    layout: int = PLAIN_LAYOUT
    packed_size: tuple[int, int] | None = None
    global_scale: Array | None = None
    zero_points: Array | None = None

    def __post_init__(self) -> None:
        _check_array("values", self.values, UE8M0_NAME)
        if self.scales is not None:
            _check_array("scales", self.scales, FP4_PAIR_NAME)
        if self.global_scale is not None and (
            self.scales is None or dtype_of("scales", self.scales) != E4M3
        ):
            raise ValueError("global_scale: expected none, since the scales are not NVFP4's e4m3")
        object.__setattr__(self, "block", checked_block(self.block))
        if self.zero_points is not None and (
            self.scales is None or self.block[0] != 1 or dtype_of("values", self.values) != I32
        ):
            raise ValueError("zero_points: expected none, except for int4 in blocks of one row")
        if (integer("layout", self.layout, 0) == PLAIN_LAYOUT) != (self.packed_size is None):
            raise ValueError("packed_size: expected one with a packed layout, and only then")

    @property
    def shape(self) -> Shape:
        """In elements: (R, K) or (G, R, K)."""
        shape: Shape = shape_of(self.values)
        if self.packed_size is not None:
            return shape[:-3] + tuple(self.packed_size)
        per_item = ELEMENTS_PER_ITEM.get(dtype_of("values", self.values))
        return (*shape[:-1], shape[-1] * per_item) if shape and per_item else shape

    def map(self, function: Callable[[Array], Any]) -> Operand[Any]:
        """The same operand over `function` of each array: on another device, say, or one of G."""
        values = function(self.values)
        scales, *extras = (
            None if x is None else function(x)
            for x in (self.scales, self.global_scale, self.zero_points)
        )
        return Operand(values, scales, self.block, self.layout, self.packed_size, *extras)

    def state_dict(self, prefix: str = "") -> dict[str, Array]:
        """Contiguous arrays for a safetensors file: `values`, any `scales`, `global_scale` and
        `zero_points`, and a small `format` that records the rest, each after the prefix."""
        framework = framework_of("values", self.values)
        record = framework.empty(self.values, I32, _RECORD_SHAPE)
        scalings = sum(x is not None for x in (self.scales, self.global_scale, self.zero_points))
        for index, number in enumerate((self.layout, *self.block, *self.shape[-2:], scalings)):
            record[index] = number or 0
        arrays = {
            "values": self.values,
            "scales": self.scales,
            "global_scale": self.global_scale,
            "zero_points": self.zero_points,
            "format": record,
        }
        return {
            prefix + name: framework.contiguous(array)
            for name, array in arrays.items()
            if array is not None
        }

    @staticmethod
    def from_state_dict(arrays: Mapping[str, Any], prefix: str = "") -> Operand[Any]:
        """The operand that `state_dict` gave these arrays for."""
        for name in (f"{prefix}values", f"{prefix}format"):
            if name not in arrays:
                raise ValueError(f"arrays: expected one named {name}, got none")
        record = arrays[f"{prefix}format"]
        shapes = (_RECORD_SHAPE, _FIRST_RECORD_SHAPE)
        if dtype_of(f"{prefix}format", record) != I32 or shape_of(record) not in shapes:
            got = f"{record.dtype} {shape_of(record)}"
            raise ValueError(f"{prefix}format: expected int32 {_RECORD_SHAPE}, got {got}")
        layout, block_rows, block_k, rows, k, *recorded = record.tolist()
        has_scales = arrays.get(f"{prefix}scales") is not None
        if not has_scales and any(recorded or (block_rows, block_k)):
            raise ValueError(f"arrays: expected one named {prefix}scales, got none")
        if has_scales and recorded == [0]:
            raise ValueError(f"arrays: got {prefix}scales, but the operand was stored without any")
        values = arrays[f"{prefix}values"]
        extra = prefix + ("zero_points" if dtype_of("values", values) == I32 else "global_scale")
        if (arrays.get(extra) is not None) != (recorded == [2]):
            stored = "with" if recorded == [2] else "without"
            raise ValueError(f"arrays: the operand was stored {stored} {extra}")
        operand: Operand[Any] = Operand(
            values,
            arrays.get(f"{prefix}scales"),
            (block_rows or None, block_k or None),
            layout,
            None if layout == PLAIN_LAYOUT else (rows, k),
            arrays.get(f"{prefix}global_scale"),
            arrays.get(f"{prefix}zero_points"),
        )
        if operand.shape[-2:] != (rows, k):
            raise ValueError(
                f"{prefix}values: expected {rows} rows of {k} elements, got shape {operand.shape}"
            )
        return operand


def as_operand(name: str, x: Any) -> Operand[Any]:
    """An array alone has no scales."""
    if isinstance(x, Operand):
        return x
    if isinstance(x, tuple):
        raise TypeError(f"{name}: got a tuple; pass fulmen.Operand(values, scales, block)")
    _check_array(name, x, UE8M0_NAME)
    return Operand(x)


def operand_fields(x: Operand[Any]) -> tuple[object, ...]:
    """Those of `fm_operand` itself."""
    return x.values, x.scales, *x.block, x.layout


def input_fields(x: Operand[Any]) -> tuple[object, ...]:
    return *operand_fields(x), x.global_scale


def weight_fields(x: Operand[Any]) -> tuple[object, ...]:
    return *input_fields(x), x.zero_points


def check_packed_size(name: str, weight: Operand[Any], ending: Shape, source: str) -> None:
    """C knows a packed weight's size only to within its padding."""
    if weight.packed_size is not None and ending and weight.shape[-len(ending) :] != ending:
        sizes = ", ".join(map(str, ending))
        raise ValueError(f"{name}: expected shape (..., {sizes}) from {source}, got {weight.shape}")


class Encoding(NamedTuple):
    """How a call writes an operand: the dtypes of its values and scales, and its block."""

    values: int
    scales: int
    block: Block

    def __str__(self) -> str:
        return f"{NAMES[self.values]} with {NAMES[self.scales]} scales for blocks {self.block}"

    @staticmethod
    def of(x: Operand[Any]) -> Encoding | None:
        """None for an operand that is packed or has no scales."""
        if x.scales is None or x.layout != PLAIN_LAYOUT:
            return None
        return Encoding(dtype_of("values", x.values), dtype_of("scales", x.scales), x.block)

    def check(self, name: str, x: object) -> None:
        found = Encoding.of(x) if isinstance(x, Operand) else None
        if found != self:
            got = found or (
                type(x).__name__ if not isinstance(x, Operand) else "a packed or unscaled one"
            )
            error = ValueError if isinstance(x, Operand) else TypeError
            raise error(f"{name}: expected an Operand of {self}, got {got}")

    def output_fields(self, out: Any, shape: Shape, zeroed: bool = False) -> tuple[object, object]:
        """Of the values and scales of an operand of that shape, which is `out` unless None."""
        if out is not None:
            self.check("out", out)
            if out.zero_points is not None:
                raise ValueError("out: expected an Operand without zero_points")
        per_item = ELEMENTS_PER_ITEM.get(self.values, 1)
        items = (*shape[:-1], *(k // per_item for k in shape[-1:]))
        sizes = zip(shape[-2:], self.block, strict=False)
        blocks = (*shape[:-2], *(-(-size // step) if step else 1 for size, step in sizes))
        return (
            (out and out.values, self.values, items, zeroed),
            (out and out.scales, self.scales, shape_of(out.scales) if out else blocks, zeroed),
        )

    def result(self, out: Any, values: Any, scales: Any) -> Operand[Any]:
        return out or Operand(values, scales, self.block)


FP8_ACTIVATIONS = Encoding(E4M3, F32, (1, 128))
