"""The indexer with its four projections."""

import jax.numpy as jnp
from jax import Array

from fulmen.jax._operations import indexer_scores, select_keys


def project(
    queries: Array, keys: Array, w_uq: Array, w_dq: Array, w_k: Array, w_w: Array
) -> tuple[Array, Array, Array]:
    """Returns the indexer's (q, k, weights), all computed in bfloat16.

    Args:
        queries, keys: [..., T, hidden] and [..., S, hidden].
        w_uq: [H, rank, D], which gives each head's q from `queries @ w_dq`.
        w_dq: [hidden, rank].
        w_k: [hidden, D].
        w_w: [hidden, H].
    """
    queries, keys, w_uq, w_dq, w_k, w_w = (
        jnp.asarray(x, jnp.bfloat16) for x in (queries, keys, w_uq, w_dq, w_k, w_w)
    )
    return jnp.einsum("...tc,hcd->...thd", queries @ w_dq, w_uq), keys @ w_k, queries @ w_w


def indexer(
    queries: Array,
    keys: Array,
    w_uq: Array,
    w_dq: Array,
    w_k: Array,
    w_w: Array,
    *,
    starts: Array | None = None,
    ends: Array | None = None,
    indices: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """`indexer_scores` of `project`: float32 [..., T, S], or [..., T, n] with `indices`."""
    projected = project(queries, keys, w_uq, w_dq, w_k, w_w)
    return indexer_scores(
        *projected, starts=starts, ends=ends, indices=indices, deterministic=deterministic
    )


def indexer_topk(
    queries: Array,
    keys: Array,
    w_uq: Array,
    w_dq: Array,
    w_k: Array,
    w_w: Array,
    topk: int,
    *,
    starts: Array | None = None,
    ends: Array | None = None,
) -> Array:
    """`select_keys` of `project`: int32 [..., T, topk] by descending score, then -1."""
    projected = project(queries, keys, w_uq, w_dq, w_k, w_w)
    return select_keys(*projected, topk, starts=starts, ends=ends)
