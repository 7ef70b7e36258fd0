"""Dense attention over paged and contiguous keys, against PyTorch's in float64, and its append."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import fulmen
from fulmen._bench import oracle
from fulmen._bench.dense import FP8_PROBABILITIES_TOLERANCE, to_fp8
from fulmen._core.convert import to_numpy
from support import (
    BF16,
    EXAMPLES,
    FP8,
    check_attention,
    dense_inputs,
    each,
    normal,
    offsets,
    on,
    packed_inputs,
    same_bits,
    through_numpy,
)

F16, E5M2 = torch.float16, torch.float8_e5m2
# A prefill, a decode, a chunk, one with no queries, and one with fewer keys than queries.
RAGGED = {"queries": (70, 1, 5, 0, 3), "keys": (70, 301, 133, 9, 2)}


def sequences(inputs):
    """What each sequence's q, k and v mean."""
    q = inputs["q"].double() * (inputs["q_scale"] or 1)
    queries = q.tensor_split(inputs["q_offsets"][1:-1].tolist())
    for rows, pages, length in zip(
        queries, inputs["block_table"], inputs["kv_lengths"], strict=True
    ):
        k, v = (
            oracle.paged_rows(inputs[name], pages, inputs["kv_scales"], which)[:length]
            for which, name in enumerate(("k_cache", "v_cache"))
        )
        yield rows, k, v


def expected_of(triples, **options):
    results = [oracle.dense_attention(*triple, **options) for triple in triples]
    return tuple(map(torch.cat, zip(*results, strict=True)))


def pytorch_attention(q, k, v):
    seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return scaled_dot_product_attention(*heads_first, seen, enable_gqa=True).transpose(0, 1)


def poison_unused_slots(inputs):
    for name in ("k_cache", "v_cache"):
        bytes_ = inputs[name].view(torch.uint8)
        for pages, length in zip(inputs["block_table"], inputs["kv_lengths"], strict=True):
            rows = bytes_[pages]
            rows.flatten(0, 1)[length:] = 0xFF
            bytes_[pages] = rows


@pytest.mark.parametrize(
    ("dims", "q", "kv", "page_size"),
    [
        ((128, 128), BF16, BF16, 16),
        ((128, 128), FP8, FP8, 1),
        ((128, 128), F16, FP8, 48),
        ((64, 64), BF16, FP8, 5),
        ((192, 128), F16, F16, 128),
        ((256, 256), FP8, FP8, 16),
        ((80, 80), BF16, BF16, 16),
        ((96, 96), BF16, E5M2, 16),
        ((256, 256), F16, E5M2, 7),
        ((576, 512), BF16, FP8, 64),
    ],
    ids=str,
)
def test_paged_attention_is_pytorchs(backend, dims, q, kv, page_size):
    inputs = dense_inputs(**RAGGED, page_size=page_size, dims=dims, q=q, kv=kv)
    out = torch.cat([pytorch_attention(*sequence) for sequence in sequences(inputs)])
    _, lse = expected_of(sequences(inputs))
    poison_unused_slots(inputs)
    run = backend if dims[0] <= 256 else backend.portable
    got = run(fulmen.paged_attention, **inputs)
    check_attention(got, (out, lse), dtype=F16 if q == F16 else BF16)


@pytest.mark.parametrize(
    "options",
    [{"causal": False, "scale": 0.05}, {"window": 40, "soft_cap": 2.0, "sink": torch.arange(6.0)}],
    ids=["plain", "gemma and gpt-oss"],
)
def test_options_over_page_lists_and_a_packed_hnd_cache(backend, options):
    inputs = dense_inputs(**RAGGED, page_size=16)
    expected = expected_of(sequences(inputs), **options)
    table, lengths = inputs.pop("block_table"), inputs.pop("kv_lengths")
    counts = -(-lengths // 16)
    packed = torch.stack([inputs[name].transpose(1, 2) for name in ("k_cache", "v_cache")], dim=1)
    inputs = on(backend.device, inputs)
    inputs["k_cache"], inputs["v_cache"] = packed.to(backend.device).transpose(2, 3).unbind(1)
    got = backend(
        fulmen.paged_attention,
        **inputs,
        page_indptr=offsets(counts),
        page_indices=table[torch.arange(table.shape[1]) < counts[:, None]],
        last_page_lengths=lengths - 16 * (counts - 1),
        **options,
    )
    check_attention(got, expected)


def test_a_window_on_both_sides_is_pytorchs(backend):
    q, k, v = normal(3, 150, 2, 72, dtype=BF16)
    apart = torch.arange(150) - torch.arange(150)[:, None]
    heads = (x.double().transpose(0, 1) for x in (q, k, v))
    mask = (apart >= -64) & (apart <= 20)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, attn_mask=mask)
    windows = {"causal": False, "window": 65, "window_after": 20}
    out, _ = backend(fulmen.flash_attention, q=q, k=k, v=v, **windows)
    assert oracle.row_error(out, expected.transpose(0, 1)) <= 4e-3


