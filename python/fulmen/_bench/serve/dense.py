"""Causal dense attention over shuffled pages, for a batch of unequal requests."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

import fulmen
from fulmen._bench import dense
from fulmen._bench.attention import TOLERANCE, VALUE_DIM
from fulmen._bench.indexer import Inputs
from fulmen._bench.paged_indexer import PAGE_SIZE
from fulmen._bench.serve import batches, peers
from fulmen._bench.workload import Rival, Source, Workload

LATENT_DIM = 576
FP8_SCALE = 1 / 64


@dataclass(frozen=True)
class Dense:
    requests: tuple[tuple[int, int], ...]  # each one's past and new tokens
    heads: int
    kv_heads: int
    dim: int  # LATENT_DIM is MLA's, whose values begin its keys
    context: int
    fp8: bool = False  # throughout, as FlashAttention-3 has it

    def __str__(self) -> str:
        pasts, tokens = zip(*self.requests, strict=True)
        batch = f"B={len(pasts)} n={batches.span(tokens)} past={batches.span(pasts)}"
        sizes = f"Hq={self.heads} Hkv={self.kv_heads} D={self.dim}"
        return f"{'fp8' if self.fp8 else 'bf16'} {batch} of {self.context} {sizes}"

    def _inputs(self, source: Source) -> Inputs:
        def rows(*shape: int) -> Tensor:
            x = source.normal(*shape, self.dim, dtype=torch.bfloat16)
            return x.div_(FP8_SCALE).clamp_(-448, 448).to(torch.float8_e4m3fn) if self.fp8 else x

        totals = [sum(request) for request in self.requests]
        offsets = [0, *accumulate(tokens for _, tokens in self.requests)]
        table, pages = batches.block_table(source, totals, self.context)
        keys = rows(pages, PAGE_SIZE, self.kv_heads)
        inputs = {
            "q": rows(offsets[-1], self.heads),
            "k_cache": keys,
            "v_cache": keys[..., :VALUE_DIM] if self.dim == LATENT_DIM else rows(*keys.shape[:3]),
            "block_table": table,
            "kv_lengths": batches.integers(source, totals),
            "q_offsets": batches.integers(source, offsets),
        }
        if self.fp8:
            inputs["q_scale"] = torch.tensor(FP8_SCALE, device=source.device)
            inputs["kv_scales"] = inputs["q_scale"].repeat(pages, self.kv_heads, 2)
        return inputs

    def prepare(self, source: Source, backend: str) -> Workload:
        inputs, latent = self._inputs(source), self.dim == LATENT_DIM
        places = [(b, past + 1 + i) for b, (past, n) in enumerate(self.requests) for i in range(n)]
        tolerance = dense.FP8_PROBABILITIES_TOLERANCE if self.fp8 else TOLERANCE
        rival = Rival(
            "FlashMLA" if latent else "FlashAttention-3",
            partial(peers.latent_decode if latent else peers.dense_attention, inputs),
            batches.attention_difference,
            2 * tolerance,
        )
        q, width = inputs["q"], inputs["v_cache"].shape[-1]
        row_bytes = self.kv_heads * self.dim * q.itemsize * (1 if latent else 2)
        return Workload(
            run=partial(
                fulmen.paged_attention, **inputs, fp8_probabilities=self.fp8, backend=backend
            ),
            error=partial(dense.paged_error, inputs, places.__getitem__),
            tolerance=tolerance,
            flops=2 * sum(seen for _, seen in places) * self.heads * (self.dim + width),
            matmul="fp8" if self.fp8 else "bf16",
            moved_bytes=sum(map(sum, self.requests)) * row_bytes
            + q.nbytes
            + 2 * q[..., :width].numel(),
            rival=rival if source.has_peers("vllm") else None,
        )
