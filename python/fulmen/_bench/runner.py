"""Runs cases one after another, printing and recording each as it ends."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

import fulmen
from fulmen._bench import machine, results
from fulmen._bench.results import Row
from fulmen._bench.serve import draws
from fulmen._bench.timing import CpuTimer, GpuTimer, Timer
from fulmen._bench.workload import Call, Case, Rival, Source, Traffic, Workload


def _say(line: str) -> None:
    print(line, flush=True)


def _rounded(us: float) -> str:
    return f"{us:.2f}" if us < 10 else f"{us:.1f}"


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


@contextmanager
def _optional(what: str) -> Iterator[None]:
    """A comparison that fails does not cost us our own time."""
    try:
        yield
    except Exception as error:
        _say(f"    could not time {what}: {_cause(error)}")


class Runner:
    def __init__(
        self,
        device: str,
        backend: str,
        threads: int | None,
        baselines: bool,
        folder: Path | None,
        commit: str,
    ) -> None:
        self._device, self._backend, self._baselines = device, backend, baselines
        self._threads = threads or torch.get_num_threads()
        torch.set_num_threads(self._threads)
        if device != "cpu":
            torch.cuda.set_device(device)
        self._timer: Timer = CpuTimer() if device == "cpu" else GpuTimer(device)
        self._ceilings: dict[str, float] = {}
        runtime = f"HIP {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        cuda = "" if device == "cpu" else f"; {runtime}"
        self._origin = {
            "hardware": machine.describe(device),
            "software": f"Fulmen {fulmen.__version__}; PyTorch {torch.__version__}{cuda}",
            "commit": commit,
            "date": datetime.now(timezone.utc).date().isoformat(),
        }
        self._path = folder / machine.results_name(device) if folder else None
        if folder:
            folder.mkdir(parents=True, exist_ok=True)

    def run(self, cases: dict[str, Case]) -> list[str]:
        """Returns the names of the cases that failed."""
        _say("; ".join(filter(None, self._origin.values())))
        if self._path and not self._origin["commit"]:
            _say("The results will name no commit: run in a checkout of Fulmen, or pass --commit")
        failed = []
        drawn: dict[str, list[Row]] = defaultdict(list)
        for number, (name, case) in enumerate(cases.items(), 1):
            _say(f"[{number}/{len(cases)}] {name}: {case}")
            try:
                row = self._measure(name, case)
            except Exception as error:
                _say(f"    FAILED: {_cause(error)}")
                failed.append(name)
                continue
            if row and self._path:
                results.record(self._path, row)
            if row and (family := results.drawn_family(row["case"])):
                drawn[family].append(row)
                if self._path and len(drawn[family]) == draws.CASES:
                    results.drop_other_draws(self._path, [row["case"] for row in drawn[family]])
        for family, rows in drawn.items():
            _summarize(family, rows)
        _say(f"Results: {self._path or 'not recorded; --output names a folder for them'}")
        return failed

    def _measure(self, name: str, case: Case) -> Row | None:
        work = case.prepare(Source(self._device), self._backend)
        call = partial(work.run, threads=self._threads)
        try:
            kernel = fulmen.plan(call).kernel
        except ValueError as refusal:
            if self._backend == "auto":
                raise
            _say(f"    skipped: {refusal}")
            return None
        rivals = [rival for rival in (work.rival, work.other_rival) if rival and self._baselines]
        if work.pytorch:
            (us, output), theirs = self._timer(call, warm=work.warm), []
        else:
            (us, output), *theirs = self._timer.in_turns(call, *(r.prepare() for r in rivals))
        error = work.error(output)
        _say(f"    {_rounded(us)} us  {kernel}  error {error:.1e}")
        if not error <= work.tolerance:
            raise ArithmeticError(f"wrong result: the error may be at most {work.tolerance:.1e}")
        row = {
            # A forced back end must not replace the time that users get.
            "case": name if self._backend == "auto" else f"{name}@{self._backend}",
            "us": _rounded(us),
            "kernel": kernel,
            "shape": str(case),
            "error": f"{error:.1e}",
        }
        for rival, timed in sorted(zip(rivals, theirs, strict=True), key=lambda pair: -pair[1][0]):
            row |= _against_rival(rival, us, output, *timed)
        del output
        row["extra_mib"] = self._extra_mib(work, call)
        if work.traffic:
            row |= _bandwidths(work.traffic, us)
        with _optional("the ceilings"):
            row |= self._against_ceiling(work, us)
        if self._baselines and work.pytorch:
            row |= self._against_baselines(work, work.pytorch, us)
        return row | self._origin

    def _extra_mib(self, work: Workload, call: Call) -> str:
        """The peak of PyTorch's allocator, beyond what is still held once the call is over."""
        if not work.peak_memory or self._device == "cpu":
            return ""
        torch.cuda.reset_peak_memory_stats()
        output = call()
        mib = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20
        del output
        _say(f"      {mib:.1f} MiB beyond the inputs and outputs")
        return f"{mib:.1f}"

    def _ceiling(self, name: str) -> float:
        if name not in self._ceilings:
            self._ceilings[name] = machine.measure_ceiling(name, self._device, self._timer)
        return self._ceilings[name]

    def _against_ceiling(self, work: Workload, us: float) -> Row:
        """Against arithmetic or memory, whichever is the nearer bound."""
        rates = {"read": work.moved_bytes / us / 1e6}
        if work.flops:
            emulated = work.matmul == "fp8" and not machine.has_fp8_matmul(self._device)
            rates["bf16" if emulated else work.matmul] = work.flops / us / 1e6
        bound = max(rates, key=lambda name: rates[name] / self._ceiling(name))
        rate, ceiling = rates[bound], self._ceiling(bound)
        unit, title = ("TB/s", "read") if bound == "read" else ("TFLOP/s", f"{bound} matmul")
        row = {"rate": f"{rate:.4g}", "unit": unit, "ceiling": title}
        row["ceiling_rate"] = f"{ceiling:.4g}"
        line = f"    {rate:.4g} {unit}: {rate / ceiling:.0%} of PyTorch's {title} ({ceiling:.4g})"
        # Many CPUs only emulate bf16, and then fp32 is the higher bar.
        if self._device == "cpu" and bound not in ("read", "fp32"):
            fp32 = self._ceiling("fp32")
            row["fp32_rate"] = f"{fp32:.4g}"
            line += f", {rate / fp32:.0%} of its fp32 matmul ({fp32:.4g})"
        _say(line)
        return row

    def _against_baselines(self, work: Workload, pytorch: Call, us: float) -> Row:
        times, memory = {}, {}
        for name, call in {"PyTorch": pytorch, **work.peers}.items():
            with _optional(name):
                # One repeat of a warm case is too short.
                quick = name == "PyTorch" and not work.warm
                times[name] = self._timer(call, quick=quick, warm=work.warm)[0]
                _compare(name, times[name], us)
                memory[name] = self._extra_mib(work, call)
                if work.traffic:
                    _bandwidths(work.traffic, times[name])
        row = {"pytorch_us": f"{times.pop('PyTorch'):.1f}"} if "PyTorch" in times else {}
        row["pytorch_extra_mib"] = memory.get("PyTorch", "")
        if times:
            fastest = min(times, key=times.__getitem__)
            row |= {"peer": fastest, "peer_us": f"{times[fastest]:.1f}"}
            row["peer_extra_mib"] = memory.get(fastest, "")
        return row


