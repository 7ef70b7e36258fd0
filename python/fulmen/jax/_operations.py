"""The operations and their gradients."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import fulmen
from fulmen.jax._ffi import ffi_call

Arrays = dict[str, Array | None]


def _arrays(**named: Any) -> Arrays:
    arrays = {name: None if x is None else jnp.asarray(x) for name, x in named.items()}
    for name in ("starts", "ends", "sink"):
        if (vector := arrays.get(name)) is not None and vector.ndim == 1:
            arrays[name] = jnp.broadcast_to(vector, (*jnp.shape(named["q"])[:-3], len(vector)))
    return arrays


def _gradients(of: Arrays, **given: Array | None) -> tuple[Arrays]:
    return ({name: given.get(name) for name in of},)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _scores(arrays: Arrays, deterministic: bool) -> Array:
    listed = arrays["indices"] is not None
    return ffi_call(fulmen.indexer_selected if listed else fulmen.indexer_scores, arrays)[0]


def _scores_backward(deterministic: bool, arrays: Arrays, grad_scores: Array) -> tuple[Arrays]:
    given = arrays | {"grad_scores": grad_scores}
    q, k, weights = ffi_call(fulmen.indexer_backward, given, deterministic=deterministic)
    return _gradients(arrays, q=q, k=k, weights=weights)


_scores.defvjp(lambda arrays, flag: (_scores(arrays, flag), arrays), _scores_backward)


def indexer_scores(
    q: Array,
    k: Array,
    weights: Array,
    *,
    starts: Array | None = None,
    ends: Array | None = None,
    indices: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """`fulmen.indexer_scores`, or with `indices` `fulmen.indexer_selected`, with gradients.

    Args:
        deterministic: as in `fulmen.indexer_backward`.
    """
    arrays = _arrays(q=q, k=k, weights=weights, starts=starts, ends=ends, indices=indices)
    return _scores(arrays, deterministic)


def select_keys(
    q: Array,
    k: Array,
    weights: Array,
    topk: int,
    *,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    starts: Array | None = None,
    ends: Array | None = None,
    sorted: bool = True,
) -> Array:
    """`fulmen.indexer_topk`: int32 [T, topk] by descending score, then -1."""
    arrays = _arrays(
        q=q, k=k, weights=weights, q_scale=q_scale, k_scale=k_scale, starts=starts, ends=ends
    )
    return ffi_call(fulmen.indexer_topk, jax.lax.stop_gradient(arrays), topk=topk, sorted=sorted)[0]


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _attention(
    arrays: Arrays, scale: float, value_dim: int, deterministic: bool
) -> tuple[Array, Array]:
    out, lse = ffi_call(fulmen.sparse_attention, arrays, scale=scale, value_dim=value_dim)
    return out, lse


def _attention_forward(arrays: Arrays, *options: Any) -> tuple[tuple[Array, Array], Any]:
    results = _attention(arrays, *options)
    return results, (arrays, results)


def _attention_backward(
    scale: float, value_dim: int, deterministic: bool, saved: Any, grads: tuple[Array, Array]
) -> tuple[Arrays]:
    arrays, (output, lse) = saved
    given = arrays | {"output": output, "lse": lse, "grad_output": grads[0], "grad_lse": grads[1]}
    found = ffi_call(
        fulmen.sparse_attention_backward, given, scale=scale, deterministic=deterministic
    )
    return _gradients(arrays, **dict(zip(("q", "kv", "sink"), found, strict=False)))


_attention.defvjp(_attention_forward, _attention_backward)


def sparse_attention(
    q: Array,
    kv: Array,
    indices: Array,
    *,
    scale: float,
    value_dim: int = 512,
    sink: Array | None = None,
    lengths: Array | None = None,
    deterministic: bool = False,
) -> tuple[Array, Array]:
    """`fulmen.sparse_attention`, with gradients if q and kv are bfloat16. Returns (out, lse).

    Args:
        deterministic: as in `fulmen.sparse_attention_backward`.
    """
    arrays = _arrays(q=q, kv=kv, indices=indices, sink=sink, lengths=lengths)
    return _attention(arrays, scale, value_dim, deterministic)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _loss(arrays: Arrays, scale: float, deterministic: bool) -> Array:
    (losses,) = ffi_call(fulmen.indexer_loss, arrays | {"grad_loss": None}, attention_scale=scale)
    return jnp.sum(arrays["grad_loss"] * losses)  # type: ignore[operator]


def _loss_forward(arrays: Arrays, scale: float, deterministic: bool) -> tuple[Array, Any]:
    losses, q, k, weights = ffi_call(
        fulmen.indexer_loss_gradients, arrays, attention_scale=scale, deterministic=deterministic
    )
    found = _gradients(arrays, q=q, k=k, weights=weights, grad_loss=losses)
    return jnp.sum(arrays["grad_loss"] * losses), found  # type: ignore[operator]


def _loss_backward(scale: float, deterministic: bool, found: Any, factor: Array) -> Any:
    return jax.tree.map(lambda gradient: (factor * gradient).astype(gradient.dtype), found)


_loss.defvjp(_loss_forward, _loss_backward)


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
    query_weights: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """The mean of `fulmen.indexer_loss` over all queries. The main attention gets no gradient.

    Args:
        query_weights: float32 [T], for a weighted sum in place of the mean.
    """
    if query_weights is None:
        queries = jnp.shape(q)[:-2]
        query_weights = jnp.full(queries, 1 / max(math.prod(queries), 1), jnp.float32)
    arrays = _arrays(
        q=q,
        k=k,
        weights=weights,
        attention_q=attention_q,
        attention_k=attention_k,
        attention_lse=attention_lse,
        starts=starts,
        ends=ends,
        indices=indices,
        grad_loss=query_weights,
    )
    return _loss(arrays, attention_scale, deterministic)
