"""Compressor cases: each sequence's last token closes a window, and entries go to a V4 cache."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import fulmen
from fulmen._bench import kv_formats, oracle
from fulmen._bench.indexer import Inputs
from fulmen._bench.kv_cache import empty_cache
from fulmen._bench.prepare import ROPE_DIM, TOLERANCES
from fulmen._bench.workload import Source, Workload, sampled_rows

DIM = 512
CSA_RATIO = 4


@dataclass(frozen=True)
class Compress:
    """A prefill of whole sequences, or else one token of each, with the others in the state."""

    ratio: int
    batch: int
    tokens: int
    decode: bool = False

    def __str__(self) -> str:
        tokens = "decode" if self.decode else f"T={self.tokens}"
        return f"bf16 B={self.batch} {tokens} D={DIM} ratio={self.ratio}; to v4 pages"

    def _error(self, x: Tensor, gate: Tensor, steps: Inputs, slots: Tensor, cache: Tensor) -> float:
        expected = oracle.compress_windows(x.double(), gate.double(), **steps)
        expected = (expected[:, -1:] if self.decode else expected).flatten(0, 1)
        return max(
            oracle.row_error(kv_formats.read(cache, slots[row]), expected[row])
            for row in sampled_rows(len(slots))
        )

    def prepare(self, source: Source, backend: str) -> Workload:
        overlap = self.ratio == CSA_RATIO
        width = 2 * DIM if overlap else DIM
        history = source.normal(self.batch, self.tokens, 2 * width, dtype=torch.bfloat16)
        x, gate = history.chunk(2, dim=2)
        angles = source.normal(self.tokens, ROPE_DIM // 2)
        weights: Inputs = {
            "bias": source.normal(self.ratio, width),
            "norm_weight": source.normal(DIM),
        }
        rope: Inputs = {"cos": angles.cos(), "sin": angles.sin()}
        steps = weights | {name: table[:: self.ratio] for name, table in rope.items()}

        first = self.tokens - 1 if self.decode else 0
        positions = torch.arange(first, self.tokens, dtype=torch.int32, device=source.device)
        positions = positions.repeat(self.batch, 1)
        closes = positions % self.ratio == self.ratio - 1
        written = source.shuffled_slots(int(closes.sum()), 1)
        cache = empty_cache(x, len(written), DIM, "v4")
        inputs: Inputs = {
            "x": x[:, first:].contiguous(),
            "gate": gate[:, first:].contiguous(),
            "positions": positions,
            "state": history.clone() if self.decode else None,
            "slots": torch.full_like(positions, -1).masked_scatter(closes, written),
            "out": cache,
        }
        # In decode, the first of two overlapping windows is wanted for only half of its columns.
        read = history.nbytes // 2 if self.decode and overlap else history.nbytes
        return Workload(
            run=partial(
                fulmen.compress, **inputs, **weights, **rope, overlap=overlap, backend=backend
            ),
            error=partial(self._error, x, gate, steps, written),
            tolerance=TOLERANCES["fp8"],
            moved_bytes=read + len(written) * cache[0, 0].nbytes,
            pytorch=lambda: oracle.compress_windows(x.float(), gate.float(), **steps),
        )
