"""Kernels for sparse-attention mixture-of-experts models, on NumPy arrays and PyTorch tensors.

Every operation views its arrays without copying, returns the same kind, and takes these keywords:

    out      where to write: what the call would return, with None for a part to allocate
    backend  a name from `backends()`; "auto" is the fastest that takes the call
    threads  CPU threads; OpenMP's default if None
"""

from importlib import import_module
from types import ModuleType

from fulmen import _native
from fulmen._core.call import Plan, plan
from fulmen._core.devices import backends, get_max_sms, set_max_sms
from fulmen._operand import Operand
from fulmen._ops.attention.dense import flash_attention, paged_append, paged_attention
from fulmen._ops.attention.sparse import (
    merge_attention,
    sparse_attention,
    sparse_attention_backward,
)
from fulmen._ops.attention.step import expand_pools, recent_slots, sparse_step
from fulmen._ops.exchange.group import Group, GroupConfig
from fulmen._ops.exchange.meeting import GroupError
from fulmen._ops.exchange.parallel_layer import LayerRound, moe_parallel_layer
from fulmen._ops.exchange.rounds import Dispatched, Round, all_to_all, moe_combine, moe_dispatch
from fulmen._ops.gemm.pack import pack
from fulmen._ops.gemm.product import Chunks, gemm
from fulmen._ops.indexer.flat import indexer_scores, indexer_topk, indexer_topk_and_blocks
from fulmen._ops.indexer.paged import (
    paged_indexer_scores,
    paged_indexer_topk,
    paged_indexer_topk_and_blocks,
)
from fulmen._ops.indexer.prepare import indexer_prepare_k, indexer_prepare_q
from fulmen._ops.kv_cache.compress import compress
from fulmen._ops.kv_cache.formats import indexer_cache_shape, kv_cache_shape
from fulmen._ops.kv_cache.rows import kv_append, kv_gather
from fulmen._ops.layer.linear import grouped_linear
from fulmen._ops.layer.mhc import mhc_collapse, mhc_head, mhc_post, mhc_pre, mhc_project
from fulmen._ops.layer.vectors import rms_norm, rope, rope_and_append
from fulmen._ops.moe.layer import moe_layer, moe_permute, moe_unpermute, swiglu
from fulmen._ops.moe.route import moe_route
from fulmen._ops.quant import convert_fp8, dequantize, quantize, quantize_operand
from fulmen._ops.tensor.basic import add, matmul, softmax
from fulmen._ops.tensor.contract import chained_matmul, contract
from fulmen._ops.tensor.conv import grouped_conv
from fulmen._ops.tensor.epilogue import Epilogue
from fulmen._ops.tensor.reduce import reduce
from fulmen._ops.topk import argsort, topk, topk_blocks, topk_logprobs
from fulmen._ops.train.indexer_backward import indexer_backward, indexer_selected
from fulmen._ops.train.indexer_loss import attention_mass, indexer_loss, indexer_loss_gradients

__all__ = [
    "Chunks",
    "Dispatched",
    "Epilogue",
    "Group",
    "GroupConfig",
    "GroupError",
    "LayerRound",
    "Operand",
    "Plan",
    "Round",
    "add",
    "all_to_all",
    "argsort",
    "attention_mass",
    "backends",
    "chained_matmul",
    "compress",
    "contract",
    "convert_fp8",
    "dequantize",
    "expand_pools",
    "flash_attention",
    "gemm",
    "get_max_sms",
    "grouped_conv",
    "grouped_linear",
    "indexer_backward",
    "indexer_cache_shape",
    "indexer_loss",
    "indexer_loss_gradients",
    "indexer_prepare_k",
    "indexer_prepare_q",
    "indexer_scores",
    "indexer_selected",
    "indexer_topk",
    "indexer_topk_and_blocks",
    "kv_append",
    "kv_cache_shape",
    "kv_gather",
    "matmul",
    "merge_attention",
    "mhc_collapse",
    "mhc_head",
    "mhc_post",
    "mhc_pre",
    "mhc_project",
    "moe_combine",
    "moe_dispatch",
    "moe_layer",
    "moe_parallel_layer",
    "moe_permute",
    "moe_route",
    "moe_unpermute",
    "pack",
    "paged_append",
    "paged_attention",
    "paged_indexer_scores",
    "paged_indexer_topk",
    "paged_indexer_topk_and_blocks",
    "plan",
    "quantize",
    "quantize_operand",
    "recent_slots",
    "reduce",
    "rms_norm",
    "rope",
    "rope_and_append",
    "set_max_sms",
    "softmax",
    "sparse_attention",
    "sparse_attention_backward",
    "sparse_step",
    "swiglu",
    "topk",
    "topk_blocks",
    "topk_logprobs",
]
__version__ = _native.version()


def __getattr__(name: str) -> ModuleType:
    """These import their frameworks, and so wait until they are asked for."""
    if name in ("flax", "jax", "torch", "transformers"):
        return import_module(f"fulmen.{name}")
    raise AttributeError(f"module 'fulmen' has no attribute {name!r}")
