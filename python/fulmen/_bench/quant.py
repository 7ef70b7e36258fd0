"""Quantization cases, which memory bandwidth bounds."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import fulmen
from fulmen._bench import oracle
from fulmen._bench.workload import Source, Workload, sampled_rows

TOLERANCE = 2.0**-4  # half a step of e4m3
BLOCK_SIZE = 128


def _error(x: Tensor, got: tuple[Tensor, Tensor]) -> float:
    values, scales = got
    return max(
        oracle.row_error(
            values[row].double().view(-1, BLOCK_SIZE) * scales[row].view(-1, 1),
            x[row].view(-1, BLOCK_SIZE),
        )
        for row in sampled_rows(len(x))
    )


def _pytorch(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.view(-1, BLOCK_SIZE)
    scales = blocks.abs().amax(dim=1, keepdim=True).float().clamp_(min=1e-4) / 448
    return (blocks / scales).to(torch.float8_e4m3fn), scales


@dataclass(frozen=True)
class Quantize:
    rows: int
    width: int

    def __str__(self) -> str:
        return f"bf16 {self.rows}x{self.width} in blocks of {BLOCK_SIZE}"

    def prepare(self, source: Source, backend: str) -> Workload:
        x = source.normal(self.rows, self.width, dtype=torch.bfloat16)
        return Workload(
            run=partial(fulmen.quantize, x, block_size=BLOCK_SIZE, backend=backend),
            error=partial(_error, x),
            tolerance=TOLERANCE,
            moved_bytes=x.nbytes + x.numel() + 4 * x.numel() // BLOCK_SIZE,
            pytorch=partial(_pytorch, x),
        )
