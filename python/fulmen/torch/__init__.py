"""The indexer and sparse attention as PyTorch operators, for autograd and `torch.compile`.

Tensors may have batch dimensions in front. A vector, such as `ends` or `sink`, may leave them out.
The gradients follow `torch.use_deterministic_algorithms`.
"""

from fulmen.torch import _autograd, _export
from fulmen.torch._indexer import LightningIndexer
from fulmen.torch._operations import (
    attention_mass,
    indexer_loss,
    indexer_scores,
    indexer_topk,
    sparse_attention,
)

__all__ = [
    "LightningIndexer",
    "attention_mass",
    "indexer_loss",
    "indexer_scores",
    "indexer_topk",
    "sparse_attention",
]

_autograd.register()
_export.register()
