"""The matrix products of fulmen.compat.deep_gemm."""

import pytest
import torch
from safetensors.torch import load_file

from fulmen._bench import oracle
from fulmen._bench.operands import V3_ACTIVATIONS, V3_WEIGHTS, Format, decode
from fulmen.compat import deep_gemm
from support import BF16, DATA, GEMM_TOLERANCE, normal, on, operand


def pair(x):
    return x.values.view(torch.int8) if x.values.dtype == torch.uint8 else x.values, x.scales


def unwritten(device, *shape):
    return torch.full(shape, 7, dtype=BF16, device=device)


def recorded_call(device):
    recorded = on(device, load_file(DATA / "gemm_fp8.safetensors"))
    a, b = ((recorded[name], recorded[f"{name}_scale"]) for name in "ab")
    return {"a": a, "b": b, "d": unwritten(device, 10, 320)}, recorded["out"]


def test_the_recorded_product(device):
    call, theirs = recorded_call(device)
    values, scales = call["a"]
    aligned = deep_gemm.get_mn_major_tma_aligned_tensor(scales)
    assert aligned.stride() == (1, 12)
    assert deep_gemm.get_mn_major_tma_aligned_tensor(aligned) is aligned
    assert deep_gemm.fp8_gemm_nt((values, aligned), call["b"], call["d"]) is None
    assert oracle.row_error(call["d"], theirs) <= GEMM_TOLERANCE


@pytest.mark.parametrize("in_place", [False, True])
def test_c_is_added_under_a_recipe(device, in_place):
    a, b = on(device, (operand(V3_ACTIVATIONS, 9, 256), operand(V3_ACTIVATIONS, 40, 256)))
    c = 9 * normal(9, 40).to(device)
    expected = decode(a) @ decode(b).T + c
    d = c if in_place else torch.full_like(c, torch.nan)
    deep_gemm.fp8_gemm_nt(pair(a), pair(b), d, c, (1, 1, 128))
    assert oracle.row_error(d, expected) <= GEMM_TOLERANCE


def test_fp4_weights_under_a_recipe_each(device):
    a, b = on(
        device, (operand(V3_ACTIVATIONS, 9, 256), operand(Format("fp4", (1, 32), "f32"), 40, 256))
    )
    d = unwritten(device, 9, 40)
    deep_gemm.fp8_gemm_nt(pair(a), pair(b), d, recipe_a=(1, 128), recipe_b=(1, 32))
    assert oracle.row_error(d, decode(a) @ decode(b).T) <= GEMM_TOLERANCE


@pytest.fixture(params=[128, 96])
def step(request):
    before = deep_gemm.get_mk_alignment_for_contiguous_layout()
    assert before == deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(7) == 128
    deep_gemm.set_mk_alignment_for_contiguous_layout(request.param)
    yield deep_gemm.utils.layout.get_mk_alignment_for_contiguous_layout()
    deep_gemm.set_mk_alignment_for_contiguous_layout(before)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("psum", [False, True])
def test_contiguous(device, psum, bf16, step):
    """Groups of 130, 0 and 5 rows, padded with zeros."""
    ids = torch.full((3 * step,), -1, dtype=torch.int32)
    ids[:130], ids[2 * step : 2 * step + 5] = 0, 2
    a, b = operand(V3_ACTIVATIONS, len(ids), 256), operand(V3_WEIGHTS, 3, 136, 256)
    a.values.view(torch.uint8)[ids < 0] = 0
    layout = torch.tensor([130, 2 * step, 2 * step + 5]).int() if psum else ids
    d = unwritten(device, len(ids), 136)
    product, operands = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (pair(a), pair(b))
    a, b = decode(a), decode(b)
    if bf16:
        a, b = operands = a.bfloat16(), b.bfloat16()
        product = deep_gemm.m_grouped_bf16_gemm_nt_contiguous
    product(*on(device, (*operands, d, layout)), use_psum_layout=psum)
    expected = (a.double() @ b.double().mT)[ids, torch.arange(len(ids))]
    expected[ids < 0] = 0
    assert oracle.row_error(d.cpu(), expected) <= GEMM_TOLERANCE


