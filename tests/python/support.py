"""Inputs and limits that several test files share."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st

from fulmen._bench import formats, oracle
from fulmen._convert import to_numpy, to_torch

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"

# Twice the row-by-row error of DeepGEMM and of FlashMLA.
SCORE_TOLERANCE = 3e-4
ATTENTION_TOLERANCE = 4e-3
RECORDED_TOLERANCE = 1.5 * SCORE_TOLERANCE  # DeepGEMM's error and ours

FP8 = torch.float8_e4m3fn
BF16 = torch.bfloat16
FORMATS = ("fp8", "fp4", "bf16")
WIDE_FLOATS = st.sampled_from([torch.float32, BF16, torch.float16])


def seed(draw):
    torch.manual_seed(draw(st.integers(0, 2**32)))


def without_some(draw, inputs, *optional):
    absent = draw(st.sets(st.sampled_from(optional)))
    return {name: value for name, value in inputs.items() if name not in absent}


def each(convert, value):
    """Converts an array, or those in a tuple or dictionary; anything else passes through."""
    if isinstance(value, dict):
        return {name: each(convert, item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(each(convert, item) for item in value)
    return convert(value) if isinstance(value, np.ndarray | torch.Tensor) else value


def on(device, arguments):
    return each(lambda tensor: tensor.to(device), arguments)


def overwrite(arguments, others):
    for name, value in others.items():
        if isinstance(value, torch.Tensor):
            arguments[name].copy_(value)


@dataclass(frozen=True)
class Backend:
    name: str
    device: str

    def __call__(self, operation, **arguments):
        """Runs an operation here, from CPU tensors to CPU tensors."""
        return on("cpu", operation(**on(self.device, arguments), backend=self.name))


def through_numpy(operation, **arguments):
    return each(lambda array: to_torch(array, "cpu"), operation(**each(to_numpy, arguments)))


def same_bits(a, b):
    if isinstance(a, tuple):
        return all(same_bits(*parts) for parts in zip(a, b, strict=True))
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


# Valid arguments for each operation, by its name.
EXAMPLES = {
    "indexer_scores": indexer_inputs,
    "indexer_topk": lambda: indexer_inputs() | {"topk": 7, "return_values": True},
    "paged_indexer_scores": paged_inputs,
    "paged_indexer_topk": lambda: paged_inputs(keys="fp4") | {"topk": 7, "return_values": True},
    "indexer_prepare_q": lambda: preparation_inputs(5, 3) | {"format": "fp4"},
    "indexer_prepare_k": lambda: preparation_inputs(5),
    "topk": lambda: {"x": normal(5, 90, dtype=BF16), "k": 7, "lengths": integers(-2, 93, 5)},
    "topk_logprobs": lambda: {"logits": normal(5, 90), "k": 7, "temperatures": normal(5)},
    "argsort": lambda: {"x": normal(5, 90)},
    "sparse_attention": attention_inputs,
    "quantize": lambda: {"x": normal(3, 4, 96, dtype=BF16), "block_size": 32},
}


def python(*arguments, **options):
    """Runs a fresh interpreter, which must succeed, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
