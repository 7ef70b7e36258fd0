"""The hooks for vLLM. Each has the arguments of the function that it stands in for.

vLLM is imported inside them, for the reason that `when_imported` gives.
"""

import importlib
import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen.engines._attention import attend, v4_decode, v4_prefill
from fulmen.engines._hooks import (
    Function,
    decline_if,
    replace,
    require_class,
    require_device,
    standing_in,
    when_imported,
)

# An override lasts as long as its library does.
_library = torch.library.Library("vllm", "IMPL")


def _select_prefill(prefill: Any, q: Tensor, cache: Tensor, weights: Tensor, out: Tensor) -> None:
    # With queries sharded over the ranks, the chunks count only this rank's.
    own = prefill.shardq_gather_indices
    if own is not None and len(own) != len(q):
        q, weights = q[own], weights[own]
    for chunk in prefill.chunks:
        rows = slice(chunk.token_start, chunk.token_end)
        pages = -(-chunk.max_seqlen_k // cache.shape[1])
        # A range starts where its request would among gathered keys, which tells the request.
        requests = torch.searchsorted(chunk.cu_seq_lens[1:], chunk.cu_seqlen_ks, right=True)
        fulmen.paged_indexer_topk(
            q[rows],
            cache,
            weights[rows],
            chunk.block_table[:, :pages],
            chunk.cu_seqlen_ke - chunk.cu_seqlen_ks,
            out.shape[1],
            sequences=requests,
            out=out[rows],
        )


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

    context = get_forward_context()
    layers = context.attn_metadata
    # vLLM then sets aside memory for its scores, which is more than our workspace takes.
    decline_if(not isinstance(layers, dict), None)
    require_device(q_quant)
    decline_if(use_pcp or dcp_world_size > 1, "context parallelism")
    decline_if(use_fp4_cache, "FP4 keys")
    decline_if(candidate_blocks is not None, "candidate blocks")
    decline_if(logits_dtype != torch.float32, "bfloat16 scores")
    decline_if(not skip_k_cache_insert, "models that have it append their keys")
    metadata = layers[_resolve_layer_name(k_cache_prefix)]
    require_class(metadata, "DeepseekV32IndexerMetadata")
    decode, decodes = metadata.decode, metadata.num_decode_tokens
    if decodes:
        requests = len(decode.decode_lens)
        lengths = decode.seq_lens[:requests].flatten()
        decline_if(decode.requires_padding or len(lengths) != decodes, "decodes of unequal length")

    dense_layer = layers.get(_resolve_layer_name(dense_mha_metadata_layer_name))
    if should_skip_indexer_scoring(dense_layer, context.cudagraph_runtime_mode):
        return topk_indices_buffer
    if not skip_topk_buffer_clear:
        topk_indices_buffer[: len(hidden_states)] = -1
    out = topk_indices_buffer[:, :topk_tokens]
    if metadata.prefill is not None:
        _select_prefill(metadata.prefill, q_quant, kv_cache, weights, out)
    if decodes:
        fulmen.paged_indexer_topk(
            q_quant[:decodes],
            kv_cache,
            weights[:decodes],
            decode.block_table[:requests],
            lengths,
            topk_tokens,
            out=out[:decodes],
        )
    return topk_indices_buffer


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
    if "attention" in parts:
        module = "vllm.v1.attention.backends.mla.flashmla_sparse"
        replace(module, "FlashMLASparseImpl._fp8_flash_mla_kernel", _flashmla_fp8)
        replace(module, "FlashMLASparseImpl._bf16_flash_mla_kernel", _flashmla_bf16)
        module = "vllm.v1.attention.backends.mla.flashattn_mla_sparse"
        replace(module, "FlashAttnMLASparseImpl._forward_mqa_kernel", _flash_attention)
        module = "vllm.models.deepseek_v4.nvidia.flashmla"
        replace(module, "flash_mla_sparse_fwd", _v4_prefill)
        replace(module, "flash_mla_with_kvcache", _v4_decode)
    if "linear" in parts:
        when_imported("vllm.envs", _mark_compiled_graphs)
        module, choose = "vllm.model_executor.kernels.linear", _from_gemm("choose_linear")
        replace(module, "choose_scaled_mm_linear_kernel", choose, "linear layers")
    if "experts" in parts:
        module, choose = "vllm.model_executor.layers.quantization", _from_gemm("choose_fp8_experts")
        replace(f"{module}.fp8", "select_fp8_moe_backend", choose, "FP8 experts")
        choose = _from_gemm("choose_mxfp4_experts")
        replace(f"{module}.mxfp4", "Mxfp4MoEMethod._select_backend", choose, "MXFP4 experts")
