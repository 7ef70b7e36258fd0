"""The kernels of vLLM 0.36 and SGLang 1.0, called as those engines call them.

Each function returns the call to time. What an engine does once for all of a step's layers, such as
planning and padding, happens before that.
"""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fulmen._bench.attention import VALUE_DIM, padded_heads
from fulmen._bench.indexer import Inputs
from fulmen._bench.operands import decode
from fulmen._bench.paged_indexer import CANDIDATE_SIZE, PAGE_SIZE, hide_blocks
from fulmen._bench.workload import Call
from fulmen._operand import Operand

DEEP_GEMM = "vllm.third_party.deep_gemm"
FLASH_MLA = "vllm.third_party.flashmla.flash_mla_interface"
FLASH_ATTENTION = "vllm.vllm_flash_attn.flash_attn_interface"
SGLANG_FP8 = "sglang.kernels.ops.attention.sparse_mla_q8kv8_prefill_sm90"
SGLANG_TOPK = "sglang.kernels.ops.attention.dsv4.topk"
V41_DECODE = "vllm.models.deepseek_v41.nvidia.specialized_decode.ampere"  # Hopper runs it too
# Up to so many tokens, vLLM captures a step, and FlashAttention may split a sequence so many ways.
CAPTURED_TOKENS, CAPTURED_SPLITS = 512, 32


def _sm_count(tensor: Tensor) -> int:
    return int(torch.cuda.get_device_properties(tensor.device).multi_processor_count)


