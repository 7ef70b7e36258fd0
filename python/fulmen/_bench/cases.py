"""Every case, by name. Results are merged by name, so a name keeps its shape for good."""

from collections.abc import Sequence

from fulmen._bench.attention import SparseAttention
from fulmen._bench.basic import Add, Matmul, Softmax
from fulmen._bench.compress import Compress
from fulmen._bench.dense import DenseAttention, PagedAppend
from fulmen._bench.exchange import Combine, Dispatch
from fulmen._bench.gemm import Gemm
from fulmen._bench.indexer import Indexer
from fulmen._bench.kv_cache import KvAppend, KvGather
from fulmen._bench.layer import MhcPost, MhcPre, RmsNorm, Rope
from fulmen._bench.moe import Layer, Permute, Route, Swiglu, Unpermute
from fulmen._bench.operands import BF16, INT4, MXFP4, MXFP8, V3_ACTIVATIONS, V3_WEIGHTS, Format
from fulmen._bench.paged_attention import SparseDecode
from fulmen._bench.paged_indexer import PagedIndexer
from fulmen._bench.prepare import PrepareK, PrepareQ
from fulmen._bench.quant import ConvertFp8, Dequantize, Quantize, QuantizeOperand
from fulmen._bench.serve import draws
from fulmen._bench.step import SparseStep
from fulmen._bench.tensor import Chain, Contract, Conv, Reduce
from fulmen._bench.topk import Argsort, TopK, TopKLogprobs
from fulmen._bench.training import PASSES, AttentionBackward, IndexerLoss, TrainedIndexer
from fulmen._bench.workload import Case, Pattern

K = 1024
RESNET_STAGES = ((56, 64), (28, 128), (14, 256), (7, 512))
PATTERNS: tuple[Pattern, ...] = ("rising", "falling", "tied", "clustered")
HARD_PATTERNS: tuple[Pattern, ...] = ("rising", "tied", "clustered")
CACHES = ("bf16", "fp8")
FLOATS = ("f32", "bf16")
# Tokens on each rank, and whether they go in low-latency mode.
EXCHANGES = ((64, True), (128, True), (4096, False))

# Rows, their length, and k.
TOPK_SHAPES = (
    *((16, 1000, k) for k in (1, 10, 40, 400)),
    (4096, 256, 8),
    (16, 151936, 8),
    (1, 128 * K, 2048),
    (64, 32 * K, 2048),
    (64, 128 * K, 2048),
    (1, K * K, 1024),
    (4096, 32 * K, 2048),
)
PATTERNED_TOPK_SHAPES = (
    (16, 1000, 40),
    (16, 151936, 8),
    (1, 128 * K, 2048),
    (64, 32 * K, 2048),
    (4096, 32 * K, 2048),
)

# M, N and K of DeepSeek-V3's dense products, and N and K of its experts' two.
GEMM_SHAPES = (
    *((m, n, k) for n, k in ((7168, 16384), (2112, 7168)) for m in (1, 64, 4096)),
    *((m, 24576, 1536) for m in (64, 4096)),
)
EXPERT_SHAPES = ((4096, 7168), (7168, 2048))
EXPERTS = 32
OTHER_FORMATS = {
    "bf16": (BF16, BF16),
    "rowwise": (Format("e4m3", (1, None), "f32"),) * 2,
    "e5m2": (Format("e5m2", (1, 128), "f32"), Format("e4m3", (128, 128), "f32")),
    "ue8m0": (MXFP8, Format("e4m3", (32, 32), "ue8m0")),
    "int4": (BF16, INT4),
    "fp4": (MXFP4, MXFP4),
}
QUANTIZED_FORMATS = {
    "1x128": V3_ACTIVATIONS,
    "128x128": V3_WEIGHTS,
    "32x32": Format("e4m3", (32, 32), "ue8m0"),
    "mxfp8": MXFP8,
    "mxfp4": MXFP4,
    "int4": INT4,
    "row": Format("e5m2", (1, None), "f32"),
    "tensor": Format("e4m3", (None, None), "f32"),
}
CHECKPOINT_FORMATS = {name: QUANTIZED_FORMATS[name] for name in ("128x128", "mxfp4", "int4")}


