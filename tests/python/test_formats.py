"""Every code of every small format against ml_dtypes, and checkpoint bytes against transformers."""

import ml_dtypes
import numpy as np
import pytest
import torch

import fulmen
from fulmen import Operand
from fulmen._bench import operands, oracle
from fulmen._bench.operands import INT4, MXFP4, Format, decode
from fulmen._bench.quant import NOISE
from fulmen._core.convert import to_numpy, to_torch
from support import BF16, EXAMPLES, GEMM_TOLERANCE, each, normal, on, operand, same_bits

BYTES = np.arange(256, dtype=np.uint8)
NUMBERS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "fp4": ml_dtypes.float4_e2m1fn,
}
FNUZ = {"e4m3": ml_dtypes.float8_e4m3fnuz, "e5m2": ml_dtypes.float8_e5m2fnuz}


@pytest.fixture
def run(portable_backend):
    """An operation on each back end, from NumPy arrays to NumPy arrays."""

    def through(operation, **arguments):
        tensors = each(lambda array: to_torch(array, "cpu"), arguments)
        return each(to_numpy, portable_backend(operation, **tensors))

    return through


def as_numbers(values):
    """FP4 as ml_dtypes has it, with a byte for each element."""
    if values.dtype != np.uint8:
        return values
    return np.stack([values & 15, values >> 4], -1).reshape(len(values), -1).view(NUMBERS["fp4"])


def every_code(format):
    return BYTES[None] if format == "fp4" else BYTES[None].view(NUMBERS[format])


def check_same(got, expected):
    """Zeros of the same sign, too."""
    got, expected = got.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("format", NUMBERS)
def test_every_code_under_every_ue8m0_scale(run, format):
    values, scales = every_code(format).repeat(256, axis=0), BYTES[:, None]
    factors = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = as_numbers(values).astype(np.float32) * factors
    check_same(run(fulmen.dequantize, x=Operand(values, scales, (1, None)), format="f32"), expected)


@pytest.mark.parametrize("format", NUMBERS)
@pytest.mark.parametrize("side", "ab")
def test_gemm_reads_every_code(device, format, side):
    """Each row has one code, since an infinity or NaN would spoil the others."""
    values = np.zeros((256, 64 if format == "fp4" else 128), np.uint8)
    values[BYTES, BYTES % 64] = BYTES
    values = values.view(every_code(format).dtype)
    other = np.tile(np.array([1, 16], NUMBERS["e4m3"]), (1, 64))
    with np.errstate(invalid="ignore"):
        expected = (as_numbers(values).astype(np.float32) * other.astype(np.float32)).sum(axis=1)
    a, b = (to_torch(x, device) for x in ((values, other) if side == "a" else (other, values)))
    out = fulmen.gemm(a, b, out=torch.empty(len(a), len(b), device=device))
    np.testing.assert_array_equal(to_numpy(out).flatten(), expected)


