"""RMSNorm, RoPE and mHC, at DeepSeek-V4's sizes."""

from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor

import fulmen
from fulmen._bench import oracle
from fulmen._bench.workload import Source, Workload, sample

BF16 = torch.bfloat16
HEAD_DIM, ROPE_DIM, STREAMS, BLOCK = 512, 64, 4, 128
EPSILON, ITERATIONS = 1e-6, 20
# By whether the result is quantized.
TOLERANCES = {False: 4e-3, True: 4e-2}


class _Quantized(TypedDict):
    values: Tensor
    scales: Tensor


def _quantized(x: Tensor) -> _Quantized:
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return {
        "values": (blocks / scales).to(torch.float8_e4m3fn).flatten(-2),
        "scales": scales[..., 0],
    }


def sampled_output(result: Any) -> Tensor:
    """Rows of the first output, ours or PyTorch's."""
    if isinstance(result, tuple):
        return sampled_output(result[0])
    if isinstance(result, Tensor):
        return sample(result)
    values, scales = result.values() if isinstance(result, dict) else (result.values, result.scales)
    return sample(values).double() * sample(scales).repeat_interleave(BLOCK, -1)


def _written_bytes(x: Tensor, quantize: bool) -> int:
    return x.numel() + x.numel() // BLOCK * 4 if quantize else x.nbytes


@dataclass(frozen=True)
class RmsNorm:
    tokens: int
    dim: int
    residual: bool = False
    quantize: bool = False

    def __str__(self) -> str:
        steps = "; residual" * self.residual + "; to fp8" * self.quantize
        return f"bf16 T={self.tokens} D={self.dim}{steps}"

    def prepare(self, source: Source, backend: str) -> Workload:
        x, other = (source.normal(self.tokens, self.dim, dtype=BF16) for _ in range(2))
        weight = source.normal(self.dim, dtype=BF16)
        norm = partial(torch.nn.functional.rms_norm, normalized_shape=[self.dim], eps=EPSILON)

        def pytorch() -> object:
            total = x + other if self.residual else x
            y = norm(total, weight=weight)
            return _quantized(y) if self.quantize else y, total if self.residual else None

        def error(got: Any) -> float:
            total = sample(x) + sample(other) if self.residual else sample(x)
            expected = norm(total.double(), weight=weight.double())
            return oracle.row_error(sampled_output(got), expected)

        options: dict[str, Any] = {
            "residual": other if self.residual else None,
            "quantize": self.quantize,
        }
        return Workload(
            run=partial(fulmen.rms_norm, x, weight, backend=backend, **options),
            error=error,
            tolerance=TOLERANCES[self.quantize],
            moved_bytes=x.nbytes * (1 + 2 * self.residual) + _written_bytes(x, self.quantize),
            pytorch=pytorch,
        )


