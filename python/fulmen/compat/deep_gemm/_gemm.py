"""The FP8 matrix products, as DeepGEMM runs them on Hopper."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen._core.arguments import integer
from fulmen._operand import Operand
from fulmen.compat._checks import check_tensor, renaming

Pair = tuple[Tensor, Tensor]
Recipe = tuple[int, int, int]
Block = tuple[int, int]

GROUP_ALIGNMENT = 128
ROWS_AT_ONCE = 64  # that DeepGEMM multiplies if the first of them counts
DEFAULT_RECIPE = (1, 128, 128)
SCALES_ALIGNMENT = 4  # of a column, in floats

_OPERAND_NAMES = {
    "a.values": "a[0]",
    "a.scales": "a[1]",
    "b.values": "b[0]",
    "b.scales": "b[1]",
    "out": "d",
}


def get_mk_alignment_for_contiguous_layout() -> int:
    """The rows that each group of the contiguous layout is padded to a multiple of."""
    return GROUP_ALIGNMENT


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The scales in column-major order, each column on a 16-byte boundary."""
    check_tensor("sf", sf, torch.float32, "M, S", "G, M, S")
    *groups, rows, columns = sf.shape
    padded = rows + -rows % SCALES_ALIGNMENT
    if sf.stride() == (*(columns * padded for _ in groups), 1, padded):
        return sf
    return sf.new_empty(*groups, columns, padded)[..., :rows].mT.copy_(sf)


def _sizes(name: str, recipe: object, count: int) -> list[int]:
    if not isinstance(recipe, tuple | list) or len(recipe) != count:
        raise TypeError(f"{name}: expected a tuple of {count} integers, got {recipe!r}")
    return [integer(name, size, 1) for size in recipe]


def _operand(name: str, pair: Pair, block: list[int], layout: str) -> Operand[Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name}: expected a tuple (values, scales), got {type(pair).__name__}")
    values, scales = pair
    is_fp4 = isinstance(values, Tensor) and values.dtype == torch.int8
    check_tensor(f"{name}[0]", values, torch.int8 if is_fp4 else torch.float8_e4m3fn, layout)
    check_tensor(f"{name}[1]", scales, torch.float32, layout.replace("K", "S"))
    return Operand(values.view(torch.uint8) if is_fp4 else values, scales, (block[0], block[1]))


def _operands(
    a: Pair, b: Pair, layouts: tuple[str, str], recipes: tuple[object, object, object]
) -> tuple[Operand[Tensor], Operand[Tensor]]:
    recipe, recipe_a, recipe_b = recipes
    if recipe_a is None and recipe_b is None:
        a_rows, b_rows, k = _sizes("recipe", DEFAULT_RECIPE if recipe is None else recipe, 3)
        blocks = [a_rows, k], [b_rows, k]
    elif recipe is None:
        blocks = _sizes("recipe_a", recipe_a, 2), _sizes("recipe_b", recipe_b, 2)
    else:
        raise ValueError("recipe: expected None, since recipe_a or recipe_b is given")
    return _operand("a", a, blocks[0], layouts[0]), _operand("b", b, blocks[1], layouts[1])


def _check_result(d: object, layout: str) -> None:
    is_float = isinstance(d, Tensor) and d.dtype == torch.float32
    check_tensor("d", d, torch.float32 if is_float else torch.bfloat16, layout)


def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Writes a @ b.T + c to d.

    Args:
        a, b: values, float8_e4m3fn [M or N, K] or FP4 as int8 [M or N, K / 2], and float32 scales.
        d: bfloat16 or float32 [M, N].
        c: of d's dtype and shape, or d itself.
        recipe: a scale's block: the rows of a, the rows of b, and K. (1, 128, 128) if None.
        recipe_a, recipe_b: in place of `recipe`, the rows and the K of each operand's block.
        compiled_dims, disable_ue8m0_cast: not read. Nothing is compiled, and no scale is cast.
    """
    operands = _operands(a, b, ("M, K", "N, K"), (recipe, recipe_a, recipe_b))
    _check_result(d, "M, N")
    if c is not None:
        check_tensor("c", c, d.dtype, "M, N")
        if (c.shape, c.device) != (d.shape, d.device):
            expected, got = (f"{list(x.shape)} on {x.device}" for x in (d, c))
            raise ValueError(f"c: expected shape {expected} like d, got {got}")
    product = partial(fulmen.gemm, *operands, accumulate=c is not None, out=d)
    with renaming(**_OPERAND_NAMES):
        if c is not None and (c.data_ptr(), c.stride()) != (d.data_ptr(), d.stride()):
            fulmen.plan(product)  # a refusal must come before the copy
            d.copy_(c)
        product()


def _round_up(rows: Any, power_of_two: int) -> Any:
    return (rows + (power_of_two - 1)) & -power_of_two


def _with_padding(ids: Tensor) -> Tensor:
    """Gives each row of -1 the matrix of the first row that DeepGEMM multiplies with it."""
    leaders = ids[::ROWS_AT_ONCE, None].expand(-1, ROWS_AT_ONCE).flatten()[: len(ids)]
    return torch.where(ids < 0, leaders, ids)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """`fp8_gemm_nt` with b [G, N, K], of which each row of a takes one matrix.

    Args:
        grouped_layout: int32 [M], each row's matrix. Rows of -1 that pad a group to a multiple of
            64 are multiplied like its own, and the others become zeros.
        use_psum_layout: `grouped_layout` is int32 [G] instead, where each group ends. The next one
            starts at a multiple of 128, and the rows between are multiplied like the group's own.
        ensure_zero_padding: not read, as on Hopper. Those rows give zeros if they hold zeros.
        expected_m_for_psum_layout: how many rows a group usually has.
    """
    operands = _operands(a, b, ("M, K", "G, N, K"), (recipe, recipe_a, recipe_b))
    _check_result(d, "M, N")
    check_tensor("grouped_layout", grouped_layout, torch.int32, "G" if use_psum_layout else "M")
    expected = expected_m_for_psum_layout
    if expected is not None and not use_psum_layout:
        raise ValueError("expected_m_for_psum_layout: expected None without use_psum_layout")
    if expected is not None:
        expected = integer("expected_m_for_psum_layout", expected, 0) or None
    with renaming(**_OPERAND_NAMES, row_groups="grouped_layout", group_ends="grouped_layout"):
        if use_psum_layout:
            ends = _round_up(grouped_layout, GROUP_ALIGNMENT)
            fulmen.gemm(*operands, group_ends=ends, expected_rows=expected, out=d)
        else:
            fulmen.gemm(
                *operands, row_groups=_with_padding(grouped_layout), zero_skipped=True, out=d
            )


def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8_gemm_nt` of each a[g] and b[g], from [G, M, K] and [G, N, K] to [G, M, N].

    Args:
        masked_m: int32 [G], how many rows of each a[g] count. They are multiplied up to the next
            multiple of 64, and the rest of d is not written.
        expected_m: how many usually do.
    """
    operands = _operands(a, b, ("G, M, K", "G, N, K"), (recipe, recipe_a, recipe_b))
    _check_result(d, "G, M, N")
    check_tensor("masked_m", masked_m, torch.int32, "G")
    expected = integer("expected_m", expected_m, 1)
    counts, expected = _round_up(masked_m, ROWS_AT_ONCE), _round_up(expected, ROWS_AT_ONCE)
    with renaming(**_OPERAND_NAMES, group_counts="masked_m", expected_rows="expected_m"):
        fulmen.gemm(*operands, group_counts=counts, expected_rows=expected, out=d)
