"""Sparse attention cases: each query lists random, distinct keys."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

import fulmen
from fulmen._bench import oracle
from fulmen._bench.workload import Call, Source, Workload, chunks, sampled_rows

TOLERANCE = 4e-3  # twice FlashMLA's error
VALUE_DIM = 512
FLASH_MLA_HEADS = 64  # it takes only multiples of this


def _error(q: Tensor, kv: Tensor, indices: Tensor, scale: float, got: tuple[Tensor, ...]) -> float:
    return max(
        oracle.row_error(part[row], expected)
        for row in sampled_rows(len(q))
        for part, expected in zip(
            got, oracle.sparse_attention(q[row], kv, indices[row], scale=scale), strict=True
        )
    )


def _pytorch(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> list[Tensor]:
    def chunk(rows: slice) -> Tensor:
        gathered = torch.nn.functional.embedding(indices[rows], kv)
        return (q[rows] @ gathered.mT).mul_(scale).softmax(dim=-1) @ gathered[..., :VALUE_DIM]

    return [chunk(rows) for rows in chunks(len(q), indices.shape[1] * kv.shape[1])]


def _flash_mla(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Call:
    padded = torch.nn.functional.pad(q, (0, 0, 0, -q.shape[1] % FLASH_MLA_HEADS))
    return lambda: import_module("flash_mla").flash_mla_sparse_fwd(
        padded, kv[:, None], indices[:, None], scale, VALUE_DIM
    )


@dataclass(frozen=True)
class SparseAttention:
    heads: int
    dim: int = 576
    listed: int = 2048
    queries: int = 4096
    keys: int = 32768

    def __str__(self) -> str:
        return f"bf16 T={self.queries} S={self.keys} H={self.heads} D={self.dim} n={self.listed}"

    def prepare(self, source: Source, backend: str) -> Workload:
        q = source.normal(self.queries, self.heads, self.dim, dtype=torch.bfloat16)
        kv = source.normal(self.keys, self.dim, dtype=torch.bfloat16)
        indices = source.distinct(self.queries, self.listed, self.keys)
        scale = self.dim**-0.5
        inputs = (q, kv, indices, scale)
        rows = self.queries * self.heads
        kv_bytes = min(self.keys, indices.numel()) * kv[0].nbytes
        return Workload(
            run=partial(fulmen.sparse_attention, q, kv, indices, scale=scale, backend=backend),
            error=partial(_error, *inputs),
            tolerance=TOLERANCE,
            flops=2 * rows * self.listed * (self.dim + VALUE_DIM),
            matmul="bf16",
            moved_bytes=q.nbytes + kv_bytes + indices.nbytes + rows * (2 * VALUE_DIM + 4),
            pytorch=partial(_pytorch, *inputs),
            peers={"FlashMLA": _flash_mla(*inputs)} if source.has_peers("flash_mla") else {},
        )
