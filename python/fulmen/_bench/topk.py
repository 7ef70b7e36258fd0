"""Selection and sorting cases, on float32 rows that are warm, as fresh scores and logits are."""

import math
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen._bench import oracle
from fulmen._bench.workload import Call, Pattern, Source, Workload, with_pattern

LOGPROB_TOLERANCE = 1e-5
TEMPERATURE = 0.8


def _exactness(got: tuple[Tensor, ...], *expected: Tensor) -> float:
    return 0 if all(map(torch.equal, got, expected)) else math.inf


def _topk_error(x: Tensor, k: int, got: tuple[Tensor, Tensor]) -> float:
    indices = oracle.ascending(oracle.select(x, k))
    return _exactness(got, x.gather(1, indices.long()), indices)


def _logprobs_error(x: Tensor, k: int, got: tuple[Tensor, Tensor, Tensor]) -> float:
    logprobs, indices, lse = got
    ranked, scaled = oracle.select(x, k), x.double() / TEMPERATURE
    return max(
        _exactness((indices,), ranked),
        oracle.row_error(logprobs, scaled.log_softmax(dim=1).gather(1, ranked.long())),
        oracle.row_error(lse, scaled.logsumexp(dim=1)),
    )


def _flashinfer(x: Tensor, k: int, deterministic: bool) -> Any:
    return import_module("flashinfer").top_k(x, k, deterministic=deterministic)


@dataclass(frozen=True)
class TopK:
    rows: int
    width: int
    k: int
    pattern: Pattern = "normal"

    def __str__(self) -> str:
        return with_pattern(f"fp32 {self.rows}x{self.width} k={self.k} unsorted warm", self.pattern)

    def prepare(self, source: Source, backend: str) -> Workload:
        if self.pattern == "normal":
            x = source.normal(self.rows, self.width)
        else:
            x = source.patterned(self.pattern, self.width).repeat(self.rows, 1)
        peers: dict[str, Call] = {
            "FlashInfer": partial(_flashinfer, x, self.k, False),
            "FlashInfer deterministic": partial(_flashinfer, x, self.k, True),
        }
        return Workload(
            run=partial(fulmen.topk, x, self.k, sorted=False, backend=backend),
            error=partial(_topk_error, x, self.k),
            tolerance=0,
            moved_bytes=x.nbytes + 8 * self.rows * self.k,
            pytorch=partial(torch.topk, x, self.k, sorted=False),
            peers=peers if source.has_peers("flashinfer") else {},
            warm=True,
        )


@dataclass(frozen=True)
class TopKLogprobs:
    rows: int
    width: int
    k: int

    def __str__(self) -> str:
        return f"fp32 {self.rows}x{self.width} k={self.k} sorted warm"

    def prepare(self, source: Source, backend: str) -> Workload:
        x = source.normal(self.rows, self.width)
        return Workload(
            run=partial(fulmen.topk_logprobs, x, self.k, temperature=TEMPERATURE, backend=backend),
            error=partial(_logprobs_error, x, self.k),
            tolerance=LOGPROB_TOLERANCE,
            moved_bytes=x.nbytes + self.rows * (8 * self.k + 4),
            pytorch=lambda: (x / TEMPERATURE).log_softmax(dim=1).topk(self.k),
            warm=True,
        )


@dataclass(frozen=True)
class Argsort:
    rows: int
    width: int

    def __str__(self) -> str:
        return f"fp32 {self.rows}x{self.width} descending warm"

    def prepare(self, source: Source, backend: str) -> Workload:
        x = source.normal(self.rows, self.width)
        pytorch = partial(torch.argsort, x, dim=1, descending=True, stable=True)
        return Workload(
            run=partial(fulmen.argsort, x, descending=True, backend=backend),
            error=lambda got: _exactness((got,), pytorch().int()),
            tolerance=0,
            moved_bytes=2 * x.nbytes,
            pytorch=pytorch,
            warm=True,
        )
