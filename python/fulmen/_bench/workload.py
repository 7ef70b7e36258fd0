"""What the runner needs from a case."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Literal, Protocol

import torch

Call = Callable[[], Any]
Pattern = Literal["normal", "rising", "falling", "tied", "clustered"]

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
SAMPLED_ROWS = 8
# PyTorch's baselines go in chunks, so that an intermediate stays near this many elements.
CHUNK_ELEMENTS = 1 << 29


@dataclass(frozen=True)
class Traffic:
    ranks: int
    bytes_per_rank: int  # a row for each choice, however few really travel


@dataclass(frozen=True)
class Rival:
    """An engine's kernels for the same job, timed in turn with ours."""

    name: str
    prepare: Callable[[], Call]
    difference: Callable[[Any, Any], float]  # between our output and theirs
    tolerance: float


@dataclass(frozen=True)
class Workload:
    run: Callable[..., Any]  # one Fulmen call, which still takes keywords
    error: Callable[[Any], float]  # of what `run` returned, against float64
    tolerance: float
    moved_bytes: int  # the least that must be read and written
    pytorch: Call | None = None
    flops: int = 0
    matmul: str = "bf16"  # the ceiling that bounds those, or "fp8" or "fp32"
    peers: dict[str, Call] = field(default_factory=dict)
    rival: Rival | None = None
    other_rival: Rival | None = None  # the faster of the two counts
    warm: bool = False  # time it with its inputs in the GPU's cache
    traffic: Traffic | None = None
    peak_memory: bool = False  # on a GPU, also measure what it holds beyond inputs and outputs


class Source:
    """A case's inputs, the same in every run."""

    def __init__(self, device: str, seed: int = 0) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).to(dtype)

    def bytes(self, *shape: int) -> torch.Tensor:
        empty = torch.empty(shape, dtype=torch.uint8, device=self.device)
        return empty.random_(0, 256, generator=self._generator)

    def distinct(self, rows: int, count: int, bound: int) -> torch.Tensor:
        """Rows of `count` different integers below `bound`, in random order."""
        return self.normal(rows, bound).topk(count).indices.int()

    def shuffled_slots(self, count: int, page_size: int) -> torch.Tensor:
        """Every slot of a cache: its pages in random order, and each from start to end."""
        pages = count // page_size
        offsets = torch.arange(page_size, device=self.device, dtype=torch.int32)
        return (self.distinct(1, pages, pages).T * page_size + offsets).flatten()

    def patterned(self, pattern: Pattern, count: int) -> torch.Tensor:
        """Numbers near 1 that follow any pattern but the normal one."""
        if pattern == "clustered":  # neighbouring floats, which share all but their last bits
            return 1 + self.distinct(1, count, count)[0] * 2.0**-23
        slope = {"rising": 1, "falling": -1, "tied": 0}[pattern] / count
        return 1.5 + torch.arange(count, device=self.device) * slope

    def has_peers(self, *modules: str) -> bool:
        try:
            return self.device != "cpu" and all(map(find_spec, modules))
        except ImportError:  # of a package that would hold one
            return False


class Case(Protocol):
    """A shape, which str() describes."""

    def prepare(self, source: Source, backend: str) -> Workload: ...


def with_pattern(description: str, pattern: Pattern) -> str:
    return description if pattern == "normal" else f"{description} {pattern}"


def sampled_rows(count: int) -> list[slice]:
    """Single rows, evenly spread from the first to the last."""
    rows = {i * (count - 1) // (SAMPLED_ROWS - 1) for i in range(SAMPLED_ROWS)}
    return [slice(row, row + 1) for row in sorted(rows)]


def sample(matrix: torch.Tensor) -> torch.Tensor:
    return torch.cat([matrix[row] for row in sampled_rows(len(matrix))])


def chunks(rows: int, elements_per_row: int) -> list[slice]:
    step = max(CHUNK_ELEMENTS // elements_per_row, 1)
    return [slice(first, first + step) for first in range(0, rows, step)]
