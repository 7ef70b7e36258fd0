"""The indexer and sparse attention in JAX, on CPUs and CUDA GPUs, under `jit`, `grad` and `vmap`.

Arrays may have batch dimensions in front. A vector, such as `ends` or `sink`, may leave them out.
"""

from fulmen.jax._indexer import indexer, indexer_topk, project
from fulmen.jax._operations import indexer_loss, indexer_scores, select_keys, sparse_attention

__all__ = [
    "indexer",
    "indexer_loss",
    "indexer_scores",
    "indexer_topk",
    "project",
    "select_keys",
    "sparse_attention",
]