def _layer_cases(tokens: int) -> dict[str, Case]:
    return {
        f"layer.norm.t{tokens}": RmsNorm(tokens, 4 * K),
        f"layer.norm.fused.t{tokens}": RmsNorm(tokens, 4 * K, residual=True, quantize=True),
        f"layer.rope.t{tokens}": Rope(tokens),
        f"layer.rope.fp8.t{tokens}": Rope(tokens, quantize=True),
        f"layer.mhc_pre.t{tokens}": MhcPre(tokens, 4 * K),
        f"layer.mhc_pre.v41.t{tokens}": MhcPre(tokens, 4 * K, delayed=True),
        f"layer.mhc_post.t{tokens}": MhcPost(tokens, 4 * K),
    }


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
    "indexer.decode.b1.s128k": PagedIndexer(1, 128 * K),
    "indexer.decode.b16.s32k": PagedIndexer(16, 32 * K),
    "indexer.decode.b64.s32k": PagedIndexer(64, 32 * K),
    "indexer.decode.b64.n2.s32k": PagedIndexer(64, 32 * K, next_n=2),
    "indexer.decode.b64.s128k": PagedIndexer(64, 128 * K),
    "indexer.decode.b256.s8k": PagedIndexer(256, 8 * K),
    "indexer.paged.fp4.b64.s32k": PagedIndexer(64, 32 * K, format="fp4"),
    "indexer.paged.bf16.b64.s32k": PagedIndexer(64, 32 * K, format="bf16"),
    "indexer.paged.n4.b64.s32k": PagedIndexer(64, 32 * K, next_n=4),
    "indexer.paged.ragged.b64.s128k": PagedIndexer(64, 128 * K, ragged=True),
    "indexer.paged.prefill.s32k": PagedIndexer(4, 32 * K, next_n=1024),
    **{
        f"indexer.paged.pattern.b{b}.s{s}k.{p}": PagedIndexer(b, s * K, pattern=p)
        for b, s in ((1, 128), (64, 32))
        for p in HARD_PATTERNS
    },
    "indexer.prepare.q.fp8": PrepareQ(16 * K, "fp8"),
    "indexer.prepare.q.fp4": PrepareQ(16 * K, "fp4"),
    "indexer.prepare.k.fp8": PrepareK(K * K, "fp8"),
    "indexer.prepare.k.fp4": PrepareK(K * K, "fp4"),
    **{f"topk.{r}x{n}.k{k}": TopK(r, n, k) for r, n, k in TOPK_SHAPES},
    **{
        f"topk.pattern.{r}x{n}.k{k}.{p}": TopK(r, n, k, p)
        for r, n, k in PATTERNED_TOPK_SHAPES
        for p in HARD_PATTERNS
    },
    "topk.logprobs.16x151936.k8": TopKLogprobs(16, 151936, 8),
    **{f"argsort.{r}x{n}": Argsort(r, n) for r, n in ((16, 1000), (16, 256 * K), (4096, 4096))},
    "sparse.prefill.h128": SparseAttention(128),
    "sparse.prefill.h64": SparseAttention(64),
    "sparse.prefill.v4flash": SparseAttention(64, dim=512, listed=640),
    "sparse.prefill.v4pro": SparseAttention(128, dim=512, listed=1152),
    "sparse.prefill.h16": SparseAttention(16),
    **{f"sparse.decode.b{b}.h{h}": SparseDecode(b, h) for b in (1, 16, 64) for h in (64, 128)},
    **{f"sparse.decode.b128.h{h}": SparseDecode(128, h, next_n=2) for h in (64, 128)},
    "sparse.decode.b64.h16": SparseDecode(64, 16),
    **{
        f"sparse.invariant.b{b}.h{h}": SparseDecode(b, h, invariant=True)
        for b, h in ((1, 64), (1, 128), (16, 64), (64, 64), (64, 128))
    },
    **{f"sparse.heads.b{b}.h{h}": SparseDecode(b, h) for b, h in ((1, 16), (64, 8), (64, 32))},
    "sparse.paged.v4.b64.h64": SparseDecode(
        64, 64, keys=8 * K, listed=512, format="v4", window=128
    ),
    "sparse.paged.bf16.b64.h64": SparseDecode(64, 64, format="bf16"),
    "sparse.paged.ragged.b64.h64": SparseDecode(64, 64, ragged=True),
    "step.v32.b1.s32k": SparseStep(PagedIndexer(1, 32 * K), 128),
    "step.v32.b64.s32k": SparseStep(PagedIndexer(64, 32 * K), 128),
    "step.csa.b64.s32k": SparseStep(PagedIndexer(64, 8 * K, topk=512), 64, window=128),
    "attention.bf16.dense": DenseAttention(2, 8 * K, 8 * K),
    **{f"attention.bf16.page{p}": DenseAttention(2, 8 * K, 8 * K, p) for p in (1, 16)},
    **{
        f"attention.fp8.page{p}": DenseAttention(2, 8 * K, 8 * K, p, "fp8", "fp8", True)
        for p in (1, 16, 128)
    },
    "attention.exact.fp8.page16": DenseAttention(2, 8 * K, 8 * K, 16, "fp8", "fp8"),
    **{
        f"attention.d{dims[0]}.{kv}": DenseAttention(2, 8 * K, 8 * K, 16, kv, kv, kv == "fp8", dims)
        for dims in ((64, 64), (192, 128), (256, 256))
        for kv in CACHES
    },
    "attention.mixed.page16": DenseAttention(2, 8 * K, 8 * K, 16, "fp8"),
    **{f"attention.decode.{kv}.b64.s8k": DenseAttention(64, 1, 8 * K, 16, kv) for kv in CACHES},
    "attention.decode.bf16.b1.s128k": DenseAttention(1, 1, 128 * K, 16),
    **{f"append.prefill.{kv}": PagedAppend(64 * K, kv) for kv in CACHES},
    "append.decode.fp8": PagedAppend(64, "fp8", decode=True),
    "kv.append.v32": KvAppend(256 * K, "v32"),
    "kv.append.v4": KvAppend(256 * K, "v4"),
    "kv.gather.v32": KvGather(256 * K, "v32"),
    "kv.gather.v4": KvGather(256 * K, "v4"),
    "compress.prefill.csa": Compress(4, 1, 32 * K),
    "compress.prefill.hca": Compress(128, 1, 32 * K),
    "compress.decode.csa": Compress(4, 64, 8, decode=True),
    "compress.decode.hca": Compress(128, 64, 128, decode=True),
    "quantize.1048576x128": Quantize(K * K, 128),
    "quantize.16384x7168": Quantize(16 * K, 7168),
    **{
        f"quantize.to.{name}": QuantizeOperand(16 * K, 7168, f)
        for name, f in QUANTIZED_FORMATS.items()
    },
    **{f"dequantize.{name}": Dequantize(16 * K, 7168, f) for name, f in CHECKPOINT_FORMATS.items()},
    "convert.fnuz": ConvertFp8(32 * K, 7168),
    **{f"softmax.{r}x{n}": Softmax(r, n) for r, n in ((16 * K, 4 * K), (64, 128 * K))},
    **{f"add.{dtype}.64m": Add(64 * K * K, dtype) for dtype in FLOATS},
    **{f"matmul.{dtype}.4096": Matmul(4 * K, 4 * K, 4 * K, dtype) for dtype in FLOATS},
    "matmul.bf16.m16": Matmul(16, 8 * K, 8 * K, "bf16"),
    **{f"gemm.fp8.{m}x{n}x{k}": Gemm(m, n, k) for m, n, k in GEMM_SHAPES},
    **{f"gemm.grouped.{n}x{k}": Gemm(K, n, k, EXPERTS, "contiguous") for n, k in EXPERT_SHAPES},
    **{f"gemm.masked.{n}x{k}": Gemm(32, n, k, EXPERTS, "masked") for n, k in EXPERT_SHAPES},
    "gemm.masked.mxfp4.4096x7168": Gemm(32, 4096, 7168, EXPERTS, "masked", b=MXFP4),
    **{
        f"gemm.rowmajor.{m}x2112x7168": Gemm(m, 2112, 7168, row_major_scales=True)
        for m in (64, 4096)
    },
    **{f"gemm.packed.{m}x7168x16384": Gemm(m, 7168, 16384, packed=True) for m in (64, 4096)},
    "gemm.packed.masked.4096x7168": Gemm(32, 4096, 7168, EXPERTS, "masked", packed=True),
    "gemm.packed.masked.mxfp4.4096x7168": Gemm(
        32, 4096, 7168, EXPERTS, "masked", b=MXFP4, packed=True
    ),
    "gemm.v4.grouped.4096x7168": Gemm(K, 4096, 7168, EXPERTS, "contiguous", b=MXFP4),
    "gemm.gptoss.masked.5760x2880": Gemm(16, 5760, 2880, EXPERTS, "masked", BF16, MXFP4),
    "gemm.gptoss.grouped.5760x2880": Gemm(512, 5760, 2880, EXPERTS, "contiguous", BF16, MXFP4),
    **{
        f"gemm.formats.{name}.m{m}": Gemm(m, 4096, 7168, a=a, b=b)
        for name, (a, b) in OTHER_FORMATS.items()
        for m in (16, 4096)
    },
    **{f"moe.layer.t{t}": Layer(t) for t in (4096, 128)},
    "moe.layer.even.t4096": Layer(4096, even=True),
    "moe.layer.mxfp4.t128": Layer(128, format=MXFP4),
    **{f"moe.route.t{t}": Route(t) for t in (4096, 128)},
    "moe.permute.t4096": Permute(4096),
    "moe.swiglu.t4096": Swiglu(4096 * 8),
    "moe.unpermute.t4096": Unpermute(4096),
    **{f"exchange.dispatch.fp8.t{t}": Dispatch(t, fast, quantize=True) for t, fast in EXCHANGES},
    **{f"exchange.dispatch.bf16.t{t}": Dispatch(t, fast) for t, fast in EXCHANGES},
    **{f"exchange.combine.t{t}": Combine(t, fast) for t, fast in EXCHANGES},
    "exchange.prereduce.t4096": Combine(4096, prereduce=True),
    **{f"train.indexer.{passes}": TrainedIndexer(passes) for passes in PASSES},
    "train.indexer.deterministic": TrainedIndexer("backward", deterministic=True),
    **{f"train.listed.{p}": TrainedIndexer(p, keys=32 * K, listed=2048) for p in PASSES[:2]},
    "train.listed.deterministic": TrainedIndexer(
        "backward", keys=32 * K, listed=2048, deterministic=True
    ),
    "train.attention.backward": AttentionBackward(SparseAttention(64)),
    "train.attention.h128": AttentionBackward(SparseAttention(128)),
    "train.attention.d512": AttentionBackward(SparseAttention(64, dim=512)),
    "train.attention.deterministic": AttentionBackward(SparseAttention(64), deterministic=True),
    "train.loss.dense": IndexerLoss(),
    "train.loss.listed": IndexerLoss(keys=32 * K, listed=2048),
    **_layer_cases(1),
    **_layer_cases(64),
    **_layer_cases(8 * K),
    "conv.plain.stem": Conv(64, (224, 224), 3, 64, taps=7, stride=2),
    **{f"conv.plain.c{c}": Conv(128, (size, size), c, c) for size, c in RESNET_STAGES},
    "conv.plain.pointwise": Conv(128, (28, 28), 512, 128, taps=1),
    "conv.plain.strided": Conv(128, (56, 56), 128, 256, stride=2, dtype="f16"),
    "conv.plain.groups4": Conv(128, (28, 28), 256, 256, groups=4),
    "conv.plain.groups32": Conv(128, (14, 14), 512, 512, groups=32),
    "conv.plain.depthwise": Conv(64, (56, 56), 128, 128, groups=128),
    "conv.plain.3d": Conv(8, (16, 28, 28), 128, 128),
    **{f"conv.plain.{t}": Conv(128, (14, 14), 256, 256, dtype=t) for t in ("f32", "fp8", "int8")},
    "conv.fused.c128": Conv(128, (28, 28), 128, 128, fused=True),
    "conv.fused.pointwise": Conv(128, (28, 28), 128, 512, taps=1, fused=True),
    "contract.plain.batched": Contract("gmk,gnk->gmn", (16, 1024, 1024, 1024)),
    "contract.plain.transposed": Contract("gmk,gkn->gmn", (4, 2048, 2048, 2048)),
    "contract.plain.permuted": Contract("gabjk,gcdjk->gacbd", (32, 64, 32, 64, 4, 16, 64)),
    "contract.fused.inputs": Contract("gmk,gnk->gmn", (1, 1024, 8192, 4096), fused=True),
    "contract.fused.chain": Chain(32, 1024, 128, 1024),
    "reduce.short": Reduce((1 << 22, 64), (1,)),
    "reduce.rows": Reduce((1 << 15, 8192), (1,)),
    "reduce.long": Reduce((4, 1 << 26), (1,)),
    "reduce.columns": Reduce((1 << 16, 4096), (0,)),
    "reduce.channels": Reduce((128, 256, 64, 64), (0, 2, 3), "f32"),
}