def topk(scores: Call, lengths: Tensor, k: int, block_table: Tensor | None) -> Call:
    """Gives slots if there is a table."""
    sglang = import_module(SGLANG_TOPK)
    plan = sglang.plan_topk_v2(lengths)
    if block_table is not None:
        block_table = block_table.repeat_interleave(len(lengths) // len(block_table), dim=0)

    def select() -> Tensor:
        indices = lengths.new_empty(len(lengths), k)
        sglang.topk_transform_paged_v2(scores(), lengths, block_table, indices, PAGE_SIZE, plan)
        return indices

    return select


def indexer_decode(inputs: Inputs, k: int, hidden: Tensor | None = None) -> Call:
    deep_gemm = import_module(DEEP_GEMM)
    table, lengths = inputs["block_table"], inputs["lengths"]
    next_n = len(lengths) // len(table)
    if next_n == 3:  # Hopper has no kernel for it, so vLLM makes each query a sequence
        table, next_n = table.repeat_interleave(next_n, dim=0), 1
    grid = lengths.view(-1, next_n)
    clusters = _sm_count(table) // (2 if next_n == 4 else 1)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(grid, PAGE_SIZE, clusters)
    q, cache = inputs["q"].unflatten(0, grid.shape), inputs["cache"].unsqueeze(2)

    def scores() -> Any:
        return deep_gemm.fp8_fp4_paged_mqa_logits(
            (q, None), cache, inputs["weights"], grid, table, schedule, table.shape[1] * PAGE_SIZE
        )

    return topk(
        scores if hidden is None else lambda: hide_blocks(scores(), hidden), lengths, k, table
    )


def candidate_decode(inputs: Inputs, k: int, blocks: Tensor) -> Call:
    """Gives positions."""
    score = import_module(f"{V41_DECODE}.mqa_logits").candidate_mqa_logits
    choose = import_module(f"{V41_DECODE}.topk").decode_topk
    table, lengths = inputs["block_table"], inputs["lengths"]
    operands = inputs["q"], None, inputs["cache"], inputs["weights"], lengths, table

    def select() -> Tensor:
        scores, listed = score(*operands, len(lengths) // len(table), blocks, CANDIDATE_SIZE)
        positions: Tensor = lengths.new_empty(len(lengths), k)
        choose(scores, listed, positions, 1, blocks, CANDIDATE_SIZE, lengths)
        return positions

    return select


def indexer_prefill(inputs: Inputs, k: int, relative: bool, hidden: Tensor | None = None) -> Call:
    deep_gemm, sglang = import_module(DEEP_GEMM), import_module(SGLANG_TOPK)
    starts, ends = inputs["starts"], inputs["ends"]
    lengths, offsets = ends - starts, starts * (not relative)
    q, keys, width = (inputs["q"], None), (inputs["k"], inputs["k_scale"]), int(lengths.max())

    def select() -> Tensor:
        scores = deep_gemm.fp8_fp4_mqa_logits(q, keys, inputs["weights"], starts, ends, width)
        if hidden is not None:
            hide_blocks(scores, hidden)
        indices: Tensor = starts.new_empty(len(starts), k)
        sglang.topk_transform_ragged_v2(scores, lengths, out_offsets=offsets, out_indices=indices)
        return indices

    return select


def compiled(formula: Call) -> Call:
    torch.compiler.reset()  # after a few shapes, it would stop compiling
    return torch.compile(lambda: formula(), fullgraph=True, dynamic=False)


def sparse_prefill(inputs: Inputs) -> Call:
    flash_mla, q = import_module(FLASH_MLA), inputs["q"]
    tokens, heads, _ = q.shape
    if tokens <= _sm_count(q) * (2 if heads == 32 else 1):  # too few for vLLM's narrow kernels
        q = padded_heads(q, 1)
    kv, indices = inputs["kv"][:, None], inputs["indices"][:, None]
    return lambda: flash_mla.flash_mla_sparse_fwd(
        q, kv, indices, inputs["scale"], VALUE_DIM, topk_length=inputs["lengths"]
    )[0]


def sparse_prefill_fp8(inputs: Inputs) -> Call:
    sglang, q, indices = import_module(SGLANG_FP8), inputs["q"], inputs["indices"]
    q = padded_heads(q.view(torch.uint8), 1).view(q.dtype)
    indices = torch.nn.functional.pad(indices, (0, -indices.shape[1] % 128), value=-1)[:, None]
    kv, scales = inputs["kv"][:, None], (inputs["scale"], inputs["q_scale"], inputs["kv_scale"])
    return lambda: sglang.sparse_mla_q8kv8_prefill_fwd(
        q, kv, indices, *scales, topk_length=inputs["lengths"]
    )[0]


def sparse_decode(inputs: Inputs, indices: Call, batch: int) -> Call:
    flash_mla, grid = import_module(FLASH_MLA), (batch, -1)
    q, cache = padded_heads(inputs["q"], 1).unflatten(0, grid), inputs["kv"].unsqueeze(2)
    options: Inputs = {"softmax_scale": inputs["scale"], "is_fp8_kvcache": True}
    if "extra_kv" in inputs:  # V4's kernel alone takes lengths, one for each sequence
        options["attn_sink"] = padded_heads(inputs["sink"], 0)
        options["topk_length"] = inputs["lengths"].view(grid).amax(dim=1)
        options["extra_k_cache"] = inputs["extra_kv"].unsqueeze(2)
        options["extra_indices_in_kvcache"] = inputs["extra_indices"].unflatten(0, grid)
    schedule = flash_mla.get_mla_metadata()  # its first call fills it
    return lambda: flash_mla.flash_mla_with_kvcache(
        q, cache, None, None, VALUE_DIM, *schedule, indices=indices().unflatten(0, grid), **options
    )[0].flatten(0, 1)


def gemm(a: Operand[Tensor], b: Operand[Tensor], keywords: Inputs) -> Call:
    deep_gemm, out = import_module(DEEP_GEMM), torch.empty_like(keywords["out"])
    name, groups = "fp8_gemm_nt", []
    if "group_counts" in keywords:
        name = "m_grouped_fp8_gemm_nt_masked"
        groups = [keywords["group_counts"], keywords["expected_rows"]]
    elif "row_groups" in keywords:
        name, groups = "m_grouped_fp8_gemm_nt_contiguous", [keywords["row_groups"]]

    def multiply() -> Tensor:
        getattr(deep_gemm, name)((a.values, a.scales), (b.values, b.scales), out, *groups)
        return out

    return multiply


def widened_gemm(a: Operand[Tensor], b: Operand[Tensor]) -> Call:
    return partial(torch.matmul, decode(a, torch.bfloat16), decode(b, torch.bfloat16).mT)


def dense_attention(inputs: Inputs) -> Call:
    flash, q, k = import_module(FLASH_ATTENTION), inputs["q"], inputs["k_cache"]
    offsets, lengths = inputs["q_offsets"], inputs["kv_lengths"]
    longest: Inputs = {
        "max_seqlen_q": int(offsets.diff().max()),
        "max_seqlen_k": int(lengths.max()),
    }
    splits = CAPTURED_SPLITS if len(q) <= CAPTURED_TOKENS else 0
    options: Inputs = longest | {"cu_seqlens_q": offsets, "causal": True, "num_splits": splits}
    options["scheduler_metadata"] = flash.get_scheduler_metadata(
        batch_size=len(lengths),
        num_heads_q=q.shape[1],
        num_heads_kv=k.shape[2],
        headdim=q.shape[2],
        cache_seqlens=lengths,
        qkv_dtype=q.dtype,
        page_size=k.shape[1],
        **options,
    )
    if "q_scale" in inputs:  # the keys and values have the same
        scales = inputs["q_scale"].expand(len(lengths), k.shape[2])
        options |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), scales)
    options |= {"seqused_k": lengths, "block_table": inputs["block_table"], "fa_version": 3}
    return partial(flash.flash_attn_varlen_func, q, k, inputs["v_cache"], **options)


def latent_decode(inputs: Inputs) -> Call:
    flash_mla, table = import_module(FLASH_MLA), inputs["block_table"]
    q, schedule = inputs["q"].unflatten(0, (len(table), -1)), flash_mla.get_mla_metadata()
    return lambda: flash_mla.flash_mla_with_kvcache(
        q, inputs["k_cache"], table, inputs["kv_lengths"], VALUE_DIM, *schedule, causal=True
    )[0].flatten(0, 1)