@pytest.mark.parametrize(
    ("dim", "page_size"), [(128, 1), (128, 16), (128, 128), (64, 16), (192, 48), (256, 16)]
)
def test_fp8_probabilities_keep_the_stated_error(device, dim, page_size):
    dims = (dim, 128 if dim == 192 else dim)
    inputs = dense_inputs(**RAGGED, page_size=page_size, dims=dims, q=FP8)
    expected = expected_of(sequences(inputs))
    poison_unused_slots(inputs)
    got = fulmen.paged_attention(**on(device, inputs), fp8_probabilities=True)
    check_attention(on("cpu", got), expected, FP8_PROBABILITIES_TOLERANCE)


# Where the values have a mean, rounding noise averages out, so what remains is a drift of the sums.
@pytest.mark.parametrize(("mean", "tolerance"), [(0, FP8_PROBABILITIES_TOLERANCE), (2, 1e-2)])
@pytest.mark.parametrize("invariant", [False, True])
def test_fp8_probabilities_do_not_drift_over_128k_keys(gpu, mean, tolerance, invariant):
    q = torch.randn(130, 4, 128, device=gpu).to(FP8)
    k, v = torch.randn(2, 1024, 128, 1, 128, device=gpu)
    (k, k_scales), (v, v_scales) = to_fp8(k), to_fp8(v + mean)
    scales, pages = torch.stack([k_scales, v_scales], dim=2), torch.arange(len(k), device=gpu)
    meant = (oracle.paged_rows(cache, pages, scales, which) for which, cache in enumerate((k, v)))
    options = {"block_size": 128, "fp8_probabilities": True, "batch_invariant": invariant}
    got = fulmen.flash_attention(
        q, k.flatten(0, 1), v.flatten(0, 1), causal=True, kv_scales=scales, **options
    )
    check_attention(got, oracle.dense_attention(q, *meant), tolerance)


def test_an_invariant_query_has_the_same_bits_alone_and_unpaged(backend):
    inputs = dense_inputs(queries=(9, 5), keys=(40, 700), page_size=16, kv=BF16)
    batch = backend(fulmen.paged_attention, **inputs, batch_invariant=True)
    _, (q, k, v) = (each(lambda rows: rows.to(BF16), triple) for triple in sequences(inputs))
    alone = backend(fulmen.flash_attention, q=q[-1:], k=k, v=v, causal=True, batch_invariant=True)
    assert same_bits(alone, tuple(part[-1:] for part in batch))


def test_an_fp8_query_gives_float16_on_request():
    inputs = dense_inputs(q=FP8)
    got = fulmen.paged_attention(**inputs, out=(torch.empty(4, 6, 128, dtype=F16), None))
    check_attention(got, expected_of(sequences(inputs)), dtype=F16)


def test_the_querys_scale_may_be_a_number(device):
    inputs = on(device, dense_inputs(q=FP8))
    got = fulmen.paged_attention(**inputs | {"q_scale": float(inputs["q_scale"])})
    assert same_bits(got, fulmen.paged_attention(**inputs))


def test_a_batch_in_pytorchs_layout(backend):
    q, k, v = normal(2, 6, 33, 128, dtype=BF16), *normal(2, 2, 2, 50, 128, dtype=BF16)
    lengths = torch.tensor([50, 41]).int()
    seen = (torch.arange(50) < lengths[:, None])[:, None, None]
    expected = scaled_dot_product_attention(
        q.double(), k.double(), v.double(), seen, enable_gqa=True
    )
    views = {"q": q.transpose(1, 2), "k": k.transpose(1, 2), "v": v.transpose(1, 2)}
    out, lse = backend(fulmen.flash_attention, **views, kv_lengths=lengths, causal=False)
    assert lse.shape == (2, 33, 6)
    assert oracle.row_error(out, expected.transpose(1, 2)) <= 4e-3


def test_packed_sequences_share_blocks_of_scales(backend):
    inputs = packed_inputs()
    scales = inputs["kv_scales"].repeat_interleave(16, dim=0)[:40]
    k, v = inputs["k"].double() * scales[..., :1], inputs["v"].double() * scales[..., 1:]
    expected = expected_of([(inputs["q"][:3], k[:13], v[:13]), (inputs["q"][3:], k[13:], v[13:])])
    check_attention(backend(fulmen.flash_attention, **inputs), expected)