def _against_rival(rival: Rival, us: float, ours: object, their_us: float, theirs: object) -> Row:
    difference = rival.difference(ours, theirs)
    _compare(rival.name, their_us, us)
    if not difference <= rival.tolerance:
        raise ArithmeticError(f"{rival.name} computed something else: {difference:.1e} apart")
    return {
        "peer": rival.name,
        "peer_us": _rounded(their_us),
        "peer_difference": f"{difference:.1e}",
    }


def _summarize(family: str, rows: list[Row]) -> None:
    ratios = {r["case"]: float(r["peer_us"]) / float(r["us"]) for r in rows if "peer_us" in r}
    if not ratios:
        _say(f"{family}: no peer was timed; they come with vLLM and SGLang")
        return
    mean, worst = geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    _say(f"{family}: {mean:.2f}x over {len(ratios)} cases; worst {ratios[worst]:.2f}x, {worst}")


def _bandwidths(traffic: Traffic, us: float) -> Row:
    """As nccl-tests defines them for an all-to-all: the bus's leaves out a rank's own share."""
    algorithm = traffic.bytes_per_rank / us / 1e3
    bus = algorithm * (traffic.ranks - 1) / traffic.ranks
    _say(f"      a rank's algorithm bandwidth {algorithm:.4g} GB/s, bus bandwidth {bus:.4g} GB/s")
    return {"algorithm_gb_s": f"{algorithm:.4g}", "bus_gb_s": f"{bus:.4g}"}


def _compare(name: str, their_us: float, our_us: float) -> None:
    _say(f"    {their_us / our_us:.2f}x the speed of {name}, at {their_us:.1f} us")