CPU: dict[str, Case] = {
    "indexer.prefill.t32.s32k": Indexer(32 * K, queries=32),
    "indexer.few.t1.s32k": Indexer(32 * K, queries=1),
    "indexer.decode.b1.s32k": PagedIndexer(1, 32 * K),
    "topk.64x32768.k2048": TopK(64, 32 * K, 2048),
    **{f"topk.pattern.64x32768.k2048.{p}": TopK(64, 32 * K, 2048, p) for p in HARD_PATTERNS},
    "sparse.prefill.t32.h128": SparseAttention(128, queries=32),
    "sparse.prefill.t32.h64": SparseAttention(64, queries=32),
    "sparse.decode.b1.h128": SparseDecode(1, 128),
    "sparse.decode.b4.h64": SparseDecode(4, 64),
    "sparse.decode.b4.h16": SparseDecode(4, 16),
    "attention.bf16.t1024.dense": DenseAttention(1, K, K),
    "attention.fp8.t1024.page16": DenseAttention(1, K, K, 16, "fp8", "fp8"),
    **{f"attention.decode.{kv}.b4.s8k": DenseAttention(4, 1, 8 * K, 16, kv) for kv in CACHES},
    "compress.prefill.t4096.csa": Compress(4, 1, 4 * K),
    "compress.prefill.t4096.hca": Compress(128, 1, 4 * K),
    "quantize.262144x128": Quantize(256 * K, 128),
    **{
        f"quantize.to.{name}": QuantizeOperand(4 * K, 7168, f)
        for name, f in CHECKPOINT_FORMATS.items()
    },
    **{f"dequantize.{name}": Dequantize(4 * K, 7168, f) for name, f in CHECKPOINT_FORMATS.items()},
    **{f"softmax.{r}x{n}": Softmax(r, n) for r, n in ((K, 4 * K), (64, 128 * K))},
    **{f"matmul.{dtype}.1024": Matmul(K, K, K, dtype) for dtype in FLOATS},
    **{f"gemm.fp8.{m}x4096x7168": Gemm(m, 4096, 7168) for m in (1, 16, 64, 512)},
    **{f"gemm.mxfp4.{m}x4096x7168": Gemm(m, 4096, 7168, b=MXFP4) for m in (1, 16, 64, 512)},
    "gemm.int4.1x4096x7168": Gemm(1, 4096, 7168, a=BF16, b=INT4),
    "moe.layer.t64": Layer(64, hidden=2048, intermediate=768, experts=16),
    "moe.route.t4096": Route(4096),
    "exchange.dispatch.fp8.t128": Dispatch(128, quantize=True),
    "exchange.dispatch.bf16.t128": Dispatch(128),
    "exchange.combine.t128": Combine(128),
    **{f"train.indexer.t128.{p}": TrainedIndexer(p, queries=128) for p in PASSES},
    "train.listed.t128.backward": TrainedIndexer("backward", 128, 32 * K, listed=2048),
    "train.attention.t32": AttentionBackward(SparseAttention(64, queries=32)),
    "train.loss.t32.dense": IndexerLoss(queries=32),
    "train.loss.t32.listed": IndexerLoss(queries=32, keys=32 * K, listed=2048),
    **_layer_cases(64),
    "conv.plain.n4.f32": Conv(4, (28, 28), 128, 128, dtype="f32"),
    "conv.plain.n4.depthwise": Conv(4, (56, 56), 128, 128, groups=128, dtype="f32"),
    "conv.fused.n4": Conv(4, (28, 28), 128, 128, fused=True),
    "contract.plain.g4": Contract("gmk,gnk->gmn", (4, 512, 512, 512)),
    "reduce.rows.f32": Reduce((4096, 4096), (1,), "f32"),
    "reduce.columns.f32": Reduce((4096, 4096), (0,), "f32"),
}


def choose(device: str, prefixes: Sequence[str], seed: int = 0) -> dict[str, Case]:
    """The drawn cases come only when a prefix asks for them."""
    cases = CPU if device == "cpu" else GPU
    if any(prefix.startswith("serve") for prefix in prefixes):
        cases = cases | draws.cases(device, seed)
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in cases):
            raise ValueError(f"no case on {device} starts with {prefix}; see fulmen bench --list")
    return {name: case for name, case in cases.items() if name.startswith(tuple(prefixes) or "")}
