"""Linear layers, and experts with uneven counts of rows."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

import fulmen
from fulmen._bench import operands, oracle
from fulmen._bench.gemm import TOLERANCE
from fulmen._bench.indexer import Inputs
from fulmen._bench.operands import V3_ACTIVATIONS, V3_WEIGHTS, Format, decode
from fulmen._bench.serve import batches, peers
from fulmen._bench.workload import Rival, Source, Workload, sample
from fulmen._operand import Operand

ALIGNMENT = 128  # of a group, as DeepGEMM needs
DISTINCT_MATRICES = 4  # the others repeat these, which saves drawing gigabytes
PEER_TOLERANCE = 1e-2  # cuBLAS gets operands that were rounded to bf16


@dataclass(frozen=True)
class Linear:
    counts: tuple[int, ...]  # of each matrix's rows
    n: int
    k: int
    grouping: Literal["contiguous", "masked"] | None = None
    a: Format = V3_ACTIVATIONS
    b: Format = V3_WEIGHTS

    def __str__(self) -> str:
        groups = f" in {len(self.counts)} {self.grouping} groups" if self.grouping else ""
        return f"M={batches.span(self.counts)} N={self.n} K={self.k}{groups}; {self.a} by {self.b}"

    def _owners(self, source: Source) -> Tensor:
        """Each row's matrix, or -1."""
        alignment = ALIGNMENT if self.grouping and self.b == V3_WEIGHTS else 1
        rooms = [count + -count % alignment for count in self.counts]
        if self.grouping == "masked":
            rooms = [max(rooms)] * len(rooms)
        runs = enumerate(zip(self.counts, rooms, strict=True))
        ids = [g if row < count else -1 for g, (count, room) in runs for row in range(room)]
        owners = batches.integers(source, ids)
        return owners.view(len(rooms), -1) if self.grouping == "masked" else owners

    def _weights(self, source: Source) -> Operand[Tensor]:
        if not self.grouping:
            return self.b.random(source, self.n, self.k)
        groups = len(self.counts)
        distinct = self.b.random(source, DISTINCT_MATRICES, self.n, self.k)
        return distinct.map(lambda x: torch.stack([x[g % len(x)] for g in range(groups)]))

    def prepare(self, source: Source, backend: str) -> Workload:
        owners, b = self._owners(source), self._weights(source)
        a = operands.with_column_major_scales(self.a.random(source, *owners.shape, self.k))
        keywords: Inputs = {"out": owners.new_empty(*owners.shape, self.n, dtype=torch.bfloat16)}
        if self.grouping == "masked":
            keywords["group_counts"] = batches.integers(source, self.counts)
            keywords["expected_rows"] = -(-sum(self.counts) // len(self.counts))
        elif self.grouping:
            keywords["row_groups"] = owners
        places = [tuple(place) for place in sample((owners >= 0).nonzero()).tolist()]

        def picked(x: Tensor) -> Tensor:
            return torch.stack([x[place] for place in places])

        def error(got: Tensor) -> float:
            groups, rows = picked(owners), decode(a.map(picked))
            return max(
                oracle.row_error(
                    picked(got)[groups == g], rows[groups == g] @ decode(operands.matrix(b, g)).T
                )
                for g in set(groups.tolist())
            )

        def difference(ours: Tensor, theirs: Tensor) -> float:
            return oracle.row_error(picked(theirs), picked(ours))

        is_v3 = self.b == V3_WEIGHTS
        if is_v3:
            rival = Rival(
                "DeepGEMM", partial(peers.gemm, a, b, keywords), difference, 2 * TOLERANCE
            )
        else:
            rival = Rival("cuBLAS", partial(peers.widened_gemm, a, b), difference, PEER_TOLERANCE)
        rows, used = sum(self.counts), sum(map(bool, self.counts))
        return Workload(
            run=partial(
                fulmen.gemm, a, b if is_v3 else fulmen.pack(b), **keywords, backend=backend
            ),
            error=error,
            tolerance=TOLERANCE,
            flops=2 * rows * self.n * self.k,
            matmul="bf16" if self.a.values == "bf16" else "fp8",
            moved_bytes=rows * (self.k * a.values.itemsize + 2 * self.n)
            + operands.size_in_bytes(b) * used // len(self.counts),
            rival=rival if source.has_peers("vllm" if is_v3 else "torch") else None,
        )
