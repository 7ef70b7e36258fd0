"""Packing weights into tiles; include/fulmen/gemm_pack.h is the contract."""

from typing import Any

from fulmen._core.call import call
from fulmen._core.frameworks import Array, Shape, dtype_of
from fulmen._operand import ELEMENTS_PER_ITEM, Operand, as_operand, operand_fields

TILES_LAYOUT = 1
TILE_ROWS, TILE_ROW_BYTES = 64, 128


def _tiled_shapes(weights: Operand[Any]) -> tuple[Shape, Shape]:
    """Of the values and the scales."""
    if len(weights.shape) < 2:
        return (), ()  # the library refuses these
    *groups, rows, k = weights.shape
    block_rows, block_k = weights.block
    items = TILE_ROW_BYTES // weights.values.itemsize
    tile_k = items * ELEMENTS_PER_ITEM.get(dtype_of("weights", weights.values), 1)
    down = (*groups, -(-rows // TILE_ROWS))
    run = tile_k // block_k if block_k and tile_k % block_k == 0 else 1
    runs = -(-k // (block_k * run)) if block_k else min(k, 1)
    scale_rows = TILE_ROWS if block_rows and block_rows % TILE_ROWS else 1
    return (*down, -(-k // tile_k), TILE_ROWS * items), (*down, runs, scale_rows * run)


def pack(
    weights: Operand[Array] | Array,
    *,
    out: Operand[Array] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Operand[Array]:
    """Returns the weights in tiles that lie together in memory, for `gemm` and `moe_layer`.

    It moves bytes without changing any, and is optional. The result's `layout` is its format
    version, which every later release reads, on any device; `Operand.state_dict` stores it.
    A `global_scale` and `zero_points` are shared, not copied.

    Args:
        weights: [N, K] or [G, N, K], in any format of `gemm`'s b.
    """
    plain: Operand[Any] = as_operand("weights", weights)
    description = (plain.block, TILES_LAYOUT, plain.shape[-2:])
    if out is not None:
        if not isinstance(out, Operand):
            raise TypeError(f"out: expected an Operand, got {type(out).__name__}")
        same_parts = (out.scales is None) == (plain.scales is None)
        for name in "global_scale", "zero_points":
            if getattr(out, name) is not getattr(plain, name):
                raise ValueError(f"out: expected an Operand that shares the weights' {name}")
        if not same_parts or (out.block, out.layout, out.packed_size) != description:
            raise ValueError("out: expected an Operand packed from weights of this shape and block")
    values_shape, scales_shape = _tiled_shapes(plain)
    values = (out and out.values, dtype_of("weights", plain.values), values_shape)
    scales = None
    if plain.scales is not None:
        scales = (out and out.scales, dtype_of("weights", plain.scales), scales_shape)
    fields = (*operand_fields(plain), *plain.block, TILES_LAYOUT, values, scales)
    written = call("gemm_pack", backend, threads, *fields)
    arrays = written if scales else (written, None)
    rows, k = plain.shape[-2:]
    return out or Operand(
        arrays[0],
        arrays[1],
        plain.block,
        TILES_LAYOUT,
        (rows, k),
        plain.global_scale,
        plain.zero_points,
    )
