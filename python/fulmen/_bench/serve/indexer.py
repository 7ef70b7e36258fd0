"""The FP8 indexer with its top-k, in decode and in a prefill of packed requests."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

import fulmen
from fulmen._bench import formats, indexer, oracle
from fulmen._bench.indexer import TOLERANCE, Inputs
from fulmen._bench.paged_indexer import DIM, PAGE_SIZE
from fulmen._bench.serve import batches, peers
from fulmen._bench.workload import Call, Rival, Source, Workload, sampled_rows

KEY_BYTES = DIM + 4


def _queries(source: Source, count: int, heads: int) -> Inputs:
    q, q_scale = formats.encode(source.normal(count, heads, DIM), "fp8")
    assert q_scale is not None
    return {"q": q, "weights": source.normal(count, heads) * q_scale}


def _pages(source: Source, lengths: list[int], context: int) -> Inputs:
    table, pages = batches.block_table(source, lengths, context)
    keys = formats.encode(source.normal(pages * PAGE_SIZE, DIM), "fp8")
    return {"cache": formats.to_pages(*keys, PAGE_SIZE), "block_table": table}


def _error(inputs: Inputs, sequences: Tensor, backend: str, positions: Tensor) -> float:
    """Of positions in each query's sequence."""

    def error(row: slice) -> float:
        query = inputs | {name: inputs[name][row] for name in ("q", "weights", "lengths")}
        pages = math.ceil(int(query["lengths"]) / PAGE_SIZE)
        query["block_table"] = inputs["block_table"][sequences[row], :pages]
        own_scores = fulmen.paged_indexer_scores(**query, backend=backend)
        scores = oracle.paged_indexer_scores(**query)
        return oracle.indexer_topk_error(positions[row], own_scores, scores)

    return max(map(error, sampled_rows(len(positions))))


def _workload(inputs: Inputs, topk: int, sequences: Tensor, **fields: object) -> Inputs:
    """A Workload's fields. A query with no more than topk keys needs no score."""
    scored = inputs["lengths"].long() * (inputs["lengths"] > topk)
    keys = scored.new_zeros(len(inputs["block_table"]))
    keys.scatter_reduce_(0, sequences.long(), scored, "amax")
    return fields | {
        "tolerance": TOLERANCE,
        "flops": 2 * int(scored.sum()) * inputs["q"].shape[1] * DIM,
        "matmul": "fp8",
        "moved_bytes": KEY_BYTES * int(keys.sum()) + 4 * len(scored) * topk,
    }


def _rival(source: Source, prepare: Call) -> Rival | None:
    if not peers.installed(source.device, peers.DEEP_GEMM, peers.SGLANG_TOPK):
        return None
    comparison = batches.selection_difference, batches.SELECTION_TOLERANCE
    return Rival("DeepGEMM + SGLang top-k", prepare, *comparison)


@dataclass(frozen=True)
class IndexerDecode:
    lengths: tuple[int, ...]
    next_n: int
    heads: int
    topk: int
    context: int

    def __str__(self) -> str:
        batch = f"B={len(self.lengths)} next_n={self.next_n} S={batches.span(self.lengths)}"
        return f"{batch} of {self.context} H={self.heads} k={self.topk}"

    def with_inputs(self, source: Source, backend: str) -> tuple[Inputs, Workload]:
        lengths = batches.query_lengths(source, self.lengths, self.next_n)
        inputs = _queries(source, len(lengths), self.heads) | {"lengths": lengths}
        inputs |= _pages(source, list(self.lengths), self.context)
        sequences = batches.count_up(source, len(lengths)) // self.next_n
        run = partial(fulmen.paged_indexer_topk, **inputs, topk=self.topk, backend=backend)

        def error(slots: Tensor) -> float:
            positions = run()
            if not slots.equal(batches.to_slots(inputs["block_table"], positions)):
                return math.inf
            return _error(inputs, sequences, backend, positions)

        rival = _rival(source, partial(peers.indexer_decode, inputs, self.topk))
        fields = _workload(inputs, self.topk, sequences, error=error, rival=rival)
        return inputs, Workload(run=partial(run, slots=True), **fields)

    def prepare(self, source: Source, backend: str) -> Workload:
        return self.with_inputs(source, backend)[1]


@dataclass(frozen=True)
class IndexerPrefill:
    requests: tuple[tuple[int, int], ...]  # each one's past and new tokens
    heads: int
    topk: int
    context: int | None  # with one, Fulmen reads pages; the peer always gets flat keys

    def __str__(self) -> str:
        pasts, tokens = zip(*self.requests, strict=True)
        keys = f"pages of {self.context}" if self.context else "flat"
        batch = f"B={len(pasts)} T={sum(tokens)} past={batches.span(pasts)}"
        return f"{batch} {keys} H={self.heads} k={self.topk}"

    def _flat(self, source: Source, paged: Inputs, sequences: Tensor) -> Inputs:
        totals = [sum(request) for request in self.requests]
        slots = [
            batches.to_slots(row[None], batches.count_up(source, total)[None])[0]
            for row, total in zip(paged["block_table"], totals, strict=True)
        ]
        k, k_scale = formats.from_pages(paged["cache"], DIM)
        assert k_scale is not None
        starts = batches.integers(source, [0, *accumulate(totals)])[sequences]
        return {name: paged[name] for name in ("q", "weights")} | {
            "k": k.view(torch.uint8)[torch.cat(slots)].view(k.dtype),
            "k_scale": k_scale[torch.cat(slots)],
            "starts": starts,
            "ends": starts + paged["lengths"],
        }

    def prepare(self, source: Source, backend: str) -> Workload:
        totals = [sum(request) for request in self.requests]
        seen = [past + 1 + i for past, tokens in self.requests for i in range(tokens)]
        owners = [b for b, (_, tokens) in enumerate(self.requests) for _ in range(tokens)]
        sequences = batches.integers(source, owners)
        paged = _queries(source, len(seen), self.heads) | {
            "lengths": batches.integers(source, seen)
        }
        paged |= _pages(source, totals, self.context or max(totals))
        flat = self._flat(source, paged, sequences)
        rival = _rival(source, partial(peers.indexer_prefill, flat, self.topk, bool(self.context)))
        options: Inputs = {"topk": self.topk, "backend": backend}
        if self.context:
            run = partial(fulmen.paged_indexer_topk, **paged, sequences=sequences, **options)
            error = partial(_error, paged, sequences, backend)
        else:
            run = partial(fulmen.indexer_topk, **flat, **options)
            error = partial(indexer.topk_error, flat, backend)
        return Workload(run=run, **_workload(paged, self.topk, sequences, error=error, rival=rival))
