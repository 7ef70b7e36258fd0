"""Sparse decode cases: each query lists random, distinct slots of its own sequence's pages."""

from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen._bench import attention, kv_formats
from fulmen._bench.indexer import Inputs
from fulmen._bench.paged_indexer import PAGE_SIZE
from fulmen._bench.workload import Call, Source, Workload
from fulmen._ops.kv_cache.formats import KvFormat

DIMS = {"v32": 576, "v4": 512, "bf16": 576}
SHORTEST_LIST = 16
ROWS_AT_ONCE = 1 << 18  # bounds the fp32 intermediates of a cache that takes gigabytes


def random_cache(source: Source, count: int, format: KvFormat) -> tuple[Tensor, Tensor]:
    """That many bf16 rows, and a cache of them."""
    dim = DIMS[format]
    rows = torch.empty(count, dim, dtype=torch.bfloat16, device=source.device)
    pages = []
    for part in rows.split(ROWS_AT_ONCE):
        part.copy_(source.normal(len(part), dim))
        pages.append(kv_formats.to_pages(part, format, PAGE_SIZE))
    return rows, torch.cat(pages)


@dataclass(frozen=True)
class SparseDecode:
    batch: int
    heads: int
    next_n: int = 1
    keys: int = 32768
    listed: int = 2048
    format: KvFormat = "v32"
    window: int = 0  # rows of a second cache that every query sees, with a sink, as in V4
    ragged: bool = False
    invariant: bool = False

    def __str__(self) -> str:
        listed = f"{SHORTEST_LIST}..{self.listed}" if self.ragged else self.listed
        sizes = f"B={self.batch} next_n={self.next_n} S={self.keys} H={self.heads} n={listed}"
        window = f" and a window of {self.window}" if self.window else ""
        invariant = " batch_invariant" if self.invariant else ""
        return f"{self.format} pages of {PAGE_SIZE} {sizes}{window}{invariant}"

    def _list(self, source: Source, keys: int, listed: int) -> tuple[Tensor, Tensor, Tensor]:
        """The rows, their cache, and each query's slots."""
        rows, pages = random_cache(source, self.batch * keys, self.format)
        first = torch.arange(self.batch, device=source.device).repeat_interleave(self.next_n) * keys
        return rows, pages, source.distinct(len(first), listed, keys) + first[:, None].int()

    def _lengths(self, source: Source) -> Tensor:
        """From the shortest to the longest in equal ratios, shuffled."""
        ranks = source.distinct(1, self.batch, self.batch)[0]
        lengths = self.listed * (SHORTEST_LIST / self.listed) ** (ranks / (self.batch - 1))
        return lengths.round().int().repeat_interleave(self.next_n)

    def _flash_mla(self, inputs: Inputs) -> Call:
        grid = (self.batch, self.next_n)
        q = attention.padded_heads(inputs["q"], 1).unflatten(0, grid)
        pages = inputs["kv"].unsqueeze(2)
        options = {"indices": inputs["indices"].unflatten(0, grid), "is_fp8_kvcache": True}
        if self.ragged:
            options["topk_length"] = inputs["lengths"][:: self.next_n].contiguous()
        if self.window:
            options["attn_sink"] = attention.padded_heads(inputs["sink"], 0)
            options["extra_k_cache"] = inputs["extra_kv"].unsqueeze(2)
            options["extra_indices_in_kvcache"] = inputs["extra_indices"].unflatten(0, grid)

        @cache  # its first call fills it, which an engine does once for all of a step's layers
        def schedule() -> Any:
            return import_module("flash_mla").get_mla_metadata()

        return lambda: import_module("flash_mla").flash_mla_with_kvcache(
            q, pages, None, None, attention.VALUE_DIM, *schedule(), inputs["scale"], **options
        )

    def prepare(self, source: Source, backend: str) -> Workload:
        dim = DIMS[self.format]
        q = source.normal(self.batch * self.next_n, self.heads, dim, dtype=torch.bfloat16)
        rows, pages, indices = self._list(source, self.keys, self.listed)
        inputs: Inputs = {"q": q, "kv": pages, "indices": indices, "scale": dim**-0.5}
        counted = torch.ones_like(indices, dtype=torch.bool)
        if self.ragged:
            inputs["lengths"] = self._lengths(source)
            counted = counted.cumsum(dim=1) <= inputs["lengths"][:, None]
        if self.window:
            recent, recent_pages, slots = self._list(source, self.window, self.window)
            inputs |= {"extra_kv": recent_pages, "extra_indices": slots}
            inputs["sink"] = source.normal(self.heads)
            indices = torch.cat([indices, slots + len(rows)], dim=1)
            rows = torch.cat([rows, recent])
            counted = torch.nn.functional.pad(counted, (0, self.window), value=True)
        read = indices[counted]
        has_peer = self.format != "bf16" and source.has_peers("flash_mla")
        options: Inputs = {"batch_invariant": self.invariant, "backend": backend}
        return Workload(
            run=partial(fulmen.sparse_attention, **inputs, **options),
            error=partial(attention.attention_error, inputs),
            tolerance=attention.TOLERANCE,
            flops=attention.attention_flops(q, len(read)),
            moved_bytes=attention.query_bytes(q)
            + len(read.unique()) * pages[0, 0].nbytes
            + read.nbytes,
            pytorch=partial(attention.pytorch_attention, q, rows, indices, inputs["scale"]),
            peers={"FlashMLA": self._flash_mla(inputs)} if has_peer else {},
        )
