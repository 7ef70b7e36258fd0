"""The hooks for SGLang. Each has the arguments of the function that it stands in for.

SGLang is imported inside them, for the reason that `when_imported` gives.
"""

from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen.engines._attention import attend, v4_decode, v4_prefill
from fulmen.engines._hooks import decline_if, replace, require_class, require_device

_PAGE_SIZE = 64
_ACTIVATION_BLOCK, _WEIGHT_BLOCK = (1, 128), (128, 128)


def _require_whole_context() -> None:
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    decline_if(parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1, "context parallelism")


def _key_pages(pool: Any, layer_id: int) -> Tensor:
    buffer: Tensor = pool.get_index_k_with_scale_buffer(layer_id=layer_id)
    return buffer.view(len(buffer), _PAGE_SIZE, -1)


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

    pool, batch = get_token_to_kv_pool(), metadata.attn_metadata
    require_device(q)
    require_class(indexer, "Indexer")
    require_class(pool, "DSATokenToKVPool")
    _require_whole_context()
    decline_if(indexer.num_init_tokens or indexer.num_local_tokens, "keys that are always chosen")
    decline_if(indexer.linear_gate is not None, "FlashIndexer")
    decline_if(
        indexer.tp_split_min_rows is not None or batch.shard_q_bounds is not None,
        "queries sharded over ranks",
    )
    decline_if(envs.SGLANG_DSA_INDEXER_BF16_LOGITS.get(), "bfloat16 scores")
    decline_if(metadata.indexer_page_table is not None, "keys with a page table of their own")

    lengths = metadata.get_seqlens_expanded()
    rows = len(lengths)
    if out is None:
        out = q.new_empty((len(q), indexer.index_topk), dtype=torch.int32)
        out[rows:] = -1
    is_fused = envs.SGLANG_DSA_FUSE_TOPK.get() and not metadata.force_unfused_topk
    is_paged = metadata.topk_transform_method.name == "PAGED"
    chosen = out[:rows]
    fulmen.paged_indexer_topk(
        q[:rows],
        _key_pages(pool, layer_id),
        weights[:rows].squeeze(2),
        table,
        lengths,
        indexer.index_topk,
        sequences=sequences,
        slots=is_fused and is_paged,
        out=chosen,
    )
    if is_fused and not is_paged:
        chosen += (chosen >= 0) * batch.topk_indices_offset[:rows, None]
    return out


