"""Training cases. Lists are random and distinct."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor

import fulmen
from fulmen._bench import formulas, oracle
from fulmen._bench.attention import VALUE_DIM, SparseAttention
from fulmen._bench.formulas import INDEXER_INPUTS, Formula
from fulmen._bench.indexer import TOLERANCE as SCORE_TOLERANCE
from fulmen._bench.indexer import Inputs
from fulmen._bench.timing import on_capture_stream
from fulmen._bench.workload import Call, Source, Workload, chunks, sample, sampled_rows

Passes = Literal["forward", "backward", "both"]

PASSES: tuple[Passes, ...] = ("forward", "backward", "both")
TOLERANCE = 1e-2
BF16 = torch.bfloat16
ORACLE_COST = 4  # of an element in float64, against one in bf16


def _bytes(*arrays: Any) -> int:
    return sum(array.nbytes for array in arrays if isinstance(array, Tensor))


def _described(sizes: str, listed: int | None, deterministic: bool = False) -> str:
    return sizes + (f" n={listed}" if listed else "") + (" deterministic" if deterministic else "")


def _indexer_inputs(
    source: Source, queries: int, keys: int, heads: int, dim: int, listed: int | None
) -> Inputs:
    inputs = {
        "q": source.normal(queries, heads, dim, dtype=BF16),
        "k": source.normal(keys, dim, dtype=BF16),
        "weights": source.normal(queries, heads, dtype=BF16),
    }
    return inputs | ({"indices": source.distinct(queries, listed, keys)} if listed else {})


def _value_error(formula: Formula, inputs: Inputs, got: Tensor) -> float:
    wide = formulas.widened(inputs)
    expected: list[Any] = [
        formula(**formulas.of_queries(wide, row)) for row in sampled_rows(len(got))
    ]
    return oracle.row_error(sample(got), torch.cat(expected))


@dataclass(frozen=True)
class _Backward:
    """A formula's gradients by autograd."""

    formula: Formula
    inputs: Inputs
    trained: Sequence[str]
    grad_output: Tensor
    elements_per_query: int  # of the largest intermediate

    def pieces(self, cost: int = 1) -> list[slice]:
        return chunks(len(self.grad_output), cost * self.elements_per_query)

    def _gradients(self, inputs: Inputs, cost: int) -> tuple[Tensor, ...]:
        pieces = self.pieces(cost)
        return formulas.gradients(self.formula, inputs, self.trained, [self.grad_output], pieces)

    def with_forward(self) -> tuple[Tensor, ...]:
        return self._gradients(self.inputs, 1)

    def alone(self, pieces: Sequence[slice] = (slice(None),)) -> Call:
        """The forward runs once, in the first call, which is every timer's untimed warm-up."""
        forward = partial(
            formulas.run_forward, self.formula, self.inputs, self.trained, [self.grad_output]
        )

        @cache
        def backwards() -> list[Callable[..., tuple[Tensor, ...]]]:
            return [forward(rows) for rows in pieces]

        def call() -> tuple[Tensor, ...]:
            with on_capture_stream(self.grad_output.device):
                return formulas.joined(
                    self.trained, lambda backward: backward(retain_graph=True), backwards()
                )

        return call

    def error(self, got: Sequence[Tensor]) -> float:
        """A row is a key's, or a whole query's: among 10^9 products, fp32 and float64 put a few
        on different sides of ReLU's corner, and one of those is 2% of a single head's gradient."""
        expected = self._gradients(formulas.widened(self.inputs), ORACLE_COST)
        return max(
            oracle.row_error(sample(ours).flatten(1), sample(right).flatten(1))
            for ours, right in zip(got, expected, strict=False)
        )


@dataclass(frozen=True)
class TrainedIndexer:
    """Without a mask."""

    passes: Passes
    queries: int = 4096
    keys: int = 4096
    heads: int = 64
    dim: int = 128
    listed: int | None = None
    deterministic: bool = False

    def __str__(self) -> str:
        sizes = f"{self.passes} bf16 T={self.queries} S={self.keys} H={self.heads} D={self.dim}"
        return _described(sizes, self.listed, self.deterministic)

    def _unchunked(self, formula: Formula, inputs: Inputs, grad_scores: Tensor) -> Call:
        if self.passes == "forward":
            return partial(formula, **inputs)
        return partial(formulas.gradients, formula, inputs, INDEXER_INPUTS, [grad_scores])

    def prepare(self, source: Source, backend: str) -> Workload:
        inputs = _indexer_inputs(source, self.queries, self.keys, self.heads, self.dim, self.listed)
        width = self.listed or self.keys
        grad_scores = source.normal(self.queries, width)
        score: Any = fulmen.indexer_selected if self.listed else fulmen.indexer_scores
        forward = partial(score, **inputs, backend=backend)
        backward = partial(
            fulmen.indexer_backward,
            **inputs,
            grad_scores=grad_scores,
            deterministic=self.deterministic,
            backend=backend,
        )
        forward_error = partial(_value_error, formulas.scores, inputs)
        per_query = width * max(self.heads, self.dim)
        autograd = _Backward(formulas.scores, inputs, INDEXER_INPUTS, grad_scores, per_query)

        def both(**options: Any) -> tuple[Any, Tensor]:
            # The two are independent, and a result names the first kernel.
            return backward(**options), forward(**options)

        def both_error(got: tuple[Any, Tensor]) -> float:
            return max(autograd.error(got[0]), forward_error(got[1]))

        # The call, its error, its matrix products, and its trips over the inputs and the scores.
        ways: dict[Passes, tuple[Any, Any, int, int, int]] = {
            "forward": (forward, forward_error, 1, 1, 1),
            "backward": (backward, autograd.error, 3, 2, 1),
            "both": (both, both_error, 4, 3, 2),
        }
        run, error, products, input_trips, score_trips = ways[self.passes]
        peers = {}
        if self.passes == "backward":
            pytorch = autograd.alone()
        else:
            pytorch = self._unchunked(formulas.scores, inputs, grad_scores)
            if source.has_peers("triton") and not self.listed:
                compiled = torch.compile(formulas.scores, dynamic=False)
                peers["torch.compile"] = self._unchunked(compiled, inputs, grad_scores)
        return Workload(
            run=run,
            error=error,
            tolerance=SCORE_TOLERANCE if self.passes == "forward" else TOLERANCE,
            flops=2 * products * grad_scores.numel() * self.heads * self.dim,
            moved_bytes=input_trips * _bytes(*inputs.values()) + score_trips * grad_scores.nbytes,
            pytorch=pytorch,
            peers=peers,
            peak_memory=True,
        )


