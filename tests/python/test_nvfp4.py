"""NVFP4 checkpoints, against the package that wrote them."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load, load_file, save

import fulmen
import fulmen.torch
from fulmen import Operand
from fulmen._bench import oracle
from support import BF16, DATA, FP8, GEMM_TOLERANCE, integers, normal, same_bits

RECORDED = load_file(DATA / "nvfp4.safetensors")


def checkpoint():
    values, scales = RECORDED["weight_packed"], RECORDED["weight_scale"]
    return Operand(values, scales, (1, 16), global_scale=1 / RECORDED["weight_global_scale"])


def experts(*shape):
    """With a global scale for each half of each expert's rows, as gate and up have."""
    codes = integers(0, 256, *shape[:-1], shape[-1] // 2).byte()
    scales = (torch.rand(*shape[:-1], shape[-1] // 16) * 400).to(FP8)
    halves = (1 + torch.rand(shape[0], 2)) * 1e-4
    return Operand(codes, scales, (1, 16), global_scale=halves.repeat_interleave(shape[1] // 2, 1))


def test_the_elements_are_compressed_tensors(portable_backend):
    got = portable_backend(fulmen.dequantize, x=checkpoint(), format="f32")
    torch.testing.assert_close(got, RECORDED["dequantized"], rtol=3e-7, atol=0)


@pytest.mark.parametrize("rows", [2, 40])
def test_a_product_with_stored_tiles(backend, rows):
    a = normal(rows, 320, dtype=BF16)
    stored = load(save(fulmen.pack(checkpoint()).state_dict("w.")))
    got = backend(fulmen.gemm, a=a, b=Operand.from_state_dict(stored, "w."))
    assert oracle.row_error(got, a.double() @ RECORDED["dequantized"].double().T) <= GEMM_TOLERANCE
    assert same_bits(got, backend(fulmen.gemm, a=a, b=checkpoint()))


def test_a_layer_of_experts(portable_backend):
    layer = {"x": normal(9, 64, dtype=BF16), "weights": normal(9, 2), "ids": integers(0, 3, 9, 2)}
    matrices = {"gate_up": experts(3, 96, 64), "down": experts(3, 64, 48)}
    wide = {name: fulmen.dequantize(x) for name, x in matrices.items()}
    expected = portable_backend(fulmen.moe_layer, **layer, **wide)
    got = portable_backend(fulmen.moe_layer, **layer, **matrices)
    assert oracle.row_error(got, expected.double()) <= 4 * GEMM_TOLERANCE


def test_a_global_scale_is_never_dropped():
    weights = checkpoint()
    arrays = weights.state_dict()
    with pytest.raises(ValueError, match="stored with global_scale"):
        Operand.from_state_dict({name: x for name, x in arrays.items() if name != "global_scale"})
    with pytest.raises(ValueError, match="stored without global_scale"):
        Operand.from_state_dict(arrays | replace(weights, global_scale=None).state_dict())
    with pytest.raises(ValueError, match="global_scale: expected none"):
        replace(weights, scales=weights.scales.float())
    with pytest.raises(ValueError, match="shares the weights' global_scale"):
        fulmen.pack(weights, out=fulmen.pack(checkpoint()))
    assert same_bits(torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, weights), weights)
