"""GLM's k-pool. Its keys have pages of their own, each over `index_kpool` pages of tokens."""

from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen.engines._hooks import require_class, require_device
from fulmen.engines._sglang.indexer import (
    PAGE_SIZE,
    decode_table,
    form_of_lists,
    prefill_table,
    require_plain_batch,
)
from fulmen.engines._sglang.settings import require_whole_context


def _select(
    indexer: Any,
    layer_id: int,
    q: Tensor,
    weights: Tensor,
    metadata: Any,
    table: Tensor,
    sequences: Tensor | None = None,
) -> Tensor:
    from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

    pool = get_token_to_kv_pool()
    require_device(q)
    require_class(indexer, "IndexerKPool")
    require_class(getattr(pool, "full_kv_pool", pool), "DSATokenToKVPool")
    require_whole_context()
    require_plain_batch(metadata)

    size, topk, lengths = indexer.index_kpool, indexer.index_topk, metadata.get_seqlens_expanded()
    rows, complete = len(lengths), lengths // size
    cache = indexer._get_index_k_read_buffer(pool, layer_id).unflatten(1, (PAGE_SIZE, -1))
    inputs = q[:rows], cache, weights[:rows].squeeze(2), table[:, ::size] // size, complete
    pools = fulmen.paged_indexer_topk(*inputs, topk // size, sequences=sequences)
    out = pools.new_empty((len(q), topk + size - 1))
    out[rows:] = -1
    are_slots, offsets = form_of_lists(metadata)
    pages: Any = {"block_table": table, "page_size": PAGE_SIZE, "sequences": sequences}
    chosen = out[:rows]
    fulmen.expand_pools(pools, lengths - 1, size, **(pages if are_slots else {}), out=chosen)

    # SGLang's kernels read the start of a list, so the tail has to follow the pools with no gap.
    tail = chosen[:, topk:].clone()
    chosen[:, topk:] = -1
    first = (complete * size).clamp_(max=topk)
    chosen.scatter_(1, first[:, None] + torch.arange(size - 1, device=q.device), tail)
    if offsets is not None:
        chosen += (chosen >= 0) * offsets[:rows, None]
    return out


def select_decode(
    self: Any, forward_batch: Any, layer_id: int, q_fp8: Tensor, weights: Tensor, metadata: Any
) -> Tensor:
    return _select(self, layer_id, q_fp8, weights, metadata, decode_table(forward_batch, metadata))


def select_prefill(
    self: Any, forward_batch: Any, layer_id: int, q_fp8: Tensor, weights: Tensor, metadata: Any
) -> Tensor:
    return _select(self, layer_id, q_fp8, weights, metadata, *prefill_table(metadata))
