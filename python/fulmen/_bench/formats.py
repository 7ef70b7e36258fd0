"""The indexer's number formats and cache pages, in plain PyTorch. The tests use these too."""

import torch
from torch import Tensor

from fulmen._ops.kv_cache.formats import FP4_BLOCK, Format

# Values, and their scales if they have any.
Encoded = tuple[Tensor, Tensor | None]


def ue8m0_values(exponents: Tensor) -> Tensor:
    """From ue8m0 bytes other than 0 and 255."""
    return (exponents.int() << 23).view(torch.float32)


def _encode_fp4(x: Tensor) -> Encoded:
    blocks = x.unflatten(-1, (-1, FP4_BLOCK))
    fraction, exponent = torch.frexp(blocks.abs().amax(dim=-1).clamp(min=1e-4) * (1 / 6))
    scales = (exponent + 126 + (fraction > 0.5)).byte()
    size = (blocks.abs() / ue8m0_values(scales)[..., None]).flatten(-2)
    # The codes are evenly spaced from 0 to 2, from 2 to 4, and from 4 to 6.
    steps = torch.minimum(2 * size, torch.minimum(size + 2, size / 2 + 4))
    codes = steps.round().byte() | x.signbit().byte() << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales


def fp4_values(pairs: Tensor) -> Tensor:
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
    steps = (codes & 7).float()
    size = torch.maximum(steps / 2, torch.maximum(steps - 2, 2 * (steps - 4)))
    return torch.where(codes < 8, size, -size)


def _decode_fp4(values: Tensor, scales: Tensor) -> Tensor:
    return fp4_values(values) * ue8m0_values(scales).repeat_interleave(FP4_BLOCK, dim=-1)


def encode(x: Tensor, format: Format) -> Encoded:
    """Quantizes finite float32 vectors."""
    if format == "bf16":
        return x.bfloat16(), None
    if format == "fp4":
        return _encode_fp4(x)
    scales = x.abs().amax(dim=-1).clamp(min=1e-4) * (1 / 448)
    return (x * (1 / scales)[..., None]).to(torch.float8_e4m3fn), scales


def decode(values: Tensor, scales: Tensor | None, dtype: torch.dtype = torch.float64) -> Tensor:
    if scales is None:
        return values.to(dtype)
    if values.dtype == torch.uint8:
        return _decode_fp4(values, scales).to(dtype)
    return values.to(dtype) * scales.to(dtype)[..., None]


def to_pages(values: Tensor, scales: Tensor | None, page_size: int) -> Tensor:
    """A cache whose slots hold these keys in order."""
    pages = len(values) // page_size
    if scales is None:
        return values.view(pages, page_size, -1)
    planes = [plane.view(torch.uint8).view(pages, -1) for plane in (values, scales)]
    return torch.cat(planes, dim=1).view(pages, page_size, -1)


def from_pages(cache: Tensor, dim: int) -> Encoded:
    """The key in each slot."""
    if cache.dtype == torch.bfloat16:
        return cache.flatten(0, 1), None
    pages, page_size, width = cache.shape
    key_bytes = dim if width == dim + 4 else dim // 2
    planes = cache.flatten(1).tensor_split([page_size * key_bytes], dim=1)
    values, scales = (plane.contiguous().view(pages * page_size, -1) for plane in planes)
    if key_bytes == dim:
        return values.view(torch.float8_e4m3fn), scales.view(torch.float32)[:, 0]
    return values, scales
