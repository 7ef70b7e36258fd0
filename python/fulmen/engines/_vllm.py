"""The hooks for vLLM. Each has the arguments of the function that it stands in for.

vLLM is imported inside them, for the reason that `when_imported` gives.
"""

import dataclasses
import importlib
import inspect
import os
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen.engines._attention import attend, v4_decode, v4_prefill
from fulmen.engines._candidates import require_candidates, topk_and_candidates
from fulmen.engines._hooks import (
    Declined,
    Function,
    decline_if,
    replace,
    require_class,
    require_device,
    standing_in,
    when_imported,
)

_V41_ON_HOPPER = "vllm.models.deepseek_v41.nvidia.specialized_decode.hopper"
# An override lasts as long as its library does.
_library = torch.library.Library("vllm", "IMPL")


def _layers_of_step(
    prefix: Any, q: Tensor, use_fp4_cache: bool, logits_dtype: torch.dtype
) -> tuple[dict[str, Any], str]:
    """Every layer's metadata, and the name of this indexer's."""
    from vllm.forward_context import get_forward_context
    from vllm.utils.torch_utils import _resolve_layer_name

    layers = get_forward_context().attn_metadata
    # vLLM then sets aside memory for its scores, which is more than our workspace takes.
    decline_if(not isinstance(layers, dict), None)
    require_device(q)
    decline_if(use_fp4_cache, "FP4 keys")
    decline_if(logits_dtype != torch.float32, "bfloat16 scores")
    return layers, _resolve_layer_name(prefix)


def _require_plain_step(metadata: Any) -> None:
    require_class(metadata, "DeepseekV32IndexerMetadata")
    if decodes := metadata.num_decode_tokens:
        decode = metadata.decode
        lengths = decode.seq_lens[: len(decode.decode_lens)].numel()
        decline_if(decode.requires_padding or lengths != decodes, "decodes of unequal length")


