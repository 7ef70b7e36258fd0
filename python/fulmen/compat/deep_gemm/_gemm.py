"""The matrix products, as DeepGEMM runs them on Hopper."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import fulmen
from fulmen._core.arguments import integer
from fulmen._operand import Operand
from fulmen.compat._checks import check_tensor, renaming
from fulmen.compat.deep_gemm._layout import (
    align,
    get_mk_alignment_for_contiguous_layout,
    get_mn_major_tma_aligned_tensor,
)

Pair = tuple[Tensor, Tensor]
Recipe = tuple[int, int, int]
Block = tuple[int, int]
Operands = tuple[Operand[Tensor], Operand[Tensor]] | tuple[Tensor, Tensor]

ROWS_AT_ONCE = 64  # that DeepGEMM multiplies if the first of them counts
DEFAULT_RECIPE = (1, 128, 128)

_OPERAND_NAMES = {
    "a.values": "a[0]",
    "a.scales": "a[1]",
    "b.values": "b[0]",
    "b.scales": "b[1]",
    "out": "d",
}
_TENSOR_NAMES = {"a.values": "a", "b.values": "b", "out": "d"}


def _sizes(name: str, recipe: object, count: int) -> list[int]:
    if not isinstance(recipe, tuple | list) or len(recipe) != count:
        raise TypeError(f"{name}: expected a tuple of {count} integers, got {recipe!r}")
    return [integer(name, size, 1) for size in recipe]


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Recipe | Block,
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """Checks an operand's float32 scales, and lays them out as DeepGEMM does on Hopper: those of
    single rows as `get_mn_major_tma_aligned_tensor`, and any others as they are.

    Args:
        mn, k: the operand's rows, and the elements of each.
        recipe: as in `fp8_gemm_nt`, where `is_sfa` says whether these are a's scales; or a pair.
        disable_ue8m0_cast, psum_layout: not read, since no scale is cast.
    """
    sizes = _sizes("recipe", recipe, 2 if is_sfa is None else 3)
    block_rows, block_k = sizes[0 if is_sfa is None or is_sfa else 1], sizes[-1]
    groups = () if num_groups is None else (integer("num_groups", num_groups, 0),)
    check_tensor("sf", sf, torch.float32, "G, M, S" if groups else "M, S")
    shape = [*groups, -(-integer("mn", mn, 0) // block_rows), -(-integer("k", k, 0) // block_k)]
    if list(sf.shape) != shape:
        raise ValueError(f"sf: expected shape {shape} from mn, k and recipe, got {list(sf.shape)}")
    return get_mn_major_tma_aligned_tensor(sf) if block_rows == 1 else sf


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


def _bf16_operands(a: Tensor, b: Tensor, layouts: tuple[str, str]) -> Operands:
    check_tensor("a", a, torch.bfloat16, layouts[0])
    check_tensor("b", b, torch.bfloat16, layouts[1])
    return a, b


def _names(operands: Operands) -> dict[str, str]:
    return _TENSOR_NAMES if isinstance(operands[0], Tensor) else _OPERAND_NAMES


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
    _product(_operands(a, b, ("M, K", "N, K"), (recipe, recipe_a, recipe_b)), d, c)


def bf16_gemm_nt(
    a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk"
) -> None:
    """`fp8_gemm_nt` of bfloat16 tensors."""
    _product(_bf16_operands(a, b, ("M, K", "N, K")), d, c)


def _product(operands: Operands, d: Tensor, c: Tensor | None) -> None:
    _added_to(partial(fulmen.gemm, *operands), _names(operands), d, c, "M, N")


def _added_to(
    multiply: Callable[..., object], names: dict[str, str], d: Tensor, c: Tensor | None, layout: str
) -> None:
    _check_result(d, layout)
    if c is not None:
        check_tensor("c", c, d.dtype, layout)
        if (c.shape, c.device) != (d.shape, d.device):
            expected, got = (f"{list(x.shape)} on {x.device}" for x in (d, c))
            raise ValueError(f"c: expected shape {expected} like d, got {got}")
    product = partial(multiply, accumulate=c is not None, out=d)
    with renaming(**names):
        if c is not None and (c.data_ptr(), c.stride()) != (d.data_ptr(), d.stride()):
            fulmen.plan(product)  # a refusal must come before the copy
            d.copy_(c)
        product()


def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = DEFAULT_RECIPE,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """`fp8_gemm_nt` of each a[:, h] and b[h], from [B, H, R] and [H, D, R] to [B, H, D].

    Args:
        expr: "bhr,hdr->bhd".
        use_128x4_sfd_layout: False, since an FP8 `d` is Blackwell's.
    """
    if expr != "bhr,hdr->bhd":
        raise ValueError(f"expr: expected 'bhr,hdr->bhd', got {expr!r}")
    if use_128x4_sfd_layout:
        raise ValueError("use_128x4_sfd_layout: expected False, since d cannot be FP8")
    operands = _operands(a, b, ("B, H, K", "H, D, K"), (recipe, None, None))
    _added_to(partial(fulmen.grouped_linear, *operands), _OPERAND_NAMES, d, c, "B, H, D")


def tf32_hc_prenorm_gemm(
    a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None
) -> None:
    """Writes a @ b.T to d, and the sum of squares of each row of a to sqr_sum.

    Args:
        a, b: bfloat16 [M, K], and float32 [N, K] with N at most 32.
        d, sqr_sum: float32 [M, N] and [M].
        num_splits: those two start with a dimension of this size, over which the caller sums. The
            first split gets the whole, and the others zeros.
    """
    splits = "" if num_splits is None else "num_splits, "
    check_tensor("a", a, torch.bfloat16, "M, K")
    check_tensor("b", b, torch.float32, "N, K")
    check_tensor("d", d, torch.float32, f"{splits}M, N")
    check_tensor("sqr_sum", sqr_sum, torch.float32, f"{splits}M")
    if splits and not integer("num_splits", num_splits, 1) == len(d) == len(sqr_sum):
        sizes = f"{len(d)} and {len(sqr_sum)}"
        raise ValueError(f"num_splits: expected that of d and sqr_sum, {sizes}, got {num_splits}")
    with renaming(x="a", fn="b", out="d", squares="sqr_sum"):
        fulmen.mhc_project(a, b, out=(d[0], sqr_sum[0]) if splits else (d, sqr_sum))
    if splits:
        d[1:].zero_()
        sqr_sum[1:].zero_()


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
            starts at a multiple of `get_mk_alignment_for_contiguous_layout`, and the rows between
            are multiplied like the group's own.
        ensure_zero_padding: not read, as on Hopper. Those rows give zeros if they hold zeros.
        expected_m_for_psum_layout: how many rows a group usually has.
    """
    operands = _operands(a, b, ("M, K", "G, N, K"), (recipe, recipe_a, recipe_b))
    _contiguous(operands, d, grouped_layout, use_psum_layout, expected_m_for_psum_layout)


