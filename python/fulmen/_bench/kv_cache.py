"""Writing and reading attention's caches, which memory bandwidth bounds."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import fulmen
from fulmen._bench import kv_formats, oracle
from fulmen._bench.paged_attention import DIMS, random_cache
from fulmen._bench.paged_indexer import PAGE_SIZE
from fulmen._bench.workload import Source, Workload, sampled_rows
from fulmen._ops.kv_cache.formats import KvFormat


def empty_cache(like: Tensor, count: int, dim: int, format: KvFormat) -> Tensor:
    shape = fulmen.kv_cache_shape(-(-count // PAGE_SIZE), PAGE_SIZE, dim, format=format)
    return like.new_zeros(shape, dtype=torch.bfloat16 if format == "bf16" else torch.uint8)


@dataclass(frozen=True)
class KvAppend:
    """Fills a cache's pages in a shuffled order. The baseline fills them in order."""

    tokens: int
    format: KvFormat

    def __str__(self) -> str:
        return f"bf16 T={self.tokens} D={DIMS[self.format]} to {self.format} pages of {PAGE_SIZE}"

    def _error(self, x: Tensor, slots: Tensor, cache: Tensor) -> float:
        def error(row: slice) -> float:
            expected = kv_formats.read(kv_formats.to_pages(x[row], self.format, 1), slots[:1] * 0)
            return oracle.row_error(kv_formats.read(cache, slots[row]), expected)

        return max(map(error, sampled_rows(len(x))))

    def prepare(self, source: Source, backend: str) -> Workload:
        x = source.normal(self.tokens, DIMS[self.format], dtype=torch.bfloat16)
        cache = empty_cache(x, self.tokens, x.shape[1], self.format)
        slots = source.shuffled_slots(self.tokens, PAGE_SIZE)
        return Workload(
            run=partial(fulmen.kv_append, x, cache, slots=slots, backend=backend),
            error=partial(self._error, x, slots),
            tolerance=0,
            moved_bytes=x.nbytes + slots.nbytes + cache.nbytes,
            pytorch=partial(kv_formats.to_pages, x, self.format, PAGE_SIZE),
        )


@dataclass(frozen=True)
class KvGather:
    """Reads every slot of a cache, in random order."""

    tokens: int
    format: KvFormat

    def __str__(self) -> str:
        return f"{self.format} pages of {PAGE_SIZE} to bf16 N={self.tokens} D={DIMS[self.format]}"

    def prepare(self, source: Source, backend: str) -> Workload:
        rows, cache = random_cache(source, self.tokens, self.format)
        slots = source.shuffled_slots(self.tokens, 1)
        pytorch = partial(kv_formats.read, cache, slots)
        return Workload(
            run=partial(fulmen.kv_gather, cache, slots=slots, backend=backend),
            error=lambda got: oracle.row_error(got, pytorch()),
            tolerance=0,
            moved_bytes=cache.nbytes + slots.nbytes + rows.nbytes,
            pytorch=pytorch,
        )
