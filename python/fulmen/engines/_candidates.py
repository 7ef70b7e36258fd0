"""The layer of DeepSeek-V4.1 that chooses candidate blocks for later ones."""

from torch import Tensor

import fulmen
from fulmen.engines._hooks import decline_if

_MOST_CANDIDATES = 8192
# 512 MiB, which is also vLLM's budget for scores.
_SCORES_AT_ONCE = 2**27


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
    page_size = cache.shape[1]
    at_once = _SCORES_AT_ONCE // max(block_table.shape[1] * page_size, 1)
    # Without `sequences` this is a step of decoding, whose scores the engines keep whole too.
    at_once = max(len(q) if sequences is None else at_once, 1)
    for first in range(0, len(q), at_once):
        rows = slice(first, first + at_once)
        owners, ends = None if sequences is None else sequences[rows], lengths[rows]
        scores = fulmen.paged_indexer_scores(
            q[rows], cache, weights[rows], block_table, ends, sequences=owners, keep_outside=True
        )
        fulmen.topk_blocks(
            scores, candidates.shape[1], block_size=candidate_size, ends=ends, out=candidates[rows]
        )
        pages = {"block_table": block_table, "page_size": page_size, "sequences": owners}
        fulmen.topk(
            scores,
            topk,
            ends=ends,
            sorted=False,
            return_values=False,
            out=out[rows],
            **(pages if slots else {}),
        )
