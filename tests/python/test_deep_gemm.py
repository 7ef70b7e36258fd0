"""fulmen.compat.deep_gemm, against what DeepGEMM computed on an H100."""

import pytest
import torch
from safetensors.torch import load_file

from fulmen._bench import oracle
from fulmen.compat import deep_gemm
from fulmen.compat.deep_gemm import _logits
from support import DATA, RECORDED_TOLERANCE, on


def prefill_call(device):
    """The arguments in DeepGEMM's names and order, and its scores."""
    recorded = on(device, load_file(DATA / "indexer_prefill.safetensors"))
    return {
        "q": recorded["q"],
        "kv": (recorded["k"], recorded["k_scale"]),
        "weights": recorded["weights"],
        "cu_seq_len_k_start": recorded["ks"],
        "cu_seq_len_k_end": recorded["ke"],
    }, recorded["scores"]


def decode_call(device):
    recorded = on(device, load_file(DATA / "indexer_paged.safetensors"))
    lengths = recorded["context_lens"]
    return {
        "q": recorded["q"],
        "kv_cache": recorded["cache"],
        "weights": recorded["weights"],
        "context_lens": lengths,
        "block_table": recorded["block_table"],
        "schedule_meta": deep_gemm.get_paged_mqa_logits_metadata(
            lengths, 64, deep_gemm.get_num_sms()
        ),
        "max_context_len": 512,
    }, recorded["scores"]


def cleaned(logits, starts, ends):
    return logits.masked_fill(~oracle.in_range(logits, starts, ends.flatten()), -torch.inf)


def check_logits(logits, expected):
    assert (logits.dtype, logits.shape) == (torch.float32, expected.shape)
    assert oracle.row_error(logits, expected) <= RECORDED_TOLERANCE


def test_prefill(device):
    call, theirs = prefill_call(device)
    logits = deep_gemm.fp8_mqa_logits(*call.values())
    check_logits(logits, theirs)
    assert logits.stride(0) % 256 == 0
    raw = deep_gemm.fp8_mqa_logits(**call, clean_logits=False)
    check_logits(cleaned(raw, call["cu_seq_len_k_start"], call["cu_seq_len_k_end"]), theirs)


@pytest.mark.parametrize("width", [100, 400, 900])
def test_max_seqlen_k_shifts_each_row_to_its_start(device, monkeypatch, width):
    monkeypatch.setattr(_logits, "SCRATCH_ELEMENTS", 6000)  # a few rows at a time
    call, theirs = prefill_call(device)
    starts, ends = call["cu_seq_len_k_start"], call["cu_seq_len_k_end"]
    logits = deep_gemm.fp8_mqa_logits(**call, clean_logits=False, max_seqlen_k=width)
    padded = torch.nn.functional.pad(theirs, (0, width), value=-torch.inf)
    expected = torch.stack(
        [row[start:][:width] for row, start in zip(padded, starts.tolist(), strict=True)]
    )
    check_logits(cleaned(logits, None, ends - starts), expected)


def test_decode(device):
    call, theirs = decode_call(device)
    lengths, schedule = call["context_lens"], call["schedule_meta"]
    assert (schedule.shape, schedule.dtype) == ((deep_gemm.get_num_sms() + 1, 2), torch.int32)
    logits = deep_gemm.fp8_paged_mqa_logits(*call.values())
    check_logits(cleaned(logits, None, lengths), cleaned(theirs, None, lengths))


def test_a_length_for_each_sequence_is_its_last_querys(device):
    call, theirs = decode_call(device)
    lengths = call["context_lens"]
    changes = {"context_lens": lengths[:, -1], "max_context_len": 500, "clean_logits": True}
    logits = deep_gemm.fp8_paged_mqa_logits(**call | changes)
    check_logits(logits, cleaned(theirs, None, lengths)[:, :500])


def test_decode_with_a_row_for_each_query(device):
    call, theirs = decode_call(device)
    indices = torch.arange(6, dtype=torch.int32, device=device) // 2
    call["q"], call["context_lens"] = call["q"].view(6, 1, 32, 128), call["context_lens"].view(6, 1)
    call["block_table"] = call["block_table"][indices]
    logits = deep_gemm.fp8_paged_mqa_logits(**call, clean_logits=True, indices=indices)
    check_logits(logits, cleaned(theirs, None, call["context_lens"]))


def test_a_graph_captures_both(gpu):
    (prefill, prefill_scores), (decode, decode_scores) = prefill_call(gpu), decode_call(gpu)
    lengths, lasts = decode["context_lens"], torch.ones(3, dtype=torch.int32, device=gpu)

    def step():
        schedule = deep_gemm.get_paged_mqa_logits_metadata(lasts, 64, deep_gemm.get_num_sms())
        changes = {"context_lens": lasts, "schedule_meta": schedule, "clean_logits": True}
        shifted = deep_gemm.fp8_mqa_logits(**prefill, clean_logits=False, max_seqlen_k=200)
        return shifted, deep_gemm.fp8_paged_mqa_logits(**decode | changes)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        shifted, logits = step()
    lasts.copy_(lengths[:, -1])
    graph.replay()
    check_logits(shifted, torch.cat([prefill_scores[:6, :200], prefill_scores[6:, 300:500]]))
    check_logits(logits, cleaned(decode_scores, None, lengths))


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("q", lambda q: (q, None), TypeError, "q: expected a PyTorch tensor, got tuple"),
        ("kv", lambda kv: kv[0], TypeError, "kv: expected a tuple"),
        ("kv", lambda kv: (kv[0], kv[1][1:]), ValueError, r"kv\[1\]: .* from kv\[0\]"),
        ("cu_seq_len_k_end", torch.Tensor.long, TypeError, "cu_seq_len_k_end: expected dtype"),
        ("weights", lambda weights: weights[1:], ValueError, "weights: expected 12 rows"),
        ("max_seqlen_k", lambda _: 400, ValueError, "clean_logits: expected False"),
    ],
)
def test_prefill_refuses(name, spoil, error, message):
    call, _ = prefill_call("cpu")
    with pytest.raises(error, match=message):
        deep_gemm.fp8_mqa_logits(**call | {name: spoil(call.get(name))})


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("q", lambda q: q[:, 0]),
        ("kv_cache", lambda cache: cache[..., :68]),
        ("kv_cache", lambda cache: cache[:, ::2]),
        ("context_lens", lambda lengths: lengths.T),
        ("block_table", lambda table: table[:2]),
    ],
)
def test_decode_refuses(name, spoil):
    call, _ = decode_call("cpu")
    with pytest.raises(ValueError, match=rf"\b{name}: expected"):
        deep_gemm.fp8_paged_mqa_logits(**call | {name: spoil(call[name])})
