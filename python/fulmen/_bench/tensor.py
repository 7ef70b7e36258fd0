"""Convolutions, contractions and reductions. PyTorch has no convolution of 8-bit types, so there
its time is in bfloat16. Its float32 is without TF32, like ours."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen import Epilogue
from fulmen._bench import oracle
from fulmen._bench.tensor_formulas import REDUCTIONS, conv, finish
from fulmen._bench.workload import DTYPES, Source, Workload

BF16 = torch.bfloat16
TYPES = DTYPES | {"f16": torch.float16, "int8": torch.int8}
TOLERANCES = {"f32": 1e-5, "f16": 1e-3, "bf16": 4e-3, "fp8": 4e-3, "int8": 1e-5}
REDUCTION_TOLERANCE = 1e-5


def _operand(source: Source, dtype: str, *shape: int) -> Tensor:
    return (source.normal(*shape) * (16 if dtype == "int8" else 1)).to(TYPES[dtype])


def _residual(source: Source, *shape: int) -> Epilogue:
    """Scale, add twice, and ReLU."""
    addend, bias = source.normal(*shape, dtype=BF16), source.normal(shape[-1], dtype=BF16)
    return Epilogue(scale=1 / 32, addend=addend, addend_scale=0.5, bias=bias, activation="relu")


def _of_first(e: Epilogue | None) -> Epilogue | None:
    return e and replace(e, addend=e.addend[:1])


def _bytes(*arrays: Any) -> int:
    return sum(array.nbytes for array in arrays if array is not None)


@dataclass(frozen=True)
class Conv:
    batch: int
    size: tuple[int, ...]
    channels: int
    filters: int
    taps: int = 3
    stride: int = 1
    groups: int = 1
    dtype: str = "bf16"
    fused: bool = False

    def __str__(self) -> str:
        sizes = f"N={self.batch} {'x'.join(map(str, self.size))} C={self.channels} K={self.filters}"
        steps = f"filter {self.taps} stride {self.stride} groups {self.groups}"
        return f"{self.dtype} {sizes} {steps}" + "; scale, add, bias and ReLU" * self.fused

    def prepare(self, source: Source, backend: str) -> Workload:
        x = _operand(source, self.dtype, self.batch, *self.size, self.channels)
        taps = [self.taps] * len(self.size)
        weight = _operand(source, self.dtype, self.filters, *taps, self.channels // self.groups)
        options: dict[str, Any] = {
            "stride": self.stride,
            "padding": self.taps // 2,
            "groups": self.groups,
        }
        y = fulmen.grouped_conv(x, weight, **options)
        e = _residual(source, *y.shape) if self.fused else None
        theirs = [t if t.itemsize > 1 else t.to(BF16) for t in (x, weight)]

        def error(got: Tensor) -> float:
            expected = finish(conv(x[:1].double(), weight.double(), **options), _of_first(e))
            return oracle.row_error(got[:1], expected)

        def pytorch() -> Tensor:
            with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
                return finish(conv(*theirs, **options), e)

        return Workload(
            run=partial(fulmen.grouped_conv, x, weight, **options, epilogue=e, backend=backend),
            error=error,
            tolerance=TOLERANCES[self.dtype],
            flops=2 * y.numel() * weight[0].numel(),
            matmul="fp32" if self.dtype == "f32" else "bf16",
            moved_bytes=_bytes(x, weight, y, e and e.addend),
            pytorch=pytorch,
        )


@dataclass(frozen=True)
class Contract:
    """The first letter is the batch. Fused, a has an addend and b a multiplier for each row, and
    the rows' means and sums of squares follow the epilogue."""

    equation: str
    sizes: tuple[int, ...]  # of the letters, in alphabetical order
    fused: bool = False

    def _sizes(self) -> dict[str, int]:
        return dict(zip(sorted(set(self.equation) - set(",->")), self.sizes, strict=True))

    def __str__(self) -> str:
        sizes = " ".join(f"{letter}={size}" for letter, size in self._sizes().items())
        return f"bf16 {self.equation} {sizes}" + "; more inputs and reductions" * self.fused

    def prepare(self, source: Source, backend: str) -> Workload:
        terms = self.equation.replace("->", ",").split(",")
        shapes = [[self._sizes()[letter] for letter in term] for term in terms]
        a, b = (source.normal(*shape, dtype=BF16) for shape in shapes[:2])
        more: dict[str, Any] = {}
        if self.fused:
            more = {
                "a_addend": source.normal(*a.shape, dtype=BF16),
                "b_multiplier": source.normal(*b.shape[:-1], 1, dtype=BF16),
                "epilogue": _residual(source, *shapes[2]),
                "row_reductions": ("mean", "squares"),
            }

        def formula(dtype: torch.dtype) -> tuple[Tensor, ...]:
            left, right = (a + more["a_addend"], b * more["b_multiplier"]) if more else (a, b)
            y = torch.einsum(self.equation, left.to(dtype), right.to(dtype)).contiguous()
            y = finish(y, more.get("epilogue"))
            return y, *(REDUCTIONS[name](y, -1) for name in more.get("row_reductions", ()))

        def error(got: Any) -> float:
            pairs = zip(got if more else [got], formula(torch.float64), strict=True)
            return max(oracle.row_error(*pair) for pair in pairs)

        return Workload(
            run=partial(fulmen.contract, self.equation, a, b, **more, backend=backend),
            error=error,
            tolerance=TOLERANCES["bf16"],
            flops=2 * math.prod(self.sizes),
            moved_bytes=(1 + self.fused) * (a.nbytes + 2 * math.prod(shapes[2])) + b.nbytes,
            pytorch=partial(formula, BF16),
        )


