"""Sparse attention: a causal prefill on bf16 or FP8 rows, and decode from FP8 pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import fulmen
from fulmen._bench import attention, kv_formats
from fulmen._bench.dense import FP8_PROBABILITIES_TOLERANCE
from fulmen._bench.indexer import Inputs
from fulmen._bench.paged_attention import DIMS, random_cache
from fulmen._bench.paged_indexer import PAGE_SIZE
from fulmen._bench.serve import batches, peers
from fulmen._bench.workload import Call, Rival, Source, Workload
from fulmen._ops.kv_cache.formats import KvFormat

WINDOW = 128
FP4_BLOCK = 16
DISTINCT_PAGES = 256  # a cache of gigabytes repeats these, which saves quantizing it
V4_PAGE_ALIGNMENT = 576  # as in vLLM


def _workload(source: Source, backend: str, inputs: Inputs, prepare_rival: Call) -> Workload:
    q, kv = inputs["q"], inputs["kv"]
    prefixes = ["", "extra_"] if "extra_kv" in inputs else [""]
    read = [inputs[f"{p}indices"][inputs[f"{p}indices"] >= 0] for p in prefixes]
    row_bytes = [inputs[f"{p}kv"].shape[-1] * kv.element_size() for p in prefixes]
    rival = Rival("FlashMLA", prepare_rival, batches.attention_difference, 2 * attention.TOLERANCE)
    return Workload(
        run=partial(fulmen.sparse_attention, **inputs, backend=backend),
        error=partial(attention.attention_error, inputs),
        tolerance=attention.TOLERANCE,
        flops=attention.attention_flops(q, sum(map(len, read))),
        moved_bytes=attention.query_bytes(q)
        + sum(len(x.unique()) * size + x.nbytes for x, size in zip(read, row_bytes, strict=True)),
        rival=rival if source.has_peers("vllm") else None,
    )


@dataclass(frozen=True)
class SparsePrefill:
    past: int
    tokens: int
    heads: int
    dim: int
    listed: int
    shared: bool

    def __str__(self) -> str:
        return f"bf16 {self.shape()}"

    def shape(self) -> str:
        sizes = f"T={self.tokens} past={self.past} H={self.heads} D={self.dim} n={self.listed}"
        return f"{sizes} {'overlapping' if self.shared else 'independent'}"

    def inputs(self, source: Source) -> Inputs:
        seen = self.past + 1 + batches.count_up(source, self.tokens)
        return {
            "q": source.normal(self.tokens, self.heads, self.dim, dtype=torch.bfloat16),
            "kv": source.normal(self.past + self.tokens, self.dim, dtype=torch.bfloat16),
            "indices": batches.best_keys(source, seen, self.listed, self.shared),
            "lengths": seen.clamp(max=self.listed),
            "scale": self.dim**-0.5,
        }

    def prepare(self, source: Source, backend: str) -> Workload:
        inputs = self.inputs(source)
        return _workload(source, backend, inputs, partial(peers.sparse_prefill, inputs))


@dataclass(frozen=True)
class SparsePrefillFp8:
    """That prefill with q and kv in FP8, each under one scale."""

    prefill: SparsePrefill
    fp8_probabilities: bool

    def __str__(self) -> str:
        return f"fp8 {self.prefill.shape()}{'; fp8 probabilities' * self.fp8_probabilities}"

    def inputs(self, source: Source) -> Inputs:
        inputs = self.prefill.inputs(source)
        for name in ("q", "kv"):
            scale = inputs[f"{name}_scale"] = inputs[name].abs().max().float().view(1) / 448
            inputs[name] = (inputs[name] / scale).to(torch.float8_e4m3fn)
        return inputs

    def prepare(self, source: Source, backend: str) -> Workload:
        inputs = self.inputs(source)
        prepare_rival = partial(peers.sparse_prefill_fp8, inputs)
        exact = _workload(source, backend, inputs, prepare_rival)
        difference = 2 * FP8_PROBABILITIES_TOLERANCE  # the peer always rounds
        rival = Rival("SGLang", prepare_rival, batches.attention_difference, difference)
        return replace(
            exact,
            run=partial(exact.run, fp8_probabilities=self.fp8_probabilities),
            tolerance=FP8_PROBABILITIES_TOLERANCE if self.fp8_probabilities else exact.tolerance,
            matmul="fp8",
            rival=rival if source.has_peers("sglang") else None,
        )


def format_for(topk: int) -> KvFormat:
    """V3.2 and GLM-5 take 2048 keys. V4 takes fewer, and adds a window and a sink."""
    return "v32" if topk == 2048 else "v4"


def _cache(source: Source, pages: int, format: KvFormat) -> Tensor:
    _, distinct = random_cache(source, min(pages, DISTINCT_PAGES) * PAGE_SIZE, format)
    return _repeated(source, distinct, pages, format)


def _repeated(source: Source, distinct: Tensor, pages: int, format: KvFormat) -> Tensor:
    size = distinct[0].numel()
    padding = -size % V4_PAGE_ALIGNMENT if format == "v4" else 0
    padded = torch.nn.functional.pad(distinct.flatten(1), (0, padding))
    cache = padded[batches.count_up(source, pages) % len(padded)]
    return cache[:, :size].view(pages, PAGE_SIZE, -1)


def decode_inputs(
    source: Source, heads: int, format: KvFormat, pages: int, tokens: Sequence[int], seen: Tensor
) -> tuple[Inputs, Tensor]:
    """The keywords of `sparse_attention` but for the main list, and the window's block table.

    Each sequence has `tokens`, of which each query has `seen`.
    """
    q = source.normal(len(seen), heads, DIMS[format], dtype=torch.bfloat16)
    inputs = {"q": q, "kv": _cache(source, pages, format), "scale": DIMS[format] ** -0.5}
    ring = WINDOW // PAGE_SIZE + 2
    numbers = batches.count_up(source, math.ceil(max(tokens) / PAGE_SIZE)) % ring
    table = batches.count_up(source, len(tokens))[:, None] * ring + numbers
    if format == "v4":
        window = (seen[:, None] - WINDOW).clamp(min=0) + batches.count_up(source, WINDOW)
        inputs |= {
            "extra_kv": _cache(source, len(tokens) * ring, format),
            "extra_indices": batches.to_slots(table, window.where(window < seen[:, None], -1)),
            "sink": source.normal(heads),
        }
    return inputs, table


@dataclass(frozen=True)
class SparseDecode:
    lengths: tuple[int, ...]
    next_n: int
    heads: int
    topk: int

    def __str__(self) -> str:
        batch = batches.describe(self.lengths, self.next_n)
        return f"{format_for(self.topk)} {batch} H={self.heads} n={self.topk}"

    def inputs(self, source: Source) -> Inputs:
        table, pages = batches.block_table(source, self.lengths, max(self.lengths))
        seen = batches.query_lengths(source, self.lengths, self.next_n)
        format = format_for(self.topk)
        inputs, _ = decode_inputs(source, self.heads, format, pages, self.lengths, seen)
        indices = batches.to_slots(table, batches.best_keys(source, seen, self.topk, shared=False))
        return inputs | {"indices": indices, "lengths": seen.clamp(max=self.topk)}

    def rival(self, inputs: Inputs) -> Call:
        return partial(peers.sparse_decode, inputs, lambda: inputs["indices"], len(self.lengths))

    def prepare(self, source: Source, backend: str) -> Workload:
        inputs = self.inputs(source)
        return _workload(source, backend, inputs, self.rival(inputs))


def _twin_caches(source: Source, pages: int, format: KvFormat) -> tuple[Tensor, Tensor]:
    """The same rows in that format and in V4's, from numbers that FP4 holds exactly."""
    distinct = min(pages, DISTINCT_PAGES)
    rows = (2 * source.normal(distinct * PAGE_SIZE, DIMS["v4"])).round().clamp(-4, 4) / 2
    rows[:, ::FP4_BLOCK] = torch.full_like(rows[:, :1], 3).copysign(rows[:, ::FP4_BLOCK])
    cache = source.bytes(*fulmen.kv_cache_shape(distinct, PAGE_SIZE, DIMS["v4"], format=format))
    fulmen.kv_append(rows, cache, batches.count_up(source, len(rows)), format=format)
    twin = kv_formats.to_pages(rows.bfloat16(), "v4", PAGE_SIZE)
    return _repeated(source, cache, pages, format), _repeated(source, twin, pages, "v4")


@dataclass(frozen=True)
class SparseDecodeV41:
    """That decode on V4.1's rows. The peer and the oracle read V4's."""

    decode: SparseDecode
    format: KvFormat  # of the entries

    def __str__(self) -> str:
        return f"{self.format}{str(self.decode).removeprefix('v4')}"

    def prepare(self, source: Source, backend: str) -> Workload:
        twin = self.decode.inputs(source)
        inputs = twin | {"format": self.format, "extra_format": "v41"}
        for name, key in ("kv", "format"), ("extra_kv", "extra_format"):
            inputs[name], twin[name] = _twin_caches(source, len(twin[name]), inputs[key])
        work = _workload(source, backend, inputs, self.decode.rival(twin))
        return replace(work, error=partial(attention.attention_error, twin))
