"""Attention's paged caches: writing, reading, attending, and merging the results."""

import pytest
import torch

import fulmen
from fulmen._bench import kv_formats, oracle
from fulmen._core.convert import to_numpy
from support import (
    BF16,
    KV_DIMS,
    attention_inputs,
    check_attention,
    integers,
    kv_cache,
    normal,
    on,
    same_bits,
    step_inputs,
    through_numpy,
)


def two_lists(first, second, heads=8, listed=70):
    """Six queries over two caches, with some slots and lengths out of range."""
    dim = KV_DIMS[first]
    return attention_inputs(6, 96, heads, dim, listed) | {
        "kv": kv_cache(first),
        "extra_kv": kv_cache(second, pages=5, page_size=6, dim=dim),
        "extra_indices": integers(-2, 32, 6, 9),
        "extra_lengths": integers(-1, 11, 6),
    }


@pytest.mark.parametrize("format", KV_DIMS)
def test_append_then_gather(portable_backend, format):
    rows, slots = normal(30, KV_DIMS[format], dtype=BF16), torch.randperm(30).int()
    expected = kv_formats.to_pages(rows, format, 6)
    assert expected.shape == fulmen.kv_cache_shape(5, 6, rows.shape[1], format=format)
    x, tail = rows[slots].view(10, 3, -1).tensor_split([-64], dim=2)
    empty = torch.zeros_like(expected)
    cache = portable_backend(fulmen.kv_append, x=x, tail=tail, cache=empty, slots=slots.view(10, 3))
    assert same_bits(cache, expected)

    wanted = torch.tensor([[29, -1, 4], [4, 0, 30]], dtype=torch.int32)
    gathered = kv_formats.read(cache, wanted.flatten() % 30).view(2, 3, -1)
    gathered[0, 1] = gathered[1, 2] = 0
    assert same_bits(portable_backend(fulmen.kv_gather, cache=cache, slots=wanted), gathered)


def test_append_returns_the_callers_cache(device):
    call = {
        "x": normal(2, 576),
        "cache": kv_cache("v32")[:, :, None],
        "slots": torch.tensor([17, -1]).int(),
    }
    arrays = {name: to_numpy(tensor).copy() for name, tensor in call.items()}
    call = on(device, call)
    version = call["cache"]._version
    assert fulmen.kv_append(**call) is call["cache"]
    assert call["cache"]._version > version
    assert fulmen.kv_append(**arrays) is arrays["cache"]
    assert (arrays["cache"] == to_numpy(call["cache"])).all()


@pytest.mark.parametrize("heads", [8, 16, 32, 64, 128])
@pytest.mark.parametrize("formats", [("v32", "bf16"), ("v4", "v4"), ("bf16", "v32")], ids="+".join)
def test_two_caches_share_a_softmax(backend, formats, heads):
    inputs = two_lists(*formats, heads, listed=70 if heads < 64 else 20)
    check_attention(backend(fulmen.sparse_attention, **inputs), oracle.sparse_attention(**inputs))


def test_results_follow_qs_leading_dimensions():
    inputs = two_lists("v4", "v4")
    per_query = ("q", "indices", "lengths", "extra_indices", "extra_lengths")
    split = inputs | {name: inputs[name].unflatten(0, (3, 2)) for name in per_query}
    expected = tuple(part.unflatten(0, (3, 2)) for part in fulmen.sparse_attention(**inputs))
    assert same_bits(through_numpy(fulmen.sparse_attention, **split), expected)


