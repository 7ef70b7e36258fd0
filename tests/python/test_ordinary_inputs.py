"""What engines and checkpoints hold goes in as it is, and so does what another call returned."""

from dataclasses import replace

import pytest
import torch

import fulmen
from fulmen import Operand
from fulmen._bench import operands, oracle
from support import (
    BF16,
    FP8,
    attention_inputs,
    dense_inputs,
    indexer_inputs,
    layer_inputs,
    normal,
    on,
    operand,
    paged_inputs,
    preparation_inputs,
    same_bits,
)


def converted(arguments, convert):
    return {name: convert(name, x) if torch.is_tensor(x) else x for name, x in arguments.items()}


def test_indices_may_be_int64(example, device):
    operation, arguments = example[0], on(device, example[1])
    wide = converted(arguments, lambda _, x: x.long() if x.dtype == torch.int32 else x)
    assert same_bits(operation(**wide), operation(**arguments))


# Shapes that Hopper has kernels of its own for.
LARGE = {
    "indexer_topk": lambda: indexer_inputs(70, 9000, 64, 128, FP8) | {"topk": 99},
    "indexer_scores": lambda: indexer_inputs(70, 1000, 32, 128, FP8),
    "paged_indexer_scores": lambda: paged_inputs(max_pages=9, page_size=64, heads=64),
    "sparse_attention": lambda: attention_inputs(heads=64, listed=300),
    "paged_attention": lambda: (
        dense_inputs((200, 1), (300, 700), 16, q=FP8, heads=(8, 2)) | {"sink": normal(8)}
    ),
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_small_inputs_may_have_16_bits(device, name, dtype):
    given = on(device, LARGE[name]())
    narrow = converted(given, lambda _, x: x.to(dtype) if x.dtype == torch.float32 else x)
    widened = converted(narrow, lambda key, x: x.to(given[key].dtype))
    assert same_bits(getattr(fulmen, name)(**narrow), getattr(fulmen, name)(**widened))


@pytest.mark.parametrize("quantized", [False, True])
def test_gemm_takes_a_batch(device, quantized):
    x, weight = on(device, (normal(3, 5, 256, dtype=BF16), operand(operands.V3_WEIGHTS, 72, 256)))
    batch, flat = (
        fulmen.quantize_operand(a, "e4m3", (1, 128)) if quantized else a
        for a in (x, x.flatten(0, 1))
    )
    assert same_bits(fulmen.gemm(batch, weight), fulmen.gemm(flat, weight).view(3, 5, 72))


def test_gemm_keeps_the_bits_of_float16_activations(device):
    x, weight = on(
        device, (normal(2, 9, 256, dtype=torch.float16), operand(operands.INT4, 40, 256))
    )
    got = fulmen.gemm(x, weight)
    assert got.dtype == torch.float16
    assert oracle.row_error(got, x.double() @ fulmen.dequantize(weight, "f32").double().T) <= 5e-4


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_scale_for_the_tensor_may_have_any_shape(device, shape):
    x, values = on(device, (normal(5, 256), normal(72, 256, dtype=FP8)))
    whole = Operand(values, torch.full((1, 1), 0.37, device=device))
    stored = replace(whole, scales=whole.scales.view(shape))
    assert same_bits(fulmen.dequantize(stored), fulmen.dequantize(whole))
    a = fulmen.quantize_operand(x, "e4m3", (None, None))
    expected = fulmen.gemm(a, whole)
    for b in (stored, fulmen.pack(stored), Operand.from_state_dict(stored.state_dict())):
        assert same_bits(fulmen.gemm(replace(a, scales=a.scales.view(shape)), b), expected)


def test_quantized_rows_are_an_operand(device):
    x, weight = on(device, (normal(5, 256), operand(operands.V3_WEIGHTS, 72, 256)))
    expected = fulmen.gemm(fulmen.quantize_operand(x, "e4m3", (1, None)), weight)
    assert same_bits(fulmen.gemm(Operand(*fulmen.quantize(x), (1, None)), weight), expected)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("format", [operands.V3_WEIGHTS, operands.INT4])
def test_a_batch_goes_from_the_router_through_the_layer(device, dtype, format):
    inputs = on(device, layer_inputs(12, format))
    x, router = inputs["x"].to(dtype), normal(4, 256, dtype=dtype).to(device)
    experts = inputs["gate_up"], inputs["down"]
    weights, ids = fulmen.moe_route(fulmen.gemm(x.view(3, 4, -1), router), 2)
    got = fulmen.moe_layer(x.view(3, 4, -1), weights, ids, *experts)
    fp8 = format is operands.V3_WEIGHTS
    tokens, rows, ends, _ = fulmen.moe_permute(x, ids.flatten(0, 1), 4, quantize=fp8)
    hidden = fulmen.swiglu(fulmen.gemm(tokens, experts[0], group_ends=ends), quantize=fp8)
    products = fulmen.gemm(hidden, experts[1], group_ends=ends)
    expected = fulmen.moe_unpermute(products, rows, weights.flatten(0, 1))
    assert (got.dtype, got.shape) == (dtype, (3, 4, 256))
    assert oracle.row_error(got.flatten(0, 1), expected) <= 2e-2


def test_a_batch_is_prepared_as_its_tokens(device):
    inputs = on(device, preparation_inputs(6, 3))
    batch = {name: inputs[name].unflatten(0, (2, 3)) for name in ("x", "positions")}
    got = fulmen.indexer_prepare_q(**inputs | batch)
    assert same_bits(tuple(x.flatten(0, 1) for x in got), fulmen.indexer_prepare_q(**inputs))


def test_the_indexer_takes_prepared_fp4(device):
    q, q_scale = fulmen.indexer_prepare_q(normal(5, 8, 128).to(device), format="fp4")
    x, weights = on(device, (normal(64, 128), normal(5, 8)))
    k, k_scale = fulmen.indexer_prepare_k(x, format="fp4")
    cache = k.new_empty(fulmen.indexer_cache_shape(1, 64, 128, format="fp4"))
    fulmen.indexer_prepare_k(x, cache=cache, slots=torch.arange(64, device=device))
    table, lengths = on(device, (torch.tensor([[0]]), torch.full((5,), 64)))
    expected = fulmen.paged_indexer_scores(q, cache, weights, table, lengths, q_scale=q_scale)
    got = fulmen.indexer_scores(q, k, weights, q_scale=q_scale, k_scale=k_scale)
    assert oracle.row_error(got, expected) <= 3e-4


def test_batches_of_float16_attention_merge(device):
    q, k, v = on(device, tuple(normal(2, n, 2, 64, dtype=torch.float16) for n in (3, 40, 40)))
    halves = zip(k.chunk(2, dim=1), v.chunk(2, dim=1), strict=True)
    parts = [fulmen.flash_attention(q, *half, causal=False) for half in halves]
    got = fulmen.merge_attention(*map(torch.stack, zip(*parts, strict=True)))
    torch.testing.assert_close(
        got, fulmen.flash_attention(q, k, v, causal=False), atol=2e-3, rtol=0
    )


def test_an_infinite_key_scores_as_in_ieee_or_as_nan(backend):
    inputs = {name: indexer_inputs(heads=4)[name] for name in ("q", "k", "weights")}
    inputs["k"][3, 0], inputs["k"][9, 5] = torch.inf, -torch.inf
    got = backend(fulmen.indexer_scores, **inputs)
    dots = (inputs["q"].float()[:, :, None] * inputs["k"].float()).sum(dim=3)
    expected = (inputs["weights"][..., None] * dots.relu()).sum(dim=1)
    expected[:, [3, 9]] = expected.where(~got.isnan(), torch.nan)[:, [3, 9]]
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3, equal_nan=True)
