"""The attention caches' formats, in plain PyTorch. The tests use these too."""

import torch
from torch import Tensor

from fulmen._ops.kv_cache.formats import FP8_KV_ROWS, KvFormat

TAIL = 64  # bf16 elements that end a row
BLOCKS = {"v32": 128, "v4": 64}  # e4m3 elements under one scale
V4_ROW_BYTES = 576


def to_pages(rows: Tensor, format: KvFormat, page_size: int) -> Tensor:
    """A cache whose slots hold these finite bf16 rows in order."""
    pages = len(rows) // page_size
    if format == "bf16":
        return rows.view(pages, page_size, -1)
    blocks = rows[:, :-TAIL].float().unflatten(1, (-1, BLOCKS[format]))
    fraction, exponent = torch.frexp((blocks.abs().amax(dim=2) / 448).clamp(min=1e-4))
    ue8m0 = exponent + 126 + (fraction > 0.5)
    scales = (ue8m0 << 23).view(torch.float32)
    codes = (blocks / scales[..., None]).to(torch.float8_e4m3fn).flatten(1).view(torch.uint8)
    tail = rows[:, -TAIL:].view(torch.uint8)
    if format == "v32":
        planes = [torch.cat([codes, scales.view(torch.uint8), tail], dim=1)]
    else:
        planes = [torch.cat([codes, tail], dim=1), torch.nn.functional.pad(ue8m0, (0, 1)).byte()]
    return torch.cat([plane.view(pages, -1) for plane in planes], dim=1).view(pages, page_size, -1)


def read(cache: Tensor, slots: Tensor) -> Tensor:
    """The bf16 rows in the slots [n] of a cache or a matrix."""
    cache = cache[:, None] if cache.ndim == 2 else cache
    _, page_size, width = cache.shape
    place = slots // page_size, slots % page_size
    if cache.dtype == torch.bfloat16:
        return cache[place]
    if cache.dtype == torch.float8_e4m3fn:
        return cache.view(torch.uint8)[place].view(cache.dtype).bfloat16()
    format = "v32" if width == FP8_KV_ROWS["v32"][1] else "v4"
    count = FP8_KV_ROWS[format][0] - TAIL
    if format == "v32":
        rows = cache[place]
        scales = rows[:, count : -2 * TAIL].view(torch.float32)
    else:
        planes = cache.flatten(1).tensor_split([page_size * V4_ROW_BYTES], dim=1)
        rows, ue8m0 = (plane.unflatten(1, (page_size, -1))[place] for plane in planes)
        scales = (ue8m0[:, :-1].int() << 23).view(torch.float32)
    codes = rows[:, :count].view(torch.float8_e4m3fn).float()
    values = codes * scales.repeat_interleave(BLOCKS[format], dim=1)
    return torch.cat([values.bfloat16(), rows[:, -2 * TAIL :].view(torch.bfloat16)], dim=1)
