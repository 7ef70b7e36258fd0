"""Every case, by name. Results are merged by name, so a name keeps its shape for good."""

from collections.abc import Sequence

from fulmen._bench.attention import SparseAttention
from fulmen._bench.indexer import Indexer, Pattern
from fulmen._bench.quant import Quantize
from fulmen._bench.workload import Case

K = 1024
PATTERNS: tuple[Pattern, ...] = ("rising", "falling", "tied", "clustered")

GPU: dict[str, Case] = {
    "indexer.prefill.s8k": Indexer(8 * K),
    "indexer.prefill.s32k": Indexer(32 * K),
    "indexer.prefill.s128k": Indexer(128 * K),
    "indexer.prefill.h32.s32k": Indexer(32 * K, heads=32),
    "indexer.prefill.h32.s128k": Indexer(128 * K, heads=32),
    "indexer.prefill.k512.s32k": Indexer(32 * K, topk=512),
    "indexer.scores.s32k": Indexer(32 * K, topk=None),
    **{f"indexer.pattern.h64.{p}": Indexer(32 * K, pattern=p) for p in PATTERNS},
    **{f"indexer.pattern.h32.{p}": Indexer(32 * K, heads=32, pattern=p) for p in PATTERNS},
    "indexer.bf16.s32k": Indexer(32 * K, dtype="bf16"),
    "indexer.d64.s32k": Indexer(32 * K, dim=64),
    "indexer.d32.s32k": Indexer(32 * K, dim=32),
    "indexer.long.s1m": Indexer(K * K),
    **{f"indexer.few.t{t}.s128k": Indexer(128 * K, queries=t) for t in (1, 16, 256)},
    "sparse.prefill.h128": SparseAttention(128),
    "sparse.prefill.h64": SparseAttention(64),
    "sparse.prefill.v4flash": SparseAttention(64, dim=512, listed=640),
    "sparse.prefill.v4pro": SparseAttention(128, dim=512, listed=1152),
    "sparse.prefill.h16": SparseAttention(16),
    "quantize.1048576x128": Quantize(K * K, 128),
    "quantize.16384x7168": Quantize(16 * K, 7168),
}

CPU: dict[str, Case] = {
    "indexer.prefill.t32.s32k": Indexer(32 * K, queries=32),
    "indexer.few.t1.s32k": Indexer(32 * K, queries=1),
    "sparse.prefill.t32.h128": SparseAttention(128, queries=32),
    "sparse.prefill.t32.h64": SparseAttention(64, queries=32),
    "quantize.262144x128": Quantize(256 * K, 128),
}


def choose(device: str, prefixes: Sequence[str]) -> dict[str, Case]:
    cases = CPU if device == "cpu" else GPU
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in cases):
            raise ValueError(f"no case on {device} starts with {prefix}; see fulmen bench --list")
    return {name: case for name, case in cases.items() if name.startswith(tuple(prefixes) or "")}
