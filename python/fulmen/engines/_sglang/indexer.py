"""The indexers of DeepSeek-V3.2, GLM-5 and DeepSeek-V4, and what the later ones share with them."""

from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen.engines._hooks import decline_if, require_class, require_device
from fulmen.engines._sglang.settings import require_whole_context

PAGE_SIZE = 64


def key_pages(pool: Any, layer_id: int, page_size: int = PAGE_SIZE) -> Tensor:
    buffer: Tensor = pool.get_index_k_with_scale_buffer(layer_id=layer_id)
    return buffer.view(len(buffer), page_size, -1)


def slots_of(positions: Tensor, table: Tensor, requests: Tensor, size: int, *, out: Tensor) -> None:
    page = table[requests[:, None], (positions // size).clamp_(min=0)]
    torch.where(positions < 0, positions, page * size + positions % size, out=out)


def require_plain_batch(metadata: Any) -> None:
    decline_if(metadata.attn_metadata.shard_q_bounds is not None, "queries sharded over ranks")
    decline_if(metadata.indexer_page_table is not None, "keys with a page table of their own")


def form_of_lists(metadata: Any) -> tuple[bool, Tensor | None]:
    """Whether attention expects slots, and if it expects gathered rows, each query's first."""
    from sglang.srt.environ import envs

    if not envs.SGLANG_DSA_FUSE_TOPK.get() or metadata.force_unfused_topk:
        return False, None
    is_paged = metadata.topk_transform_method.name == "PAGED"
    return is_paged, None if is_paged else metadata.attn_metadata.topk_indices_offset


def decode_table(forward_batch: Any, metadata: Any) -> Tensor:
    require_class(metadata, "DSAIndexerMetadata")
    table: Tensor = metadata.get_page_table_64()
    requests = len(metadata.get_seqlens_int32())
    decline_if(len(table) != len(metadata.get_seqlens_expanded()), "drafts of unequal length")
    if requests and forward_batch.forward_mode.is_target_verify():
        # The table repeats a request's row for each draft. With one row, they share their reads.
        table = table[:: len(table) // requests]
    return table


def prefill_table(metadata: Any) -> tuple[Tensor, Tensor]:
    """And each query's row of it."""
    require_class(metadata, "DSAIndexerMetadata")
    return metadata.get_page_table_64(), metadata.get_token_to_batch_idx()


def _select(
    indexer: Any,
    layer_id: int,
    q: Tensor,
    weights: Tensor,
    metadata: Any,
    table: Tensor,
    sequences: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Gives what `metadata.topk_transform` would, with -1 in the rows that pad the batch."""
    from sglang.srt.environ import envs
    from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

    pool = get_token_to_kv_pool()
    require_device(q)
    require_class(indexer, "Indexer")
    require_class(pool, "DSATokenToKVPool")
    require_whole_context()
    decline_if(indexer.num_init_tokens or indexer.num_local_tokens, "keys that are always chosen")
    decline_if(indexer.linear_gate is not None, "FlashIndexer")
    decline_if(indexer.tp_split_min_rows is not None, "queries sharded over ranks")
    decline_if(envs.SGLANG_DSA_INDEXER_BF16_LOGITS.get(), "bfloat16 scores")
    require_plain_batch(metadata)

    lengths = metadata.get_seqlens_expanded()
    rows = len(lengths)
    if out is None:
        out = q.new_empty((len(q), indexer.index_topk), dtype=torch.int32)
        out[rows:] = -1
    are_slots, offsets = form_of_lists(metadata)
    chosen = out[:rows]
    fulmen.paged_indexer_topk(
        q[:rows],
        key_pages(pool, layer_id),
        weights[:rows].squeeze(2),
        table,
        lengths,
        indexer.index_topk,
        sequences=sequences,
        slots=are_slots,
        out=chosen,
    )
    if offsets is not None:
        chosen += (chosen >= 0) * offsets[:rows, None]
    return out


def select_decode(
    self: Any, forward_batch: Any, layer_id: int, q_fp8: Tensor, weights: Tensor, metadata: Any
) -> Tensor:
    return _select(self, layer_id, q_fp8, weights, metadata, decode_table(forward_batch, metadata))


def select_prefill(
    self: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
    topk_result: Tensor | None = None,
    x: Tensor | None = None,
) -> Tensor:
    return _select(self, layer_id, q_fp8, weights, metadata, *prefill_table(metadata), topk_result)


def _first_equal_rows(table: Tensor) -> Tensor:
    """For each row, the first of its run of equal rows: queries that can share their reads."""
    rows = torch.arange(len(table), dtype=torch.int32, device=table.device)
    rows[1:] *= (table[1:] != table[:-1]).any(1)
    return rows.cummax(0).values


def select_v4(
    self: Any,
    x: Tensor,
    q_lora: Tensor,
    c4_indexer: Any,
    forward_batch: Any,
    alt_streams: object = None,
    enable_multi_stream: bool = False,
    q_lora_ready: object = None,
    skip_compressor: bool = False,
    q_lora_quant: object = None,
) -> None:
    from sglang.srt.state_capturer.indexer_topk import get_global_indexer_capturer

    decline_if(forward_batch.forward_mode.is_idle(), None)
    require_device(q_lora)
    require_class(self, "DeepseekV4AttnBackend")
    require_whole_context()
    decline_if(c4_indexer.use_fp4_indexer, "FP4 keys")
    decline_if(self.hisparse_coordinator is not None, "HiSparse")
    decline_if(get_global_indexer_capturer() is not None, "returning the top-k to the client")
    core, pages = self.forward_metadata.core_metadata, self.forward_metadata.indexer_metadata
    rows = min(len(x), len(q_lora), len(core.positions))
    table, lengths = pages.page_table[:rows], pages.compressed_seq_lens[:rows].flatten()
    decline_if(len(table) < rows or len(lengths) < rows, "queries without metadata")

    inputs = (x[:rows], q_lora[:rows], c4_indexer, core.positions[:rows], forward_batch)
    if enable_multi_stream:
        q, weights = self._forward_prepare_multi_stream(*inputs, alt_streams, q_lora_ready)
    else:
        quantized = q_lora_quant if len(q_lora) == rows else None
        q, weights = self._forward_prepare_normal(*inputs, skip_compressor, quantized)
    slots, positions = core.c4_sparse_page_indices[:rows], core.c4_sparse_raw_indices
    is_prefill = positions is not None
    chosen = positions[:rows] if is_prefill else slots
    fulmen.paged_indexer_topk(
        q,
        key_pages(self.token_to_kv_pool, c4_indexer.layer_id),
        weights.squeeze(2),
        table,
        lengths,
        slots.shape[1],
        sequences=_first_equal_rows(table) if is_prefill else None,
        slots=not is_prefill,
        out=chosen,
    )
    if is_prefill:
        slots_of(chosen, table, torch.arange(rows, device=table.device), PAGE_SIZE, out=slots)
