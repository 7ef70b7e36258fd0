"""Times in microseconds, each with the output of the very call that was timed."""

import math
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import torch

from fulmen._bench.workload import Call
from fulmen._operand import Operand
from fulmen._ops.exchange.rounds import Dispatched

REPEATS, REPLAYS = 10, 7
QUICK_REPEATS, QUICK_REPLAYS = 1, 3
FLUSH_BYTES = 128 << 20
HEAD_START_CYCLES = 1_000_000
REST_SECONDS = 0.2
GRAPH_US = 2000  # in turns, a long call is repeated only as often as fills this
CPU_SECONDS = 0.5


class CpuTimer:
    """The median of at least seven calls and half a second, after a warm-up: always warm."""

    def __call__(self, call: Call, *, quick: bool = False, warm: bool = False) -> tuple[float, Any]:
        output = call()
        seconds: list[float] = []
        while len(seconds) < (QUICK_REPLAYS if quick else REPLAYS) or sum(seconds) < CPU_SECONDS:
            start = time.perf_counter()
            output = call()
            seconds.append(time.perf_counter() - start)
        return 1e6 * statistics.median(seconds), output

    def in_turns(self, *calls: Call) -> list[tuple[float, Any]]:
        return [self(call) for call in calls]


def _nothing() -> None:
    pass


def _poison(output: object) -> None:
    if isinstance(output, Operand):
        _poison((output.values, output.scales))
    elif isinstance(output, Dispatched):
        _poison((output.tokens, output.group_counts))
    elif isinstance(output, tuple):
        for part in output:
            _poison(part)
    elif isinstance(output, torch.Tensor) and output.is_contiguous():
        output.view(-1).view(torch.uint8).fill_(0xFF)


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Autograd runs a backward on its forward's stream, so a graph can capture a backward alone
    only if the forward ran on the stream that captures."""
    if device.type == "cpu":
        yield
        return
    ours, callers = _capture_stream(device.index), torch.cuda.current_stream(device)
    if ours == callers:
        yield
        return
    ours.wait_stream(callers)
    with torch.cuda.stream(ours):
        yield
    callers.wait_stream(ours)


def _capture(before: Call, call: Call, repeats: int) -> tuple[Call, Any]:
    """A graph's replay, and the output that it will write."""
    # Libraries load their kernels on first use, which a capture does not allow.
    before()
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_capture_stream(torch.cuda.current_device())):
        for _ in range(repeats):
            before()
            output = call()
    # The graph's memory may still hold the warm-up's answer.
    _poison(output)
    return graph.replay, output


def _median_us(replay: Call, replays: int) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    # A short graph would otherwise end before the host has launched the next.
    torch.cuda._sleep(HEAD_START_CYCLES)
    marks[0].record()
    for mark in marks[1:]:
        replay()
        mark.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(float(a.elapsed_time(b)) for a, b in pairwise(marks))


class GpuTimer:
    """A CUDA graph holds ten repeats of [read 128 MiB to flush L2, the call]. The time is the
    median of seven replays, less that of the same graph without the call. Warm skips the read."""

    def __init__(self, device: str) -> None:
        self._flush = torch.ones(FLUSH_BYTES // 4, device=device).sum

    def __call__(self, call: Call, *, quick: bool = False, warm: bool = False) -> tuple[float, Any]:
        repeats, replays = (QUICK_REPEATS, QUICK_REPLAYS) if quick else (REPEATS, REPLAYS)
        with_call, output = _capture(_nothing if warm else self._flush, call, repeats)
        # The clocks that the power limit left low for the last case recover.
        torch.cuda.synchronize()
        time.sleep(REST_SECONDS)
        total = _median_us(with_call, replays)
        without_call = _nothing if warm else _capture(self._flush, _nothing, repeats)[0]
        return (total - _median_us(without_call, replays)) / repeats, output

    def in_turns(self, *calls: Call) -> list[tuple[float, Any]]:
        """Times them in order and then in reverse, and takes each one's lesser time."""
        for call in calls:
            call()
        estimate = max(_median_us(call, 1) for call in calls)
        repeats = min(max(round(GRAPH_US / estimate), 2), REPEATS)
        # The graph without a call takes turns too: the last case may have left the clocks low.
        graphs = [_capture(self._flush, call, repeats) for call in (_nothing, *calls)]
        totals = [math.inf] * len(graphs)
        for number in [*range(len(graphs)), *reversed(range(len(graphs)))]:
            total = _median_us(graphs[number][0], REPLAYS)
            totals[number] = min(totals[number], total)
            time.sleep(min(total * REPLAYS / 1e6, REST_SECONDS))
        return [
            ((total - totals[0]) / repeats, output)
            for total, (_, output) in zip(totals[1:], graphs[1:], strict=True)
        ]


Timer = CpuTimer | GpuTimer
