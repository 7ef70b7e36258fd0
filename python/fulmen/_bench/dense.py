"""Causal dense attention over contiguous keys or shuffled pages, and appending to such pages."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import fulmen
from fulmen._bench import oracle
from fulmen._bench.attention import TOLERANCE
from fulmen._bench.indexer import Inputs
from fulmen._bench.workload import DTYPES, Call, Source, Workload, sampled_rows

HEADS, KV_HEADS, DIM = 32, 8, 128
APPEND_PAGE_SIZE = 16
FP8_TOLERANCE = 2.0**-4  # half a step of e4m3
FP8_PROBABILITIES_TOLERANCE = 4e-2


def to_fp8(pages: Tensor) -> tuple[Tensor, Tensor]:
    """From [pages, page_size, H, D] to FP8, and scales [pages, H] that fill its range."""
    scales = pages.abs().amax(dim=(1, 3)).float().clamp(min=1e-4) / 448
    return (pages / scales[:, None, :, None]).to(torch.float8_e4m3fn), scales


def paged_error(
    inputs: Inputs, place: Callable[[int], tuple[int, int]], got: tuple[Tensor, Tensor]
) -> float:
    """`place` gives a query's sequence, and how many keys it sees."""
    q, out, lse = inputs["q"].flatten(0, -3), got[0].flatten(0, -3), got[1].flatten(0, -2)

    def error(row: slice) -> float:
        b, seen = place(row.start)
        pages = inputs["block_table"][b, : math.ceil(seen / inputs["k_cache"].shape[1])]
        k, v = (
            oracle.paged_rows(inputs[name], pages, inputs.get("kv_scales"), which)[:seen]
            for which, name in enumerate(("k_cache", "v_cache"))
        )
        expected = oracle.dense_attention(q[row].double() * inputs.get("q_scale", 1), k, v)
        out_error, lse_error = map(oracle.row_error, (out[row], lse[row]), expected)
        # No mode loosens the tolerance of lse.
        return max(out_error, lse_error) if lse_error <= TOLERANCE else math.inf

    return max(map(error, sampled_rows(len(out))))


def _pytorch_attention(q: Tensor, k: Tensor, v: Tensor) -> Call:
    """For a whole prefill, or one query a sequence, whose heads then stand in for queries."""
    attend = torch.nn.functional.scaled_dot_product_attention
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if q.shape[1] == 1:
        return partial(attend, q.view(len(q), KV_HEADS, -1, q.shape[-1]), k, v)
    return partial(attend, q.transpose(1, 2), k, v, is_causal=True, enable_gqa=True)


@dataclass(frozen=True)
class DenseAttention:
    batch: int
    queries: int  # of each sequence: one, or as many as its keys
    keys: int
    page_size: int | None = None
    kv: str = "bf16"
    q: str = "bf16"
    fp8_probabilities: bool = False
    dims: tuple[int, int] = (DIM, DIM)  # of keys and of values

    def __str__(self) -> str:
        pages = f"pages of {self.page_size}" if self.page_size else "contiguous"
        dim = "/".join(map(str, dict.fromkeys(self.dims)))
        sizes = f"B={self.batch} n={self.queries} S={self.keys} Hq={HEADS} Hkv={KV_HEADS} D={dim}"
        mode = "; fp8 probabilities" if self.fp8_probabilities else ""
        return f"{self.q} q and {self.kv} {pages} causal {sizes}{mode}"

    def _place(self, row: int) -> tuple[int, int]:
        b, i = divmod(row, self.queries)
        return b, self.keys - self.queries + i + 1

    def prepare(self, source: Source, backend: str) -> Workload:
        q = source.normal(self.batch, self.queries, HEADS, self.dims[0], dtype=torch.bfloat16)
        k, v = (source.normal(self.batch, self.keys, KV_HEADS, d, dtype=q.dtype) for d in self.dims)
        page_size = self.page_size or self.keys
        pages = self.batch * self.keys // page_size
        caches = [rows.view(pages, page_size, KV_HEADS, -1) for rows in (k, v)]
        table = source.distinct(1, pages, pages).view(self.batch, -1)
        inputs: Inputs = {"q": q, "block_table": table}
        if self.q == "fp8":
            inputs["q_scale"] = q.abs().max().float() / 448
            inputs["q"] = (q.float() / inputs["q_scale"]).to(DTYPES["fp8"])
        if self.kv == "fp8":
            caches, scales = map(list, zip(*map(to_fp8, caches), strict=True))
            inputs["kv_scales"] = torch.stack(scales, dim=2)
        inputs["k_cache"], inputs["v_cache"] = caches
        if self.page_size:
            inputs["kv_lengths"] = torch.full_like(table[:, 0], self.keys)
            run = partial(fulmen.paged_attention, **inputs, backend=backend)
        else:
            run = partial(fulmen.flash_attention, q, k, v, causal=True, backend=backend)
            inputs["block_table"] = table.sort(dim=0).values
        pairs = self.queries * self.keys - self.queries * (self.queries - 1) // 2
        return Workload(
            run=partial(run, fp8_probabilities=self.fp8_probabilities),
            error=partial(paged_error, inputs, self._place),
            tolerance=FP8_PROBABILITIES_TOLERANCE if self.fp8_probabilities else TOLERANCE,
            flops=2 * self.batch * pairs * HEADS * sum(self.dims),
            matmul=self.q,
            moved_bytes=sum(array.nbytes for array in inputs.values())
            + q[..., : self.dims[1]].nbytes,
            pytorch=_pytorch_attention(q, k, v),
        )


