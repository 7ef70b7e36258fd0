"""Inputs and limits that several test files share."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st
from safetensors import safe_open

from fulmen import Operand
from fulmen._bench import formats, formulas, kv_formats, operands, oracle
from fulmen._bench.workload import Source
from fulmen._core.convert import to_numpy, to_torch

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"

# Twice the row-by-row error of DeepGEMM and of FlashMLA.
SCORE_TOLERANCE = 3e-4
ATTENTION_TOLERANCE = GEMM_TOLERANCE = 4e-3
RECORDED_TOLERANCE = 1.5 * SCORE_TOLERANCE  # DeepGEMM's error and ours

FP8 = torch.float8_e4m3fn
BF16 = torch.bfloat16
FORMATS = ("fp8", "fp4", "bf16")
KV_DIMS = {"v32": 576, "v4": 512, "bf16": 576}
WIDE_FLOATS = st.sampled_from([torch.float32, BF16, torch.float16])


def seed(draw):
    torch.manual_seed(draw(st.integers(0, 2**32)))


def without_some(draw, inputs, *optional):
    absent = draw(st.sets(st.sampled_from(optional)))
    return {name: value for name, value in inputs.items() if name not in absent}


def each(convert, value):
    """Converts an array, or those in an operand, tuple or dictionary; the rest passes through."""
    if isinstance(value, Operand):
        return value.map(convert)
    if isinstance(value, dict):
        return {name: each(convert, item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(each(convert, item) for item in value)
    return convert(value) if isinstance(value, np.ndarray | torch.Tensor) else value


def on(device, arguments):
    return each(lambda tensor: tensor.to(device), arguments)


def arrays_in(value):
    found = []
    each(lambda array: found.append(array) or array, value)
    return found


def overwrite(arguments, others):
    for name, value in others.items():
        for old, new in zip(arrays_in(arguments[name]), arrays_in(value), strict=True):
            old.copy_(new)


@dataclass(frozen=True)
class Backend:
    name: str
    device: str

    def __call__(self, operation, **arguments):
        """Runs an operation here, from CPU tensors to CPU tensors."""
        return on("cpu", operation(**on(self.device, arguments), backend=self.name))

    @property
    def portable(self):
        """The one for operations that have no Hopper kernel of their own."""
        return Backend("gpu", self.device) if self.name == "sm90" else self


def through_numpy(operation, **arguments):
    return each(lambda array: to_torch(array, "cpu"), operation(**each(to_numpy, arguments)))


def same_bits(a, b):
    if isinstance(a, tuple):
        return all(same_bits(*parts) for parts in zip(a, b, strict=True))
    if isinstance(a, Operand):
        described = (a.block, a.layout, a.shape) == (b.block, b.layout, b.shape)
        return described and same_bits(tuple(arrays_in(a)), tuple(arrays_in(b)))
    same_type = (a.dtype, a.shape) == (b.dtype, b.shape)
    return same_type and to_numpy(a).tobytes() == to_numpy(b).tobytes()


def expected_selection(scores, topk, by_rank):
    """An indexer's (values, indices), from its scores."""
    ranked = oracle.select(scores, topk)
    indices = ranked if by_rank else oracle.ascending(ranked)
    padded = torch.nn.functional.pad(scores, (1, 0), value=-torch.inf)
    return padded.gather(1, indices.long() + 1), indices


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32)