def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """`m_grouped_fp8_gemm_nt_contiguous` of bfloat16 tensors."""
    operands = _bf16_operands(a, b, ("M, K", "G, N, K"))
    _contiguous(operands, d, grouped_layout, use_psum_layout, expected_m_for_psum_layout)


def _contiguous(
    operands: Operands,
    d: Tensor,
    grouped_layout: Tensor,
    use_psum_layout: bool,
    expected: int | None,
) -> None:
    _check_result(d, "M, N")
    check_tensor("grouped_layout", grouped_layout, torch.int32, "G" if use_psum_layout else "M")
    if expected is not None and not use_psum_layout:
        raise ValueError("expected_m_for_psum_layout: expected None without use_psum_layout")
    if expected is not None:
        expected = integer("expected_m_for_psum_layout", expected, 0) or None
    with renaming(**_names(operands), row_groups="grouped_layout", group_ends="grouped_layout"):
        if use_psum_layout:
            ends = align(grouped_layout, get_mk_alignment_for_contiguous_layout())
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
    _masked(operands, d, masked_m, expected_m)


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    """`m_grouped_fp8_gemm_nt_masked` of bfloat16 tensors."""
    _masked(_bf16_operands(a, b, ("G, M, K", "G, N, K")), d, masked_m, expected_m)


def _masked(operands: Operands, d: Tensor, masked_m: Tensor, expected_m: int) -> None:
    _check_result(d, "G, M, N")
    check_tensor("masked_m", masked_m, torch.int32, "G")
    expected = integer("expected_m", expected_m, 1)
    counts, expected = align(masked_m, ROWS_AT_ONCE), align(expected, ROWS_AT_ONCE)
    with renaming(**_names(operands), group_counts="masked_m", expected_rows="expected_m"):
        fulmen.gemm(*operands, group_counts=counts, expected_rows=expected, out=d)
