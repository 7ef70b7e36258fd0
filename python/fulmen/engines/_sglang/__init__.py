"""The hooks for SGLang. Each has the arguments of the function that it stands in for.

SGLang is imported inside them, for the reason that `when_imported` gives.
"""

from functools import partial

from fulmen.engines._hooks import replace
from fulmen.engines._sglang import attention, gemm, indexer, k_pool, v41


def install(parts: set[str]) -> None:
    if "indexer" in parts:
        module = "sglang.srt.layers.attention.dsa.dsa_indexer"
        replace(module, "Indexer._get_topk_paged", indexer.select_decode)
        replace(module, "Indexer._get_topk_ragged", indexer.select_prefill)
        module = "sglang.srt.layers.attention.dsv4.indexer"
        replace(module, "C4IndexerBackendMixin.forward_c4_indexer", indexer.select_v4)
        module = "sglang.srt.layers.attention.dsa.dsa_indexer_kpool"
        replace(module, "IndexerKPool._get_topk_paged", k_pool.select_decode)
        replace(module, "IndexerKPool._get_topk_ragged_kpool_plan", k_pool.select_prefill)
        package = "sglang.srt.layers.attention.dsv4.v41_indexer"
        for name, step in (("prefill", v41.prefill), ("decode", v41.decode)):
            module, select = f"{package}.full_topk", partial(v41.select_from_all, step)
            replace(module, f"FullTopKIndexer.topk_{name}", select)
            module = f"{package}.dense_blocks"
            replace(module, f"DenseBlocksBackend.publish_{name}", partial(v41.publish, step))
            replace(module, f"DenseBlocksBackend.consume_{name}", partial(v41.consume, step))
    if "attention" in parts:
        module = "sglang.srt.layers.attention.dsa_backend"
        replace(
            module, "DeepseekSparseAttnBackend._forward_flashmla_sparse", attention.flashmla_bf16
        )
        replace(module, "DeepseekSparseAttnBackend._forward_flashmla_kv", attention.flashmla_fp8)
        replace(module, "DeepseekSparseAttnBackend._forward_fa3", attention.flash_attention)
        module = "sglang.kernels.ops.attention.flash_mla_interface"
        replace(module, "flash_mla_sparse_fwd", attention.sparse_fwd)
        replace(module, "flash_mla_with_kvcache", attention.with_kvcache)
    if "linear" in parts:
        module = "sglang.srt.layers.quantization.fp8"
        replace(module, "Fp8LinearMethod.apply", gemm.linear, "linear layers")
    if "experts" in parts:
        module = "sglang.srt.layers.moe.fused_moe_triton.layer"
        replace(module, "FusedMoE.run_moe_core", gemm.experts, "experts")
        module = "sglang.srt.layers.quantization.fp8"
        replace(module, "Fp8Config.get_quant_method", gemm.choose_mxfp4, "MXFP4 experts")
