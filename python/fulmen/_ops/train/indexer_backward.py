"""Training the indexer; include/fulmen/indexer_backward.h is the contract."""

from fulmen._core.arguments import shape_of, split_out
from fulmen._core.call import call
from fulmen._core.dtypes import F32
from fulmen._core.frameworks import Array
from fulmen._core.gradients import indexer_gradient_fields, is_deterministic


def indexer_selected(
    q: Array,
    k: Array,
    weights: Array,
    indices: Array,
    *,
    starts: Array | None = None,
    ends: Array | None = None,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Scores only the keys that each query lists, and returns float32 [T, n].

    Args:
        q, k: bfloat16. They, the weights and the ranges are as in `indexer_scores`.
        indices: int [T, n], positions in k. One outside the query's range, such as -1, scores
            -inf.
    """
    inputs = (q, k, weights, starts, ends, indices)
    scores = (out, F32, shape_of(indices))
    result: Array = call("indexer_selected", backend, threads, *inputs, scores)
    return result


def indexer_backward(
    q: Array,
    k: Array,
    weights: Array,
    grad_scores: Array,
    *,
    starts: Array | None = None,
    ends: Array | None = None,
    indices: Array | None = None,
    deterministic: bool = False,
    accumulate: bool = False,
    out: tuple[Array | None, Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of the inputs of `indexer_scores`, or with `indices` of `indexer_selected`.

    Returns (grad_q, grad_k, grad_weights). Each has its input's dtype, unless it is given as
    float32. Nothing of size T x S is allocated.

    Args:
        q, k: bfloat16.
        grad_scores: float32 or bfloat16 [T, S], or [T, n] with indices. It is ignored for what is
            not one of the query's keys.
        deterministic: give the same bits every time, as `torch.use_deterministic_algorithms` does.
        accumulate: add to the float32 grad_k that `out` gives.
    """
    given = split_out(out, "grad_q", "grad_k", "grad_weights")
    if accumulate and given[1] is None:
        raise ValueError("out: expected a grad_k to accumulate into, got none")
    inputs = (q, k, weights, starts, ends, indices, grad_scores)
    options = (is_deterministic(q, deterministic), bool(accumulate))
    outputs = indexer_gradient_fields(q, k, weights, *given)
    grad_q, grad_k, grad_weights = call(
        "indexer_backward", backend, threads, *inputs, *options, *outputs
    )
    return grad_q, grad_k, grad_weights
