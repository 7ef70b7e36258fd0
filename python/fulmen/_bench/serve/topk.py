"""Top-k of rows with lengths, as the engines run it after the indexer's scores."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import fulmen
from fulmen._bench import oracle
from fulmen._bench.indexer import Inputs
from fulmen._bench.paged_indexer import PAGE_SIZE
from fulmen._bench.serve import batches, peers
from fulmen._bench.workload import Rival, Source, Workload, sampled_rows


@dataclass(frozen=True)
class TopK:
    lengths: tuple[int, ...]
    k: int
    slots: bool

    def __str__(self) -> str:
        result = "slots" if self.slots else "indices"
        return f"fp32 R={len(self.lengths)} N={batches.span(self.lengths)} k={self.k} {result}"

    def _error(self, x: Tensor, table: Tensor | None, got: Tensor) -> float:
        def is_exact(row: slice) -> bool:
            best = oracle.ascending(oracle.select(x[row, : self.lengths[row.start]], self.k))
            return got[row].equal(best if table is None else batches.to_slots(table[row], best))

        return 0 if all(map(is_exact, sampled_rows(len(x)))) else math.inf

    def prepare(self, source: Source, backend: str) -> Workload:
        x = source.normal(len(self.lengths), max(self.lengths))
        lengths = batches.integers(source, self.lengths)
        options: Inputs = {"lengths": lengths, "sorted": False, "return_values": False}
        table: torch.Tensor | None = None
        if self.slots:
            table, _ = batches.block_table(source, self.lengths, x.shape[1])
            options |= {"block_table": table, "page_size": PAGE_SIZE}
        rival = Rival(
            "SGLang top-k",
            partial(peers.topk, lambda: x, lengths, self.k, table),
            batches.selection_difference,
            batches.SELECTION_TOLERANCE,
        )
        return Workload(
            run=partial(fulmen.topk, x, self.k, **options, backend=backend),
            error=partial(self._error, x, table),
            tolerance=0,
            moved_bytes=4 * sum(self.k + (n if n > self.k else 0) for n in self.lengths),
            rival=rival if source.has_peers("sglang") else None,
        )
