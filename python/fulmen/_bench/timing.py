"""Times in microseconds, each with the output of the very call that was timed."""

import statistics
import time
from itertools import pairwise
from typing import Any

import torch

from fulmen._bench.workload import Call

REPEATS, REPLAYS = 10, 7
QUICK_REPEATS, QUICK_REPLAYS = 1, 3
FLUSH_BYTES = 128 << 20
CPU_SECONDS = 0.5


class CpuTimer:
    """The median of at least seven calls and half a second, after a warm-up."""

    def __call__(self, call: Call, *, quick: bool = False) -> tuple[float, Any]:
        output = call()
        seconds: list[float] = []
        while len(seconds) < (QUICK_REPLAYS if quick else REPLAYS) or sum(seconds) < CPU_SECONDS:
            start = time.perf_counter()
            output = call()
            seconds.append(time.perf_counter() - start)
        return 1e6 * statistics.median(seconds), output


class GpuTimer:
    """A CUDA graph holds ten repeats of [read 128 MiB to flush L2, the call]. The time is the
    median of seven replays, less that of the same graph without the call."""

    def __init__(self, device: str) -> None:
        self._flush = torch.ones(FLUSH_BYTES // 4, device=device)

    def __call__(self, call: Call, *, quick: bool = False) -> tuple[float, Any]:
        repeats, replays = (QUICK_REPEATS, QUICK_REPLAYS) if quick else (REPEATS, REPLAYS)
        with_call, output = self._time_graph(call, repeats, replays)
        without_call, _ = self._time_graph(lambda: None, repeats, replays)
        return (with_call - without_call) / repeats, output

    def _time_graph(self, call: Call, repeats: int, replays: int) -> tuple[float, Any]:
        # Libraries load their kernels on first use, which a capture does not allow.
        self._flush.sum()
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                self._flush.sum()
                output = call()
        # The graph's memory may still hold the warm-up's answer.
        for part in output if isinstance(output, tuple) else (output,):
            if isinstance(part, torch.Tensor) and part.is_contiguous():
                part.view(-1).view(torch.uint8).fill_(0xFF)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        marks[0].record()
        for mark in marks[1:]:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)), output


Timer = CpuTimer | GpuTimer
