"""fulmen.compat.flash_mla, against what FlashMLA computed on an H100."""

import numpy as np
import pytest
import torch

from fulmen._bench import oracle
from fulmen.compat import flash_mla
from support import (
    ATTENTION_TOLERANCE,
    BF16,
    FP8,
    check_attention,
    integers,
    kv_cache,
    normal,
    on,
    recorded_attention,
    same_bits,
    v4_pages,
)

TOLERANCE = 1.5 * ATTENTION_TOLERANCE  # FlashMLA's error and ours


def prefill_call(device):
    """The arguments in FlashMLA's names and order, and the file."""
    recorded = on(device, recorded_attention("prefill"))
    call = {name: recorded[name] for name in ("q", "kv", "indices")}
    return call | {
        "sm_scale": recorded["scale"],
        "d_v": 512,
        "attn_sink": recorded["sink"],
    }, recorded


def decode_call(device, model):
    recorded = on(device, recorded_attention(f"decode_{model}"))
    metadata, num_splits = flash_mla.get_mla_metadata()
    call = {
        "q": recorded["q"],
        "k_cache": recorded["cache"],
        "block_table": None,
        "cache_seqlens": None,
        "head_dim_v": 512,
        "tile_scheduler_metadata": metadata,
        "num_splits": num_splits,
        "softmax_scale": recorded["scale"],
        "causal": False,
        "is_fp8_kvcache": True,
        "indices": recorded["indices"],
    }
    if model == "v4":
        call |= {
            "k_cache": v4_pages(recorded["cache"], recorded["page_size"]),
            "attn_sink": recorded["sink"],
            "extra_k_cache": v4_pages(recorded["extra_cache"], recorded["extra_page_size"]),
            "extra_indices_in_kvcache": recorded["extra_indices"],
            "topk_length": recorded["lengths"],
            "extra_topk_length": recorded["extra_lengths"],
        }
    return call, (recorded["out"], recorded["lse"])


def check_prefill(got, recorded):
    out, max_logits, lse = got
    check_attention((out, lse), (recorded["out"], recorded["lse"]), TOLERANCE)
    torch.testing.assert_close(max_logits, recorded["max_logits"], atol=1e-4, rtol=0)


def test_prefill(device):
    call, recorded = prefill_call(device)
    assert recorded["lse"].isposinf().any()
    check_prefill(flash_mla.flash_mla_sparse_fwd(*call.values()), recorded)