@dataclass(frozen=True)
class Chain:
    """Product, add, ReLU, product, add."""

    batch: int
    rows: int
    width: int
    hidden: int

    def __str__(self) -> str:
        return f"bf16 B={self.batch} M={self.rows} K=O={self.width} N={self.hidden}"

    def prepare(self, source: Source, backend: str) -> Workload:
        def normal(*shape: int) -> Tensor:
            return source.normal(self.batch, *shape, dtype=BF16)

        a, b, c = (
            normal(self.rows, self.width),
            normal(self.width, self.hidden),
            normal(self.hidden, self.width),
        )
        first = Epilogue(addend=normal(self.rows, self.hidden), activation="relu")
        second = Epilogue(addend=normal(self.rows, self.width))

        def formula(dtype: torch.dtype) -> Tensor:
            return finish(finish(a.to(dtype) @ b.to(dtype), first) @ c.to(dtype), second)

        return Workload(
            run=partial(
                fulmen.chained_matmul,
                a,
                b,
                c,
                hidden_epilogue=first,
                epilogue=second,
                backend=backend,
            ),
            error=lambda got: oracle.row_error(got, formula(torch.float64)),
            tolerance=2 * TOLERANCES["bf16"],  # it rounds twice
            flops=4 * a.numel() * self.hidden,
            moved_bytes=_bytes(a, b, c, first.addend, second.addend, second.addend),
            pytorch=partial(formula, BF16),
        )


@dataclass(frozen=True)
class Reduce:
    """All five reductions, which PyTorch does one after another."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    dtype: str = "bf16"

    def __str__(self) -> str:
        return f"{self.dtype} {'x'.join(map(str, self.shape))} over axes {list(self.axes)}"

    def prepare(self, source: Source, backend: str) -> Workload:
        x = source.normal(*self.shape, dtype=TYPES[self.dtype]).add_(1)
        results = x.numel() // math.prod(self.shape[axis] for axis in self.axes)

        def formula(of: Tensor) -> list[Tensor]:
            return [function(of, self.axes) for function in REDUCTIONS.values()]

        def error(got: tuple[Tensor, ...]) -> float:
            pairs = zip(got, formula(x.double()), strict=True)
            return max(oracle.row_error(ours.flatten(), right.flatten()) for ours, right in pairs)

        return Workload(
            run=partial(fulmen.reduce, x, tuple(REDUCTIONS), axes=self.axes, backend=backend),
            error=error,
            tolerance=REDUCTION_TOLERANCE,
            moved_bytes=x.nbytes + 4 * len(REDUCTIONS) * results,
            pytorch=partial(formula, x),
        )