def _select_decode(
    self: Any, forward_batch: Any, layer_id: int, q_fp8: Tensor, weights: Tensor, metadata: Any
) -> Tensor:
    require_class(metadata, "DSAIndexerMetadata")
    table, requests = metadata.get_page_table_64(), len(metadata.get_seqlens_int32())
    decline_if(len(table) != len(metadata.get_seqlens_expanded()), "drafts of unequal length")
    if requests and forward_batch.forward_mode.is_target_verify():
        # The table repeats a request's row for each draft. With one row, they share their reads.
        table = table[:: len(table) // requests]
    return _select(self, layer_id, q_fp8, weights, metadata, table)


def _select_prefill(
    self: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
    topk_result: Tensor | None = None,
    x: Tensor | None = None,
) -> Tensor:
    require_class(metadata, "DSAIndexerMetadata")
    table, requests = metadata.get_page_table_64(), metadata.get_token_to_batch_idx()
    return _select(self, layer_id, q_fp8, weights, metadata, table, requests, topk_result)


def _first_equal_rows(table: Tensor) -> Tensor:
    """For each row, the first of its run of equal rows: queries that can share their reads."""
    rows = torch.arange(len(table), dtype=torch.int32, device=table.device)
    rows[1:] *= (table[1:] != table[:-1]).any(1)
    return rows.cummax(0).values


def _select_v4(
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
    _require_whole_context()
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
        _key_pages(self.token_to_kv_pool, c4_indexer.layer_id),
        weights.squeeze(2),
        table,
        lengths,
        slots.shape[1],
        sequences=_first_equal_rows(table) if is_prefill else None,
        slots=not is_prefill,
        out=chosen,
    )
    if is_prefill:
        page = table.gather(1, (chosen // _PAGE_SIZE).clamp_(min=0).long())
        torch.where(chosen < 0, chosen, page * _PAGE_SIZE + chosen % _PAGE_SIZE, out=slots)


def _is_batch_invariant() -> bool:
    from sglang.srt.runtime_context import get_exec

    return bool(get_exec().deterministic.enable_deterministic_inference)


def _attend(backend: Any, q: Tensor, kv: Tensor, indices: Tensor, **options: Any) -> Tensor:
    require_class(backend, "DeepseekSparseAttnBackend")
    _require_whole_context()
    decline_if(backend.dsa_index_kpool > 1, "pooled keys")
    return attend(q, kv, indices, batch_invariant=_is_batch_invariant(), **options)[0]


def _flashmla_bf16(
    self: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    page_table_1: Tensor,
    sm_scale: float,
    topk_length: Tensor | None = None,
    attn_sink: Tensor | None = None,
    allow_small_heads: bool = False,
) -> Tensor:
    if topk_length is not None and len(topk_length) != len(q_all):
        topk_length = None
    return _attend(
        self,
        q_all,
        kv_cache.squeeze(1),
        page_table_1,
        scale=sm_scale,
        value_dim=v_head_dim,
        lengths=topk_length,
        sink=attn_sink,
    )


def _flashmla_fp8(
    self: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    sm_scale: float,
    layer: Any,
    metadata: Any,
    page_table_1: Tensor,
    forward_batch: object,
    dcp_partial: bool = False,
) -> Tensor:
    decline_if(not self.dsa_kv_cache_store_fp8, "a bfloat16 cache that it would quantize")
    # q may have more heads than the layer, and more rows than the batch.
    q = q_all[: len(metadata.dsa_cache_seqlens_int32), : layer.tp_q_head_num]
    out = q.new_empty((len(q_all), q.shape[1], v_head_dim))
    _attend(
        self,
        q,
        kv_cache.view(-1, self.physical_page_size, self.kv_cache_dim),
        page_table_1[: len(q)],
        scale=sm_scale,
        value_dim=v_head_dim,
        out=out[: len(q)],
    )
    out[len(q) :] = 0
    return out.unsqueeze(1)


def _flash_attention(
    self: Any,
    q_rope: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    q_nope: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    sm_scale: float,
    logit_cap: float,
    page_size: int,
) -> Tensor:
    decline_if(logit_cap, "capped logits")
    # Rows past the lengths pad the batch, and their lists hold only -1.
    lengths = cache_seqlens[: len(q_nope)] if len(cache_seqlens) >= len(q_nope) else None
    return _attend(
        self,
        torch.cat((q_nope, q_rope), dim=-1),
        kv_cache.squeeze(1),
        page_table,
        scale=sm_scale,
        value_dim=v_head_dim,
        lengths=lengths,
    )


def _require_v4_kernels(use_legacy: bool) -> None:
    decline_if(not use_legacy, "DeepSeek-V4.1's caches")
    _require_whole_context()


def _v4_prefill(*args: Any, use_legacy: bool = True, **kwargs: Any) -> object:
    _require_v4_kernels(use_legacy)
    return v4_prefill(*args, **kwargs, batch_invariant=_is_batch_invariant())


def _v4_decode(*args: Any, use_legacy: bool = True, **kwargs: Any) -> object:
    _require_v4_kernels(use_legacy)
    return v4_decode(*args, **kwargs, batch_invariant=_is_batch_invariant())


def _require_fp8_blocks(method: Any, weight: Tensor) -> None:
    require_device(weight)
    decline_if(method.use_marlin, "weights that are reshuffled for Marlin")
    is_fp8 = weight.dtype == torch.float8_e4m3fn and not method.use_mxfp8
    has_blocks = tuple(method.weight_block_size or ()) == _WEIGHT_BLOCK
    decline_if(not (is_fp8 and has_blocks), "weights other than FP8 in blocks of 128 x 128")


def _linear(self: Any, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
    from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend

    require_class(self, "Fp8LinearMethod")
    _require_fp8_blocks(self, layer.weight)
    decline_if(not get_fp8_gemm_runner_backend().is_auto(), "a chosen --fp8-gemm-backend")
    values = x[0] if isinstance(x, tuple) else x
    rows = values.flatten(0, -2)
    if isinstance(x, tuple):
        is_plain = x[1].dtype == torch.float32 and x[1].shape == (len(rows), rows.shape[1] // 128)
        decline_if(not is_plain, "inputs with packed or padded scales")
        a: Any = fulmen.Operand(rows, x[1], _ACTIVATION_BLOCK)
    else:
        decline_if(x.dtype != torch.bfloat16, f"inputs of {x.dtype}")
        power_of_two = getattr(self.quant_config, "scale_fmt", None) == "ue8m0"
        a = fulmen.quantize_operand(rows, "e4m3", _ACTIVATION_BLOCK, power_of_two=power_of_two)
    b: Any = fulmen.Operand(layer.weight, layer.weight_scale_inv, _WEIGHT_BLOCK)
    out: Tensor = fulmen.gemm(a, b, bias=bias, batch_invariant=_is_batch_invariant())
    return out.view(*values.shape[:-1], out.shape[1])


def _experts(self: Any, dispatch_output: Any) -> object:
    """As SGLang's Triton runner, which keeps the weights as the checkpoint has them."""
    from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
    from sglang.srt.layers.dp_attention import is_allocation_symmetric
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
    from sglang.srt.layers.moe.utils import get_moe_a2a_backend
    from sglang.srt.runtime_context import get_exec, get_lora, get_parallel

    method, config = self.quant_method, self.moe_runner_config
    require_class(method, "Fp8MoEMethod")
    _require_fp8_blocks(method, self.w13_weight)
    decline_if(not get_moe_a2a_backend().is_none(), "all-to-all")
    decline_if(get_exec().moe.enable_eplb, "EPLB")
    decline_if(get_lora().enable_lora, "LoRA")
    decline_if(not self.runner_backend.is_triton(), f"the runner {self.runner_backend.value}")
    decline_if(self.w2_weight.shape[2] % 128, "shards that split a block")
    decline_if(config.activation != "silu" or not config.is_gated, "activations other than SwiGLU")
    has_clamp = config.gemm1_alpha is not None or config.gemm1_clamp_limit is not None
    decline_if(has_clamp, "clamps other than DeepSeek-V4's")
    decline_if(self.with_bias, "biases")
    decline_if(config.no_combine, "outputs that are not combined")
    decline_if(config.apply_router_weight_on_input, "routing weights on the input")
    x, (weights, ids, _) = dispatch_output.hidden_states, dispatch_output.topk_output
    decline_if(x.dtype != torch.bfloat16, f"inputs of {x.dtype}")

    if config.routed_scaling_factor not in (None, 1):
        weights = weights * config.routed_scaling_factor
    # An all-reduce follows.
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        out = x.new_empty(x.shape)
    gate_up: Any = fulmen.Operand(self.w13_weight, self.w13_weight_scale_inv, _WEIGHT_BLOCK)
    down: Any = fulmen.Operand(self.w2_weight, self.w2_weight_scale_inv, _WEIGHT_BLOCK)
    fulmen.moe_layer(
        x,
        weights,
        ids,
        gate_up,
        down,
        limit=config.swiglu_limit,
        expected_rows=max(1, ids.numel() // config.num_experts),
        batch_invariant=_is_batch_invariant(),
        out=out,
    )
    return StandardCombineInput(out)


def install(parts: set[str]) -> None:
    if "indexer" in parts:
        module = "sglang.srt.layers.attention.dsa.dsa_indexer"
        replace(module, "Indexer._get_topk_paged", _select_decode)
        replace(module, "Indexer._get_topk_ragged", _select_prefill)
        module = "sglang.srt.layers.attention.dsv4.indexer"
        replace(module, "C4IndexerBackendMixin.forward_c4_indexer", _select_v4)
    if "attention" in parts:
        module = "sglang.srt.layers.attention.dsa_backend"
        replace(module, "DeepseekSparseAttnBackend._forward_flashmla_sparse", _flashmla_bf16)
        replace(module, "DeepseekSparseAttnBackend._forward_flashmla_kv", _flashmla_fp8)
        replace(module, "DeepseekSparseAttnBackend._forward_fa3", _flash_attention)
        module = "sglang.kernels.ops.attention.flash_mla_interface"
        replace(module, "flash_mla_sparse_fwd", _v4_prefill)
        replace(module, "flash_mla_with_kvcache", _v4_decode)
    if "linear" in parts:
        module = "sglang.srt.layers.quantization.fp8"
        replace(module, "Fp8LinearMethod.apply", _linear, "linear layers")
    if "experts" in parts:
        module = "sglang.srt.layers.moe.fused_moe_triton.layer"
        replace(module, "FusedMoE.run_moe_core", _experts, "experts")