@dataclass(frozen=True)
class PagedAppend:
    """Fills shuffled pages. Decode writes the last row of a page for each token instead, under
    scales that the first call has already raised. The baseline converts whole pages, in order."""

    tokens: int
    kv: str
    decode: bool = False

    def __str__(self) -> str:
        pages = f"{self.kv} pages of {APPEND_PAGE_SIZE}{' in decode' if self.decode else ''}"
        return f"bf16 T={self.tokens} Hkv={KV_HEADS} D={DIM} to {pages}"

    def _error(self, inputs: Inputs, caches: tuple[Tensor, Tensor]) -> float:
        def error(row: slice, which: int) -> float:
            slot = inputs["slots"][row]
            page = slot // APPEND_PAGE_SIZE
            rows = oracle.paged_rows(caches[which], page, inputs["kv_scales"], which)
            return oracle.row_error(rows[slot % APPEND_PAGE_SIZE], inputs["kv"[which]][row])

        return max(error(row, which) for row in sampled_rows(self.tokens) for which in (0, 1))

    def prepare(self, source: Source, backend: str) -> Workload:
        k, v = (source.normal(self.tokens, KV_HEADS, DIM, dtype=torch.bfloat16) for _ in "kv")
        step = APPEND_PAGE_SIZE if self.decode else 1
        slots = source.shuffled_slots(self.tokens * step, APPEND_PAGE_SIZE)[step - 1 :: step]
        shape = (self.tokens * step // APPEND_PAGE_SIZE, APPEND_PAGE_SIZE, KV_HEADS, DIM)
        k_cache, v_cache = (k.new_zeros(shape, dtype=DTYPES[self.kv]) for _ in "kv")
        fp8 = self.kv == "fp8"
        scales = k.new_zeros(shape[0], KV_HEADS, 2, dtype=torch.float32) if fp8 else None
        inputs: Inputs = {"k": k, "v": v, "slots": slots.contiguous(), "kv_scales": scales}
        if fp8:
            inputs["live_rows"] = slots.new_full(shape[:1], step - 1)
        convert = to_fp8 if fp8 else torch.clone
        return Workload(
            run=partial(
                fulmen.paged_append, **inputs, k_cache=k_cache, v_cache=v_cache, backend=backend
            ),
            error=partial(self._error, inputs),
            tolerance=FP8_TOLERANCE if fp8 else 0,
            moved_bytes=2 * k.numel() * (k.itemsize + k_cache.itemsize) + slots.nbytes,
            pytorch=lambda: [convert(rows.view(-1, *shape[1:])) for rows in (k, v)],
        )