def _rotated_back(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Without complex numbers, which torch.compile does not fuse."""
    even, odd, cos, sin = (
        x[..., -ROPE_DIM::2],
        x[..., 1 - ROPE_DIM :: 2],
        cos[:, None],
        sin[:, None],
    )
    turned = torch.stack([even * cos + odd * sin, odd * cos - even * sin], -1)
    return torch.cat([x[..., :-ROPE_DIM], turned.flatten(-2).to(x.dtype)], -1)


@dataclass(frozen=True)
class Rope:
    """The inverse, on attention's output."""

    tokens: int
    heads: int = 64
    quantize: bool = False

    def __str__(self) -> str:
        shape = f"T={self.tokens} H={self.heads} D={HEAD_DIM} R={ROPE_DIM}"
        return f"bf16 {shape}{'; to fp8' * self.quantize}"

    def prepare(self, source: Source, backend: str) -> Workload:
        x = source.normal(self.tokens, self.heads, HEAD_DIM, dtype=BF16)
        angles = source.normal(self.tokens, ROPE_DIM // 2)
        tables = angles.cos(), angles.sin()

        def pytorch() -> object:
            y = _rotated_back(x, *tables)
            return _quantized(y) if self.quantize else y

        options: dict[str, Any] = dict.fromkeys(("interleaved", "trailing", "inverse"), True)
        return Workload(
            run=partial(
                fulmen.rope, x, *tables, quantize=self.quantize, backend=backend, **options
            ),
            error=lambda got: oracle.row_error(
                sampled_output(got),
                _rotated_back(*(sample(part).double() for part in (x, *tables))),
            ),
            tolerance=TOLERANCES[self.quantize],
            moved_bytes=x.nbytes + 2 * angles.nbytes + _written_bytes(x, self.quantize),
            pytorch=pytorch,
        )


def _mhc_pre(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, previous_pre: Tensor | None
) -> tuple[Tensor, ...]:
    """In fn's dtype."""
    wide = streams.to(fn.dtype)
    flat = wide.flatten(1)
    mixes = flat @ fn.T * (flat.square().mean(1, keepdim=True) + EPSILON).rsqrt()
    sizes = [STREAMS, STREAMS, STREAMS * STREAMS]
    parts = zip(mixes.split(sizes, 1), scale, base.split(sizes), strict=True)
    a, b, c = (m * factor + bias for m, factor, bias in parts)
    pre, comb = a.sigmoid() + EPSILON, c.unflatten(1, (STREAMS, -1)).softmax(2) + EPSILON
    for step in range(2 * ITERATIONS - 1):
        comb = comb / (comb.sum(1 + step % 2, keepdim=True) + EPSILON)
    weights = pre if previous_pre is None else previous_pre
    return (weights[..., None] * wide).sum(1).to(streams.dtype), pre, 2 * b.sigmoid(), comb


@dataclass(frozen=True)
class MhcPre:
    tokens: int
    dim: int
    delayed: bool = False  # V4.1's, with the previous sublayer's `pre`

    def __str__(self) -> str:
        return f"bf16 T={self.tokens} S={STREAMS} D={self.dim}{'; previous pre' * self.delayed}"

    def prepare(self, source: Source, backend: str) -> Workload:
        streams = source.normal(self.tokens, STREAMS, self.dim, dtype=BF16)
        n, k = (2 + STREAMS) * STREAMS, STREAMS * self.dim
        weights = source.normal(n, k) * k**-0.5, source.normal(3), source.normal(n)
        previous = source.normal(self.tokens, STREAMS).sigmoid() if self.delayed else None

        def error(got: tuple[Tensor, ...]) -> float:
            fn, scale, base = (x.double() for x in weights)
            given = None if previous is None else sample(previous)
            expected = _mhc_pre(sample(streams).double(), fn, scale, base, given)
            return max(map(oracle.row_error, map(sample, got), expected))

        return Workload(
            run=partial(fulmen.mhc_pre, streams, *weights, previous_pre=previous, backend=backend),
            error=error,
            tolerance=TOLERANCES[False],
            moved_bytes=streams.nbytes + streams[:, 0].nbytes + weights[0].nbytes,
            pytorch=partial(_mhc_pre, streams, *weights, previous),
        )


def _mhc_post(streams: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """In the streams' dtype, as transformers has it."""
    return post.to(x.dtype)[..., None] * x[:, None] + comb.to(x.dtype).mT @ streams


def _fusable_mhc_post(streams: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    mixed = (comb[..., None] * streams[:, :, None]).sum(1)
    return (post[..., None] * x[:, None] + mixed).to(x.dtype)


@dataclass(frozen=True)
class MhcPost:
    tokens: int
    dim: int
    fusable: bool = False  # give PyTorch the formula that suits torch.compile

    def __str__(self) -> str:
        return f"bf16 T={self.tokens} S={STREAMS} D={self.dim}"

    def prepare(self, source: Source, backend: str) -> Workload:
        streams = source.normal(self.tokens, STREAMS, self.dim, dtype=BF16)
        x = source.normal(self.tokens, self.dim, dtype=BF16)
        comb = source.normal(self.tokens, STREAMS, STREAMS).softmax(2)
        inputs = streams, x, source.normal(self.tokens, STREAMS).sigmoid(), comb
        return Workload(
            run=partial(fulmen.mhc_post, *inputs, backend=backend),
            error=lambda got: oracle.row_error(
                sample(got), _mhc_post(*(sample(part).double() for part in inputs))
            ),
            tolerance=TOLERANCES[False],
            moved_bytes=2 * streams.nbytes + x.nbytes,
            pytorch=partial(_fusable_mhc_post if self.fusable else _mhc_post, *inputs),
        )
