"""Contiguous keys and values, described as the pages that dense attention takes."""

import math
from typing import Any

from fulmen._core.arguments import integer, shape_of
from fulmen._core.frameworks import Shape, broadcast, framework_of, reshaped


def check_sequences(q: Any, k: Any, q_offsets: Any, kv_offsets: Any, kv_lengths: Any) -> None:
    """C would share out rows evenly where the counts differ, which here is always a mistake."""
    q_shape, k_shape = shape_of(q), shape_of(k)
    if len(q_shape) not in (3, 4) or len(k_shape) not in (3, 4):
        return  # the library refuses these
    if q_offsets is None:
        count = q_shape[0] if len(q_shape) == 4 else 1
        source = f"q of shape {q_shape} without q_offsets"
    elif len(shape_of(q_offsets)) == 1 and len(q_offsets):
        count, source = len(q_offsets) - 1, "q_offsets"
    else:
        return
    expected = f"B = {count} from {source}"
    if len(k_shape) == 4:
        if kv_offsets is not None:
            raise ValueError("kv_offsets: expected None, since k is a batch [B, S, Hkv, D]")
        if k_shape[0] != count:
            raise ValueError(f"k: expected {expected}, got shape {k_shape}")
    elif kv_offsets is None and count != 1:
        raise ValueError(f"kv_offsets: expected [B + 1] for a packed k, with {expected}, got none")
    for name, array, size in (
        ("kv_offsets", kv_offsets, count + 1),
        ("kv_lengths", kv_lengths, count),
    ):
        if array is not None and shape_of(array) != (size,):
            raise ValueError(
                f"{name}: expected shape ({size},) for {expected}, got {shape_of(array)}"
            )


def with_merged_rows(q: Any) -> Any:
    """Copies a batch whose first two dimensions do not step through memory as one."""
    shape = shape_of(q)
    if len(shape) != 4:
        return q
    return reshaped("q", q, (shape[0] * shape[1], *shape[2:])).reshape(shape)


def _scales_shape(kv_scales: Any, allowed: list[Shape], reason: str) -> None:
    framework_of("kv_scales", kv_scales)  # refuses what is no array
    if shape_of(kv_scales) not in allowed:
        shapes = " or ".join(map(str, allowed))
        raise ValueError(f"kv_scales: expected shape {shapes} {reason}, got {shape_of(kv_scales)}")


def _cut(name: str, array: Any, pages: int, page_size: int) -> Any:
    view = framework_of(name, array).view(array, (pages, page_size, *shape_of(array)[-2:]))
    if view is None:
        raise ValueError(
            f"{name}: with a block_size, expected B and S to step through memory as one"
        )
    return view


def _common_divisor(keys: int, block_size: int) -> int:
    """The greatest. It asks only what divides `keys`, so a traced graph serves other counts too."""
    if keys % block_size == 0:
        return block_size
    divisor, factor = 1, 2
    while block_size > 1:
        if block_size % factor:
            factor = factor + 1 if factor * factor < block_size else block_size
            continue
        block_size //= factor
        if keys % (divisor * factor) == 0:
            divisor *= factor
    return divisor


def as_pages(k: Any, v: Any, kv_scales: Any, block_size: int | None) -> tuple[Any, Any, Any]:
    """Views of k and v, and a scale for each of their pages and heads."""
    shape = shape_of(k)
    if kv_scales is None and block_size is not None:
        raise ValueError("block_size: expected None without kv_scales")
    if kv_scales is None or len(shape) not in (3, 4):
        return k, v, kv_scales
    *batch, keys, heads, _ = shape
    if block_size is None:
        allowed: list[Shape] = [(2,), (heads, 2), *[(size, heads, 2) for size in batch]]
        _scales_shape(kv_scales, allowed, "without a block_size")
        return k, v, broadcast("kv_scales", kv_scales, (shape[0], heads, 2))

    block_size = integer("block_size", block_size, 1)
    blocks = -(-keys // block_size)
    _scales_shape(kv_scales, [(*batch, blocks, heads, 2)], f"for blocks of {block_size}")
    if shape_of(v)[:-1] != shape[:-1]:
        raise ValueError(f"v: expected k's shape {shape} but for its width, got {shape_of(v)}")
    # Pages are whole, so a short last block takes smaller ones, which repeat their block's scales.
    if keys < block_size:
        block_size = page_size = max(keys, 1)
    else:
        page_size = _common_divisor(keys, block_size)
    count, each, repeats = math.prod(batch), keys // page_size, block_size // page_size
    scales = reshaped("kv_scales", kv_scales, (count, blocks, 1, heads, 2))
    scales = broadcast("kv_scales", scales, (count, blocks, repeats, heads, 2))
    scales = scales.reshape(count, blocks * repeats, heads, 2)[:, :each]
    pages = count * each
    k, v = _cut("k", k, pages, page_size), _cut("v", v, pages, page_size)
    return k, v, scales.reshape(pages, heads, 2)
