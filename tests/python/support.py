"""Inputs and limits that several test files share."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fulmen._convert import to_numpy, to_torch

ROOT = Path(__file__).resolve().parents[2]

# Twice the row-by-row error of DeepGEMM and of FlashMLA.
SCORE_TOLERANCE = 3e-4
ATTENTION_TOLERANCE = 4e-3

FP8 = torch.float8_e4m3fn
BF16 = torch.bfloat16


def each(convert, value):
    """Converts an array, or those in a tuple or dictionary; anything else passes through."""
    if isinstance(value, dict):
        return {name: each(convert, item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(each(convert, item) for item in value)
    return convert(value) if isinstance(value, np.ndarray | torch.Tensor) else value


def on(device, arguments):
    return each(lambda tensor: tensor.to(device), arguments)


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
    "sparse_attention": attention_inputs,
    "quantize": lambda: {"x": normal(3, 4, 96, dtype=BF16), "block_size": 32},
}


def python(*arguments, **options):
    """Runs a fresh interpreter, which must succeed, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
