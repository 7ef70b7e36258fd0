"""Indexer cases: the last T queries of S positions, causal."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Literal

import torch
from torch import Tensor

import fulmen
from fulmen._bench import oracle
from fulmen._bench.workload import (
    Call,
    Pattern,
    Source,
    Workload,
    chunks,
    sampled_rows,
    with_pattern,
)

Inputs = dict[str, Any]

TOLERANCE = 3e-4  # twice DeepGEMM's error
PER_QUERY = ("q", "weights", "ends")


def _rows_of(inputs: Inputs, rows: slice) -> Inputs:
    return inputs | {name: inputs[name][rows] for name in (*PER_QUERY, "starts") if name in inputs}


def _scores_error(inputs: Inputs, scores: Tensor) -> float:
    def error(row: slice) -> float:
        end = int(inputs["ends"][row])
        expected = oracle.indexer_scores(**_rows_of(inputs, row))
        return oracle.row_error(scores[row, :end], expected[:, :end])

    return max(map(error, sampled_rows(len(scores))))


def topk_error(inputs: Inputs, backend: str, indices: Tensor) -> float:
    def error(row: slice) -> float:
        query = _rows_of(inputs, row)
        own_scores = fulmen.indexer_scores(**query, backend=backend)
        return oracle.indexer_topk_error(indices[row], own_scores, oracle.indexer_scores(**query))

    return max(map(error, sampled_rows(len(indices))))


def _pytorch(inputs: Inputs, topk: int | None) -> Call:
    """In bf16, from operands that were converted beforehand."""
    q, weights, ends = inputs["q"].bfloat16(), inputs["weights"].bfloat16(), inputs["ends"]
    k = (inputs["k"].float() * inputs["k_scale"][:, None]).bfloat16()
    positions = torch.arange(len(k), device=k.device, dtype=torch.int32)

    def chunk(rows: slice) -> Tensor:
        scores: Tensor = (weights[rows, None] @ (q[rows] @ k.T).relu_())[:, 0]
        if topk is None:
            return scores
        scores.masked_fill_(positions >= ends[rows, None], -math.inf)
        return scores.topk(topk, sorted=False).indices

    return lambda: [chunk(rows) for rows in chunks(len(q), q.shape[1] * len(k))]


def then_flashinfer(score: Call, ends: Tensor, topk: int, source: Source) -> dict[str, Call]:
    """DeepGEMM's scores, then each of FlashInfer's selections."""
    zeros = torch.zeros_like(ends)

    def select(deterministic: bool) -> Any:
        scores = score()
        # DeepGEMM pads its rows and FlashInfer wants no gaps; `ends` hides the padding.
        padded = scores.as_strided((len(scores), scores.stride(0)), scores.stride())
        return import_module("flashinfer").top_k_ragged_transform(
            padded, zeros, ends, topk, deterministic=deterministic
        )

    if not source.has_peers("flashinfer"):
        return {}
    return {
        "DeepGEMM + FlashInfer top-k": partial(select, False),
        "DeepGEMM + FlashInfer deterministic top-k": partial(select, True),
    }


def _peers(inputs: Inputs, topk: int | None, source: Source) -> dict[str, Call]:
    q, weights, ends = (inputs[name] for name in PER_QUERY)
    starts = torch.zeros_like(ends)

    def score() -> Any:
        return import_module("deep_gemm").fp8_mqa_logits(
            q, (inputs["k"], inputs["k_scale"]), weights, starts, ends, clean_logits=False
        )

    if q.dtype != torch.float8_e4m3fn or not source.has_peers("deep_gemm"):
        return {}
    return {"DeepGEMM": score} if topk is None else then_flashinfer(score, ends, topk, source)


@dataclass(frozen=True)
class Indexer:
    keys: int
    queries: int = 4096
    heads: int = 64
    dim: int = 128
    topk: int | None = 2048  # None writes the scores
    dtype: Literal["fp8", "bf16"] = "fp8"
    pattern: Pattern = "normal"

    def __str__(self) -> str:
        sizes = f"{self.dtype} T={self.queries} S={self.keys} H={self.heads} D={self.dim}"
        result = "scores" if self.topk is None else f"k={self.topk}"
        return with_pattern(f"{sizes} {result}", self.pattern)

    def _inputs(self, source: Source) -> Inputs:
        dtype = torch.float8_e4m3fn if self.dtype == "fp8" else torch.bfloat16
        q = source.normal(self.queries, self.heads, self.dim, dtype=dtype)
        k = source.normal(self.keys, self.dim)
        weights = source.normal(self.queries, self.heads)
        if self.pattern != "normal":  # one key and positive weights: a row follows k_scale
            k, weights = k[:1].repeat(self.keys, 1), weights.abs()
        k_scale = k.abs().amax(dim=1) / 448
        k = (k / k_scale[:, None]).to(dtype)
        if self.pattern != "normal":
            k_scale = source.patterned(self.pattern, self.keys)
        ends = torch.arange(self.keys - self.queries, self.keys, device=source.device).int() + 1
        return {"q": q, "k": k, "weights": weights, "k_scale": k_scale, "ends": ends}

    def prepare(self, source: Source, backend: str) -> Workload:
        inputs = self._inputs(source)
        pairs = int(inputs["ends"].sum())
        run: Callable[..., Any]
        if self.topk is None:
            run = partial(fulmen.indexer_scores, **inputs, keep_outside=True, backend=backend)
            error, written = partial(_scores_error, inputs), pairs
        else:
            run = partial(fulmen.indexer_topk, **inputs, topk=self.topk, backend=backend)
            error, written = partial(topk_error, inputs, backend), self.queries * self.topk
        return Workload(
            run=run,
            error=error,
            tolerance=TOLERANCE,
            flops=2 * pairs * self.heads * self.dim,
            matmul=self.dtype,
            moved_bytes=sum(tensor.nbytes for tensor in inputs.values()) + 4 * written,
            pytorch=_pytorch(inputs, self.topk),
            peers=_peers(inputs, self.topk, source),
        )
