"""Paged caches; include/fulmen/paged_indexer.h and kv_cache.h give the formats."""

from typing import Any, Literal, get_args

from fulmen._core.arguments import choice, integer, shape_of
from fulmen._core.frameworks import dtype_of, framework_of

Format = Literal["fp8", "fp4", "bf16"]
KvFormat = Literal[
    "bf16", "e4m3", "v32", "v32_no_rope", "v4", "v41", "v41_fp4", "v41_planar", "v41_fp4_planar"
]

FP4_BLOCK = 32
# The elements and the bytes of a row, in the uint8 formats that its size tells, and in all.
FP8_KV_ROWS = {"v32": (576, 656), "v4": (512, 584)}
U8_KV_ROWS = (
    FP8_KV_ROWS
    | dict.fromkeys(("v32_no_rope", "v41", "v41_planar"), (512, 528))
    | dict.fromkeys(("v41_fp4", "v41_fp4_planar"), (512, 288))
)
_KV_FORMAT_NUMBERS = {name: number for number, name in enumerate(get_args(KvFormat), start=1)}


def kv_format_number(name: str, format: KvFormat | None) -> int:
    """FM_KV_*."""
    return 0 if format is None else choice(name, format, _KV_FORMAT_NUMBERS)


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
    """The shape of a cache for attention rows of `dim` elements: "v32" holds 576, and the
    others of uint8 hold 512. "bf16" and "e4m3" hold any number, in those dtypes."""
    dim = integer("dim", dim, 1)
    held, width = choice("format", format, U8_KV_ROWS | {"bf16": (dim, dim), "e4m3": (dim, dim)})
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