def test_padding_is_multiplied_64_rows_at_a_time(device):
    ids = torch.full((300,), -1, dtype=torch.int32)
    ids[:5] = 1
    a, b = operand(V3_ACTIVATIONS, len(ids), 256), operand(V3_WEIGHTS, 2, 136, 256)
    a.scales[64:] = torch.nan
    d = unwritten(device, len(ids), 136)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*on(device, (pair(a), pair(b), d, ids)))
    assert oracle.row_error(d[:64].cpu(), decode(a)[:64] @ decode(b)[1].T) <= GEMM_TOLERANCE
    assert not d[64:].any()


def test_masked(device):
    a, b = on(device, (operand(V3_ACTIVATIONS, 3, 78, 256), operand(V3_WEIGHTS, 3, 136, 256)))
    counts, d = torch.tensor([5, 0, 70], device=device).int(), unwritten(device, 3, 78, 136)
    scales = deep_gemm.get_mn_major_tma_aligned_tensor(a.scales)
    assert scales.stride() == (160, 1, 80)
    deep_gemm.m_grouped_fp8_gemm_nt_masked((a.values, scales), pair(b), d, counts, 8)
    counted = torch.arange(78, device=device)[:, None] // 64 * 64 < counts[:, None, None]
    assert oracle.row_error(d, (decode(a) @ decode(b).mT).where(counted, 7)) <= GEMM_TOLERANCE
    with pytest.raises(ValueError, match=r"masked_m: expected shape .*from [ab]\[0\]"):
        deep_gemm.m_grouped_fp8_gemm_nt_masked(pair(a), pair(b), d, counts[1:], 8)


def test_plain_and_masked_in_bf16(device):
    a, b = on(device, (normal(2, 70, 96, dtype=BF16), normal(2, 40, 96, dtype=BF16)))
    expected, c = a.double() @ b.double().mT, normal(70, 40).to(device)
    d = torch.full_like(c, torch.nan)
    deep_gemm.bf16_gemm_nt(a[0], b[0], d, c)
    assert oracle.row_error(d, expected[0] + c) <= 1e-5
    d, counts = unwritten(device, 2, 70, 40), torch.tensor([70, 3], device=device).int()
    deep_gemm.m_grouped_bf16_gemm_nt_masked(a, b, d, counts, 8)
    expected[1, 64:] = 7
    assert oracle.row_error(d, expected) <= GEMM_TOLERANCE
    with pytest.raises(ValueError, match=r"\b[ab]: expected .* from [ab]\b"):
        deep_gemm.bf16_gemm_nt(a[0], b[0, :, :64], d[0])


