"""The indexer as a Flax Linen module."""

from typing import Any

import jax.numpy as jnp
from flax import linen
from jax import Array

import fulmen.jax

__all__ = ["LightningIndexer"]


class LightningIndexer(linen.Module):
    """Owns the four projections of `fulmen.jax.project`.

    Attributes:
        heads, head_dim: H and D.
        rank: the width that the queries pass through on their way to q.
        topk: if given, a call returns indices and not scores.
    """

    heads: int
    head_dim: int
    rank: int
    topk: int | None = None
    param_dtype: Any = jnp.float32

    @linen.compact
    def project(self, queries: Array, keys: Array | None = None) -> tuple[Array, Array, Array]:
        """(q, k, weights), as `fulmen.jax.indexer_loss` takes them."""
        keys = queries if keys is None else keys
        shapes = {
            "w_uq": (self.heads, self.rank, self.head_dim),
            "w_dq": (queries.shape[-1], self.rank),
            "w_k": (keys.shape[-1], self.head_dim),
            "w_w": (queries.shape[-1], self.heads),
        }
        weights = [
            self.param(name, linen.initializers.normal(shape[-2] ** -0.5), shape, self.param_dtype)
            for name, shape in shapes.items()
        ]
        return fulmen.jax.project(queries, keys, *weights)

    def __call__(
        self,
        queries: Array,
        keys: Array | None = None,
        *,
        starts: Array | None = None,
        ends: Array | None = None,
        topk: int | None = None,
    ) -> Array:
        """float32 scores [..., T, S], or with a `topk` here or in the module, int32 [..., T, topk].

        Args:
            queries, keys: [..., T, hidden] and [..., S, hidden]. The keys default to the queries.
        """
        topk = self.topk if topk is None else topk
        if topk is None:
            return fulmen.jax.indexer_scores(*self.project(queries, keys), starts=starts, ends=ends)
        return fulmen.jax.select_keys(*self.project(queries, keys), topk, starts=starts, ends=ends)
