"""DeepSeek-V4.1's two-level indexer, on FP4 keys.

A source of candidates and its consumers decline for the same reasons, since SGLang's own consumers
need more of their source than its blocks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen.engines._candidates import require_candidates, topk_and_candidates
from fulmen.engines._hooks import Function, decline_if, require_class, require_device
from fulmen.engines._sglang.indexer import key_pages, slots_of
from fulmen.engines._sglang.settings import require_whole_context


def _require_plain(self: Any, inputs: Any) -> None:
    require_device(inputs.positions)
    require_class(self.token_to_kv_pool, "DeepSeekV4TokenToKVPool")
    require_whole_context()
    decline_if(getattr(inputs, "row_shard", None) is not None, "queries sharded over ranks")


def _select(
    select: Function, pool: Any, inputs: Any, table: Tensor, out: Tensor, **options: Any
) -> Tensor:
    """The queries are SGLang's own for Hopper: rounded to FP4, and held in bfloat16."""
    indexer, positions = inputs.indexer, inputs.positions
    q = indexer.queries(inputs.q_lora, inputs.freqs_cis[positions])
    cache = key_pages(pool, inputs.layer_id, pool.get_index_k_page_size(inputs.compress_ratio))
    weights, lengths = indexer.head_weights(inputs.x), (positions + 1) // inputs.compress_ratio
    chosen = out[: len(q), : indexer.index_topk]
    select(q, cache, weights, table, lengths, indexer.index_topk, **options, out=chosen)
    return chosen


def decode(select: Function, pool: Any, inputs: Any) -> None:
    pages = inputs.paged_metadata
    # The table repeats a request's row for each draft. With one row, they share their reads.
    table = pages.page_table[: len(inputs.positions) : pages.rows_per_request]
    _select(select, pool, inputs, table, inputs.out_page_indices, slots=True)


def prefill(select: Function, pool: Any, inputs: Any) -> None:
    from sglang.srt.layers.attention.dsv4.metadata import expand_index_page_table

    inputs.reset_outputs()
    rows, counts = len(inputs.positions), inputs.rows_per_request_device
    if not rows:
        return
    page_size = pool.get_index_k_page_size(inputs.compress_ratio)
    # One row of the table for each request, in place of one for each query.
    table = expand_index_page_table(
        inputs.kv_page_table[(counts.cumsum(0) - 1).clamp_(min=0)],
        full_page_size=pool.page_size,
        compress_ratio=inputs.compress_ratio,
        index_page_size=page_size,
    )
    requests = torch.repeat_interleave(counts, output_size=rows)
    chosen = _select(select, pool, inputs, table, inputs.out_raw_indices, sequences=requests)
    if inputs.out_page_indices is not None:
        slots = inputs.out_page_indices[:rows, : chosen.shape[1]]
        slots_of(chosen, table, requests, page_size, out=slots)


Step = Callable[[Function, Any, Any], None]


def select_from_all(step: Step, self: Any, inputs: Any) -> None:
    _require_plain(self, inputs)
    step(fulmen.paged_indexer_topk, self.token_to_kv_pool, inputs)


def _with_blocks(step: Step, select: Function, self: Any, inputs: Any, blocks: Tensor) -> None:
    select = partial(select, candidates=blocks, candidate_size=self.block_size)
    step(select, self.token_to_kv_pool, inputs)


def publish(step: Step, self: Any, inputs: Any) -> object:
    from sglang.srt.layers.attention.dsv4.v41_indexer.dense_blocks import BlockIds

    _require_plain(self, inputs)
    require_candidates(self.topk_blocks)
    blocks = inputs.positions.new_empty(len(inputs.positions), self.topk_blocks, dtype=torch.int32)
    _with_blocks(step, topk_and_candidates, self, inputs, blocks)
    return BlockIds(blocks, getattr(inputs, "rows_per_request", None))


def consume(step: Step, self: Any, inputs: Any, published: Any) -> None:
    _require_plain(self, inputs)
    require_candidates(self.topk_blocks)
    blocks = published.blocks[: len(inputs.positions)]
    _with_blocks(step, fulmen.paged_indexer_topk, self, inputs, blocks)