def test_transformed_scales_give_the_recorded_product(device):
    call, theirs = recorded_call(device)
    (a, a_scales), (b, b_scales) = call["a"], call["b"]
    transform = deep_gemm.transform_sf_into_required_layout
    a_scales = transform(a_scales, *a.shape, (1, 128, 128), is_sfa=True)
    b_scales = transform(b_scales[None], *b.shape, (128, 128), num_groups=1)[0]
    assert a_scales.stride() == (1, deep_gemm.get_tma_aligned_size(10, 4)) == (1, 12)
    deep_gemm.fp8_fp4_gemm_nt((a, a_scales), (b, b_scales), call["d"])
    assert oracle.row_error(call["d"], theirs) <= GEMM_TOLERANCE
    with pytest.raises(ValueError, match=r"sf: expected shape \[1, 4\]"):
        transform(a_scales, *a.shape, (1, 128, 128), is_sfa=False)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("a", lambda a: a[0], TypeError, "a: expected a tuple"),
        ("a", lambda a: (a[0], a[1].int()), TypeError, r"a\[1\]: expected dtype torch.float32"),
        ("a", lambda a: (a[0].bfloat16(), a[1]), TypeError, r"a\[0\]: expected dtype"),
        ("b", lambda b: (b[0], b[1].T), ValueError, r"b\[1\]: .*\[3, 4\].*\[4, 3\]"),
        ("b", lambda b: (b[0].T.contiguous().T, b[1]), ValueError, r"b\[0\]: .*contiguous"),
        ("d", lambda d: d[:1].expand_as(d), ValueError, r"\bd: .*overlap"),
        ("d", lambda d: None, TypeError, "d: expected a PyTorch tensor"),
        ("c", lambda c: c[:1], ValueError, "c: expected shape"),
        ("c", torch.Tensor.float, TypeError, "c: expected dtype"),
        ("recipe", lambda _: (1, 128), TypeError, "recipe: expected a tuple of 3"),
        ("recipe_a", lambda _: (1, 128), TypeError, "recipe_b: expected a tuple of 2"),
    ],
)
def test_a_refusal_leaves_d_alone(name, spoil, error, message):
    call, theirs = recorded_call("cpu")
    call["c"] = theirs
    with pytest.raises(error, match=message):
        deep_gemm.fp8_gemm_nt(**call | {name: spoil(call.get(name))})
    assert (call["d"] == 7).all()


def einsum_call(device):
    """With the layouts that vLLM passes on Hopper: a and its scales lie group by group."""
    a, b = on(device, (operand(V3_ACTIVATIONS, 3, 9, 256), operand(V3_WEIGHTS, 3, 136, 256)))
    scales = deep_gemm.get_mn_major_tma_aligned_tensor(a.scales)
    call = {"a": (a.values.transpose(0, 1), scales.transpose(0, 1)), "b": pair(b)}
    expected = torch.einsum("hbr,hdr->bhd", decode(a), decode(b))
    return call | {"expr": "bhr,hdr->bhd", "d": unwritten(device, 9, 3, 136)}, expected


@pytest.mark.parametrize("adds", [False, True])
def test_fp8_einsum(device, adds):
    call, expected = einsum_call(device)
    c = 9 * normal(9, 3, 136, dtype=BF16).to(device) if adds else None
    assert deep_gemm.fp8_einsum(**call, c=c, recipe=(1, 128, 128)) is None
    assert oracle.row_error(call["d"], expected + c if adds else expected) <= GEMM_TOLERANCE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expr": "bhd,hdr->bhr"}, "expr: expected"),
        ({"use_128x4_sfd_layout": True}, "use_128x4_sfd_layout: expected False"),
        ({"recipe": (1, 1, 128), "c": normal(9, 3, 136, dtype=BF16)}, r"b\[1\]: expected shape"),
    ],
)
def test_fp8_einsum_refuses_before_it_writes(changes, message):
    call, _ = einsum_call("cpu")
    with pytest.raises(ValueError, match=message):
        deep_gemm.fp8_einsum(**call | changes)
    assert (call["d"] == 7).all()


@pytest.mark.parametrize("splits", [(), (1,), (5,)])
def test_the_mhc_product_sums_over_its_splits(device, splits):
    a, b = on(device, (normal(9, 1280, dtype=BF16), normal(24, 1280)))
    d, squares = (torch.full((*splits, *shape), 7.0, device=device) for shape in ((9, 24), (9,)))
    with pytest.raises(ValueError, match=r"b: expected shape .* from a"):
        deep_gemm.tf32_hc_prenorm_gemm(a, b[:, 1:], d, squares, *splits)
    assert (d == 7).all()
    deep_gemm.tf32_hc_prenorm_gemm(a, b, d, squares, *splits)
    assert oracle.row_error(d.view(-1, 9, 24).sum(0), a.double() @ b.double().T) <= 2e-5
    torch.testing.assert_close(squares.view(-1, 9).sum(0), a.float().square().sum(1))