def _batches(metadata: Any, page_size: int) -> Iterator[tuple[slice, Tensor, Tensor, Any]]:
    """The rows, table, lengths and sequences of each chunk of prefill, and then of the decodes."""
    for chunk in () if metadata.prefill is None else metadata.prefill.chunks:
        table = chunk.block_table[:, : -(-chunk.max_seqlen_k // page_size)]
        # A range starts where its request would among gathered keys, which tells the request.
        requests = torch.searchsorted(chunk.cu_seq_lens[1:], chunk.cu_seqlen_ks, right=True)
        lengths = chunk.cu_seqlen_ke - chunk.cu_seqlen_ks
        yield slice(chunk.token_start, chunk.token_end), table, lengths, requests
    if decodes := metadata.num_decode_tokens:
        decode = metadata.decode
        count = len(decode.decode_lens)
        yield slice(decodes), decode.block_table[:count], decode.seq_lens[:count].flatten(), None


def _own_rows(metadata: Any, *tensors: Tensor) -> list[Tensor]:
    """With queries sharded over the ranks, the chunks count only this rank's, after the decodes."""
    own = None if metadata.prefill is None else metadata.prefill.shardq_gather_indices
    return [x if own is None or len(own) == len(x) else x[own] for x in tensors]


def _select(
    hidden_states: Tensor,
    k_cache_prefix: Any,
    kv_cache: Tensor,
    q_quant: Tensor,
    q_scale: Tensor | None,
    k: Tensor | None,
    weights: Tensor,
    quant_block_size: int,
    scale_fmt: str | None,
    topk_tokens: int,
    head_dim: int,
    max_model_len: int,
    total_seq_lens: int,
    topk_indices_buffer: Tensor,
    skip_k_cache_insert: bool,
    use_pcp: bool,
    pcp_shard_decode_requests: bool,
    dense_mha_metadata_layer_name: Any,
    use_fp4_cache: bool = False,
    dcp_rank: int = 0,
    dcp_world_size: int = 1,
    cp_kv_cache_interleave_size: int = 1,
    skip_topk_buffer_clear: bool = False,
    candidate_blocks: Tensor | None = None,
    candidate_block_size: int = 0,
    candidate_write: bool = False,
    topk_backend: str = "auto",
    logits_dtype: torch.dtype = torch.float32,
    dcp_direct_topk_max_rows: int = 0,
) -> Tensor:
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring
    from vllm.utils.torch_utils import _resolve_layer_name

    layers, name = _layers_of_step(k_cache_prefix, q_quant, use_fp4_cache, logits_dtype)
    decline_if(use_pcp or dcp_world_size > 1, "context parallelism")
    require_candidates(0 if candidate_blocks is None else candidate_blocks.shape[1])
    decline_if(not skip_k_cache_insert, "models that have it append their keys")
    metadata = layers[name]
    _require_plain_step(metadata)

    dense_layer = layers.get(_resolve_layer_name(dense_mha_metadata_layer_name))
    if should_skip_indexer_scoring(dense_layer, get_forward_context().cudagraph_runtime_mode):
        return topk_indices_buffer
    if not skip_topk_buffer_clear:
        topk_indices_buffer[: len(hidden_states)] = -1
    q, weights = _own_rows(metadata, q_quant, weights)
    for rows, table, lengths, sequences in _batches(metadata, kv_cache.shape[1]):
        select: Function = fulmen.paged_indexer_topk
        if candidate_blocks is not None:
            select = partial(
                topk_and_candidates if candidate_write else select,
                candidates=candidate_blocks[rows],
                candidate_size=candidate_block_size,
            )
        inputs = q[rows], kv_cache, weights[rows], table, lengths, topk_tokens
        select(*inputs, sequences=sequences, out=topk_indices_buffer[rows, :topk_tokens])
    return topk_indices_buffer


def _leave_to_select(metadata: Any, tokens: int, cache: Tensor, *args: Any) -> bool:
    """V4.1's shortcuts for decoding on Hopper. False sends the call on to `sparse_attn_indexer`."""
    require_device(cache)
    _require_plain_step(metadata)
    return False


def _select_pools(
    hidden_states: Tensor,
    k_cache_prefix: Any,
    kv_cache: Tensor,
    q_quant: Tensor,
    q_scale: Tensor | None,
    k: Tensor,
    weights: Tensor,
    quant_block_size: int,
    scale_fmt: str | None,
    topk_tokens: int,
    head_dim: int,
    max_pool_len: int,
    total_seq_lens: int,
    topk_indices_buffer: Tensor,
    skip_k_cache_insert: bool,
    use_fp4_cache: bool,
    gate_score: Tensor | None,
    compress_ape: Tensor | None,
    index_kpool: int,
    positions: Tensor | None,
    tail_kv_cache: Tensor | None,
    tail_prefix: str | None,
    topk_backend: str,
    dcp_rank: int,
    dcp_world_size: int,
    cp_kv_cache_interleave_size: int,
    logits_dtype: torch.dtype,
) -> Tensor:
    from vllm.models.glm5next.nvidia.ops.kpool_compress import expand_pools_and_append_tail
    from vllm.models.glm5next.nvidia.sparse_indexer import sparse_attn_indexer_kpool

    layers, name = _layers_of_step(k_cache_prefix, q_quant, use_fp4_cache, logits_dtype)
    decline_if(dcp_world_size > 1, "context parallelism")
    if positions is None or index_kpool == 1:
        raise Declined("calls other than GLM's")
    metadata = layers[name]
    _require_plain_step(metadata)

    # vLLM's function also pools the new keys. Given no chunks, contexts too short to score and a
    # buffer of no columns, that is all it does.
    prefill = metadata.prefill and dataclasses.replace(metadata.prefill, chunks=[])
    layers[name] = dataclasses.replace(metadata, prefill=prefill, max_seq_len=0)
    try:
        inspect.unwrap(sparse_attn_indexer_kpool)(
            *(hidden_states, k_cache_prefix, kv_cache, q_quant, q_scale, k, weights),
            *(quant_block_size, scale_fmt, topk_tokens, head_dim, max_pool_len, total_seq_lens),
            *(topk_indices_buffer[:, :0], skip_k_cache_insert, use_fp4_cache, gate_score),
            *(compress_ape, index_kpool, positions, tail_kv_cache, tail_prefix),
        )
    finally:
        layers[name] = metadata

    topk_indices_buffer[: len(hidden_states)] = -1
    q, weights, positions = _own_rows(metadata, q_quant, weights, positions)
    for rows, table, lengths, sequences in _batches(metadata, kv_cache.shape[1]):
        inputs = q[rows], kv_cache, weights[rows], table, lengths, topk_tokens // index_kpool
        pools = fulmen.paged_indexer_topk(*inputs, sequences=sequences)
        # Unlike `expand_pools`, this leaves no gap before the tail, which vLLM's kernels rely on.
        out = topk_indices_buffer[rows]
        expand_pools_and_append_tail(pools, positions[rows], index_kpool, seq_offset=1, out=out)
    return topk_indices_buffer


def _override_pools(module: ModuleType) -> None:
    """vLLM's break in its CUDA graphs has to be outermost."""
    name = "sparse_attn_indexer_kpool"
    hook = standing_in(_select_pools, getattr(module, name), module.__name__, name)
    setattr(module, name, module.eager_break_during_capture(hook))


def _override_operator(module: ModuleType) -> None:
    """The operator keeps its name, at which vLLM splits its compiled graphs."""
    name, key = "sparse_attn_indexer", module.current_platform.dispatch_key
    hook = standing_in(_select, getattr(module, name), module.__name__, name)
    _library.impl(name, module.eager_break_during_capture(hook), key, allow_override=True)


def _is_batch_invariant() -> bool:
    from vllm import envs

    return bool(envs.VLLM_BATCH_INVARIANT)


def _require_plain(impl: Any, name: str) -> None:
    require_class(impl, name)
    decline_if(impl.dcp_world_size > 1 or impl.pcp_world_size > 1, "context parallelism")


def _rows(cache: Tensor) -> Tensor:
    """The rows that vLLM's slots count, which include other layers' pages between this one's."""
    from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view

    return cache if cache.ndim == 2 else flat_kv_row_view(cache, cache.shape[1])[0]


def _flashmla_fp8(
    self: Any,
    q: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    topk_indices: Tensor,
    kernel_metadata: object,
    topk_length: Tensor | None = None,  # given only under context parallelism
) -> tuple[Tensor, Tensor]:
    _require_plain(self, "FlashMLASparseImpl")
    out, lse = attend(
        q.flatten(0, 1), kv_c_and_k_pe_cache, topk_indices.flatten(0, 1), scale=self.softmax_scale
    )
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).mT


def _flashmla_bf16(
    self: Any,
    q: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    topk_indices: Tensor,
    topk_length: Tensor | None = None,
    actual_num_heads: int | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _require_plain(self, "FlashMLASparseImpl")
    q = q[:, :actual_num_heads]
    return attend(
        q,
        _rows(kv_c_and_k_pe_cache),
        topk_indices,
        scale=self.softmax_scale,
        lengths=topk_length,
        out=None if out is None else out[:, : q.shape[1]],
    )


def _flash_attention(
    self: Any,
    q: Tensor | tuple[Tensor, Tensor],
    kv_cache: Tensor,
    topk_indices: Tensor,
    valid_counts: Tensor,
    *,
    layer: object,
    block_size: int,
    is_decode: bool,
) -> tuple[Tensor, None]:
    from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view

    _require_plain(self, "FlashAttnMLASparseImpl")
    out, _ = attend(
        torch.cat(q, dim=-1) if isinstance(q, tuple) else q,
        flat_kv_row_view(kv_cache, block_size)[0],
        topk_indices,
        scale=self.scale,
        value_dim=self.kv_lora_rank,
        lengths=valid_counts,
    )
    return out, None


def _flashinfer(
    self: Any,
    q_nope: Tensor,
    q_pe: Tensor,
    kv_cache: Tensor,
    topk_slots: Tensor,
    state: object,
    block_size: int,
    layer: object,
) -> Tensor:
    from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view

    _require_plain(self, "FlashInferMLASparseSM90Impl")
    rows = flat_kv_row_view(kv_cache, block_size)[0]
    q = torch.cat((q_nope, q_pe), dim=-1)
    return attend(q, rows, topk_slots, scale=self.scale, value_dim=self.kv_lora_rank)[0]


def _v41_decode(
    q: Tensor,
    swa_cache: Tensor,
    swa_indices: Tensor,
    swa_lens: Tensor,
    compressed_cache: Tensor | None,
    compressed_indices: Tensor | None,
    compressed_lens: Tensor | None,
    sink: Tensor,
    scale: float,
    positions: None,
    cos_sin_cache: None,
    out: Tensor,
    v4_records: bool,
) -> None:
    """As the layer for Hopper calls it: on V4's rows, and without turning the output back."""
    attend(
        q,
        swa_cache,
        swa_indices,
        scale=scale,
        sink=sink,
        lengths=swa_lens,
        extra_kv=compressed_cache,
        extra_indices=compressed_indices,
        extra_lengths=compressed_lens,
        batch_invariant=_is_batch_invariant(),
        out=out,
    )


def _v4_prefill(*args: Any, **kwargs: Any) -> object:
    return v4_prefill(*args, **kwargs, batch_invariant=_is_batch_invariant())


def _v4_decode(*args: Any, **kwargs: Any) -> object:
    return v4_decode(*args, **kwargs, batch_invariant=_is_batch_invariant())


def _from_gemm(name: str) -> Function:
    """That module subclasses vLLM's kernels, and so is imported only once vLLM chooses one."""

    def choose(*args: Any, **kwargs: Any) -> object:
        return getattr(importlib.import_module("fulmen.engines._vllm_gemm"), name)(*args, **kwargs)

    return choose


def _mark_compiled_graphs(envs: ModuleType) -> None:
    """vLLM finds its stored graphs by these settings. Those with our operator are other graphs."""
    envs.environment_variables["FULMEN_PLUGIN"] = lambda: os.environ["FULMEN_PLUGIN"]


def install(parts: set[str]) -> None:
    if "indexer" in parts:
        when_imported("vllm.model_executor.layers.sparse_attn_indexer", _override_operator)
        replace("vllm.models.deepseek_v32.attention", "sparse_attn_indexer", _select)
        module = f"{_V41_ON_HOPPER}.indexer"
        replace(module, "sparse_attn_indexer", _select)
        for name in ("_candidate_source", "_compact_consumer"):
            replace(module, name, _leave_to_select, "sparse_attn_indexer")
        when_imported("vllm.models.glm5next.nvidia.sparse_indexer", _override_pools)
    if "attention" in parts:
        module = "vllm.v1.attention.backends.mla.flashmla_sparse"
        replace(module, "FlashMLASparseImpl._fp8_flash_mla_kernel", _flashmla_fp8)
        replace(module, "FlashMLASparseImpl._bf16_flash_mla_kernel", _flashmla_bf16)
        module = "vllm.v1.attention.backends.mla.flashattn_mla_sparse"
        replace(module, "FlashAttnMLASparseImpl._forward_mqa_kernel", _flash_attention)
        module = "vllm.v1.attention.backends.mla.flashinfer_mla_sparse_sm90"
        replace(module, "FlashInferMLASparseSM90Impl._run_mqa_kernel", _flashinfer)
        for model in ("deepseek_v4", "deepseek_v41"):
            module = f"vllm.models.{model}.nvidia.flashmla"
            replace(module, "flash_mla_sparse_fwd", _v4_prefill)
            replace(module, "flash_mla_with_kvcache", _v4_decode)
        replace(f"{_V41_ON_HOPPER}.attention", "sparse_mla", _v41_decode)
    if "linear" in parts:
        when_imported("vllm.envs", _mark_compiled_graphs)
        module, choose = "vllm.model_executor.kernels.linear", _from_gemm("choose_linear")
        replace(module, "choose_scaled_mm_linear_kernel", choose, "linear layers")
    if "experts" in parts:
        module, choose = "vllm.model_executor.layers.quantization", _from_gemm("choose_fp8_experts")
        replace(f"{module}.fp8", "select_fp8_moe_backend", choose, "FP8 experts")
        choose = _from_gemm("choose_mxfp4_experts")
        replace(f"{module}.mxfp4", "Mxfp4MoEMethod._select_backend", choose, "MXFP4 experts")