def indexer_inputs(queries=5, keys=90, heads=8, dim=32, dtype=BF16):
    return {
        "q": normal(queries, heads, dim, dtype=dtype),
        "k": normal(keys, dim, dtype=dtype),
        "weights": normal(queries, heads),
        "q_scale": torch.rand(queries, heads) + 0.5,
        "k_scale": torch.rand(keys) + 0.5,
        "starts": integers(-2, keys // 2 + 1, queries),
        "ends": integers(keys // 3, keys + 3, queries),
    }


def paged_inputs(batch=3, next_n=2, max_pages=5, page_size=16, heads=8, keys="fp8", queries=None):
    """`keys` and `queries` are formats. Some lengths are out of range."""
    count, pages = batch * next_n, batch * max_pages + 1
    q, q_scale = formats.encode(normal(count, heads, 128), queries or keys)
    return {
        "q": q,
        "q_scale": q_scale,
        "cache": formats.to_pages(*formats.encode(normal(pages * page_size, 128), keys), page_size),
        "weights": normal(count, heads),
        "block_table": torch.randperm(pages)[1:].int().view(batch, max_pages),
        "lengths": integers(-2, max_pages * page_size + 3, count),
    }


def preparation_inputs(*leading, dim=128):
    angles = normal(20, 32)
    return {
        "x": normal(*leading, dim, dtype=BF16),
        "norm": "layer",
        "norm_weight": normal(dim),
        "norm_bias": normal(dim),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "positions": integers(0, len(angles), leading[0]),
        "hadamard": True,
    }


def attention_inputs(queries=5, keys=90, heads=8, dim=576, listed=20):
    return {
        "q": normal(queries, heads, dim, dtype=BF16),
        "kv": normal(keys, dim, dtype=BF16),
        "indices": integers(-2, keys + 2, queries, listed),
        "lengths": integers(-1, 2 * listed + 1, queries),
        "sink": normal(heads),
        "scale": dim**-0.5,
    }


def fp8_attention_inputs(**sizes):
    inputs = attention_inputs(**sizes)
    for name, amax in (("q", 448), ("kv", 100)):
        scale = inputs[f"{name}_scale"] = inputs[name].abs().max().float().view(1) / amax
        inputs[name] = (inputs[name] / scale).to(FP8)
    return inputs


def trained_indexer_inputs(listed=None, **sizes):
    """Some of a list's entries repeat, and some are out of range."""
    inputs = indexer_inputs(**sizes)
    del inputs["q_scale"], inputs["k_scale"]
    if listed:
        inputs["indices"] = integers(-2, len(inputs["k"]) + 2, len(inputs["q"]), listed)
    return inputs


def mass_inputs(queries=5, keys=90, heads=(6, 2), dim=64):
    q, k = normal(queries, heads[0], dim, dtype=BF16), normal(keys, heads[1], dim, dtype=BF16)
    lse = formulas.attention_logits(q.float(), k.float(), dim**-0.5).logsumexp(dim=2)
    return {"q": q, "k": k, "lse": lse, "scale": dim**-0.5}


def loss_inputs(listed=None, queries=5, keys=90, **sizes):
    inputs = trained_indexer_inputs(listed, queries=queries, keys=keys, **sizes)
    inputs["weights"] *= inputs["q"][0].numel() ** -0.5
    return inputs | {f"attention_{name}": x for name, x in mass_inputs(queries, keys).items()}


def attention_backward_inputs():
    inputs = attention_inputs()
    output, lse = oracle.sparse_attention(**inputs)
    saved = {"output": output.to(BF16), "lse": lse.float(), "grad_lse": normal(*lse.shape)}
    return inputs | saved | {"grad_output": normal(*output.shape, dtype=BF16)}


def kv_cache(format, pages=6, page_size=16, dim=None):
    rows = normal(pages * page_size, dim or KV_DIMS[format], dtype=BF16)
    return kv_formats.to_pages(rows, format, page_size)


def offsets(counts):
    return torch.tensor([0, *counts]).cumsum(0).int()


def dense_inputs(
    queries=(3, 1), keys=(20, 7), page_size=4, dims=(128, 128), q=BF16, kv=FP8, heads=(6, 2)
):
    """Sequences of those many queries and keys, in shuffled pages. `q` and `kv` are dtypes."""
    max_pages = -(-max(keys) // page_size)
    pages = len(keys) * max_pages
    return {
        "q": normal(sum(queries), heads[0], dims[0], dtype=q),
        "k_cache": normal(pages, page_size, heads[1], dims[0], dtype=kv),
        "v_cache": normal(pages, page_size, heads[1], dims[1], dtype=kv),
        "block_table": torch.randperm(pages).int().view(-1, max_pages),
        "kv_lengths": torch.tensor(keys).int(),
        "q_offsets": offsets(queries),
        "q_scale": torch.tensor(0.7) if q == FP8 else None,
        "kv_scales": 0.5 + torch.rand(pages, heads[1], 2) if kv.itemsize == 1 else None,
    }


def packed_inputs():
    """Two sequences, with FP8 scales for blocks that end with neither."""
    return {
        "q": normal(5, 6, 128, dtype=BF16),
        "k": normal(40, 2, 128, dtype=FP8),
        "v": normal(40, 2, 128, dtype=FP8),
        "causal": True,
        "q_offsets": offsets([3, 2]),
        "kv_offsets": offsets([13, 27]),
        "kv_scales": 0.5 + torch.rand(3, 2, 2),
        "block_size": 16,
    }


def compressor_inputs(tokens=22, ratio=4, dim=128, overlap=True):
    width, angles = 2 * dim if overlap else dim, normal(tokens, 32)
    return {
        "x": normal(tokens, width, dtype=BF16),
        "gate": normal(tokens, width, dtype=BF16),
        "bias": normal(ratio, width),
        "norm_weight": normal(dim),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "overlap": overlap,
    }


def step_inputs():
    """A CSA layer for three sequences of up to 320 tokens, and two queries of each."""
    index = paged_inputs()
    return {
        "q": normal(6, 8, 512, dtype=BF16),
        "positions": integers(-10, 320, 6),
        "kv": kv_cache("v4", pages=16),
        "block_table": index["block_table"],
        "ratio": 4,
        **{f"index_{name}": index[name] for name in ("q", "q_scale", "weights", "cache")},
        "topk": 20,
        "window_kv": kv_cache("v4", pages=4, page_size=32),
        "window_block_table": integers(0, 4, 3, 10),
        "window": 24,
        "sink": normal(8),
        "scale": 512**-0.5,
    }


def operand(format, *shape, deviation=1.0):
    source = Source("cpu", seed=int(torch.randint(2**31, ())))
    return format.random(source, *shape, deviation=deviation)


def gemm_inputs():
    """Groups that take every row."""
    return {
        "a": operand(operands.V3_ACTIVATIONS, 9, 256),
        "b": operand(operands.V3_WEIGHTS, 3, 136, 256),
        "bias": normal(3, 136),
        "row_groups": integers(0, 3, 9),
    }


def layer_inputs(tokens=9, format=operands.V3_WEIGHTS, hidden=256, inner=128):
    """Four experts. Some choices repeat, and some name no expert."""
    return {
        "x": normal(tokens, hidden, dtype=BF16),
        "weights": torch.rand(tokens, 3),
        "ids": integers(-1, 5, tokens, 3),
        "gate_up": operand(format, 4, 2 * inner, hidden, deviation=hidden**-0.5),
        "down": operand(format, 4, hidden, inner, deviation=inner**-0.5),
    }


def mhc_inputs(columns=24, scales=3):
    weights = {"fn": normal(columns, 160) / 12, "scale": normal(scales), "base": normal(columns)}
    return {"streams": normal(5, 4, 40, dtype=BF16)} | weights


def recorded_attention(name):
    """The tensors and scalars of one of FlashMLA's files."""
    with safe_open(DATA / f"sparse_{name}.safetensors", "pt") as file:
        recorded = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        scalars = file.metadata()
    return recorded | {key: float(value) for key, value in scalars.items()}


def v4_pages(raw, page_size):
    """FlashMLA's view of bytes [pages, page stride]."""
    return raw[:, : int(page_size) * 584].unflatten(1, (-1, 1, 584))


def check_attention(got, expected, tolerance=ATTENTION_TOLERANCE, dtype=BF16):
    """Of (out, lse)."""
    assert (got[0].dtype, got[0].shape) == (dtype, expected[0].shape)
    assert oracle.row_error(got[0], expected[0]) <= tolerance
    torch.testing.assert_close(got[1], expected[1].float(), atol=4e-3, rtol=0)


# Valid arguments for each operation, by its name.
EXAMPLES = {
    "grouped_conv": lambda: {"x": normal(2, 5, 6, 8), "weight": normal(6, 3, 3, 4), "groups": 2},
    "contract": lambda: {
        "equation": "gmk,gkn->gnm",
        "a": normal(2, 5, 8),
        "b": normal(2, 8, 6),
        "row_reductions": ("max",),
    },
    "chained_matmul": lambda: {"a": normal(2, 5, 8), "b": normal(2, 8, 6), "c": normal(2, 6, 3)},
    "reduce": lambda: {"x": normal(4, 5, 30), "reductions": ("min", "max"), "axes": (0, 2)},
    "indexer_scores": indexer_inputs,
    "indexer_topk": lambda: indexer_inputs() | {"topk": 7, "return_values": True},
    "indexer_topk_and_blocks": lambda: indexer_inputs() | {"topk": 7, "blocks": 3},
    "paged_indexer_topk_and_blocks": lambda: paged_inputs() | {"topk": 7, "blocks": 3},
    "indexer_selected": lambda: trained_indexer_inputs(listed=20),
    "indexer_backward": lambda: (
        trained_indexer_inputs() | {"grad_scores": normal(5, 90), "deterministic": True}
    ),
    "attention_mass": lambda: mass_inputs() | {"ends": integers(-2, 93, 5)},
    "indexer_loss": loss_inputs,
    "indexer_loss_gradients": lambda: (
        loss_inputs(listed=20) | {"grad_loss": normal(5), "deterministic": True}
    ),
    "paged_indexer_scores": paged_inputs,
    "paged_indexer_topk": lambda: paged_inputs(keys="fp4") | {"topk": 7, "return_values": True},
    "indexer_prepare_q": lambda: preparation_inputs(5, 3) | {"format": "fp4"},
    "indexer_prepare_k": lambda: preparation_inputs(5),
    "topk": lambda: {"x": normal(5, 90, dtype=BF16), "k": 7, "lengths": integers(-2, 93, 5)},
    "topk_logprobs": lambda: {"logits": normal(5, 90), "k": 7, "temperatures": normal(5)},
    "topk_blocks": lambda: {"x": normal(5, 90), "k": 4, "ends": integers(-2, 93, 5)},
    "argsort": lambda: {"x": normal(5, 90)},
    "sparse_attention": attention_inputs,
    "sparse_attention_backward": lambda: attention_backward_inputs() | {"deterministic": True},
    "sparse_step": lambda: step_inputs() | {"return_indices": True},
    "merge_attention": lambda: {
        "parts": normal(3, 5, 8, 64, dtype=BF16),
        "parts_lse": normal(3, 5, 8),
        "sink": normal(8),
    },
    "paged_attention": lambda: dense_inputs() | {"sink": normal(6)},
    "flash_attention": packed_inputs,
    "softmax": lambda: {"x": normal(5, 90, dtype=BF16), "lengths": integers(-2, 93, 5)},
    "add": lambda: {"a": normal(5, 90), "b": normal(90)},
    "pack": lambda: {"weights": operand(operands.MXFP4, 3, 70, 96)},
    "matmul": lambda: {"a": normal(5, 90, dtype=BF16), "b": normal(90, 7, dtype=BF16)},
    "kv_gather": lambda: {"cache": kv_cache("v4"), "slots": integers(-2, 98, 9)},
    "compress": compressor_inputs,
    "recent_slots": lambda: {
        "positions": integers(-2, 70, 6),
        "block_table": integers(0, 9, 3, 4),
        "page_size": 4,
        "count": 5,
        "ratio": 4,
    },
    "expand_pools": lambda: {
        "pools": integers(-1, 9, 6, 5),
        "positions": integers(-2, 40, 6),
        "ratio": 4,
    },
    "quantize": lambda: {"x": normal(3, 4, 96, dtype=BF16), "block_size": 32},
    "quantize_operand": lambda: {"x": normal(3, 5, 96), "format": "fp4", "block": (2, 32)},
    "dequantize": lambda: {"x": operand(operands.INT4, 5, 256)},
    "convert_fp8": lambda: {"x": normal(5, 96, dtype=FP8), "scales": normal(5, 3)},
    "gemm": gemm_inputs,
    "moe_route": lambda: {"logits": normal(5, 32), "topk": 3, "bias": normal(32), "groups": 4},
    "moe_permute": lambda: {
        "x": normal(5, 256, dtype=BF16),
        "ids": integers(0, 4, 5, 3),
        "experts": 4,
        "quantize": True,
    },
    "swiglu": lambda: {"x": normal(5, 512, dtype=BF16), "limit": 2.0, "quantize": True},
    "moe_unpermute": lambda: {
        "x": normal(9, 90, dtype=BF16),
        "rows": integers(-1, 10, 5, 3),
        "weights": normal(5, 3),
        "addend": normal(5, 90),
    },
    "moe_layer": layer_inputs,
    "rms_norm": lambda: {
        "x": normal(5, 200, dtype=BF16),
        "weight": normal(200),
        "residual": normal(5, 200, dtype=BF16),
        "quantize": True,
    },
    "rope": lambda: {
        "x": normal(5, 3, 96, dtype=BF16),
        "cos": normal(20, 16),
        "sin": normal(20, 16),
        "positions": integers(-1, 20, 5),
    },
    "mhc_pre": lambda: mhc_inputs() | {"previous_pre": normal(5, 4)},
    "mhc_post": lambda: {
        "streams": normal(5, 4, 40),
        "x": normal(5, 40),
        "post": normal(5, 4),
        "comb": normal(5, 4, 4),
    },
    "mhc_head": lambda: mhc_inputs(4, 1),
    "mhc_collapse": lambda: {"streams": normal(5, 4, 40), "pre": normal(5, 4)},
    "mhc_project": lambda: {"x": normal(5, 90, dtype=BF16), "fn": normal(7, 90)},
    "grouped_linear": lambda: {
        "a": operand(operands.V3_ACTIVATIONS, 5, 4, 128),
        "b": operand(operands.V3_WEIGHTS, 2, 24, 256),
    },
}


def python(*arguments, **options):
    """Runs a fresh interpreter, which must succeed, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
