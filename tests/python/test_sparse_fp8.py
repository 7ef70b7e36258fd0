"""Sparse attention on FP8 q and kv, against float64 on the same quantized inputs."""

import pytest
import torch

import fulmen
from fulmen._bench import oracle
from fulmen._bench.dense import FP8_PROBABILITIES_TOLERANCE
from support import (
    BF16,
    FP8,
    check_attention,
    fp8_attention_inputs,
    integers,
    normal,
    same_bits,
    through_numpy,
)


@pytest.mark.parametrize(("heads", "dim"), [(8, 576), (32, 512), (64, 512), (128, 576)])
def test_fp8_is_as_exact_as_bf16(backend, heads, dim):
    inputs = fp8_attention_inputs(heads=heads, dim=dim, listed=140 if heads < 64 else 70)
    check_attention(backend(fulmen.sparse_attention, **inputs), oracle.sparse_attention(**inputs))


@pytest.mark.parametrize("listed", [2, 100, 2048])
def test_fp8_probabilities_keep_the_stated_error(backend, listed):
    inputs = fp8_attention_inputs(queries=2, keys=3000, listed=listed) | {"lengths": None}
    got = backend(fulmen.sparse_attention, **inputs, fp8_probabilities=True)
    if backend.name == "sm90":
        check_attention(got, oracle.sparse_attention(**inputs), FP8_PROBABILITIES_TOLERANCE)
    else:
        assert same_bits(got, backend(fulmen.sparse_attention, **inputs))


def test_fp8_pages_and_a_second_cache(backend):
    inputs = fp8_attention_inputs()
    inputs |= {
        "kv": inputs["kv"].view(15, 6, -1),
        "extra_kv": (100 * normal(4, 8, 576)).clamp(-448, 448).to(FP8),
        "extra_indices": integers(-2, 34, 5, 9),
    }
    check_attention(backend(fulmen.sparse_attention, **inputs), oracle.sparse_attention(**inputs))


def test_a_scale_may_be_a_number_a_scalar_or_absent():
    inputs = fp8_attention_inputs()
    expected = fulmen.sparse_attention(**inputs)
    others = {"q_scale": inputs["q_scale"].item(), "kv_scale": inputs["kv_scale"][0]}
    assert same_bits(fulmen.sparse_attention(**inputs | others), expected)
    assert same_bits(through_numpy(fulmen.sparse_attention, **inputs | others), expected)
    inputs["scale"] *= inputs.pop("q_scale").item() * inputs.pop("kv_scale").item()
    check_attention(fulmen.sparse_attention(**inputs), oracle.sparse_attention(**inputs))


@pytest.mark.parametrize(
    ("changes", "culprit"),
    [
        ({"kv": normal(90, 576, dtype=BF16)}, "kv"),
        ({"kv": torch.zeros(2, 64, 656, dtype=FP8)}, "kv"),
        ({"q": normal(5, 8, 576, dtype=BF16)}, "q_scale"),
        ({"q": normal(5, 8, 576, dtype=BF16), "kv": normal(90, 576, dtype=BF16)}, "kv_scale"),
        ({"q_scale": torch.ones(8)}, "q_scale"),
        ({"kv_scale": 0.0}, "kv_scale"),
    ],
)
def test_what_does_not_suit_fp8_is_refused(changes, culprit):
    with pytest.raises(ValueError, match=f"{culprit}: expected"):
        fulmen.sparse_attention(**fp8_attention_inputs() | changes)
