"""The hardware: its name, and its ceilings as PyTorch reaches them in this run."""

import platform
import re
from functools import partial
from pathlib import Path

import torch

from fulmen._bench.timing import Timer
from fulmen._bench.workload import Source

CPU_MATMUL_SIZE, GPU_MATMUL_SIZE = 2048, 8192


def describe(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else platform.machine()}; {torch.get_num_threads()} threads"


def results_name(device: str) -> str:
    """Each model of GPU has a file of its own, so that no other can pass for an H100."""
    if device == "cpu":
        return "cpu.csv"
    words = re.findall("[a-z0-9]+", describe(device).lower())
    return "h100.csv" if "h100" in words else f"{'-'.join(words)}.csv"


def has_fp8_matmul(device: str) -> bool:
    on_nvidia = device != "cpu" and not torch.version.hip
    return on_nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


def measure_ceiling(ceiling: str, device: str, timer: Timer) -> float:
    """TB/s for "read"; TFLOP/s for a matmul in "fp8", "bf16" or "fp32"."""
    if ceiling == "read":
        buffer = torch.ones(1 << (26 if device == "cpu" else 29), device=device)
        return buffer.nbytes / timer(buffer.sum)[0] / 1e6
    size = CPU_MATMUL_SIZE if device == "cpu" else GPU_MATMUL_SIZE
    if device != "cpu" and ceiling == "fp32":  # a fifteenth of the rate, without tensor cores
        size //= 2
    dtype = {"fp8": torch.float8_e4m3fn, "bf16": torch.bfloat16, "fp32": torch.float32}[ceiling]
    a, b = Source(device).normal(2, size, size, dtype=dtype)
    matmul = partial(torch.mm, a, b.T)
    if ceiling == "fp8":
        one = torch.ones((), device=device)
        matmul = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    return 2 * size**3 / timer(matmul)[0] / 1e6
