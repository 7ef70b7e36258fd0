"""How DeepGEMM wants scales and groups of rows to lie in memory on Hopper."""

from typing import Any

import torch
from torch import Tensor

from fulmen._core.arguments import integer
from fulmen.compat._checks import check_tensor

BEST_GROUP_ALIGNMENT = 128
TMA_ALIGNMENT = 16  # bytes

_settings = {"group_alignment": BEST_GROUP_ALIGNMENT}


def align(x: Any, y: int) -> Any:
    """x, which may be a tensor, rounded up to a multiple of y."""
    return x - x % -y


def get_mk_alignment_for_contiguous_layout() -> int:
    """The rows that each group of the contiguous layout is padded to a multiple of."""
    return _settings["group_alignment"]


def set_mk_alignment_for_contiguous_layout(value: int) -> None:
    """Says where the groups of `use_psum_layout` start. Any alignment gives the right result."""
    _settings["group_alignment"] = integer("value", value, 1)


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """The fastest alignment, which as in DeepGEMM on Hopper does not depend on the sizes."""
    return BEST_GROUP_ALIGNMENT


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """The fewest elements, from x up, that end on a 16-byte boundary."""
    if TMA_ALIGNMENT % integer("element_size", element_size, 1):
        raise ValueError(f"element_size: expected a divisor of {TMA_ALIGNMENT}, got {element_size}")
    return int(align(integer("x", x, 0), TMA_ALIGNMENT // element_size))


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The scales in column-major order, each column on a 16-byte boundary."""
    check_tensor("sf", sf, torch.float32, "M, S", "G, M, S")
    *groups, rows, columns = sf.shape
    padded = align(rows, TMA_ALIGNMENT // sf.itemsize)
    if sf.stride() == (*(columns * padded for _ in groups), 1, padded):
        return sf
    return sf.new_empty(*groups, columns, padded)[..., :rows].mT.copy_(sf)
