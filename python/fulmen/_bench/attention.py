"""Sparse attention cases: each query lists random, distinct keys."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

import fulmen
from fulmen._bench import oracle
from fulmen._bench.indexer import Inputs
from fulmen._bench.workload import Call, Source, Workload, chunks, sampled_rows

TOLERANCE = 4e-3  # twice FlashMLA's error
VALUE_DIM = 512
FLASH_MLA_HEADS = 64  # it takes only multiples of this
PER_QUERY = ("q", "indices", "lengths", "extra_indices", "extra_lengths")


def attention_error(inputs: Inputs, got: tuple[Tensor, ...]) -> float:
    """Of (out, lse), for the keywords of `sparse_attention`."""

    def error(row: slice) -> float:
        query = inputs | {name: inputs[name][row] for name in PER_QUERY if name in inputs}
        pairs = zip(got, oracle.sparse_attention(**query), strict=True)
        return max(oracle.row_error(part[row], expected) for part, expected in pairs)

    return max(map(error, sampled_rows(len(inputs["q"]))))


def attention_flops(q: Tensor, listed: int) -> int:
    """For that many rows over all the queries."""
    return 2 * listed * q.shape[1] * (q.shape[2] + VALUE_DIM)


def query_bytes(q: Tensor) -> int:
    """Of q, out and lse."""
    return q.nbytes + q.shape[0] * q.shape[1] * (2 * VALUE_DIM + 4)


def padded_heads(per_head: Tensor, dim: int) -> Tensor:
    """With as many heads along `dim` as FlashMLA needs."""
    after = (0, 0) * (per_head.ndim - 1 - dim)
    return torch.nn.functional.pad(per_head, (*after, 0, -per_head.shape[dim] % FLASH_MLA_HEADS))


def pytorch_attention(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> list[Tensor]:
    def chunk(rows: slice) -> Tensor:
        gathered = torch.nn.functional.embedding(indices[rows], kv)
        return (q[rows] @ gathered.mT).mul_(scale).softmax(dim=-1) @ gathered[..., :VALUE_DIM]

    return [chunk(rows) for rows in chunks(len(q), indices.shape[1] * kv.shape[1])]


def _flash_mla(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Call:
    padded = padded_heads(q, 1)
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

    def inputs(self, source: Source) -> Inputs:
        q = source.normal(self.queries, self.heads, self.dim, dtype=torch.bfloat16)
        kv = source.normal(self.keys, self.dim, dtype=torch.bfloat16)
        indices = source.distinct(self.queries, self.listed, self.keys)
        return {"q": q, "kv": kv, "indices": indices, "scale": self.dim**-0.5}

    def prepare(self, source: Source, backend: str) -> Workload:
        inputs = self.inputs(source)
        q, kv, indices = inputs["q"], inputs["kv"], inputs["indices"]
        kv_bytes = min(self.keys, indices.numel()) * kv[0].nbytes
        return Workload(
            run=partial(fulmen.sparse_attention, **inputs, backend=backend),
            error=partial(attention_error, inputs),
            tolerance=TOLERANCE,
            flops=attention_flops(q, indices.numel()),
            matmul="bf16",
            moved_bytes=query_bytes(q) + kv_bytes + indices.nbytes,
            pytorch=partial(pytorch_attention, **inputs),
            peers={"FlashMLA": _flash_mla(**inputs)} if source.has_peers("flash_mla") else {},
        )
