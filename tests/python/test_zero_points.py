"""Asymmetric int4 checkpoints, against the package that wrote them."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load, load_file, save

import fulmen
import fulmen.torch
from fulmen import Operand
from fulmen._bench import oracle
from support import BF16, DATA, GEMM_TOLERANCE, integers, normal, same_bits

RECORDED = load_file(DATA / "int4_asymmetric.safetensors")


def checkpoint():
    values, scales = RECORDED["weight_packed"], RECORDED["weight_scale"]
    return Operand(values, scales, (1, 64), zero_points=RECORDED["weight_zero_point"])


def experts(groups, n, k):
    plain = fulmen.quantize_operand(normal(groups, n, k) / 8, "int4", (1, 32))
    zero_points = integers(0, 256, groups, n // 8, k // 32 * 4).byte().view(torch.int32)
    return replace(plain, zero_points=zero_points)


def test_the_elements_are_compressed_tensors(portable_backend):
    got = portable_backend(fulmen.dequantize, x=checkpoint(), format="f32")
    assert got.equal(RECORDED["dequantized"])


@pytest.mark.parametrize("rows", [2, 40])
def test_a_product_with_stored_tiles(portable_backend, rows):
    a = normal(rows, 320, dtype=BF16)
    stored = load(save(fulmen.pack(checkpoint()).state_dict("w.")))
    got = portable_backend(fulmen.gemm, a=a, b=Operand.from_state_dict(stored, "w."))
    assert oracle.row_error(got, a.double() @ RECORDED["dequantized"].double().T) <= GEMM_TOLERANCE


def test_a_layer_of_experts(portable_backend):
    layer = {"x": normal(9, 64, dtype=BF16), "weights": normal(9, 2), "ids": integers(0, 3, 9, 2)}
    matrices = {"gate_up": experts(3, 128, 64), "down": experts(3, 64, 64)}
    wide = {name: fulmen.dequantize(x) for name, x in matrices.items()}
    expected = portable_backend(fulmen.moe_layer, **layer, **wide)
    got = portable_backend(fulmen.moe_layer, **layer, **matrices)
    assert oracle.row_error(got, expected.double()) <= 4 * GEMM_TOLERANCE


def test_zero_points_are_never_dropped():
    weights = checkpoint()
    arrays = weights.state_dict()
    with pytest.raises(ValueError, match="stored with zero_points"):
        Operand.from_state_dict({name: x for name, x in arrays.items() if name != "zero_points"})
    with pytest.raises(ValueError, match="stored without zero_points"):
        Operand.from_state_dict(arrays | replace(weights, zero_points=None).state_dict())
    with pytest.raises(ValueError, match="zero_points: expected none"):
        replace(weights, values=weights.values.view(torch.uint8))
    with pytest.raises(ValueError, match="shares the weights' zero_points"):
        fulmen.pack(weights, out=fulmen.pack(weights.map(torch.clone)))
    with pytest.raises(ValueError, match="without zero_points"):
        fulmen.quantize_operand(RECORDED["dequantized"], "int4", (1, 64), out=weights)
    copy = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, weights)
    assert same_bits(copy.zero_points, weights.zero_points)
