"""Whole decode steps: the paged indexer's case, and attention to what it selects."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import fulmen
from fulmen._bench import attention
from fulmen._bench.indexer import Inputs
from fulmen._bench.paged_attention import DIMS, random_cache
from fulmen._bench.paged_indexer import PAGE_SIZE, PagedIndexer
from fulmen._bench.workload import Source, Workload
from fulmen._ops.kv_cache.formats import KvFormat


@dataclass(frozen=True)
class SparseStep:
    """With a `window`, V4's CSA layer, and otherwise V3.2's."""

    indexer: PagedIndexer
    heads: int
    window: int = 0

    def __str__(self) -> str:
        window = f" and a window of {self.window}" if self.window else ""
        return f"{self.indexer}; then {self._format} pages H={self.heads}{window}"

    @property
    def _format(self) -> KvFormat:
        return "v4" if self.window else "v32"

    def _window(self, source: Source, positions: Tensor, tokens: int) -> tuple[Inputs, Tensor]:
        """The keywords for a ring of pages in each sequence, and the slots that a query sees."""
        batch, ring = self.indexer.batch, self.window // PAGE_SIZE + 2
        _, pages = random_cache(source, batch * ring * PAGE_SIZE, self._format)
        numbers = torch.arange(tokens // PAGE_SIZE, device=source.device) % ring
        table = (torch.arange(batch, device=source.device)[:, None] * ring + numbers).int()
        seen = positions[:, None] - torch.arange(self.window, device=source.device)
        slots = table.gather(1, seen // PAGE_SIZE) * PAGE_SIZE + seen % PAGE_SIZE
        return {"window_kv": pages, "window_block_table": table, "window": self.window}, slots.int()

    def prepare(self, source: Source, backend: str) -> Workload:
        index, selection = self.indexer.with_inputs(source, backend)
        batch, keys, topk = self.indexer.batch, self.indexer.keys, self.indexer.topk
        ratio, dim = 4 if self.window else 1, DIMS[self._format]
        q = source.normal(batch, self.heads, dim, dtype=torch.bfloat16)
        rows, pages = random_cache(source, batch * keys, self._format)
        positions = index["lengths"] * ratio - 1
        chosen = selection.run(slots=True)
        shared: Inputs = {"q": q, "kv": pages, "scale": dim**-0.5}
        step = shared | {f"index_{name}": index[name] for name in ("q", "weights", "cache")}
        step |= {"block_table": index["block_table"], "topk": topk, "ratio": ratio}
        lists, listed = shared | {"indices": chosen}, chosen
        if self.window:
            window, slots = self._window(source, positions, keys * ratio)
            step |= window
            lists |= {"extra_kv": window["window_kv"], "extra_indices": slots}
            listed = torch.cat([chosen, slots], dim=1)  # as many rows for the baseline to read
        select = selection.pytorch
        assert select
        return Workload(
            run=partial(fulmen.sparse_step, **step, positions=positions, backend=backend),
            error=partial(attention.attention_error, lists),
            tolerance=attention.TOLERANCE,
            moved_bytes=selection.moved_bytes
            + attention.query_bytes(q)
            + listed.numel() * pages[0, 0].nbytes,
            pytorch=lambda: (
                select(),
                attention.pytorch_attention(q, rows, listed, shared["scale"]),
            ),
        )
