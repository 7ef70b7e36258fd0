"""The FP8 indexer with its top-k, in decode and in a prefill of packed requests."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

import fulmen
from fulmen._bench import formats, indexer
from fulmen._bench.indexer import TOLERANCE, Inputs
from fulmen._bench.paged_indexer import CANDIDATE_SIZE, DIM, PAGE_SIZE, paged_topk_error
from fulmen._bench.serve import batches, peers
from fulmen._bench.workload import Call, Rival, Source, Workload

KEY_BYTES = DIM + 4


def _queries(source: Source, count: int, heads: int) -> Inputs:
    q, q_scale = formats.encode(source.normal(count, heads, DIM), "fp8")
    assert q_scale is not None
    return {"q": q, "weights": source.normal(count, heads) * q_scale}


def _pages(source: Source, lengths: list[int], context: int) -> Inputs:
    table, pages = batches.block_table(source, lengths, context)
    keys = formats.encode(source.normal(pages * PAGE_SIZE, DIM), "fp8")
    return {"cache": formats.to_pages(*keys, PAGE_SIZE), "block_table": table}


def _flat(source: Source, paged: Inputs, totals: list[int], sequences: Tensor) -> Inputs:
    """The same keys, one sequence after another."""
    rows = [
        batches.to_slots(row[None], batches.count_up(source, total)[None])[0]
        for row, total in zip(paged["block_table"], totals, strict=True)
    ]
    slots = torch.cat(rows)
    k, k_scale = formats.from_pages(paged["cache"], DIM)
    assert k_scale is not None
    starts = batches.integers(source, [0, *accumulate(totals)])[sequences]
    return {name: paged[name] for name in ("q", "weights")} | {
        "k": k.view(torch.uint8)[slots].view(k.dtype),
        "k_scale": k_scale[slots],
        "starts": starts,
        "ends": starts + paged["lengths"],
    }


def _candidates(source: Source, seen: Tensor, count: int) -> tuple[Tensor | None, Tensor | None]:
    """Each query's blocks, and the mask of its others."""
    if not count:
        return None, None
    blocks = -(-seen // CANDIDATE_SIZE)
    listed = batches.best_keys(source, blocks, count, shared=True)
    hidden = seen.new_ones(len(seen), int(blocks.max()), dtype=torch.bool)
    return listed, hidden.scatter_(1, listed.where(listed >= 0, listed[:, :1]).long(), False)


def _among(candidates: int) -> str:
    return f" among {candidates} blocks" if candidates else ""


def _workload(
    inputs: Inputs,
    topk: int,
    sequences: Tensor,
    run: Call,
    error: Callable[[Tensor], float],
    rival: Rival | None,
    candidates: int,
) -> Workload:
    """A query with no more than topk keys needs no score."""
    scored = inputs["lengths"].long() * (inputs["lengths"] > topk)
    if candidates:
        scored.clamp_(max=candidates * CANDIDATE_SIZE)
    keys = scored.new_zeros(len(inputs["block_table"]))
    keys.scatter_reduce_(0, sequences.long(), scored, "amax")
    return Workload(
        run=run,
        error=error,
        tolerance=TOLERANCE,
        flops=2 * int(scored.sum()) * inputs["q"].shape[1] * DIM,
        matmul="fp8",
        moved_bytes=KEY_BYTES * int(keys.sum()) + 4 * len(scored) * topk,
        rival=rival,
    )


def _rival(source: Source, prepare: Call) -> Rival | None:
    if not source.has_peers("vllm", "sglang"):
        return None
    comparison = batches.selection_difference, batches.SELECTION_TOLERANCE
    return Rival("DeepGEMM + SGLang top-k", prepare, *comparison)


def _candidate_rival(
    source: Source, inputs: Inputs, topk: int, blocks: Tensor | None
) -> Rival | None:
    if blocks is None or not source.has_peers(f"{peers.V41_DECODE}.topk"):
        return None

    def difference(slots: Tensor, positions: Tensor) -> float:
        theirs = batches.to_slots(inputs["block_table"], positions)
        return batches.selection_difference(slots, theirs)

    prepare = partial(peers.candidate_decode, inputs, topk, blocks)
    return Rival("vLLM's V4.1 indexer", prepare, difference, batches.SELECTION_TOLERANCE)


@dataclass(frozen=True)
class IndexerDecode:
    lengths: tuple[int, ...]
    next_n: int
    heads: int
    topk: int
    context: int
    candidates: int = 0

    def __str__(self) -> str:
        batch = batches.describe(self.lengths, self.next_n)
        return f"{batch} of {self.context} H={self.heads} k={self.topk}{_among(self.candidates)}"

    def with_inputs(self, source: Source, backend: str) -> tuple[Inputs, Workload]:
        lengths = batches.query_lengths(source, self.lengths, self.next_n)
        inputs = _queries(source, len(lengths), self.heads) | {"lengths": lengths}
        inputs |= _pages(source, list(self.lengths), self.context)
        sequences = batches.count_up(source, len(lengths)) // self.next_n
        blocks, hidden = _candidates(source, lengths, self.candidates)
        options: Inputs = {"topk": self.topk, "candidates": blocks, "backend": backend}
        run = partial(fulmen.paged_indexer_topk, **inputs, **options)

        def error(slots: Tensor) -> float:
            positions = run()
            if not slots.equal(batches.to_slots(inputs["block_table"], positions)):
                return math.inf
            return paged_topk_error(inputs, sequences, backend, positions, hidden)

        rival = _rival(source, partial(peers.indexer_decode, inputs, self.topk, hidden))
        timed = partial(run, slots=True)
        work = _workload(inputs, self.topk, sequences, timed, error, rival, self.candidates)
        return inputs, replace(
            work, other_rival=_candidate_rival(source, inputs, self.topk, blocks)
        )

    def prepare(self, source: Source, backend: str) -> Workload:
        return self.with_inputs(source, backend)[1]


@dataclass(frozen=True)
class IndexerPrefill:
    requests: tuple[tuple[int, int], ...]  # each one's past and new tokens
    heads: int
    topk: int
    context: int | None  # with one, Fulmen reads pages; the peer always gets flat keys
    candidates: int = 0  # with pages only

    def __str__(self) -> str:
        pasts, tokens = zip(*self.requests, strict=True)
        keys = f"pages of {self.context}" if self.context else "flat"
        batch = f"B={len(pasts)} T={sum(tokens)} past={batches.span(pasts)}"
        return f"{batch} {keys} H={self.heads} k={self.topk}{_among(self.candidates)}"

    def prepare(self, source: Source, backend: str) -> Workload:
        totals = [sum(request) for request in self.requests]
        seen = [past + 1 + i for past, tokens in self.requests for i in range(tokens)]
        owners = [b for b, (_, tokens) in enumerate(self.requests) for _ in range(tokens)]
        sequences = batches.integers(source, owners)
        paged = _queries(source, len(seen), self.heads) | {
            "lengths": batches.integers(source, seen)
        }
        paged |= _pages(source, totals, self.context or max(totals))
        flat = _flat(source, paged, totals, sequences)
        blocks, hidden = _candidates(source, paged["lengths"], self.candidates)
        peer = partial(peers.indexer_prefill, flat, self.topk, bool(self.context), hidden)
        options: Inputs = {"topk": self.topk, "candidates": blocks, "backend": backend}
        if self.context:
            run = partial(fulmen.paged_indexer_topk, **paged, sequences=sequences, **options)
            error = partial(paged_topk_error, paged, sequences, backend, hidden=hidden)
        else:
            run = partial(fulmen.indexer_topk, **flat, **options)
            error = partial(indexer.topk_error, flat, backend)
        return _workload(
            paged, self.topk, sequences, run, error, _rival(source, peer), self.candidates
        )
