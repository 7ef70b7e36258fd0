"""The layer of DeepSeek-V4.1 that chooses candidate blocks for later ones."""

from torch import Tensor

import fulmen
from fulmen.engines._hooks import decline_if

_MOST_CANDIDATES = 8192


def require_candidates(count: int) -> None:
    decline_if(count > _MOST_CANDIDATES, f"over {_MOST_CANDIDATES} candidate blocks")


def topk_and_candidates(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    topk: int,
    *,
    sequences: Tensor | None = None,
    candidates: Tensor,
    candidate_size: int,
    slots: bool = False,
    out: Tensor,
) -> None:
    """As `paged_indexer_topk`, but selects from all keys, and writes `candidates`."""
    inputs = q, cache, weights, block_table, lengths, topk, candidates.shape[1]
    fulmen.paged_indexer_topk_and_blocks(
        *inputs,
        sequences=sequences,
        candidate_size=candidate_size,
        slots=slots,
        out=(out, candidates),
    )