@pytest.mark.parametrize(
    ("shape", "block_size"),
    [
        ((2,), None),
        ((3, 2), None),
        ((2, 3, 2), None),
        ((2, 5, 3, 2), 8),
        ((2, 6, 3, 2), 7),
        ((2, 1, 3, 2), 128),
    ],
    ids=str,
)
def test_every_shape_of_a_batchs_scales(shape, block_size):
    q, (k, v) = normal(2, 4, 3, 64, dtype=BF16), normal(2, 2, 40, 3, 64, dtype=FP8)
    kv_scales = 0.5 + torch.rand(shape)
    if block_size:
        scales = kv_scales.repeat_interleave(block_size, dim=1)[:, :40]
    else:
        scales = kv_scales.expand(2, 3, 2)[:, None]
    meant = zip(q, k.double() * scales[..., :1], v.double() * scales[..., 1:], strict=True)
    inputs = {"q": q, "k": k, "v": v, "kv_scales": kv_scales, "block_size": block_size}
    got = fulmen.flash_attention(**inputs, causal=True)
    check_attention(each(lambda part: part.flatten(0, 1), got), expected_of(meant))
    assert same_bits(through_numpy(fulmen.flash_attention, **inputs, causal=True), got)


def test_no_keys_give_zeros():
    inputs = packed_inputs()
    inputs |= {name: inputs[name][:0] for name in ("k", "v", "kv_scales")}
    out, lse = fulmen.flash_attention(**inputs)
    assert not out.any()
    assert (lse == -torch.inf).all()


def append_inputs(dtype=FP8):
    """Seven tokens for pages 2 and 0 of caches that are full of NaN."""
    return {
        "k": normal(7, 1, 192, dtype=BF16),
        "v": normal(7, 1, 128, dtype=BF16),
        "k_cache": torch.full((3, 4, 1, 192), torch.nan).to(dtype),
        "v_cache": torch.full((3, 4, 1, 128), torch.nan).to(dtype),
        "slots": torch.tensor([8, 9, 10, 11, 0, 1, 2]).int(),
    }


def test_a_token_raises_its_pages_scales(portable_backend):
    inputs = append_inputs() | {"kv_scales": torch.full((3, 1, 2), torch.nan)}
    inputs["k"][6] *= 64
    there = on(portable_backend.device, inputs)
    for tokens, live in ((slice(6), [0, 0, 0]), (slice(6, 7), [2, 0, 4])):
        step = {name: there[name][tokens] for name in ("k", "v", "slots")}
        step["live_rows"] = torch.tensor(live, device=portable_backend.device)
        fulmen.paged_append(**there | step, backend=portable_backend.name)
    got = on("cpu", there)
    for which, name in enumerate("kv"):
        largest = torch.stack([rows.abs().max() for rows in inputs[name].float().split(4)])
        assert torch.equal(got["kv_scales"][[2, 0], 0, which], (largest / 448).log2().ceil().exp2())
        rows = oracle.paged_rows(
            got[f"{name}_cache"], torch.tensor([2, 0]), got["kv_scales"], which
        )
        assert oracle.row_error(rows[:7], inputs[name]) <= 2.0**-4
        assert rows[7].isnan().all()


def test_append_returns_the_callers_caches_and_marks_them(device):
    inputs = on(device, append_inputs() | {"kv_scales": torch.ones(3, 1, 2)})
    with pytest.raises(ValueError, match="live_rows: expected a tensor"):
        fulmen.paged_append(**inputs)
    inputs["live_rows"] = torch.zeros_like(inputs["slots"][:3])
    written = [inputs[name] for name in ("k_cache", "v_cache", "kv_scales")]
    versions = [tensor._version for tensor in written]
    k_cache, v_cache = fulmen.paged_append(**inputs)
    assert k_cache is written[0]
    assert v_cache is written[1]
    assert all(tensor._version > old for tensor, old in zip(written, versions, strict=True))


def test_append_without_scales_copies():
    inputs = append_inputs(BF16)
    caches = through_numpy(fulmen.paged_append, **inputs)
    rows = each(lambda cache: cache.flatten(0, 1)[inputs["slots"]], caches)
    assert same_bits(rows, (inputs["k"], inputs["v"]))


def test_fixed_scales_may_be_a_read_only_broadcast():
    inputs = append_inputs() | {"kv_scales": torch.tensor([0.5, 2.0]).expand(3, 1, 2)}
    arrays = each(to_numpy, inputs)
    arrays["kv_scales"].flags.writeable = False
    with pytest.raises(ValueError, match="kv_scales: expected a writable"):
        fulmen.paged_append(**arrays)
    fulmen.paged_append(**arrays, fixed_scales=True)
    for name, scale in (("k", 0.5), ("v", 2.0)):
        assert same_bits(inputs[f"{name}_cache"][2], (inputs[name][:4] / scale).to(FP8))


