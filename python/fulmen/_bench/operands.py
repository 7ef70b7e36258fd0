"""Random GEMM operands and their meaning, in plain PyTorch. The tests use these too."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fulmen._bench import formats
from fulmen._bench.workload import Source
from fulmen._operand import Block, Operand

FLOATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "bf16": torch.bfloat16}
SCALE_FLOATS = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
}
# The standard deviation of each format's random values. FP8's fill its range, as quantized do.
DEVIATIONS = {"e4m3": 448 / 4, "e5m2": 57344 / 4, "bf16": 1.0, "fp4": 3.0, "int4": 4.6}
UE8M0_BIAS = 127


@dataclass(frozen=True)
class Format:
    values: str
    block: Block = (None, None)
    scales: str | None = None  # a key of SCALE_FLOATS, or "ue8m0"

    def __str__(self) -> str:
        block = "x".join(str(size or "all") for size in self.block)
        return f"{self.values} with {self.scales} scales {block}" if self.scales else self.values

    def random(self, source: Source, *shape: int, deviation: float = 1.0) -> Operand[Tensor]:
        """Elements of about that deviation, under scales that differ by up to a factor of 4."""
        *groups, rows, k = shape
        own = DEVIATIONS[self.values] if self.scales else deviation
        if self.values in FLOATS:
            values = source.normal(*shape).clamp_(-4, 4).mul_(own).to(FLOATS[self.values])
        elif self.values == "int4":
            values = source.bytes(*groups, rows, k // 8, 4).view(torch.int32)[..., 0]
        else:
            values = source.bytes(*groups, rows, k // 2)
        if not self.scales:
            return Operand(values)
        counts = [-(-n // b) if b else 1 for n, b in zip((rows, k), self.block, strict=True)]
        scales = source.normal(*groups, *counts).clamp_(-1, 1).exp2_().mul_(deviation / own)
        if self.scales == "ue8m0":
            return Operand(values, (scales.log2().round() + UE8M0_BIAS).byte(), self.block)
        return Operand(values, scales.to(SCALE_FLOATS[self.scales]), self.block)


BF16 = Format("bf16")
V3_ACTIVATIONS = Format("e4m3", (1, 128), "f32")
V3_WEIGHTS = Format("e4m3", (128, 128), "f32")
MXFP4 = Format("fp4", (1, 32), "ue8m0")
MXFP8 = Format("e4m3", (1, 32), "ue8m0")
NVFP4 = Format("fp4", (1, 16), "e4m3")
INT4 = Format("int4", (1, 128), "bf16")


def with_column_major_scales(x: Operand[Tensor]) -> Operand[Tensor]:
    """Each column starts on a multiple of four scales, as DeepGEMM's do."""
    if x.scales is None:
        return x
    *groups, rows, columns = x.scales.shape
    scales = x.scales.new_zeros(*groups, columns, rows + -rows % 4)[..., :rows].mT
    return Operand(x.values, scales.copy_(x.scales), x.block)


def size_in_bytes(x: Operand[Tensor]) -> int:
    return x.values.nbytes + (0 if x.scales is None else x.scales.nbytes)


def matrix(x: Operand[Tensor], group: int) -> Operand[Tensor]:
    """One of G matrices, or the only one."""
    return x.map(lambda array: array[group]) if len(x.shape) == 3 else x


def block_rows(x: Operand[Tensor], row: int) -> tuple[slice, Operand[Tensor]]:
    """The rows of a matrix that share their scales with this one: which, and as an operand."""
    step = x.block[0] or len(x.values)
    first = row // step
    rows = slice(first * step, (first + 1) * step)
    scales = None if x.scales is None else x.scales[first : first + 1]
    return rows, Operand(x.values[rows], scales, x.block)


def _values(values: Tensor) -> Tensor:
    if values.dtype == torch.uint8:
        return formats.fp4_values(values)
    if values.dtype == torch.int32:
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=values.device)
        return (values[..., None] >> shifts & 15).flatten(-2) - 8
    return values


def decode(x: Operand[Tensor], dtype: torch.dtype = torch.float64) -> Tensor:
    """The elements of an operand in the plain layout."""
    values = _values(x.values).to(dtype)
    if x.scales is None:
        return values
    scales = formats.ue8m0_values(x.scales) if x.scales.dtype == torch.uint8 else x.scales
    scales = scales.to(dtype)
    for dim, size in zip((-2, -1), x.block, strict=True):
        if size:
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
    return values * scales