@dataclass(frozen=True)
class AttentionBackward:
    forward: SparseAttention
    deterministic: bool = False

    def __str__(self) -> str:
        return _described(f"backward {self.forward}", None, self.deterministic)

    def prepare(self, source: Source, backend: str) -> Workload:
        inputs, case = self.forward.inputs(source), self.forward
        output, lse = fulmen.sparse_attention(**inputs)
        grad_output = source.normal(*output.shape, dtype=BF16)
        saved: Inputs = {"output": output, "lse": lse, "grad_output": grad_output}
        per_query = case.listed * case.dim
        autograd = _Backward(formulas.attention, inputs, ("q", "kv"), grad_output, per_query)
        return Workload(
            run=partial(
                fulmen.sparse_attention_backward,
                **inputs,
                **saved,
                deterministic=self.deterministic,
                backend=backend,
            ),
            error=autograd.error,
            tolerance=TOLERANCE,
            flops=2 * case.queries * case.heads * case.listed * (3 * case.dim + 2 * VALUE_DIM),
            moved_bytes=_bytes(*inputs.values(), *saved.values(), inputs["q"], inputs["kv"]),
            pytorch=autograd.alone(autograd.pieces()),
            peak_memory=True,
        )


@dataclass(frozen=True)
class IndexerLoss:
    """The loss and its gradients. Without lists it is causal, for the last T of S positions."""

    queries: int = 4096
    keys: int = 4096
    listed: int | None = None
    heads: int = 64
    dim: int = 128
    attention_heads: int = 64
    attention_dim: int = 576

    def __str__(self) -> str:
        indexer = f"bf16 T={self.queries} S={self.keys} H={self.heads} D={self.dim}"
        return _described(f"{indexer} A={self.attention_heads} E={self.attention_dim}", self.listed)

    def _inputs(self, source: Source) -> Inputs:
        inputs = _indexer_inputs(source, self.queries, self.keys, self.heads, self.dim, self.listed)
        inputs["weights"] *= (self.heads * self.dim) ** -0.5  # as the models scale them
        q = source.normal(self.queries, self.attention_heads, self.attention_dim, dtype=BF16)
        k = source.normal(self.keys, self.attention_dim, dtype=BF16)
        positions = torch.arange(self.keys, device=source.device, dtype=torch.int32)
        if not self.listed:
            inputs["ends"] = positions[-self.queries :] + 1
        lists = inputs.get("indices", positions.expand(self.queries, -1))
        scale = self.attention_dim**-0.5
        _, lse = fulmen.sparse_attention(
            q,
            k,
            lists,
            scale=scale,
            value_dim=min(VALUE_DIM, k.shape[1]),
            lengths=inputs.get("ends"),
        )
        teacher = {"q": q, "k": k, "lse": lse, "scale": scale}
        return inputs | {f"attention_{name}": value for name, value in teacher.items()}

    def prepare(self, source: Source, backend: str) -> Workload:
        inputs = self._inputs(source)
        pairs = self.queries * self.listed if self.listed else int(inputs["ends"].sum())
        per_query = (self.listed or 0) * self.attention_dim or 4 * self.keys * self.attention_heads
        ones = torch.ones(self.queries, device=source.device)
        autograd = _Backward(formulas.loss, inputs, INDEXER_INPUTS, ones, per_query)
        per_pair = 4 * self.heads * self.dim + self.attention_heads * self.attention_dim
        return Workload(
            run=partial(fulmen.indexer_loss_gradients, **inputs, backend=backend),
            error=lambda got: max(
                _value_error(formulas.loss, inputs, got[0]), autograd.error(got[1:])
            ),
            tolerance=TOLERANCE,
            flops=2 * pairs * per_pair,
            moved_bytes=_bytes(*inputs.values(), *(inputs[name] for name in INDEXER_INPUTS)),
            pytorch=autograd.with_forward,
            peak_memory=True,
        )
