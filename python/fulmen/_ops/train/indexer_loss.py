"""The loss that teaches an indexer; include/fulmen/indexer_loss.h is the contract."""

from fulmen._core.arguments import real, shape_of, split_out
from fulmen._core.call import call
from fulmen._core.dtypes import F32
from fulmen._core.frameworks import Array
from fulmen._core.gradients import indexer_gradient_fields, is_deterministic


def attention_mass(
    q: Array,
    k: Array,
    lse: Array,
    *,
    scale: float,
    starts: Array | None = None,
    ends: Array | None = None,
    indices: Array | None = None,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """The main attention's probabilities, summed over its heads.

    Returns float32 [T, S], or [T, n] with indices, which is 0 for what is not one of the query's
    keys.

    Args:
        q: bfloat16 [T, A, E].
        k: bfloat16 [S, G, E], where G divides A, or [S, E].
        lse: float32 [T, A], as Fulmen's attention returns it.
        scale: multiplies the logits.
        starts, ends, indices: each query's keys, as in `indexer_selected`.
    """
    inputs = (q, k, lse, starts, ends, indices, real("scale", scale))
    shape = shape_of(q)[:1] + shape_of(k)[:1] if indices is None else shape_of(indices)
    result: Array = call("attention_mass", backend, threads, *inputs, (out, F32, shape))
    return result


def indexer_loss(
    q: Array,
    k: Array,
    weights: Array,
    attention_q: Array,
    attention_k: Array,
    attention_lse: Array,
    *,
    attention_scale: float,
    starts: Array | None = None,
    ends: Array | None = None,
    indices: Array | None = None,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Returns float32 [T]: KL(p || softmax(scores)) over each query's keys.

    p is `attention_mass` of the `attention_` arguments, divided by its sum. A query's keys are its
    range, or with `indices` those of its list, as in `indexer_selected`. One with no keys has a
    loss of 0. Nothing of size T x S is allocated.
    """
    student: tuple[object, ...] = (q, k, weights, starts, ends, indices)
    teacher: tuple[object, ...] = (
        attention_q,
        attention_k,
        attention_lse,
        real("attention_scale", attention_scale),
    )
    loss = (out, F32, shape_of(q)[:1])
    fields = (*student, *teacher, None, False, loss, None, None, None)
    result: Array = call("indexer_loss", backend, threads, *fields)
    return result


def indexer_loss_gradients(
    q: Array,
    k: Array,
    weights: Array,
    attention_q: Array,
    attention_k: Array,
    attention_lse: Array,
    *,
    attention_scale: float,
    starts: Array | None = None,
    ends: Array | None = None,
    indices: Array | None = None,
    grad_loss: Array | None = None,
    deterministic: bool = False,
    out: tuple[Array | None, Array | None, Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array, Array, Array]:
    """`indexer_loss` and its gradients, in one pass.

    Returns (loss, grad_q, grad_k, grad_weights), the last three as `indexer_backward` does.

    Args:
        grad_loss: float [T]. The gradients are those of (grad_loss * loss).sum(), or without it
            of loss.sum().
        deterministic: as in `indexer_backward`.
    """
    given_loss, *given = split_out(out, "loss", "grad_q", "grad_k", "grad_weights")
    inputs = (q, k, weights, starts, ends, indices, attention_q, attention_k, attention_lse)
    options = (
        real("attention_scale", attention_scale),
        grad_loss,
        is_deterministic(q, deterministic),
    )
    outputs = ((given_loss, F32, shape_of(q)[:1]), *indexer_gradient_fields(q, k, weights, *given))
    loss, grad_q, grad_k, grad_weights = call(
        "indexer_loss", backend, threads, *inputs, *options, *outputs
    )
    return loss, grad_q, grad_k, grad_weights