def test_an_invariant_query_has_the_same_bits_alone_and_unpaged(backend):
    inputs = attention_inputs(queries=40, keys=96, heads=2, listed=400) | {"kv": kv_cache("v32")}
    inputs["lengths"][3] = 400
    batch = backend(fulmen.sparse_attention, **inputs, batch_invariant=True)
    inputs |= {name: inputs[name][3:4] for name in ("q", "indices", "lengths")}
    inputs["kv"] = fulmen.kv_gather(inputs["kv"], torch.arange(96).int())
    alone = backend(fulmen.sparse_attention, **inputs, batch_invariant=True, threads=3)
    assert same_bits(alone, tuple(part[3:4] for part in batch))


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_merged_parts_equal_one_pass(backend, dtype):
    inputs = attention_inputs(listed=50)
    del inputs["lengths"]
    inputs["indices"][1, :13] = inputs["indices"][2] = -1
    results = [
        backend(fulmen.sparse_attention, **inputs | {"indices": indices, "sink": None})
        for indices in inputs["indices"].tensor_split([13], dim=1)
    ]
    parts, parts_lse = map(torch.stack, zip(*results, strict=True))
    out, lse = backend.portable(
        fulmen.merge_attention,
        parts=parts,
        parts_lse=parts_lse,
        sink=inputs["sink"],
        out=(torch.empty_like(parts[0], dtype=dtype), None),
    )
    # The parts were rounded too.
    check_attention((out.to(BF16), lse), oracle.sparse_attention(**inputs), tolerance=5e-3)


def bytes_with(shape, strides, offset=0):
    return torch.zeros(1 << 16, dtype=torch.uint8).as_strided(shape, strides, offset)


# Caches that are wrong for rows of 512, and why.
BAD_CACHES = {
    "width": (
        bytes_with((2, 4, 576), (2304, 576, 1)),
        r"656 bytes \(V3.2\), 584 \(V4\), 528 or 288 \(V4.1\), got 576",
    ),
    "other format": (bytes_with((2, 4, 656), (2624, 656, 1)), "512|576"),
    "bf16 width": (torch.zeros(2, 4, 576, dtype=BF16), "512|576"),
    "row stride": (bytes_with((2, 4, 584), (4096, 592, 1)), "dense v4 pages"),
    "page stride": (bytes_with((2, 4, 584), (2338, 584, 1)), "4-byte boundaries"),
    "address": (bytes_with((2, 4, 584), (2336, 584, 1), 2), "4-byte boundaries"),
    "element stride": (bytes_with((2, 4, 584), (4672, 1168, 2)), "contiguous last dimension"),
    "two heads": (bytes_with((2, 4, 2, 584), (4672, 1168, 584, 1)), "expected shape"),
    "dtype": (torch.zeros(2, 4, 512, dtype=torch.float16), "expected dtype"),
}


@pytest.mark.parametrize("fault", BAD_CACHES)
@pytest.mark.parametrize(
    ("operation", "name"),
    [
        ("sparse_attention", "kv"),
        ("sparse_attention", "extra_kv"),
        ("sparse_step", "kv"),
        ("sparse_step", "window_kv"),
        ("kv_append", "cache"),
        ("compress", "out"),
    ],
)
def test_a_cache_that_does_not_fit_is_refused(operation, name, fault):
    x = normal(4, 512)
    arguments = {
        "sparse_attention": lambda: two_lists("v4", "v4"),
        "sparse_step": step_inputs,
        "kv_append": lambda: {"x": x, "slots": torch.arange(4).int()},
        "compress": lambda: {"x": x, "gate": x, "bias": x},
    }[operation]()
    cache, cause = BAD_CACHES[fault]
    with pytest.raises(ValueError, match=rf"\b{name}: .*({cause})"):
        getattr(fulmen, operation)(**arguments | {name: cache})
    assert not cache.any()


def test_pages_that_overlap_are_not_written():
    cache = bytes_with((2, 4, 584), (2304, 584, 1))
    with pytest.raises(ValueError, match=r"cache: .*overlap"):
        fulmen.kv_append(normal(4, 512), cache, torch.arange(4).int())


@pytest.mark.parametrize(
    ("dim", "format", "message"),
    [(512, "v32", "dim: expected 576 for format v32"), (576, "fp8", "format: expected one of v32")],
)
def test_bad_cache_shape(dim, format, message):
    with pytest.raises(ValueError, match=message):
        fulmen.kv_cache_shape(2, 64, dim, format=format)
