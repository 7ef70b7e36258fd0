"""fulmen.compat.deep_gemm, against what DeepGEMM computed on an H100."""

import pytest
import torch
from safetensors.torch import load_file

import fulmen
from fulmen._bench import formats, oracle
from fulmen.compat import deep_gemm
from fulmen.compat.deep_gemm import _logits
from support import BF16, DATA, RECORDED_TOLERANCE, integers, normal, on, paged_inputs, same_bits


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


def shifted(scores, starts, width):
    padded = torch.nn.functional.pad(scores, (0, width), value=-torch.inf)
    rows = zip(padded, starts.tolist(), strict=True)
    return torch.stack([row[start:][:width] for row, start in rows])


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
    check_logits(cleaned(logits, None, ends - starts), shifted(theirs, starts, width))


def test_vllms_names_on_fp8(device):
    (prefill, flat), (decode, paged) = prefill_call(device), decode_call(device)
    prefill["q"], decode["q"] = (prefill["q"], None), (decode["q"], None)
    starts, lengths = prefill["cu_seq_len_k_start"], decode["context_lens"]
    for function, arguments, ends, expected in (
        (
            deep_gemm.fp8_fp4_mqa_logits,
            (*prefill.values(), 400),
            prefill["cu_seq_len_k_end"] - starts,
            shifted(flat, starts, 400),
        ),
        (
            deep_gemm.fp8_fp4_paged_mqa_logits,
            decode.values(),
            lengths,
            cleaned(paged, None, lengths),
        ),
    ):
        logits, rounded = function(*arguments), function(*arguments, BF16)
        check_logits(cleaned(logits, None, ends), expected)
        assert same_bits(cleaned(rounded, None, ends), cleaned(logits, None, ends).bfloat16())
        assert logits.stride(0) % 256 == rounded.stride(0) % 512 == 0


def packed_fp4(values, scales):
    """As DeepGEMM has it: the scale of the first 32 elements is an int32's lowest byte."""
    words = sum(scales[..., block].long() << 8 * block for block in range(4))
    return values.view(torch.int8), words.int()


def scores_of(q, k, weights):
    products = formats.decode(*q) @ formats.decode(*k).mT
    return (weights[..., None] * products.relu()).sum(-2)


def spread(*shape):
    """With another scale in each block."""
    return normal(*shape, 128) * 2.0 ** integers(-3, 4, *shape, 4).repeat_interleave(32, -1)


@pytest.mark.parametrize(("queries", "keys"), [(7, 300), (0, 5), (3, 0)])
def test_fp4_prefill(device, monkeypatch, queries, keys):
    monkeypatch.setattr(_logits, "SCRATCH_ELEMENTS", 1500)
    q, k = formats.encode(spread(queries, 8), "fp4"), formats.encode(spread(keys), "fp4")
    weights, starts = normal(queries, 8), integers(0, keys // 2 + 1, queries)
    ends = (starts + integers(1, 120, queries)).clamp(max=keys)
    arguments = on(device, (packed_fp4(*q), packed_fp4(*k), weights, starts, ends))
    logits = deep_gemm.fp8_fp4_mqa_logits(*arguments, 120).cpu()
    assert logits.shape == (queries, 120)
    if queries and keys:
        expected = shifted(cleaned(scores_of(q, k, weights), starts, ends), starts, 120)
        check_logits(cleaned(logits, None, ends - starts), expected)


def test_fp4_decode(device):
    q, inputs = formats.encode(spread(3, 2, 8), "fp4"), paged_inputs(keys="fp4")
    keys = formats.encode(spread(16 * 16), "fp4")
    cache, table, lengths = (
        formats.to_pages(*keys, 16),
        inputs["block_table"],
        integers(1, 81, 3, 2),
    )
    arguments = (packed_fp4(*q), cache[:, :, None], inputs["weights"], lengths, table)
    logits = deep_gemm.fp8_fp4_paged_mqa_logits(*on(device, arguments), None, 80).cpu()
    slots = (table[:, :, None] * 16 + torch.arange(16)).flatten(1).repeat_interleave(2, 0)
    scores = scores_of(q, keys, inputs["weights"].view(3, 2, 8)).flatten(0, 1).gather(1, slots)
    check_logits(cleaned(logits, None, lengths), cleaned(scores, None, lengths))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: {"q": q}, "q: expected a tuple"),
        (lambda q: {"q": (q, integers(0, 9, *q.shape[:2]))}, r"q\[0\]: expected FP4"),
        (lambda q: {"q": (q.view(torch.int8), None)}, r"q\[0\]: expected dtype torch.float8"),
        (lambda q: {"q": packed_fp4(*formats.encode(q.float(), "fp4"))}, r"kv\[0\]: expected FP4"),
        (lambda q: {"logits_dtype": torch.float16}, "logits_dtype: expected one of"),
        (lambda q: {"max_seqlen_k": False}, "max_seqlen_k: expected an integer"),
    ],
)
def test_vllms_prefill_refuses(change, message):
    call, _ = prefill_call("cpu")
    changes = {"q": (call["q"], None), "max_seqlen_k": 400} | change(call["q"])
    with pytest.raises((TypeError, ValueError), match=message):
        deep_gemm.fp8_fp4_mqa_logits(**call | changes)


def test_num_sms_is_fulmens_budget_and_can_be_restored(device):
    call, theirs = prefill_call(device)
    before = deep_gemm.get_num_sms()
    deep_gemm.set_num_sms(6)
    try:
        assert deep_gemm.get_num_sms() == fulmen.get_max_sms() == 6
        check_logits(deep_gemm.fp8_mqa_logits(**call), theirs)
    finally:
        deep_gemm.set_num_sms(before)
    assert (deep_gemm.get_num_sms(), fulmen.get_max_sms()) == (before, None)


def test_pdl_is_remembered():
    for enabled in (True, False):
        deep_gemm.set_pdl(enabled)
        assert deep_gemm.get_pdl() is enabled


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
        compressed = deep_gemm.fp8_mqa_logits(**prefill, clean_logits=False, max_seqlen_k=200)
        return compressed, deep_gemm.fp8_paged_mqa_logits(**decode | changes)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        compressed, logits = step()
    lasts.copy_(lengths[:, -1])
    graph.replay()
    check_logits(compressed, torch.cat([prefill_scores[:6, :200], prefill_scores[6:, 300:500]]))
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
