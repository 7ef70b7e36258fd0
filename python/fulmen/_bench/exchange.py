"""Exchanges between ranks that share one device, so a time is that of all the ranks' work.

PyTorch's version packs each rank's rows, joins their slices as `all_to_all_single` would, and
unpacks. It gets the slices' sizes for free, and moves rows as 8-byte words.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen._bench import oracle
from fulmen._bench.moe import BF16_TOLERANCE, HIDDEN, ROUTED_EXPERTS, TOPK
from fulmen._bench.operands import V3_ACTIVATIONS, decode
from fulmen._bench.quant import NOISE
from fulmen._bench.workload import Source, Traffic, Workload, sample
from fulmen._operand import Operand
from fulmen._ops.exchange.rounds import Dispatched, Round

BLOCK, FP8_LARGEST = 128, 448
PREREDUCED_TOLERANCE = 2 * BF16_TOLERANCE  # it rounds twice


def _all_to_all(rows: Sequence[Tensor], splits: list[list[int]]) -> list[Tensor]:
    runs = [packed.split(sizes) for packed, sizes in zip(rows, splits, strict=True)]
    return [torch.cat(incoming) for incoming in zip(*runs, strict=True)]


def _take(rows: Tensor, order: Tensor) -> Tensor:
    return rows.view(torch.int64).index_select(0, order).view(rows.dtype)


def _rows_at(places: Tensor, array: Tensor) -> Tensor:
    return array.flatten(0, -2)[places]


def _quantized_bytes(x: Tensor) -> Tensor:
    """Each row's FP8 values, then its scales."""
    blocks = x.unflatten(1, (-1, BLOCK))
    largest = torch.linalg.vector_norm(blocks, math.inf, dim=2, dtype=torch.float32)
    scales = largest.clamp_min_(1e-4).div_(FP8_LARGEST)
    values = (blocks / scales[..., None]).to(torch.float8_e4m3fn).flatten(1)
    return torch.cat([values.view(torch.uint8), scales.view(torch.uint8)], dim=1)


def _whole_round(
    groups: list[fulmen.Group], send: Callable[..., Round[Any]], outs: Sequence[Any]
) -> Callable[..., tuple[Any, ...]]:
    def run(threads: int | None = None) -> tuple[Any, ...]:
        rounds = [send(group, threads) for group in groups]
        return tuple(sent.receive(out) for sent, out in zip(rounds, outs, strict=True))

    return run


class _Routed:
    """Each rank's tokens and random choices, and what follows from those."""

    def __init__(self, case: "_Exchange", source: Source) -> None:
        ranks, tokens = case.ranks, case.tokens
        config = fulmen.GroupConfig(
            max_tokens=tokens, max_row_bytes=2 * case.hidden, experts=case.experts, max_choices=TOPK
        )
        self.groups = fulmen.Group.in_process(config, [source.device] * ranks)
        self.x = source.normal(ranks, tokens, case.hidden, dtype=torch.bfloat16)
        self.weights = source.normal(ranks, tokens, TOPK).softmax(dim=2)
        self.ids = source.distinct(ranks * tokens, TOPK, case.experts).view(ranks, tokens, TOPK)
        self.counts = torch.stack(
            [ids.flatten().bincount(minlength=case.experts) for ids in self.ids]
        ).view(ranks, ranks, -1)
        self.splits: list[list[int]] = self.counts.sum(dim=2).tolist()
        self.received: list[int] = self.counts.sum(dim=(0, 2)).tolist()
        owners = self.ids // (case.experts // ranks)
        self.visits = sum(int((owners == rank).any(dim=2).sum()) for rank in range(ranks))

    def orders(self) -> tuple[list[Tensor], list[Tensor]]:
        """What sorts each rank's choices by expert, and then what sorts the rows that it gets."""
        sent = [ids.flatten().sort(stable=True) for ids in self.ids]
        arrived = _all_to_all([ids for ids, _ in sent], self.splits)
        return [order for _, order in sent], [ids.argsort(stable=True) for ids in arrived]

    def places(self, got: Dispatched[Tensor]) -> Tensor:
        """The rows of a rank's result that hold tokens, with its leading dimensions as one."""
        counts = got.group_counts
        if got.group_ends is not None:
            return torch.arange(int(counts.sum()), device=counts.device)
        room = torch.arange(got.tokens.shape[1], device=counts.device)
        return (room < counts[:, None]).flatten().nonzero()[:, 0]


@dataclass(frozen=True)
class _Exchange:
    tokens: int
    low_latency: bool = False
    hidden: int = HIDDEN
    ranks: int = 8
    experts: int = ROUTED_EXPERTS

    def _describe(self, rows: str) -> str:
        sizes = f"R={self.ranks} T={self.tokens} H={self.hidden} E={self.experts} k={TOPK}"
        return f"{rows} {sizes}; {'low latency' if self.low_latency else 'normal mode'}"

    def _leading(self, routed: _Routed, rank: int) -> tuple[int, ...]:
        if self.low_latency:
            return self.experts // self.ranks, self.ranks * self.tokens
        return (routed.received[rank],)

    def _traffic(self, row_bytes: int) -> Traffic:
        return Traffic(self.ranks, self.tokens * TOPK * row_bytes)


