"""Paged indexer cases: the last `next_n` queries of each sequence, causal, over shuffled pages."""

import math
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen._bench import formats, oracle
from fulmen._bench.indexer import TOLERANCE, Inputs, then_flashinfer
from fulmen._bench.workload import (
    Call,
    Pattern,
    Source,
    Workload,
    chunks,
    sampled_rows,
    with_pattern,
)
from fulmen._ops.kv_cache.formats import Format

PAGE_SIZE = 64
DIM = 128
CANDIDATE_SIZE = 8
RAGGED_RATIO = 128  # of the longest sequence to the shortest
DEEP_GEMM_NEXT_N = 2  # the most that it takes on Hopper
PER_QUERY = ("q", "q_scale", "weights", "lengths")


def hide_blocks(scores: Tensor, hidden: Tensor) -> Tensor:
    """Sets the blocks of candidates that bool [T, blocks] marks to -inf, in place."""
    count = min(hidden.shape[1], scores.shape[1] // CANDIDATE_SIZE)
    blocks = scores[:, : count * CANDIDATE_SIZE].unflatten(1, (count, CANDIDATE_SIZE))
    blocks.masked_fill_(hidden[:, :count, None], -torch.inf)
    return scores


def paged_topk_error(
    inputs: Inputs, sequences: Tensor, backend: str, positions: Tensor, hidden: Tensor | None = None
) -> float:
    """Of positions in each query's sequence. `hidden` is as in `hide_blocks`."""

    def error(row: slice) -> float:
        query = inputs | {name: inputs[name][row] for name in PER_QUERY if name in inputs}
        pages = math.ceil(int(query["lengths"]) / PAGE_SIZE)
        query["block_table"] = inputs["block_table"][sequences[row], :pages]
        own_scores = fulmen.paged_indexer_scores(**query, backend=backend)
        scores = oracle.paged_indexer_scores(**query)
        if hidden is not None:
            own_scores, scores = (hide_blocks(x, hidden[row]) for x in (own_scores, scores))
        return oracle.indexer_topk_error(positions[row], own_scores, scores)

    return max(map(error, sampled_rows(len(positions))))


@dataclass(frozen=True)
class PagedIndexer:
    batch: int
    keys: int
    next_n: int = 1
    heads: int = 64
    topk: int = 2048
    format: Format = "fp8"  # of both q and the cache
    ragged: bool = False
    pattern: Pattern = "normal"

    def __str__(self) -> str:
        keys = f"{self.keys // RAGGED_RATIO}..{self.keys}" if self.ragged else self.keys
        sizes = f"B={self.batch} next_n={self.next_n} S={keys} H={self.heads} k={self.topk}"
        return with_pattern(f"{self.format} pages of {PAGE_SIZE} {sizes}", self.pattern)

    def _keys(self, source: Source) -> formats.Encoded:
        count = self.batch * self.keys
        if self.pattern == "normal":
            return formats.encode(source.normal(count, DIM), self.format)
        # With one key and positive weights, a row follows the FP8 scales.
        values, _ = formats.encode(source.normal(1, DIM).repeat(count, 1), "fp8")
        return values, source.patterned(self.pattern, self.keys).repeat(self.batch)

    def _lengths(self, source: Source) -> Tensor:
        last = torch.full((self.batch,), self.keys, device=source.device)
        if self.ragged:
            ranks = source.distinct(1, self.batch, self.batch)[0]
            last = last / RAGGED_RATIO ** (ranks / (self.batch - 1))
        behind = torch.arange(self.next_n - 1, -1, -1, device=source.device)
        return (last[:, None] - behind).int().flatten()

    def _inputs(self, source: Source, keys: formats.Encoded) -> Inputs:
        queries = self.batch * self.next_n
        q, q_scale = formats.encode(source.normal(queries, self.heads, DIM), self.format)
        weights = source.normal(queries, self.heads)
        if q_scale is not None and self.format == "fp8":  # as the models fold it
            weights, q_scale = weights * q_scale, None
        pages = formats.to_pages(*keys, PAGE_SIZE)
        order = source.distinct(1, len(pages), len(pages))[0]
        inputs = {
            "q": q,
            "cache": pages[order.argsort()],
            "weights": weights if self.pattern == "normal" else weights.abs(),
            "block_table": order.view(self.batch, -1),
            "lengths": self._lengths(source),
        }
        return inputs if q_scale is None else inputs | {"q_scale": q_scale}

    def _pytorch(self, inputs: Inputs, keys: formats.Encoded) -> Call:
        """In bf16, from keys that were converted and put in order beforehand."""
        grid = (self.batch, self.next_n)
        k = formats.decode(*keys, torch.bfloat16).view(self.batch, self.keys, DIM)
        q = formats.decode(inputs["q"], inputs.get("q_scale"), torch.bfloat16).unflatten(0, grid)
        weights = inputs["weights"].bfloat16().view(*grid, 1, -1)
        lengths = inputs["lengths"].view(*grid, 1)
        positions = torch.arange(self.keys, device=k.device, dtype=torch.int32)

        def chunk(sequences: slice, queries: slice) -> Tensor:
            products = (q[sequences, queries].flatten(1, 2) @ k[sequences].mT).relu_()
            scores = (weights[sequences, queries] @ products.unflatten(1, (-1, self.heads)))[
                :, :, 0
            ]
            scores.masked_fill_(positions >= lengths[sequences, queries], -math.inf)
            indices: Tensor = scores.topk(self.topk, sorted=False).indices
            return indices

        per_query = self.heads * self.keys
        return lambda: [
            chunk(sequences, queries)
            for sequences in chunks(self.batch, self.next_n * per_query)
            for queries in chunks(self.next_n, per_query)
        ]

    def _peers(self, inputs: Inputs, source: Source) -> dict[str, Call]:
        if (
            self.format != "fp8"
            or self.next_n > DEEP_GEMM_NEXT_N
            or not source.has_peers("deep_gemm")
        ):
            return {}
        lengths = inputs["lengths"].view(self.batch, self.next_n)

        @cache  # an engine makes it once for all of a step's layers
        def schedule() -> Any:
            peer = import_module("deep_gemm")
            return peer.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, peer.get_num_sms())

        def score() -> Any:
            q, pages = inputs["q"].unflatten(0, lengths.shape), inputs["cache"].unsqueeze(2)
            return import_module("deep_gemm").fp8_paged_mqa_logits(
                q, pages, inputs["weights"], lengths, inputs["block_table"], schedule(), self.keys
            )

        return then_flashinfer(score, inputs["lengths"], self.topk, source)

    def prepare(self, source: Source, backend: str) -> Workload:
        return self.with_inputs(source, backend)[1]

    def with_inputs(self, source: Source, backend: str) -> tuple[Inputs, Workload]:
        keys = self._keys(source)
        inputs = self._inputs(source, keys)
        lengths = inputs["lengths"]
        sequences = torch.arange(len(lengths), device=source.device) // self.next_n
        keys_read = int(lengths[self.next_n - 1 :: self.next_n].sum())
        other_bytes = sum(tensor.nbytes for name, tensor in inputs.items() if name != "cache")
        return inputs, Workload(
            run=partial(fulmen.paged_indexer_topk, **inputs, topk=self.topk, backend=backend),
            error=partial(paged_topk_error, inputs, sequences, backend),
            tolerance=TOLERANCE,
            flops=2 * int(lengths.sum()) * self.heads * DIM,
            matmul="bf16" if self.format == "bf16" else "fp8",
            moved_bytes=keys_read * inputs["cache"][0, 0].nbytes
            + other_bytes
            + 4 * len(lengths) * self.topk,
            pytorch=self._pytorch(inputs, keys),
            peers=self._peers(inputs, source),
        )