@pytest.mark.parametrize("dims", [(100, 96), (32, 4), (584, 512), (576, 520)], ids=str)
def test_an_unsupported_head_size_is_refused(dims):
    with pytest.raises(
        ValueError, match=rf"[qv]: expected head sizes .* got \({dims[0]}, {dims[1]}"
    ):
        fulmen.paged_attention(**dense_inputs(dims=dims))


@pytest.mark.parametrize("shape", [(10, 2), (10, 2, 1), (9, 2, 2), (10, 6, 2), (2,)], ids=str)
@pytest.mark.parametrize("operation", ["paged_attention", "flash_attention", "paged_append"])
def test_scales_of_another_shape_are_refused(operation, shape):
    inputs = (EXAMPLES | {"paged_append": append_inputs})[operation]()
    with pytest.raises(ValueError, match="kv_scales: expected shape"):
        getattr(fulmen, operation)(**inputs | {"kv_scales": torch.ones(shape)})


UNSCALED = {"kv_scales": None, "block_size": None}
HEADS_FIRST = torch.zeros(2, 2, 32, 128, dtype=FP8).transpose(1, 2)
BATCH = {"k": HEADS_FIRST, "v": HEADS_FIRST, "kv_offsets": None}


@pytest.mark.parametrize(
    ("operation", "changes", "message"),
    [
        ("paged", {"block_table": None}, "block_table: expected one"),
        ("paged", {"kv_lengths": None}, "kv_lengths: "),
        ("paged", {"page_indptr": offsets([1, 1])}, "page_indptr: expected one way"),
        ("paged", {"q_scale": torch.ones(4)}, "q_scale: expected shape"),
        ("paged", {"q_scale": torch.ones(())}, "q_scale: expected none"),
        ("paged", {"fp8_probabilities": True}, "fp8_probabilities: expected a q of e4m3"),
        ("flash", {"fp8_probabilities": True}, "fp8_probabilities: expected a q of e4m3"),
        ("paged", {"scale": 0}, "scale: expected a positive"),
        ("paged", {"soft_cap": 0}, "soft_cap: expected a positive"),
        ("paged", {"window": 0}, "window: expected at least 1"),
        ("flash", {"kv_offsets": None}, "kv_offsets: expected .* B = 2 from q_offsets"),
        ("flash", {"q_offsets": None}, "kv_offsets: expected .* without q_offsets"),
        ("flash", {"block_size": None}, "kv_scales: .* without a block_size"),
        ("flash", {"kv_scales": None}, "block_size: expected None"),
        ("flash", {"v": torch.zeros(32, 2, 128, dtype=FP8)}, "v: expected k's shape"),
        ("flash", BATCH | UNSCALED | {"q_offsets": None}, "k: expected B = 1"),
        ("flash", BATCH | UNSCALED | {"kv_offsets": offsets([9, 9])}, "kv_offsets: expected None"),
        ("flash", BATCH | UNSCALED | {"kv_lengths": offsets([])}, "kv_lengths: expected shape"),
        ("flash", BATCH | {"kv_scales": torch.ones(2, 2, 2, 2)}, "k: with a block_size"),
    ],
)
def test_bad_argument(operation, changes, message):
    name = f"{operation}_attention"
    with pytest.raises(ValueError, match=message):
        getattr(fulmen, name)(**EXAMPLES[name]() | changes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("kv_heads", "keys"), [(8, 200), (6, 1500), (10, 70)])
def test_decode_is_the_same_however_key_heads_are_bundled(backend, dtype, kv_heads, keys):
    """On a CPU, few threads put several key heads in one task. One sequence is too wide for it."""
    if backend.device != "cpu":
        pytest.skip("only the CPU kernel bundles key heads")
    queries = [1, 1, 5, 1, 2]
    ends = torch.tensor([0, *queries]).cumsum(0)
    q = torch.randn(sum(queries), 2 * kv_heads, 128).bfloat16()
    k, v = torch.randn(2, len(queries) * keys // 10, 10, kv_heads, 128).to(dtype)
    table = torch.randperm(len(k)).view(len(queries), -1)
    lengths = torch.tensor([keys, 1, keys - 3, keys // 2, keys - 11])
    call = {"q": q, "k_cache": k, "v_cache": v, "block_table": table, "kv_lengths": lengths}
    one, many = (
        backend(fulmen.paged_attention, **call, q_offsets=ends, threads=n) for n in (1, 16)
    )
    assert same_bits(one, many)
    for b, length in enumerate(lengths):
        rows = slice(ends[b], ends[b + 1])
        seen = (oracle.paged_rows(cache, table[b], None, 0)[:length] for cache in (k, v))
        assert oracle.row_error(one[0][rows], oracle.dense_attention(q[rows], *seen)[0]) < 4e-3
