"""The caches of DeepSeek-V4.1 and GLM, against SGLang's bytes and FlashMLA's."""

import pytest
import torch
from safetensors.torch import load_file

import fulmen
from fulmen._bench import oracle
from support import (
    BF16,
    DATA,
    FP8,
    attention_inputs,
    check_attention,
    integers,
    kv_cache,
    normal,
    same_bits,
)

RECORDED = load_file(DATA / "v41_caches.safetensors")
PAGE_SIZE, SLOTS = 6, torch.arange(18)
WIDTHS = {"v41": (512, 16), "v41_fp4": (256, 32)}


def recorded(format):
    """SGLang's padded planar pages, or their rows interleaved; and the values that they hold."""
    name = format.removesuffix("_planar")
    sizes = [PAGE_SIZE * width for width in WIDTHS[name]]
    pages = RECORDED[name][:, : sum(sizes)]
    planes = [pages] if name != format else pages.split(sizes, dim=1)
    parts = [plane.unflatten(1, (PAGE_SIZE, -1)) for plane in planes]
    cache = parts[0] if name != format else torch.cat(parts, dim=2)
    return cache, RECORDED[f"{name}_read"].flatten(0, 1)


@pytest.mark.parametrize("format", ["v41", "v41_fp4", "v41_planar", "v41_fp4_planar"])
def test_the_bytes_are_sglangs(portable_backend, format):
    cache, values = recorded(format)
    empty = torch.zeros(fulmen.kv_cache_shape(3, PAGE_SIZE, 512, format=format), dtype=torch.uint8)
    call = {"slots": SLOTS, "format": format}
    rows = RECORDED["rows"].flatten(0, 1)
    assert same_bits(portable_backend(fulmen.kv_append, x=rows, cache=empty, **call), cache)
    assert same_bits(portable_backend(fulmen.kv_gather, cache=cache, **call), values)


@pytest.mark.parametrize("layout", ["", "_planar"])
def test_a_window_beside_fp4_entries(portable_backend, layout):
    (kv, rows), (extra_kv, extra_rows) = recorded(f"v41{layout}"), recorded(f"v41_fp4{layout}")
    inputs = attention_inputs(5, 18, 8, 512) | {"extra_indices": integers(-2, 20, 5, 9)}
    inputs["scale"] /= 64
    caches = {"kv": kv, "extra_kv": extra_kv}
    formats = {"format": f"v41{layout}", "extra_format": f"v41_fp4{layout}"}
    got = portable_backend(fulmen.sparse_attention, **inputs | caches | formats)
    check_attention(got, oracle.sparse_attention(**inputs | {"kv": rows, "extra_kv": extra_rows}))


def test_rows_without_rope_are_the_start_of_v32s(portable_backend):
    cache, slots = kv_cache("v32"), torch.arange(96)
    latents = fulmen.kv_gather(cache, slots)[:, :512]
    call = {"slots": slots, "format": "v32_no_rope"}
    assert same_bits(portable_backend(fulmen.kv_gather, cache=cache[..., :528], **call), latents)
    ours = torch.zeros_like(cache)
    fulmen.kv_append(latents, ours[..., :528], **call)
    assert same_bits(fulmen.kv_gather(ours, slots), torch.nn.functional.pad(latents, (0, 64)))


def test_plain_e4m3_under_a_bf16_q(portable_backend):
    rows, scale = normal(90, 512, dtype=BF16), 0.02
    call = {"slots": torch.arange(90), "scale": scale}
    empty = torch.zeros(fulmen.kv_cache_shape(9, 10, 512, format="e4m3"), dtype=FP8)
    cache = portable_backend(fulmen.kv_append, x=rows, cache=empty, **call)
    assert same_bits(cache.flatten(0, 1), (rows.float() / torch.tensor(scale)).to(FP8))
    values = cache.flatten(0, 1).float() * scale
    assert same_bits(portable_backend(fulmen.kv_gather, cache=cache, **call), values.to(BF16))
    inputs = attention_inputs(dim=512)
    got = portable_backend(fulmen.sparse_attention, **inputs | {"kv": cache, "kv_scale": scale})
    check_attention(got, oracle.sparse_attention(**inputs | {"kv": values.to(BF16)}))


@pytest.mark.parametrize(
    ("width", "dtype", "keywords", "message"),
    [
        (528, torch.uint8, {}, "format: expected the format of cache, since several"),
        (288, torch.uint8, {}, "format: expected the format of cache, since several"),
        (528, torch.uint8, {"format": "v41_fp4"}, "expected rows of 288 bytes for format v41_fp4"),
        (528, torch.uint8, {"format": "fp8"}, "format: expected one of bf16, e4m3, v32"),
        (528, FP8, {"format": "v41"}, "cache: expected dtype u8 for format v41"),
        (656, FP8, {}, "scale: expected one, since the cache's dtype is e4m3"),
        (656, torch.uint8, {"scale": 1.0}, "scale: expected none"),
    ],
)
def test_a_format_is_never_guessed(width, dtype, keywords, message):
    with pytest.raises(ValueError, match=message):
        fulmen.kv_gather(torch.zeros(2, 4, width, dtype=dtype), torch.arange(3), **keywords)


def test_a_compressor_of_ratio_two_then_rope_into_fp4(portable_backend):
    x, gate, weight, angles = normal(12, 512), normal(12, 512), normal(512), normal(12, 32)
    pooled = (gate.view(6, 2, -1).softmax(dim=1) * x.view(6, 2, -1)).sum(dim=1)
    expected = torch.nn.functional.rms_norm(pooled, (512,), weight, eps=1e-6)
    entries = portable_backend(fulmen.compress, x=x, gate=gate, ratio=2, norm_weight=weight)
    torch.testing.assert_close(entries, expected)

    pairs = torch.view_as_complex(entries[:, 448:].view(6, 32, 2))
    turned = torch.view_as_real(pairs * torch.polar(torch.ones(()), angles[::2])).flatten(1)
    rope = {"cos": angles.cos(), "sin": angles.sin(), "positions": torch.arange(0, 12, 2)}
    where = {"slots": torch.arange(6), "format": "v41_fp4"}
    empty = torch.zeros(6, 288, dtype=torch.uint8)
    cache = portable_backend(
        fulmen.compress, x=entries, ratio=1, normalize=False, out=empty.clone(), **rope, **where
    )
    rows = torch.cat([entries[:, :448], turned], dim=1)
    assert same_bits(cache, fulmen.kv_append(rows, empty, **where))
