"""A norm, RoPE or half of mHC, beside its formula under torch.compile."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fulmen._bench import oracle
from fulmen._bench.layer import sampled_output
from fulmen._bench.serve import peers
from fulmen._bench.workload import Case, Rival, Source, Workload


def _difference(ours: Any, theirs: Any) -> float:
    return oracle.row_error(sampled_output(theirs), sampled_output(ours).double())


@dataclass(frozen=True)
class Compiled:
    case: Case

    def __str__(self) -> str:
        return f"{type(self.case).__name__} {self.case}"

    def prepare(self, source: Source, backend: str) -> Workload:
        work = self.case.prepare(source, backend)
        assert work.pytorch
        peer = partial(peers.compiled, work.pytorch)
        rival = Rival("torch.compile", peer, _difference, 2 * work.tolerance)
        return replace(work, pytorch=None, rival=rival if source.has_peers("triton") else None)
