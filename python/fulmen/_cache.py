"""The indexer's paged cache; include/fulmen/paged_indexer.h gives the formats."""

from typing import Any, Literal

from fulmen._arguments import choice, integer, shape_of
from fulmen._frameworks import framework_of

Format = Literal["fp8", "fp4", "bf16"]

FP4_BLOCK = 32


def key_width(dim: int, format: Format) -> int:
    """The last dimension of a cache."""
    return choice(
        "format", format, {"fp8": dim + 4, "fp4": dim // 2 + dim // FP4_BLOCK, "bf16": dim}
    )


def indexer_cache_shape(
    pages: int, page_size: int, dim: int, *, format: Format = "fp8"
) -> tuple[int, int, int]:
    """The shape of a cache for keys of `dim` elements: of uint8, or bfloat16 in that format."""
    if integer("dim", dim, FP4_BLOCK) % FP4_BLOCK:
        raise ValueError(f"dim: expected a multiple of {FP4_BLOCK}, got {dim}")
    width = key_width(int(dim), format)
    return integer("pages", pages, 0), integer("page_size", page_size, 1), width


def without_head(cache: Any) -> Any:
    """A view of DeepGEMM's [pages, page_size, 1, bytes] as C takes it; anything else unchanged."""
    shape = shape_of(cache)
    if len(shape) != 4 or shape[2] != 1:
        return cache
    framework_of("cache", cache)  # refuses what is no array
    return cache.squeeze(2)
