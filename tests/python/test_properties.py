"""Random shapes and options, against float64. The dimensions are ones that sm90 takes."""

import ml_dtypes
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import fulmen
from fulmen._bench import oracle
from fulmen._core.convert import to_numpy
from support import (
    BF16,
    FP8,
    SCORE_TOLERANCE,
    WIDE_FLOATS,
    attention_inputs,
    check_attention,
    each,
    expected_selection,
    indexer_inputs,
    same_bits,
    seed,
    without_some,
)


@st.composite
def indexer_calls(draw):
    seed(draw)
    inputs = indexer_inputs(
        queries=draw(st.integers(0, 10)),
        keys=draw(st.integers(0, 600)),
        heads=draw(st.integers(1, 70)),
        dim=draw(st.sampled_from([32, 64, 128])),
        dtype=draw(st.sampled_from([FP8, BF16])),
    )
    inputs["weights"] = inputs["weights"].to(draw(WIDE_FLOATS))
    return without_some(draw, inputs, "q_scale", "k_scale", "starts", "ends")


@st.composite
def attention_calls(draw):
    seed(draw)
    inputs = attention_inputs(
        queries=draw(st.integers(0, 4)),
        keys=draw(st.integers(0, 200)),
        heads=draw(st.integers(1, 70)),
        dim=draw(st.sampled_from([512, 576])),
        listed=draw(st.integers(0, 150)),
    )
    return without_some(draw, inputs, "lengths", "sink")


@st.composite
def matrices(draw):
    seed(draw)
    leading = draw(st.lists(st.integers(0, 4), max_size=3))
    x = torch.randn(*leading, draw(st.integers(1, 300))) * 10.0 ** draw(st.integers(-6, 3))
    return x.to(draw(WIDE_FLOATS))


@given(indexer_calls())
def test_scores(backend, inputs):
    scores = backend(fulmen.indexer_scores, **inputs).double()
    expected = oracle.indexer_scores(**inputs)
    # A short row can cancel to nothing, so the bound comes from the size of the terms.
    sizes = each(lambda x: x.double().abs() if x.is_floating_point() else x, inputs)
    bound = SCORE_TOLERANCE / 2 * oracle.indexer_scores(**sizes)
    assert scores.shape == expected.shape
    assert ((scores == expected) | ((scores - expected).abs() <= bound)).all()


@given(indexer_calls(), st.integers(0, 300), st.booleans(), st.booleans())
def test_topk_is_a_stable_sort_of_the_scores(backend, inputs, topk, by_rank, relative):
    options = {"topk": topk, "sorted": by_rank, "relative": relative, "return_values": True}
    values, indices = backend(fulmen.indexer_topk, **inputs, **options)
    scores = backend(fulmen.indexer_scores, **inputs)
    expected_values, expected = expected_selection(scores, topk, by_rank)
    assert torch.equal(values, expected_values)
    if relative and "starts" in inputs:
        expected = torch.where(expected < 0, -1, expected - inputs["starts"].clamp(min=0)[:, None])
    assert same_bits(indices, expected)


@given(attention_calls())
def test_attention(backend, inputs):
    check_attention(backend(fulmen.sparse_attention, **inputs), oracle.sparse_attention(**inputs))


@given(matrices(), st.none() | st.integers(1, 200), st.booleans())
def test_quantize_rounds_as_pytorch_and_ml_dtypes_do(portable_backend, x, block_size, power):
    values, scales = portable_backend(
        fulmen.quantize, x=x, block_size=block_size, power_of_two=power
    )
    size = block_size or x.shape[-1]
    largest = torch.stack([block.abs().amax(-1) for block in x.float().split(size, -1)], -1)
    expected = largest.clamp(min=1e-4) * (1 / 448)
    if power:
        expected = expected.double().log2().ceil().exp2().float()
    assert same_bits(scales, expected if block_size else expected[..., 0])
    scaled = x.float() * (1 / expected).repeat_interleave(size, -1)[..., : x.shape[-1]]
    assert same_bits(values, scaled.to(FP8))
    rounded = scaled.numpy().astype(ml_dtypes.float8_e4m3fn)
    assert np.array_equal(to_numpy(values), rounded)