@dataclass(frozen=True)
class Dispatch(_Exchange):
    quantize: bool = False

    def __str__(self) -> str:
        return self._describe("bf16 to FP8" if self.quantize else "bf16")

    def _empty(self, like: Tensor, leading: tuple[int, ...]) -> Operand[Tensor] | Tensor:
        if not self.quantize:
            return like.new_zeros(*leading, self.hidden)
        values = like.new_zeros(*leading, self.hidden, dtype=torch.float8_e4m3fn)
        scales = like.new_zeros(*leading, self.hidden // BLOCK, dtype=torch.float32)
        return Operand(values, scales, V3_ACTIVATIONS.block)

    def prepare(self, source: Source, backend: str) -> Workload:
        routed = _Routed(self, source)
        x, ids = routed.x, routed.ids
        outs = [self._empty(x, self._leading(routed, rank)) for rank in range(self.ranks)]
        options: dict[str, Any] = {"low_latency": self.low_latency, "quantize": self.quantize}

        def send(group: fulmen.Group, threads: int | None) -> Round[Any]:
            mine = x[group.rank], ids[group.rank]
            return fulmen.moe_dispatch(group, *mine, **options, backend=backend, threads=threads)

        def error(got: tuple[Dispatched[Tensor], ...]) -> float:
            sources = (ids.flatten().argsort(stable=True) // TOPK).split(routed.received)
            errors = []
            for rank, mine in enumerate(got):
                routed.groups[rank].check()
                if not mine.group_counts.long().equal(routed.counts[:, rank].sum(dim=0)):
                    return math.inf
                places = sample(routed.places(mine))
                rows = mine.tokens if self.quantize else Operand(mine.tokens)
                rows = decode(rows.map(partial(_rows_at, places)))
                errors.append(oracle.row_error(rows, x.flatten(0, 1)[sample(sources[rank])]))
            return max(errors)

        def pytorch() -> list[Tensor]:
            sent, arrived = routed.orders()
            rows = map(_quantized_bytes, x) if self.quantize else x
            packed = [_take(mine, order // TOPK) for mine, order in zip(rows, sent, strict=True)]
            return list(map(_take, _all_to_all(packed, routed.splits), arrived))

        row_bytes = self.hidden + 4 * self.hidden // BLOCK if self.quantize else 2 * self.hidden
        return Workload(
            run=_whole_round(routed.groups, send, outs),
            error=error,
            tolerance=NOISE["e4m3"] if self.quantize else 0,
            moved_bytes=x.nbytes + (2 * routed.visits + ids.numel()) * row_bytes,
            pytorch=pytorch,
            traffic=self._traffic(row_bytes),
        )


@dataclass(frozen=True)
class Combine(_Exchange):
    prereduce: bool = False

    def __str__(self) -> str:
        return self._describe("pre-reduced bf16" if self.prereduce else "bf16")

    def prepare(self, source: Source, backend: str) -> Workload:
        routed = _Routed(self, source)
        x, ids, weights = routed.x, routed.ids, routed.weights
        options: dict[str, Any] = {"low_latency": self.low_latency, "prereduce": self.prereduce}
        rounds = [
            fulmen.moe_dispatch(group, *mine, **options)
            for group, *mine in zip(routed.groups, x, ids, weights, strict=True)
        ]
        dispatched = [sent.receive() for sent in rounds]
        # What the experts return, in the order of expert, rank and token.
        results = source.normal(ids.numel(), self.hidden, dtype=torch.bfloat16)
        compact = results.split(routed.received)
        for mine, rows in zip(dispatched, compact, strict=True):
            mine.tokens.flatten(0, -2)[routed.places(mine)] = rows

        def send(group: fulmen.Group, threads: int | None) -> Round[Any]:
            mine = dispatched[group.rank]
            return fulmen.moe_combine(group, mine.tokens, mine, backend=backend, threads=threads)

        def error(got: tuple[Tensor, ...]) -> float:
            rows = ids.flatten().argsort(stable=True).argsort().view_as(ids)
            errors = []
            for group, out, mine, factors in zip(routed.groups, got, rows, weights, strict=True):
                group.check()
                expected = (results[sample(mine)].double() * sample(factors)[..., None]).sum(dim=1)
                errors.append(oracle.row_error(sample(out), expected))
            return max(errors)

        @cache
        def way_back() -> tuple[list[Tensor], list[Tensor], Tensor]:
            sent, arrived = ([order.argsort() for order in side] for side in routed.orders())
            return sent, arrived, weights[:, :, None].bfloat16()

        def pytorch() -> list[Tensor]:
            sent, arrived, factors = way_back()
            splits = [list(sizes) for sizes in zip(*routed.splits, strict=True)]
            back = map(_take, _all_to_all(list(map(_take, compact, arrived)), splits), sent)
            return [
                (mine @ rows.view(self.tokens, TOPK, -1))[:, 0]
                for mine, rows in zip(factors, back, strict=True)
            ]

        carried = routed.visits if self.prereduce else ids.numel()
        return Workload(
            run=_whole_round(routed.groups, send, list(torch.zeros_like(x))),
            error=error,
            tolerance=PREREDUCED_TOLERANCE if self.prereduce else BF16_TOLERANCE,
            moved_bytes=results.nbytes + 4 * carried * self.hidden + x.nbytes,
            pytorch=pytorch,
            traffic=self._traffic(2 * self.hidden),
        )
