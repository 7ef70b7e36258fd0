"""The indexer with its four projections."""

from typing import Any

import torch
from torch import Tensor, nn

from fulmen.torch._operations import indexer_scores, indexer_topk


class LightningIndexer(nn.Module):
    """q = up(down(queries)), k = key(keys), and the heads' weights = weigh(queries).

    Args:
        hidden: the width of the queries and the keys.
        heads, head_dim: H and D.
        rank: the width that the queries pass through on their way to q.
        topk: if given, a call returns indices and not scores.
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        head_dim: int,
        rank: int,
        topk: int | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.heads, self.head_dim, self.topk = heads, head_dim, topk
        options: dict[str, Any] = {"bias": False, "device": device, "dtype": dtype}
        self.down = nn.Linear(hidden, rank, **options)
        self.up = nn.Linear(rank, heads * head_dim, **options)
        self.key = nn.Linear(hidden, head_dim, **options)
        self.weigh = nn.Linear(hidden, heads, **options)

    def project(self, queries: Tensor, keys: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """(q, k, weights), as `indexer_loss` takes them. The first two are rounded to bfloat16."""
        q = self.up(self.down(queries)).unflatten(-1, (self.heads, self.head_dim))
        k = self.key(queries if keys is None else keys)
        return q.bfloat16(), k.bfloat16(), self.weigh(queries)

    def forward(
        self,
        queries: Tensor,
        keys: Tensor | None = None,
        *,
        starts: Tensor | None = None,
        ends: Tensor | None = None,
        topk: int | None = None,
    ) -> Any:
        """float32 scores [..., T, S], or with a `topk` here or in the module, int32 [..., T, topk]
        by descending score.

        Args:
            queries, keys: [..., T, hidden] and [..., S, hidden]. The keys default to the queries.
        """
        topk = self.topk if topk is None else topk
        if topk is None:
            return indexer_scores(*self.project(queries, keys), starts=starts, ends=ends)
        with torch.no_grad():
            return indexer_topk(
                *self.project(queries, keys), topk, starts=starts, ends=ends, sorted=True
            )