@pytest.mark.parametrize("format", NUMBERS)
def test_quantizing_rounds_as_ml_dtypes_does(run, format):
    """Every number, every tie between two, and the floats on either side of each tie."""
    numbers = as_numbers(every_code(format)).astype(np.float32)
    numbers = np.unique(numbers[np.isfinite(numbers)])
    ties = (numbers[1:] + numbers[:-1]) / 2
    x = np.concatenate([numbers, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
    x = np.pad(x, (0, -len(x) % 32))[None]
    got = run(fulmen.quantize_operand, x=x, format=format, block=(1, None), scale_format="ue8m0")
    assert got.scales.tolist() == [[127]]
    check_same(as_numbers(got.values), x.astype(NUMBERS[format]))


@pytest.mark.filterwarnings("ignore:invalid value|overflow")
@pytest.mark.parametrize("format", FNUZ)
@pytest.mark.parametrize("to_fnuz", [True, False])
def test_every_code_converts(run, format, to_fnuz):
    source, target = (NUMBERS[format], FNUZ[format])[:: 1 if to_fnuz else -1]
    x = BYTES.view(source)
    meaning = np.where(np.isinf(x), np.nan, x.astype(np.float32))
    top = float(ml_dtypes.finfo(target).max)
    for saturate in (False, True):
        got = run(fulmen.convert_fp8, x=x, saturate=saturate)
        expected = np.where(
            abs(meaning) > top, np.sign(meaning) * top if saturate else np.nan, meaning
        )
        assert got.dtype == target
        check_same(got, expected.astype(target))

    values, scale = run(fulmen.convert_fp8, x=x, scales=np.array([3], np.float32))
    assert scale == (6 if to_fnuz else 3)
    kept = meaning if to_fnuz else meaning.astype(target).astype(np.float32)
    np.testing.assert_array_equal(values.astype(np.float32) * scale, 3 * kept)


def test_an_fnuz_checkpoint_keeps_its_largest_weight(device):
    weight = torch.full((1, 1), 240.0).to(torch.float8_e4m3fnuz)
    values, scale = fulmen.convert_fp8(*on(device, (weight, torch.tensor(1.0))))
    one = torch.ones(1, 1, dtype=BF16, device=device)
    assert fulmen.gemm(one, fulmen.Operand(values, scale)).item() == 240


def check_against_decoder(device, weight, theirs):
    weight, x = on(device, (weight, normal(5, theirs.shape[-1], dtype=BF16)))
    assert torch.equal(fulmen.dequantize(weight, "f32").cpu(), theirs)
    expected = x.cpu().double() @ theirs.double().T
    assert oracle.row_error(fulmen.gemm(x, weight).cpu(), expected) <= GEMM_TOLERANCE


def decoder(module, name):
    found = getattr(pytest.importorskip(f"transformers.integrations.{module}"), name, None)
    return found or pytest.skip(f"this transformers has no {name}")


def test_gpt_oss_bytes_mean_what_transformers_reads(device):
    blocks, scales = (
        torch.randint(256, (1, 40, 9, 16)).byte(),
        torch.randint(110, 135, (1, 40, 9)).byte(),
    )
    theirs = decoder("mxfp4", "convert_moe_packed_tensors")(blocks, scales, dtype=torch.float32)
    check_against_decoder(device, Operand(blocks[0].flatten(1), scales[0], (1, 32)), theirs[0].T)


def test_int4_bytes_mean_what_transformers_reads(device):
    """Its decoder takes the same nibbles as bytes, of which an int32 holds four, lowest first."""
    weight = operand(INT4, 40, 256)
    integers = decoder("gemma_quant", "_unpack_int4")(weight.values.view(torch.uint8), 256)
    theirs = integers * weight.scales.float().repeat_interleave(128, dim=1)
    check_against_decoder(device, weight, theirs)


@pytest.mark.parametrize(
    "format",
    [
        operands.V3_WEIGHTS,
        operands.MXFP8,
        MXFP4,
        INT4,
        Format("e5m2", (None, None), "f16"),
        Format("e4m3", (32, 32), "ue8m0"),
    ],
    ids=str,
)
def test_a_round_trip_adds_only_rounding_noise(device, format):
    x = normal(2, 130, 1056, dtype=BF16).to(device)
    quantized = fulmen.quantize_operand(x, format.values, format.block, scale_format=format.scales)
    assert (quantized.shape, quantized.block) == (x.shape, format.block)
    assert oracle.row_error(decode(quantized), x) <= NOISE[format.values]
    assert torch.equal(fulmen.dequantize(quantized), decode(quantized, torch.float32).to(BF16))


def test_quantizer_options():
    x = normal(6, 256)
    expected = fulmen.quantize(x, block_size=128, power_of_two=True)
    out = operands.with_column_major_scales(operand(operands.V3_ACTIVATIONS, 6, 256))
    assert fulmen.quantize_operand(x, "e4m3", (1, 128), power_of_two=True, out=out) is out
    assert same_bits((out.values, out.scales), expected)
    assert fulmen.quantize_operand(x, "fp4", (None, None), least_amax=48).scales == 8


@pytest.mark.parametrize(
    ("operation", "changes", "error", "message"),
    [
        ("quantize_operand", {"format": "int8"}, ValueError, "format: expected one of e4m3"),
        ("quantize_operand", {"scale_format": "e4m3"}, ValueError, "scale_format: expected one"),
        ("quantize_operand", {"block": (1, 16)}, ValueError, "block_k: .*multiple of 32"),
        ("quantize_operand", {"x": normal(5, 95)}, ValueError, "95"),
        ("quantize_operand", {"x": normal(96)}, ValueError, "x: expected shape"),
        ("quantize_operand", {"x": None}, TypeError, "x: .*NoneType"),
        ("quantize_operand", {"least_amax": 0}, ValueError, "least_amax: expected a positive"),
        ("quantize_operand", {"out": (None, None)}, TypeError, "out: expected an Operand"),
        (
            "quantize_operand",
            {"out": operand(MXFP4, 3, 5, 96)},
            ValueError,
            r"out: .*\(2, 32\), got",
        ),
        ("dequantize", {"format": "e4m3"}, ValueError, "format: expected one of f32"),
        ("dequantize", {"out": normal(5, 256)}, ValueError, "out: expected dtype bfloat16"),
        ("dequantize", {"x": normal(5, 32).to(torch.float8_e4m3fnuz)}, ValueError, "x.values: "),
        ("convert_fp8", {"x": normal(5, 96)}, ValueError, "x: expected dtype"),
        ("convert_fp8", {"out": normal(5, 96)}, TypeError, r"out: .*\(values, scales\)"),
    ],
)
def test_refusals(operation, changes, error, message):
    with pytest.raises(error, match=message):
        getattr(fulmen, operation)(**EXAMPLES[operation]() | changes)
