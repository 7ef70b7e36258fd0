"""The block-scaled product and its operands, against PyTorch in float64."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import fulmen
from fulmen import Operand
from fulmen._bench import operands, oracle
from fulmen._bench.operands import INT4, MXFP4, MXFP8, V3_ACTIVATIONS, V3_WEIGHTS, Format, decode
from fulmen._core.convert import to_numpy, to_torch
from support import (
    BF16,
    GEMM_TOLERANCE,
    SCORE_TOLERANCE,
    gemm_inputs,
    integers,
    normal,
    on,
    operand,
    same_bits,
)

FORMATS = {
    "v3": (V3_ACTIVATIONS, V3_WEIGHTS),
    "v4": (V3_ACTIVATIONS, MXFP4),
    "gpt-oss": (operands.BF16, MXFP4),
    "int4": (operands.BF16, INT4),
    "fp4": (MXFP4, MXFP4),
    "ue8m0": (MXFP8, Format("e4m3", (32, 32), "ue8m0")),
    "per tensor": (Format("e5m2", (None, None), "f32"), Format("e4m3", (None, None), "f32")),
    "per row": (Format("e4m3", (1, None), "f16"), Format("e5m2", (1, None), "bf16")),
    "a only": (V3_ACTIVATIONS, Format("e4m3")),
    "unscaled": (operands.BF16, operands.BF16),
}


def check(out, expected, dtype=BF16):
    assert (out.dtype, out.shape) == (dtype, expected.shape)
    assert oracle.row_error(out, expected) <= GEMM_TOLERANCE


@pytest.mark.parametrize("formats", FORMATS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 128, 256), (131, 201, 352), (20, 264, 1024)])
def test_every_format(device, formats, m, n, k):
    a, b = (operand(f, rows, k) for f, rows in zip(FORMATS[formats], (m, n), strict=True))
    check(fulmen.gemm(*on(device, (a, b))).cpu(), decode(a) @ decode(b).T)


@pytest.mark.parametrize("m", [3, 260])
def test_scales_in_either_order(backend, m):
    a, b = on(backend.device, (operand(V3_ACTIVATIONS, m, 512), operand(V3_WEIGHTS, 256, 512)))
    for pair in ((a, b), map(operands.with_column_major_scales, (a, b))):
        check(fulmen.gemm(*pair, backend=backend.name), decode(a) @ decode(b).T)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_bias_and_accumulate(device, dtype):
    a, b = operand(V3_ACTIVATIONS, 9, 256), operand(V3_WEIGHTS, 136, 256)
    bias, before = 9 * normal(136, dtype=dtype), 9 * normal(9, 136, dtype=dtype)
    arguments = on(device, {"a": a, "b": b, "bias": bias, "out": before.clone()})
    out = fulmen.gemm(**arguments, accumulate=True)
    check(out.cpu(), decode(a) @ decode(b).T + bias + before, dtype)


@pytest.mark.parametrize("formats", ["v3", "v4", "gpt-oss"])
@pytest.mark.parametrize("m", [20, 300])
def test_float32_results_show_the_sums_own_error(device, formats, m):
    """bf16's rounding would hide it. Hopper sums FP8 products with fewer bits than fp32 has."""
    a, b = on(
        device, (operand(FORMATS[formats][0], m, 512), operand(FORMATS[formats][1], 256, 512))
    )
    out = fulmen.gemm(a, b, out=torch.empty(m, 256, device=device))
    assert oracle.row_error(out, decode(a) @ decode(b).T) <= SCORE_TOLERANCE


def test_an_array_is_an_operand_without_scales():
    a, b = normal(5, 64, dtype=BF16), normal(70, 64, dtype=BF16)
    check(fulmen.gemm(a, b), a.double() @ b.double().T)


def test_batch_invariance(device):
    a, b = on(device, (operand(V3_ACTIVATIONS, 140, 2048), operand(V3_WEIGHTS, 128, 2048)))
    alone = fulmen.gemm(a.map(lambda array: array[77:78]), b, batch_invariant=True)
    assert same_bits(alone, fulmen.gemm(a, b, batch_invariant=True)[77:78])


def grouping(name):
    """The argument, and the group of each row of a, with -1 for none."""
    if name == "group_counts":
        counts = torch.tensor([5, 0, 99]).int()
        return counts, torch.arange(3)[:, None].where(torch.arange(20) < counts[:, None], -1)
    ids = torch.tensor([0] * 130 + [2] * 7 + [-1] * 13).int()
    return ids if name == "row_groups" else torch.tensor([130, 130, 137]).int(), ids


@pytest.mark.parametrize("name", ["row_groups", "group_ends", "group_counts"])
def test_rows_of_no_group_are_zero_unless_out_is_given(backend, name):
    argument, ids = grouping(name)
    a, b = operand(V3_ACTIVATIONS, *ids.shape, 256), operand(V3_WEIGHTS, 3, 136, 256)
    a.scales[ids < 0] = torch.nan
    expected = torch.zeros(*ids.shape, 136, dtype=torch.float64)
    for group, weight in enumerate(decode(b)):
        expected[ids == group] = decode(a)[ids == group] @ weight.T
    arguments = {"a": a, "b": b, name: argument}
    given = backend(fulmen.gemm, **arguments, out=torch.full_like(expected, 7, dtype=BF16))
    # Leaves the allocator a block that is not zero.
    torch.full_like(given, 7, device=backend.device)
    new = backend(fulmen.gemm, **arguments)
    check(new, expected)
    assert torch.equal(given, new.where(ids[..., None] >= 0, 7))


