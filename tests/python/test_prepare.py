"""Preparing queries and keys, against PyTorch, transformers and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch

import fulmen
from fulmen._bench import formats, oracle
from fulmen._core.convert import to_numpy
from support import BF16, FORMATS, normal, on, preparation_inputs, same_bits

BF16_ROUNDING = {"atol": 1e-5, "rtol": 2.0**-8}


def unquantized(backend, x, **steps):
    values, scales = backend(fulmen.indexer_prepare_q, x=x, format="bf16", **steps)
    assert scales is None
    return values.float()


@pytest.mark.parametrize("dim", [32, 64, 128, 256])
def test_hadamard_is_sylvesters_matrix(portable_backend, dim):
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(dim)] for i in range(dim)])
    x = normal(7, 3, dim)
    got = unquantized(portable_backend, x, hadamard=True)
    torch.testing.assert_close(got, x @ signs * dim**-0.5, **BF16_ROUNDING)


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_norms_are_pytorchs(portable_backend, norm):
    x, weight, bias = normal(7, 3, 128) + 1, normal(128, dtype=BF16), normal(128)
    got = unquantized(
        portable_backend, x, norm=norm, norm_weight=weight, norm_bias=bias, epsilon=0.3
    )
    expected = getattr(torch.nn.functional, f"{norm}_norm")(x, [128], eps=0.3) * weight + bias
    torch.testing.assert_close(got, expected, **BF16_ROUNDING)


@pytest.mark.parametrize("trailing", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_is_deepseek_v32s(portable_backend, interleaved, trailing):
    modeling = pytest.importorskip("transformers.models.deepseek_v32.modeling_deepseek_v32")
    x, positions = normal(5, 3, 128), torch.tensor([1, 0, 299, 17, 17], dtype=torch.int32)
    rotary = modeling.DeepseekV32RotaryEmbedding(modeling.DeepseekV32Config())
    cos, sin = rotary(x, torch.arange(300)[None])
    tables = {"cos": cos[0, :, :32], "sin": sin[0, :, :32], "positions": positions}
    got = unquantized(portable_backend, x, **tables, interleaved=interleaved, trailing=trailing)

    part = x[..., 64:] if trailing else x[..., :64]
    rotate = (
        modeling.apply_rotary_pos_emb_interleave if interleaved else modeling.apply_rotary_pos_emb
    )
    (rotated,), _ = rotate(part, part, cos[:, positions], sin[:, positions], unsqueeze_dim=2)
    # transformers leaves the first elements of the pairs before the second.
    part.copy_(torch.stack(rotated.chunk(2, -1), -1).flatten(-2) if interleaved else rotated)
    torch.testing.assert_close(got, x, **BF16_ROUNDING)


def test_the_steps_come_in_order_and_padding_gives_zero(portable_backend):
    inputs = preparation_inputs(6, 3)
    steps = {name: inputs[name] for name in ("cos", "sin", "positions", "norm_weight", "norm_bias")}
    expected = oracle.prepare_v32(inputs["x"].float(), **steps)
    inputs["positions"][:2] = torch.tensor([-1, len(inputs["cos"])])
    expected[0], expected[1] = 0, torch.nan
    got = unquantized(portable_backend, **inputs)
    torch.testing.assert_close(got, expected, **BF16_ROUNDING, equal_nan=True)


def test_tables_too_short_for_the_tokens_are_refused():
    tables = {"cos": normal(8, 32), "sin": normal(8, 32)}
    with pytest.raises(ValueError, match="cos: expected a row for each of the 12 tokens"):
        fulmen.indexer_prepare_k(normal(12, 128), **tables)
    with pytest.raises(ValueError, match="positions: expected a tensor, as x is a batch"):
        fulmen.indexer_prepare_k(normal(2, 3, 128), **tables)
    with pytest.raises(ValueError, match="cos: "):
        fulmen.compress(normal(12, 128), normal(12, 128), normal(4, 128), **tables)


def around_every_code(dtype, codes):
    """Rows of 32 that start with the largest value, so that their scale is 1. They hold each finite
    value, each midpoint between two, and the floats on either side of those."""
    exact = np.arange(codes, dtype=np.uint8).view(dtype).astype(np.float32)
    exact = np.sort(exact[np.isfinite(exact)])
    middles = (exact[:-1] + exact[1:]) / 2
    beside = [np.nextafter(middles, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([exact, middles, *beside])[:, None].repeat(32, axis=1)
    x[:, 0] = exact[-1]
    return x


def test_fp8_rounds_as_ml_dtypes_does(portable_backend):
    x = around_every_code(ml_dtypes.float8_e4m3fn, 256)
    values, scales = portable_backend(
        fulmen.indexer_prepare_k, x=torch.from_numpy(x) / 8, power_of_two=True
    )
    assert (scales == 1 / 8).all()
    assert to_numpy(values).tobytes() == x.astype(ml_dtypes.float8_e4m3fn).tobytes()


def test_fp4_rounds_as_ml_dtypes_does(portable_backend):
    x = around_every_code(ml_dtypes.float4_e2m1fn, 16)
    values, scales = portable_backend(
        fulmen.indexer_prepare_k, x=torch.from_numpy(x) / 8, format="fp4"
    )
    assert (scales.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float32) == 1 / 8).all()
    codes = x.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    assert np.array_equal(values, codes[:, 0::2] | codes[:, 1::2] << 4)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_scales_follow_the_formula(portable_backend, format):
    x = normal(9, 4, 128) * 10.0 ** torch.arange(-6, 3)[:, None, None]
    got = portable_backend(fulmen.indexer_prepare_q, x=x, format=format)
    assert same_bits(got, formats.encode(x, format))


@pytest.mark.parametrize("with_head", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_keys_are_appended_in_place(portable_backend, format, with_head):
    inputs, slots = preparation_inputs(6), torch.tensor([14, -1, 0, 7, 15, 3], dtype=torch.int32)
    keys = portable_backend(fulmen.indexer_prepare_k, **inputs, format=format)
    planes = formats.encode(normal(15, 128), format)
    before = formats.to_pages(*planes, 5).clone()
    assert before.shape == fulmen.indexer_cache_shape(3, 5, 128, format=format)
    for plane, new in zip(planes, keys, strict=True):
        for t in (0, 2, 3, 5) if plane is not None else ():
            plane[int(slots[t])] = new[t]

    cache = (before[:, :, None] if with_head else before).to(portable_backend.device)
    version = cache._version
    call = on(portable_backend.device, inputs | {"slots": slots})
    assert fulmen.indexer_prepare_k(**call, cache=cache, backend=portable_backend.name) is cache
    assert cache._version > version
    assert same_bits(cache.view(before.shape), formats.to_pages(*planes, 5))


def test_keys_are_appended_to_a_numpy_cache():
    x, cache = normal(4, 64), np.zeros((2, 2, 1, 68), np.uint8)
    fulmen.indexer_prepare_k(x.numpy(), cache=cache, slots=np.arange(4, dtype=np.int32))
    assert cache.tobytes() == formats.to_pages(*fulmen.quantize(x), 2).numpy().tobytes()
