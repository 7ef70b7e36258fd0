"""Preparation cases: DeepSeek-V3.2's steps on bf16 inputs, which memory bandwidth bounds."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import fulmen
from fulmen._bench import formats, oracle
from fulmen._bench.indexer import Inputs
from fulmen._bench.paged_indexer import DIM, PAGE_SIZE
from fulmen._bench.workload import Source, Workload, sampled_rows
from fulmen._ops.kv_cache.formats import Format, key_width

TOLERANCES = {"fp8": 2.0**-4, "fp4": 2.0**-2}  # half a step
HEADS = 64
ROPE_DIM = 64
CONTEXT = 32768


def _rope(source: Source, tokens: int) -> Inputs:
    angles = source.normal(min(tokens, CONTEXT), ROPE_DIM // 2)
    positions = torch.arange(tokens, device=source.device, dtype=torch.int32) % CONTEXT
    return {"cos": angles.cos(), "sin": angles.sin(), "positions": positions}


def _error(x: Tensor, steps: Inputs, got: formats.Encoded, slots: Tensor | None = None) -> float:
    """Of x [T, H, D], whose token t went to row `slots[t]` of the result, or else to row t."""
    values, scales = got
    assert scales is not None

    def error(row: slice) -> float:
        place = row.start if slots is None else int(slots[row])
        expected = oracle.prepare_v32(
            x[row].double(), **steps | {"positions": steps["positions"][row]}
        )
        return oracle.row_error(formats.decode(values[place], scales[place]), expected)

    return max(map(error, sampled_rows(len(x))))


def _pytorch(x: Tensor, steps: Inputs, format: Format) -> formats.Encoded:
    return formats.encode(oracle.prepare_v32(x.float(), **steps), format)


def _moved_bytes(x: Tensor, steps: Inputs, format: Format) -> int:
    written = x.numel() // DIM * key_width(DIM, format)
    return x.nbytes + sum(int(tensor.nbytes) for tensor in steps.values()) + written


@dataclass(frozen=True)
class PrepareQ:
    tokens: int
    format: Format

    def __str__(self) -> str:
        return f"bf16 T={self.tokens} H={HEADS} D={DIM}; RoPE and Hadamard; to {self.format}"

    def prepare(self, source: Source, backend: str) -> Workload:
        x = source.normal(self.tokens, HEADS, DIM, dtype=torch.bfloat16)
        steps = _rope(source, self.tokens)
        options: Inputs = {"format": self.format, "hadamard": True, "backend": backend}
        return Workload(
            run=partial(fulmen.indexer_prepare_q, x, **steps, **options),
            error=partial(_error, x, steps),
            tolerance=TOLERANCES[self.format],
            moved_bytes=_moved_bytes(x, steps, self.format),
            pytorch=partial(_pytorch, x, steps, self.format),
        )


@dataclass(frozen=True)
class PrepareK:
    """Fills a cache's pages in a shuffled order. The baseline stops before the cache."""

    tokens: int
    format: Format

    def __str__(self) -> str:
        return f"bf16 T={self.tokens} D={DIM}; norm, RoPE and Hadamard; to {self.format} pages"

    def prepare(self, source: Source, backend: str) -> Workload:
        x = source.normal(self.tokens, DIM, dtype=torch.bfloat16)
        steps = _rope(source, self.tokens)
        steps["norm_weight"], steps["norm_bias"] = source.normal(2, DIM)
        pages = self.tokens // PAGE_SIZE
        shape = fulmen.indexer_cache_shape(pages, PAGE_SIZE, DIM, format=self.format)
        slots = source.shuffled_slots(self.tokens, PAGE_SIZE)
        target = {"cache": x.new_zeros(shape, dtype=torch.uint8), "slots": slots}
        options: Inputs = {"norm": "layer", "hadamard": True, "backend": backend}
        return Workload(
            run=partial(fulmen.indexer_prepare_k, x, **target, **steps, **options),
            error=lambda cache: _error(x[:, None], steps, formats.from_pages(cache, DIM), slots),
            tolerance=TOLERANCES[self.format],
            moved_bytes=_moved_bytes(x, steps, self.format) + slots.nbytes,
            pytorch=partial(_pytorch, x[:, None], steps, self.format),
        )