def test_empty_sizes(device):
    for m, n, k in ((0, 8, 128), (4, 0, 128), (4, 8, 0)):
        a, b = on(device, (operand(V3_ACTIVATIONS, m, k), operand(V3_WEIGHTS, n, k)))
        assert fulmen.gemm(a, b).tolist() == [[0] * n] * m


def test_typed_fp4_and_ue8m0_are_taken_as_bytes(device):
    a, b = on(device, (normal(5, 64, dtype=BF16), operand(MXFP4, 7, 64)))
    values, scales = b.values.view(torch.float4_e2m1fn_x2), b.scales.view(torch.float8_e8m0fnu)
    assert same_bits(fulmen.gemm(a, Operand(values, scales, b.block)), fulmen.gemm(a, b))
    with pytest.raises(TypeError, match=r"values: .*e8m0fnu; are values and scales swapped"):
        Operand(scales, values, b.block)
    with pytest.raises(TypeError, match=r"scales: .*e2m1fn_x2"):
        Operand(values, values, b.block)


def test_numpy_takes_typed_ue8m0():
    a, b = normal(5, 64, dtype=BF16), operand(MXFP4, 7, 64)
    scales = b.scales.numpy().view(ml_dtypes.float8_e8m0fnu)
    out = fulmen.gemm(to_numpy(a), Operand(b.values.numpy(), scales, b.block))
    assert same_bits(to_torch(out, "cpu"), fulmen.gemm(a, b))


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("a", lambda a: (a.values, a.scales), TypeError, "a: got a tuple; pass fulmen.Operand"),
        ("a", lambda a: None, TypeError, "a: expected a plain NumPy array"),
        ("a", lambda a: normal(9, 256), ValueError, "a.values: expected dtype"),
        ("a", lambda a: operand(INT4, 9, 256), ValueError, "a.values: expected dtype"),
        ("a", lambda a: replace(a, scales=None), ValueError, r"a\.\w+: expected"),
        ("a", lambda a: replace(a, block=(1, 100)), ValueError, "a.block_k: .*multiple of 32"),
        ("a", lambda a: replace(a, block=128), TypeError, "block: expected a pair"),
        ("a", lambda a: replace(a, block=(0, 128)), ValueError, "block: expected at least 1"),
        ("a", lambda a: replace(a, scales=a.scales.T), ValueError, r"a.scales: .*9, 2\].*2, 9\]"),
        ("b", lambda b: replace(b, block=(1, 128)), ValueError, r"b.scales: .*136, 2\].*2, 2\]"),
        ("b", lambda b: operand(MXFP4, 3, 136, 512), ValueError, "b.values: .*K"),
        ("b", lambda b: b.map(to_numpy), TypeError, "b.values: expected a PyTorch tensor"),
        ("b", lambda b: replace(b, layout=1), ValueError, "packed_size: "),
        ("bias", lambda bias: bias[0], ValueError, "bias: expected shape"),
        ("row_groups", lambda ids: None, ValueError, "row_groups"),
        ("row_groups", torch.Tensor.short, TypeError, "row_groups: got dtype torch.int16"),
        ("group_ends", lambda _: integers(0, 9, 3), ValueError, "group_ends"),
        ("expected_rows", lambda _: 0, ValueError, "expected_rows: expected at least 1"),
        ("out", lambda out: out[1:], ValueError, "out: expected"),
        ("out", torch.Tensor.int, ValueError, "out: expected dtype"),
    ],
)
def test_refusals(name, spoil, error, message):
    out = torch.full((9, 136), 7, dtype=BF16)
    arguments = gemm_inputs() | {"out": out}
    with pytest.raises(error, match=message):
        fulmen.gemm(**arguments | {name: spoil(arguments.get(name))})
    assert (out == 7).all()


def test_accumulate_needs_out():
    with pytest.raises(ValueError, match="out: expected an array to accumulate into"):
        fulmen.gemm(np.ones((1, 32)), np.ones((1, 32)), accumulate=True)


@pytest.mark.parametrize(("dtype", "result"), [(BF16, BF16), (torch.float16, torch.float32)])
def test_unscaled_slices_by_whichever_library(device, dtype, result):
    a, b = on(device, (normal(70, 4232, dtype=dtype), normal(136, 4224, dtype=dtype)))
    out = torch.full((70, 144), torch.nan, dtype=result, device=device)
    fulmen.gemm(a[:, 8:], b, out=out[:, :136])
    assert oracle.row_error(out[:, :136], a[:, 8:].double() @ b.double().T) <= GEMM_TOLERANCE
    assert out[:, 136:].isnan().all()
