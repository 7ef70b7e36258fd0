"""Paged caches; include/fulmen/paged_indexer.h and kv_cache.h give the formats."""

from typing import Any, Literal

from fulmen._core.arguments import choice, integer, shape_of
from fulmen._core.frameworks import dtype_of, framework_of

Format = Literal["fp8", "fp4", "bf16"]
KvFormat = Literal["v32", "v4", "bf16"]

FP4_BLOCK = 32
# The elements and the bytes of a row.
FP8_KV_ROWS = {"v32": (576, 656), "v4": (512, 584)}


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


def kv_cache_shape(
    pages: int, page_size: int, dim: int, *, format: KvFormat
) -> tuple[int, int, int]:
    """The shape of a cache for attention rows of `dim` elements: of uint8, or bfloat16 in that
    format. "v32" holds DeepSeek-V3.2's and GLM-5's rows of 576, and "v4" DeepSeek-V4's of 512."""
    dim = integer("dim", dim, 1)
    held, width = choice("format", format, FP8_KV_ROWS | {"bf16": (dim, dim)})
    if dim != held:
        raise ValueError(f"dim: expected {held} for format {format}, got {dim}")
    return integer("pages", pages, 0), integer("page_size", page_size, 1), width


def without_head(cache: Any, name: str = "cache") -> Any:
    """A view of [pages, page_size, 1, bytes], the shape in DeepGEMM and FlashMLA, as C takes it;
    anything else unchanged."""
    if getattr(cache, "ndim", 0) != 4 or shape_of(cache)[2:3] != (1,):
        return cache
    framework_of(name, cache)  # refuses what is no array
    return cache.squeeze(2)


def written_field(name: str, cache: object) -> tuple[object, int, object]:
    """The output field of a cache, which has the dtype and shape that its owner gave it."""
    pages = without_head(cache, name)
    return pages, dtype_of(name, pages), shape_of(pages)
