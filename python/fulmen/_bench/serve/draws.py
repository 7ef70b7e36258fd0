"""Each family's cases for a seed."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from fulmen._bench import layer, operands
from fulmen._bench.paged_indexer import PAGE_SIZE
from fulmen._bench.serve.dense import LATENT_DIM, Dense
from fulmen._bench.serve.gemm import Linear
from fulmen._bench.serve.indexer import IndexerDecode, IndexerPrefill
from fulmen._bench.serve.layer import Compiled
from fulmen._bench.serve.sparse import (
    SparseDecode,
    SparseDecodeV41,
    SparsePrefill,
    SparsePrefillFp8,
)
from fulmen._bench.serve.step import Step
from fulmen._bench.serve.topk import TopK
from fulmen._bench.workload import Case

K = 1024
CASES = 16
SHORTEST = 100
TOPKS = (512, 1024, 2048)
HEADS = (8, 16, 32, 64, 128)
V41_HIDDEN, V41_INDEX_HEADS, V41_TOPK, V41_CANDIDATES = 5120, 32, 512, 2048
# N and K of V3.2's, V4's and GLM-5's linear layers, by how tensor parallelism splits them.
UNSPLIT = ((2112, 7168), (1536, 4096), (2624, 6144))
SPLIT_IN_N = (
    (24576, 1536),
    (36864, 7168),
    (4096, 7168),
    (32768, 1024),
    (16384, 2048),
    (24576, 6144),
)
SPLIT_IN_K = (
    (7168, 16384),
    (7168, 18432),
    (7168, 2048),
    (4096, 8192),
    (6144, 16384),
    (6144, 12288),
)
EXPERT_HIDDEN, EXPERT_INTERMEDIATE = (7168, 4096, 6144), 2048
ACTIVE_EXPERTS = 8
FORMATS = (
    (operands.MXFP8, operands.Format("e4m3", (32, 32), "ue8m0")),
    (operands.V3_ACTIVATIONS, operands.MXFP4),
    (operands.BF16, operands.MXFP4),
    (operands.BF16, operands.NVFP4),
    (operands.BF16, operands.INT4),
)


@dataclass(frozen=True)
class Limits:
    sequences: int
    tokens: int  # of a prefill
    keys: int
    contexts: tuple[int, int]  # how wide a block table is
    rows: int
    width: int
    scores: int  # in one top-k
    elements: int  # of one product's weights, or one layer's keys


GPU = Limits(256, 8 * K, 128 * K, (160 * K, K * K), 4 * K, K * K, 1 << 30, 1 << 30)
CPU = Limits(4, 128, 8 * K, (10 * K, 64 * K), 64, 64 * K, 1 << 22, 1 << 24)


class Draw(random.Random):
    """The random numbers of one case."""

    def start(self, number: int, limits: Limits) -> "Draw":
        self.number, self.limits = number, limits
        return self

    def size(self, least: int, most: int) -> int:
        """Log-uniform."""
        return _between(least, most, self.random())

    def main_size(self, least: int, most: int) -> int:
        """Log-uniform too, but each case has its own part of the range, so that none is missed."""
        return _between(least, most, (self.number + self.random()) / CASES)

    def lengths(self) -> tuple[int, ...]:
        count = self.main_size(1, self.limits.sequences)
        return tuple(self.size(SHORTEST, self.limits.keys) for _ in range(count))

    def entries(self, count: int) -> tuple[int, ...]:
        """Of V4.1's sequences, which may be longer the fewer they are."""
        most = min(self.limits.width, self.limits.sequences * self.limits.keys // count)
        return tuple(self.size(min(4 * K, most), most) for _ in range(count))

    def context(self) -> int:
        return self.size(*self.limits.contexts) // PAGE_SIZE * PAGE_SIZE

    def fitted(self, n: int, k: int, groups: int = 1) -> tuple[int, int]:
        """Halves matrices that are too large, as further ranks would."""
        while groups * n * k > self.limits.elements and max(n, k) > 256:
            n, k = (n // 256 * 128, k) if n >= k else (n, k // 256 * 128)
        return n, k

    def past(self) -> int:
        return self.choice((0, self.size(SHORTEST, self.limits.keys)))


def _between(least: int, most: int, fraction: float) -> int:
    return min(int(least * math.exp(fraction * math.log((most + 1) / least))), most)


def _indexer_decode(draw: Draw) -> IndexerDecode:
    shape = draw.randint(1, 4), draw.choice((32, 64)), draw.choice(TOPKS)
    return IndexerDecode(draw.lengths(), *shape, draw.context())


def _indexer_prefill(draw: Draw) -> IndexerPrefill:
    tokens = draw.main_size(SHORTEST, draw.limits.tokens)
    cuts = [0, *sorted(draw.sample(range(1, tokens), draw.size(1, 16) - 1)), tokens]
    requests = tuple((draw.past(), end - start) for start, end in pairwise(cuts))
    context = draw.context() if draw.number % 3 == 1 else None
    return IndexerPrefill(requests, draw.choice((32, 64)), draw.choice(TOPKS), context)


def _topk(draw: Draw) -> TopK:
    rows, limits = draw.main_size(1, draw.limits.rows), draw.limits
    width = draw.size(4 * K, min(limits.width, limits.scores // rows)) // PAGE_SIZE * PAGE_SIZE
    lengths = (width, *(draw.size(min(4 * K, width // 4), width) for _ in range(rows - 1)))
    return TopK(lengths, draw.choice(TOPKS), slots=draw.number % 2 == 1)


def _sparse_prefill(draw: Draw) -> SparsePrefill:
    tokens = draw.main_size(SHORTEST, draw.limits.tokens)
    dim, listed = draw.choice(((576, 2048), (512, draw.choice((640, 1152)))))
    return SparsePrefill(draw.past(), tokens, draw.choice(HEADS), dim, listed, draw.number % 2 == 1)


def _sparse_decode(draw: Draw) -> SparseDecode:
    topk = draw.choice((2048, draw.choice((512, 1024))))
    return SparseDecode(draw.lengths(), draw.randint(1, 4), draw.choice(HEADS), topk)


def _step(draw: Draw) -> Step:
    return Step(_indexer_decode(draw), draw.choice(HEADS))


def _v41_indexer(draw: Draw) -> IndexerDecode | IndexerPrefill:
    limits, sizes = draw.limits, (V41_INDEX_HEADS, V41_TOPK)
    if draw.number % 2:
        tokens = draw.main_size(SHORTEST, limits.tokens)
        entries = draw.size(4 * K, min(limits.width, limits.scores // tokens))
        requests = ((max(entries - tokens, 0), tokens),)
        return IndexerPrefill(requests, *sizes, limits.width, V41_CANDIDATES)
    lengths = draw.entries(draw.main_size(1, limits.sequences))
    context = -(-max(draw.context(), *lengths) // PAGE_SIZE) * PAGE_SIZE
    return IndexerDecode(lengths, draw.randint(1, 4), *sizes, context, V41_CANDIDATES)


def _v41_sparse(draw: Draw) -> SparseDecodeV41:
    lengths = draw.entries(draw.main_size(1, draw.limits.sequences))
    decode = SparseDecode(lengths, draw.randint(1, 4), draw.choice(HEADS), V41_TOPK)
    return SparseDecodeV41(decode, "v41_fp4" if draw.number % 2 else "v41")


def _v41_layer(draw: Draw) -> Compiled:
    tokens, quantize = draw.main_size(1, draw.limits.tokens), draw.random() < 0.5
    cases: list[Case] = [
        layer.RmsNorm(tokens, V41_HIDDEN, draw.random() < 0.5, quantize),
        layer.Rope(tokens, draw.choice(HEADS), quantize),
        layer.MhcPre(tokens, V41_HIDDEN, delayed=True),
        layer.MhcPost(tokens, V41_HIDDEN, fusable=True),
    ]
    return Compiled(cases[draw.number % len(cases)])


def _gemm(draw: Draw) -> Linear:
    tokens, ranks = draw.limits.tokens, draw.choice((1, 2, 4, 8, 16))
    rows = draw.main_size(16, min(512, tokens)) if draw.number % 3 else draw.main_size(1, tokens)
    shapes = [(n // ranks, k) for n, k in SPLIT_IN_N] + [(n, k // ranks) for n, k in SPLIT_IN_K]
    return Linear((rows,), *draw.fitted(*draw.choice([*UNSPLIT, *shapes])))


def _grouped_gemm(draw: Draw) -> Linear:
    rows = draw.limits.tokens * ACTIVE_EXPERTS
    mean = draw.main_size(2, min(K, rows // 8))
    groups = draw.size(8, min(256, rows // mean, 8 * draw.limits.sequences))
    shares = [draw.gammavariate(2, 1) for _ in range(groups)]
    counts = tuple(round(mean * groups * share / sum(shares)) for share in shares)
    hidden = draw.choice(EXPERT_HIDDEN)
    shape = draw.choice(((2 * EXPERT_INTERMEDIATE, hidden), (hidden, EXPERT_INTERMEDIATE)))
    return Linear(
        counts, *draw.fitted(*shape, groups), "masked" if draw.number % 2 else "contiguous"
    )


def _gemm_formats(draw: Draw) -> Linear:
    a, b = FORMATS[draw.number % len(FORMATS)]
    if draw.number % 3 != 1:
        return replace(_gemm(draw), counts=(draw.main_size(1, draw.limits.tokens),), a=a, b=b)
    case = _grouped_gemm(draw)  # cuBLAS takes only groups of one size
    even = (-(-sum(case.counts) // len(case.counts)),) * len(case.counts)
    return replace(case, counts=even, grouping="masked", a=a, b=b)


def _requests(draw: Draw, tokens: list[int], row: int) -> tuple[tuple[int, int], ...]:
    """Half of the prompts have no past."""
    most = max(min(draw.limits.keys, draw.limits.elements // (len(tokens) * row)), SHORTEST)
    return tuple((draw.size(SHORTEST, most) * (n <= 4 or draw.random() < 0.5), n) for n in tokens)


def _dense(draw: Draw) -> Dense:
    kv_heads, dim = draw.choice((1, 2, 4, 8)), draw.choice((64, 128, 192, 256))
    prefill = [tokens for _, tokens in _indexer_prefill(draw).requests]
    decode = [1] * draw.main_size(1, draw.limits.sequences)
    speculative = [draw.randint(2, 4)] * len(decode)
    tokens = (prefill, decode, speculative, decode + prefill)[draw.number % 4]
    requests, heads = _requests(draw, tokens, kv_heads * dim), kv_heads * 2 ** draw.randint(0, 4)
    return Dense(requests, heads, kv_heads, dim, draw.context(), fp8=draw.random() < 0.5)


def _latent(draw: Draw) -> Dense:
    tokens = [draw.randint(1, 4)] * draw.main_size(1, draw.limits.sequences)
    return Dense(
        _requests(draw, tokens, LATENT_DIM), draw.choice(HEADS), 1, LATENT_DIM, draw.context()
    )


FAMILIES: dict[str, Callable[[Draw], Case]] = {
    "serve.indexer.decode": _indexer_decode,
    "serve.indexer.prefill": _indexer_prefill,
    "serve.topk": _topk,
    "serve.sparse.prefill": _sparse_prefill,
    "serve.sparse.fp8": lambda draw: SparsePrefillFp8(_sparse_prefill(draw), True),
    "serve.sparse.exact8": lambda draw: SparsePrefillFp8(_sparse_prefill(draw), False),
    "serve.sparse.decode": _sparse_decode,
    "serve.step": _step,
    "serve.v41.indexer": _v41_indexer,
    "serve.v41.sparse": _v41_sparse,
    "serve.v41.layer": _v41_layer,
    "serve.gemm.fp8": _gemm,
    "serve.gemm.grouped": _grouped_gemm,
    "serve.gemm.formats": _gemm_formats,
    "serve.dense": _dense,
    "serve.latent": _latent,
}


def cases(device: str, seed: int) -> dict[str, Case]:
    limits = CPU if device == "cpu" else GPU
    names = {
        f"{family}.seed{seed}.{number:02}": (family, number)
        for family in FAMILIES
        for number in range(CASES)
    }
    return {
        name: FAMILIES[family](Draw(name).start(number, limits))
        for name, (family, number) in names.items()
    }
