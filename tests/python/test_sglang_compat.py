"""fulmen.compat.sglang, called as SGLang 1.0.1 calls its forks, against recorded results."""

import math

import pytest
import torch

import test_deep_gemm as indexer
import test_flash_mla as attention
from fulmen._bench import oracle
from fulmen._bench.operands import V3_ACTIVATIONS, V3_WEIGHTS, decode
from fulmen.compat.sglang import deep_gemm, flash_mla, flash_mla_interface
from support import BF16, GEMM_TOLERANCE, check_attention, integers, on, operand, same_bits


def test_prefill_logits_in_each_of_its_styles(device):
    call, theirs = indexer.prefill_call(device)
    q, kv, weights, starts, ends = call.values()
    arguments = ((q, None), kv, weights, starts, ends)
    indexer.check_logits(deep_gemm.fp8_fp4_mqa_logits(*arguments), theirs)
    shifted = indexer.shifted(theirs, starts, 400)
    for options in ((False, 400), (400,)):
        logits = deep_gemm.fp8_fp4_mqa_logits(*arguments, *options)
        indexer.check_logits(indexer.cleaned(logits, None, ends - starts), shifted)
    logits = deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights.bfloat16(), starts, ends, 400)
    assert (logits.dtype, logits.shape) == (BF16, shifted.shape)
    with pytest.raises(TypeError, match="clean_logits: expected a bool"):
        deep_gemm.fp8_fp4_mqa_logits(*arguments, 400, 400)


def test_decode_logits_take_clean_logits_where_vllm_has_the_dtype(device):
    call, theirs = indexer.decode_call(device)
    call["q"] = call["q"], None
    logits = deep_gemm.fp8_fp4_paged_mqa_logits(*call.values(), True, logits_dtype=torch.float32)
    indexer.check_logits(logits, indexer.cleaned(theirs, None, call["context_lens"]))
    with pytest.raises(TypeError, match="clean_logits: expected a bool"):
        deep_gemm.fp8_fp4_paged_mqa_logits(*call.values(), BF16)


def test_the_masked_product_signals_when_it_is_done(device):
    a, b = on(device, (operand(V3_ACTIVATIONS, 2, 70, 256), operand(V3_WEIGHTS, 2, 136, 256)))
    d, signal = on(device, (torch.zeros(2, 70, 136, dtype=BF16), torch.zeros(4).int()))
    counts = torch.tensor([70, 70], device=device).int()
    arguments = ((a.values, a.scales), (b.values, b.scales), d, counts, 8)
    with pytest.raises(TypeError, match="signal: expected a PyTorch tensor"):
        deep_gemm.fp8_m_grouped_gemm_nt_masked(*arguments, enable_overlap=True)
    assert not d.any()
    block_m, threshold = deep_gemm.fp8_m_grouped_gemm_nt_masked(
        *arguments, enable_overlap=True, max_block_n=160, signal=signal
    )
    assert signal.tolist() == [threshold] * 2 * math.ceil(70 / block_m)
    assert threshold > 0
    assert oracle.row_error(d, decode(a) @ decode(b).mT) <= GEMM_TOLERANCE
    assert deep_gemm.fp8_m_grouped_gemm_nt_masked(*arguments, recipe=(1, 128, 128)) is None


def test_the_rest_of_deep_gemm_is_there():
    from fulmen.compat.sglang.deep_gemm.utils.layout import get_tma_aligned_size

    assert get_tma_aligned_size(5, 4) == deep_gemm.utils.get_tma_aligned_size(5, 4) == 8
    for mode in (1, 0):
        deep_gemm.set_compile_mode(mode)
        assert deep_gemm.get_compile_mode() == mode


def in_natural_log(results):
    out, max_logits, lse = results
    return out, max_logits * math.log(2), lse * math.log(2)


def test_the_base_of_prefills_statistics(device):
    call, recorded = attention.prefill_call(device)
    ours, wrapper = flash_mla.flash_mla_sparse_fwd, flash_mla_interface.flash_mla_sparse_fwd
    for results in (
        ours(**call),
        wrapper(**call, use_legacy=False),
        in_natural_log(ours(*call.values(), None, True, True)),
        in_natural_log(wrapper(**call)),
    ):
        attention.check_prefill(results, recorded)
    out, *statistics = ours(**call, return_log2_lse=False)
    assert same_bits(out, results[0])
    assert statistics == [None, None]


@pytest.mark.parametrize("model", ["v32", "v4"])
def test_decode_in_both_orders_of_arguments(device, model):
    call, theirs = attention.decode_call(device, model)
    lengths = integers(1, 99, 2).to(device)
    schedule, splits = flash_mla_interface.get_mla_metadata(lengths, 64, 1, 64, True, 128)
    assert splits.shape == (3,)
    values = list(call.values())
    ours = flash_mla_interface.flash_mla_with_kvcache(
        *values[:5],
        schedule,
        splits,
        *values[7:9],
        None,
        None,
        *values[9:],
        kv_format=model.upper(),
    )
    check_attention(ours, theirs, attention.TOLERANCE)
    metadata = flash_mla.FlashMLASchedMeta(tile_scheduler_metadata=schedule, num_splits=splits)
    call |= {"tile_scheduler_metadata": metadata, "is_fp8_kvcache": None}
    assert same_bits(flash_mla.flash_mla_with_kvcache(*call.values(), use_legacy=True), ours)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_format": "V32_NO_ROPE"}, "kv_format: expected one of V32, V4"),
        ({"kv_format": "V4"}, "k_cache: expected rows of 584 bytes"),
        ({"descale_k": torch.ones(1)}, "descale_k: expected None"),
        ({"heads_per_group": 8}, "heads_per_group: expected 0"),
    ],
)
def test_decode_refuses(change, message):
    with pytest.raises(ValueError, match=message):
        flash_mla_interface.flash_mla_with_kvcache(
            **attention.decode_call("cpu", "v32")[0], **change
        )