@pytest.mark.parametrize("scale", [1e-3, -0.07, 30.0])
def test_max_logits_at_any_scale_and_length(device, scale):
    q, kv = normal(3, 5, 512, dtype=BF16), normal(40, 1, 512, dtype=BF16)
    indices, lengths = integers(0, 40, 3, 1, 200), torch.tensor([200, 7, 0], dtype=torch.int32)
    call = on(device, {"q": q, "kv": kv, "indices": indices, "topk_length": lengths})
    _, max_logits, _ = flash_mla.flash_mla_sparse_fwd(**call, sm_scale=scale)
    logits = scale * q.double() @ kv[indices[:, 0], 0].double().mT
    logits.masked_fill_(torch.arange(200) >= lengths[:, None, None], -torch.inf)
    torch.testing.assert_close(max_logits.cpu(), logits.amax(2).float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model", ["v32", "v4"])
def test_decode(device, model):
    call, theirs = decode_call(device, model)
    ours = flash_mla.flash_mla_with_kvcache(*call.values())
    check_attention(ours, theirs, TOLERANCE)
    for dtype in (FP8, torch.int8):
        viewed = {name: call[name].view(dtype) for name in call if name.endswith("k_cache")}
        assert same_bits(flash_mla.flash_mla_with_kvcache(**call | viewed), ours)


def test_prefill_writes_to_some_heads_of_a_tensor(device):
    call, recorded = prefill_call(device)
    tokens, heads, _ = call["q"].shape
    whole = call["q"].new_full((tokens, heads + 16, 512), 7)
    out = whole[:, 8:-8]
    results = flash_mla.flash_mla_sparse_fwd(*call.values(), None, out)
    assert results[0] is out
    check_prefill(results, recorded)
    assert (whole[:, :8] == 7).all()
    assert (whole[:, -8:] == 7).all()


def speculative_call(device, batch=3):
    call = {
        "q": normal(batch, 2, 8, 576, dtype=BF16),
        "k_cache": kv_cache("v32")[:, :, None],
        "indices": integers(-1, 96, batch, 2, 300),
        "head_dim_v": 512,
        "is_fp8_kvcache": True,
    }
    unread = dict.fromkeys(["block_table", "cache_seqlens", "tile_scheduler_metadata"])
    return on(device, call) | unread


@pytest.mark.parametrize("part", [np.s_[:3, :, :8], np.s_[::2, :, 2:], np.s_[1:4, :, :8]])
def test_decode_writes_to_a_slice(device, part):
    call = speculative_call(device)
    whole, expected = (call["q"].new_full((5, 2, 10, 512), 7) for _ in range(2))
    expected[part] = flash_mla.flash_mla_with_kvcache(**call)[0]
    out = whole[part]
    assert flash_mla.flash_mla_with_kvcache(**call, out=out)[0] is out
    assert same_bits(whole, expected)


def test_batch_invariance(device):
    call = speculative_call(device, batch=70)
    first = {name: call[name][:1] for name in ("q", "indices")}
    among = flash_mla.flash_mla_with_kvcache(**call, enable_batch_invariant=True)
    alone = flash_mla.flash_mla_with_kvcache(**call | first, enable_batch_invariant=True)
    assert same_bits(alone, (among[0][:1], among[1][:1]))


def test_decode_in_the_older_style(device):
    call, theirs = decode_call(device, "v32")
    lengths, table = on(device, (integers(1, 128, 2), integers(0, 4, 2, 2)))
    schedule = flash_mla.get_mla_metadata(lengths, 64, 1, 64, is_fp8_kvcache=True, topk=128)
    ours = flash_mla.flash_mla_with_kvcache(
        call["q"],
        call["k_cache"],
        table,
        lengths,
        512,
        *schedule,
        call["softmax_scale"],
        is_fp8_kvcache=True,
        indices=call["indices"],
    )
    check_attention(ours, theirs, TOLERANCE)


@pytest.mark.parametrize("format", ["v32", "bf16"])
def test_a_sequences_queries_share_its_length(device, format):
    q, cache = normal(2, 3, 8, 576, dtype=BF16).transpose(0, 1), kv_cache(format)
    indices, lengths = integers(-1, 96, 3, 2, 30), torch.tensor([9, 0, 30], dtype=torch.int32)
    call = {"q": q, "k_cache": cache[:, :, None], "indices": indices, "topk_length": lengths}
    unread = dict.fromkeys(["block_table", "cache_seqlens", "tile_scheduler_metadata"])
    ours = flash_mla.flash_mla_with_kvcache(
        **on(device, call), **unread, head_dim_v=512, is_fp8_kvcache=format != "bf16"
    )
    out, lse = oracle.sparse_attention(
        q.flatten(0, 1),
        cache,
        indices.flatten(0, 1),
        scale=576**-0.5,
        lengths=lengths.repeat_interleave(2),
    )
    lse[2:4] = torch.inf
    check_attention(on("cpu", ours), (out.view(3, 2, 8, 512), lse.view(3, 2, 8).mT))


def test_a_graph_captures_both(gpu):
    (prefill, recorded), (decode, theirs) = prefill_call(gpu), decode_call(gpu, "v4")
    lengths = torch.zeros_like(decode["topk_length"])

    def step():
        changes = {
            "tile_scheduler_metadata": flash_mla.get_mla_metadata()[0],
            "topk_length": lengths,
        }
        decoded = flash_mla.flash_mla_with_kvcache(**decode | changes)
        return flash_mla.flash_mla_sparse_fwd(**prefill), decoded

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        prefilled, decoded = step()
    lengths.copy_(decode["topk_length"])
    graph.replay()
    check_prefill(prefilled, recorded)
    check_attention(decoded, theirs, TOLERANCE)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("indices", lambda _: None, "expected a tensor with is_fp8_kvcache"),
        ("indices", lambda indices: indices.transpose(0, 1), r"shape \[2, 1, topk\]"),
        ("causal", lambda _: True, "expected False"),
        ("is_fp8_kvcache", lambda _: False, "expected True"),
        ("q", lambda q: q[:, 0], "expected shape"),
        ("q", torch.Tensor.half, "expected dtype"),
        ("head_dim_v", lambda _: 0, "at least 1"),
        ("softmax_scale", lambda _: 0, "nonzero"),
        ("k_cache", lambda cache: cache.expand(-1, -1, 2, -1), "page_size, 1, width"),
        ("k_cache", lambda cache: cache[..., :576], "656 bytes"),
        ("k_cache", lambda cache: cache[:, ::2], "dense v4 pages"),
        ("k_cache", lambda _: kv_cache("bf16", dim=512)[:, :, None], "expected dtype"),
        ("extra_k_cache", lambda _: kv_cache("v32")[:, :, None], "D = 512 from q"),
        ("extra_k_cache", lambda _: None, "got none"),
        ("extra_indices_in_kvcache", lambda _: None, "got none"),
        ("topk_length", lambda lengths: lengths[:1], r"shape \[2\]"),
        ("extra_topk_length", torch.Tensor.long, "expected dtype"),
        ("attn_sink", lambda sink: sink[1:], "H = 64"),
        ("out", lambda _: normal(2, 1, 64, 256, dtype=BF16), r"shape \[2, 1, 64, 512\]"),
        ("out", lambda _: normal(2, 1, 64, 512), "expected dtype"),
    ],
)
def test_decode_refuses(name, spoil, message):
    call, _ = decode_call("cpu", "v4")
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}: .*{message}"):
        flash_mla.flash_mla_with_kvcache(**call | {name: spoil(call.get(name))})


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("kv", lambda kv: kv[:, 0]),
        ("kv", lambda kv: kv.expand(-1, 2, -1)),
        ("indices", lambda indices: indices[1:]),
        ("sm_scale", lambda _: None),
        ("topk_length", lambda _: integers(0, 9, 2)),
    ],
)
def test_prefill_refuses(name, spoil):
    call, _ = prefill_call("cpu")
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}: expected"):
        flash_mla.flash_mla_sparse_fwd(**call | {name: spoil(call.get(name))})


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dense_decoding_is_pytorchs(device, causal, dtype):
    q, cache = torch.randn(3, 2, 4, 576).to(dtype), torch.randn(7, 64, 1, 576).to(dtype)
    table, lengths = (
        torch.randperm(6).int().view(3, 2),
        torch.tensor([100, 2, 0], dtype=torch.int32),
    )
    given = torch.empty(3, 3, 4, 512, dtype=dtype, device=device)[:, :2] if causal else None
    arrays = (x.to(device) for x in (q, cache, table, lengths))
    out, lse = flash_mla.flash_mla_with_kvcache(*arrays, 512, None, causal=causal, out=given)
    assert given is None or out is given
    assert (out.dtype, lse.shape) == (dtype, (3, 4, 2))
    for b, length in enumerate([100, 2]):
        keys = cache[table[b]].flatten(0, 2)[:length].double()
        logits = q[b].double().transpose(0, 1) @ keys.T * 576**-0.5
        if causal:
            logits[:, 0, -1] = -torch.inf
        expected = (logits.softmax(dim=2) @ keys[:, :512]).transpose(0, 1)
        assert oracle.row_error(out[b].cpu(), expected) <= 4e-3
        torch.testing.assert_close(lse[b].cpu(), logits.logsumexp(dim=2).float(), atol=1e-3, rtol=0)
    assert not out[2].any()
    assert (lse[2] == torch.inf).all()
