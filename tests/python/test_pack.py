"""Packed weights, and operands in safetensors files."""

from dataclasses import replace

import pytest
import safetensors.numpy
import safetensors.torch
import torch

import fulmen
from fulmen import Operand
from fulmen._bench import operands, oracle
from fulmen._bench.operands import INT4, MXFP4, V3_ACTIVATIONS, V3_WEIGHTS, Format, decode
from fulmen._core.convert import to_numpy
from support import FP8, GEMM_TOLERANCE, gemm_inputs, normal, on, operand, same_bits

FORMATS = [
    V3_WEIGHTS,
    MXFP4,
    INT4,
    operands.BF16,
    Format("e5m2", (None, None), "f32"),
    Format("bf16", (1, 96), "f16"),
    Format("e4m3", (32, 32), "ue8m0"),
]


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(3, 201, 352), (140, 256, 512), (3, 5, 0)])
def test_packed_weights_give_the_same_product(device, format, m, n, k):
    a, b = on(device, (operand(V3_ACTIVATIONS, m, k), operand(format, n, k)))
    packed = fulmen.pack(b)
    assert (packed.shape, packed.layout) == ((n, k), 1)
    assert oracle.row_error(fulmen.gemm(a, packed), decode(a) @ decode(b).T) <= GEMM_TOLERANCE


def test_packed_groups_and_one_of_them():
    inputs = gemm_inputs()
    packed = fulmen.pack(inputs["b"])
    assert same_bits(fulmen.gemm(**inputs | {"b": packed}), fulmen.gemm(**inputs))
    assert same_bits(operands.matrix(packed, 2), fulmen.pack(operands.matrix(inputs["b"], 2)))


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_file_keeps_the_layout_and_the_block(device, format, tmp_path):
    plain = operands.with_column_major_scales(on(device, operand(format, 2, 70, 160)))
    saved = {"plain.": plain, "packed.": fulmen.pack(plain)}
    arrays = {k: v for prefix, x in saved.items() for k, v in x.state_dict(prefix).items()}
    safetensors.torch.save_file(arrays, tmp_path / "weights.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "weights.safetensors", device)
    for prefix, expected in saved.items():
        assert same_bits(Operand.from_state_dict(loaded, prefix), expected)


def test_numpy_files():
    packed = fulmen.pack(operand(MXFP4, 70, 160))
    loaded = safetensors.numpy.load(safetensors.numpy.save(packed.map(to_numpy).state_dict()))
    assert same_bits(Operand.from_state_dict(loaded).map(torch.tensor), packed)


def test_a_layout_from_a_later_release_is_refused():
    inputs = gemm_inputs()
    arrays = fulmen.pack(inputs["b"]).state_dict()
    arrays["format"][0] = 2
    with pytest.raises(ValueError, match=r"b.layout: .* got version 2"):
        fulmen.gemm(**inputs | {"b": Operand.from_state_dict(arrays)})


def test_refusals():
    a, b = operand(V3_ACTIVATIONS, 3, 224), operand(V3_WEIGHTS, 70, 256)
    packed = fulmen.pack(b)
    with pytest.raises(
        ValueError, match=r"b: expected shape \(\.\.\., 224\) from a, got \(70, 256"
    ):
        fulmen.gemm(a, packed)
    with pytest.raises(ValueError, match=r"out: expected out of shape \(70, 70\)"):
        fulmen.gemm(b, packed, out=torch.empty(70, 71))
    with pytest.raises(ValueError, match=r"a\.layout: "):
        fulmen.gemm(packed, b)
    with pytest.raises(ValueError, match=r"weights\.layout: "):
        fulmen.pack(packed)
    with pytest.raises(ValueError, match=r"weights\.values: expected shape"):
        fulmen.pack(b.values[0])
    with pytest.raises(ValueError, match="out: expected an Operand packed from"):
        fulmen.pack(b, out=replace(packed, packed_size=(71, 256)))
    with pytest.raises(ValueError, match=r"arrays: expected one named w\.values"):
        Operand.from_state_dict(packed.state_dict(), "w.")
    with pytest.raises(ValueError, match="format: expected int32"):
        Operand.from_state_dict(packed.state_dict() | {"format": torch.ones(5)})


def test_a_record_says_whether_there_are_scales():
    scaled = Operand(normal(4, 64, dtype=FP8), torch.tensor(3.0))
    stored, bare = scaled.state_dict("w."), Operand(scaled.values).state_dict("w.")
    assert same_bits(Operand.from_state_dict(stored, "w."), scaled)
    assert Operand.from_state_dict(bare, "w.").scales is None
    with pytest.raises(ValueError, match=r"stored without any"):
        Operand.from_state_dict(stored | bare, "w.")
    del stored["w.scales"]
    with pytest.raises(ValueError, match=r"expected one named w\.scales"):
        Operand.from_state_dict(stored, "w.")


def test_a_record_of_five_numbers_still_opens():
    weight = operand(V3_WEIGHTS, 70, 256)
    record = torch.tensor([0, 128, 128, 70, 256], dtype=torch.int32)
    stored = {"values": weight.values, "format": record}
    assert same_bits(Operand.from_state_dict(stored | {"scales": weight.scales}), weight)
    with pytest.raises(ValueError, match="expected one named scales"):
        Operand.from_state_dict(stored)
    record[1:3] = 0
    assert Operand.from_state_dict(stored).scales is None
