"""Convolutions, contractions and reductions against PyTorch in float64."""

import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import fulmen
from fulmen import Epilogue
from fulmen._bench.tensor_formulas import ACTIVATIONS, REDUCTIONS, conv, finish
from support import BF16, FP8, WIDE_FLOATS, normal, same_bits, seed

F16, F32, I8, E5M2 = torch.float16, torch.float32, torch.int8, torch.float8_e5m2
DTYPES = [BF16, F16, F32, FP8, E5M2, I8]
SIZES = st.sampled_from([1, 2, 3, 8, 16, 17])


def array(draw, device, dtype, *shape):
    """Dense, sliced or permuted."""
    layout = draw(st.sampled_from(["dense", "dense", "sliced", "permuted"]))
    order = draw(st.permutations(range(len(shape)))) if layout == "permuted" else range(len(shape))
    grown = [shape[d] + (layout == "sliced") for d in order]
    whole = (torch.randn(grown) * (8 if dtype == I8 else 1)).to(dtype).to(device)
    whole = whole.permute([list(order).index(d) for d in range(len(shape))])
    return whole[tuple(slice((layout == "sliced" and 1) or 0, None) for _ in shape)]


def broadcast(draw, device, shape):
    sizes = [size if draw(st.booleans()) else 1 for size in shape]
    return array(
        draw, device, draw(st.sampled_from(DTYPES)), *sizes[draw(st.integers(0, len(shape))) :]
    )


def epilogue(draw, device, shape):
    names = draw(st.sets(st.sampled_from(["addend", "bias", "multiplier"])))
    arrays = {name: broadcast(draw, device, shape) for name in sorted(names)}
    for name in sorted(
        draw(st.sets(st.sampled_from(["input_scale", "weight_scale", "out_scale"])))
    ):
        arrays[name] = broadcast(draw, device, shape).float().abs() + 0.5
    return Epilogue(
        **arrays,
        scale=draw(st.sampled_from([1.0, -0.125])),
        addend_scale=draw(st.sampled_from([1.0, 0.0, 2.5])),
        activation=draw(st.sampled_from([None, "relu", "leaky_relu"])),
        invert_scales=draw(st.booleans()),
    )


def check(got, expected):
    """Each element within its own rounding, and fp32's error of the largest."""
    assert got.shape == expected.shape
    largest = float(expected.abs().max()) if expected.numel() else 0
    rounding = torch.finfo(got.dtype).eps
    torch.testing.assert_close(got.double(), expected, rtol=rounding, atol=1e-5 * (largest + 1))


def run(backend, operation, *operands, in_fp32, **options):
    """Hopper's kernel has no fp32, and nothing depthwise."""
    if in_fp32 and backend.name == "sm90":
        with pytest.raises(ValueError, match="sm90 needs"):
            operation(*operands, **options, backend="sm90")
    return operation(*operands, **options, backend=(backend.portable if in_fp32 else backend).name)


def product_type(*dtypes):
    if F32 in dtypes or {BF16, F16} <= set(dtypes):
        return F32
    return F16 if F16 in dtypes else BF16


@given(st.data())
def test_a_convolution(backend, data):
    draw, device = data.draw, backend.device
    seed(draw)
    spatial, dtype = draw(st.integers(1, 3)), draw(st.sampled_from(DTYPES))

    def each(least, most):
        return [draw(st.integers(least, most)) for _ in range(spatial)]

    options = {
        "stride": each(1, 3),
        "padding": each(0, 2),
        "dilation": each(1, 2),
        "groups": draw(SIZES),
    }
    size, taps = each(3, 7), each(1, 3)
    assume(
        all(
            s + 2 * p > d * (t - 1)
            for s, p, d, t in zip(size, options["padding"], options["dilation"], taps, strict=True)
        )
    )
    channels, filters = (1, 1) if draw(st.integers(0, 3)) == 3 else (draw(SIZES), draw(SIZES))
    x = array(draw, device, dtype, draw(st.integers(1, 3)), *size, options["groups"] * channels)
    weight = array(draw, device, dtype, options["groups"] * filters, *taps, channels)
    sums = conv(x.cpu().double(), weight.cpu().double(), **options).to(device)
    e, out = (
        epilogue(draw, device, sums.shape),
        array(draw, device, draw(st.sampled_from([F32, BF16])), *sums.shape),
    )
    portable = dtype == F32 or channels == filters == 1
    check(
        run(
            backend,
            fulmen.grouped_conv,
            x,
            weight,
            in_fp32=portable,
            **options,
            epilogue=e,
            out=out,
        ),
        finish(sums, e),
    )


@given(st.data())
def test_a_contraction(backend, data):
    draw, device = data.draw, backend.device
    seed(draw)
    batch, rows, columns, depth = (
        letters[: draw(st.integers(0, 2))] for letters in ("gh", "mM", "nN", "kK")
    )
    terms = [
        "".join(draw(st.permutations(term)))
        for term in (batch + rows + depth, batch + columns + depth, batch + rows + columns)
    ]
    assume(all(terms))
    sizes = {letter: draw(SIZES) for letter in batch + rows + columns + depth}
    assume(math.prod(sizes.values()) < 1 << 19)
    shapes = [[sizes[letter] for letter in term] for term in terms]
    dtypes = [draw(st.sampled_from(DTYPES)) for _ in "ab"]
    operands = [
        array(draw, device, dtype, *shape) for dtype, shape in zip(dtypes, shapes, strict=False)
    ]
    more, combined = {}, []
    for name, x in zip("ab", operands, strict=True):
        value = x.float()
        for role, function in (("addend", torch.add), ("multiplier", torch.mul)):
            if draw(st.integers(0, 2)) == 2:
                more[f"{name}_{role}"] = broadcast(draw, device, x.shape)
                value = function(value, more[f"{name}_{role}"].float())
        combined.append(value.to(product_type(*dtypes)).double())
    equation = "{},{}->{}".format(*terms)
    e, out = (
        epilogue(draw, device, shapes[2]),
        array(draw, device, draw(st.sampled_from([F32, BF16])), *shapes[2]),
    )
    wanted = ("max", "sum")
    got, *reduced = run(
        backend,
        fulmen.contract,
        equation,
        *operands,
        in_fp32=product_type(*dtypes) == F32,
        **more,
        epilogue=e,
        row_reductions=wanted,
        out=(out, None, None),
    )
    check(got, finish(torch.einsum(equation, *combined), e))
    for name, ours in zip(wanted, reduced, strict=True):
        check(ours, REDUCTIONS[name](got.double(), -1))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(backend, activation):
    values = torch.cat([torch.linspace(-9, 9, 73), torch.tensor([-200, 200, math.nan])])
    a, e = values[:, None].to(backend.device, BF16), Epilogue(activation=activation)
    out = torch.empty(76, 3, device=backend.device)
    fulmen.contract(
        "mk,nk->mn", a, torch.ones_like(a[:3]), epilogue=e, out=out, backend=backend.name
    )
    torch.testing.assert_close(out, finish(a.double().expand(-1, 3), e).float(), equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "largest"), [(I8, 127), (FP8, 448), (E5M2, 57344), (F16, math.inf)]
)
def test_results_round_to_even_and_saturate(backend, dtype, largest):
    a = torch.tensor(
        [[0.5], [1.5], [2.5], [-3.5], [1e6], [math.nan]], dtype=BF16, device=backend.device
    )
    out = torch.empty(6, 4, dtype=dtype, device=backend.device)
    fulmen.contract("mk,nk->mn", a, torch.ones_like(a[:4]), out=out, backend=backend.name)
    expected = [0, 2, 2, -4, 127, 0] if dtype == I8 else [0.5, 1.5, 2.5, -3.5, largest, math.nan]
    torch.testing.assert_close(
        out.cpu().float()[:, 3], torch.tensor(expected).float(), equal_nan=True
    )


def test_int8_sums_are_exact(backend):
    x, weight = (
        torch.randint(-128, 128, shape, dtype=I8) for shape in [(2, 9, 9, 96), (40, 3, 3, 96)]
    )
    assert same_bits(
        backend(fulmen.grouped_conv, x=x, weight=weight),
        conv(x.double(), weight.double()).float().contiguous(),
    )


@pytest.mark.parametrize("channels", [1, 3, 8])
def test_a_nan_stays_in_its_group_and_its_window(portable_backend, channels):
    x, weight = (
        normal(2, 9, 9, 4 * channels, dtype=BF16),
        normal(4 * channels, 3, 3, channels, dtype=BF16),
    )
    x[1, 0, 8, channels] = math.nan
    expected = torch.zeros(x.shape, dtype=torch.bool)
    expected[1, :2, 7:, channels : 2 * channels] = True
    assert torch.equal(
        portable_backend(fulmen.grouped_conv, x=x, weight=weight, groups=4, padding=1).isnan(),
        expected,
    )


def test_a_large_batch_of_dot_products_needs_little_memory(backend):
    a, b = torch.randint(-3, 4, (2, 140000, 8)).to(backend.device, BF16)
    assert same_bits(fulmen.contract("gk,gk->g", a, b, backend=backend.name), (a * b).sum(dim=1))
    assert fulmen.plan(fulmen.contract, "gk,gk->g", a, b, threads=2).workspace_bytes < 32 << 20


def test_empty_products(backend):
    def ones(*shape):
        return torch.ones(shape, dtype=BF16, device=backend.device)

    options = {"epilogue": Epilogue(bias=ones(5)), "backend": backend.name}
    assert torch.equal(fulmen.contract("mk,nk->mn", ones(3, 0), ones(5, 0), **options), ones(3, 5))
    assert torch.equal(fulmen.grouped_conv(ones(2, 4, 0), ones(5, 3, 0), **options), ones(2, 2, 5))
    assert torch.equal(
        fulmen.grouped_conv(ones(2, 0, 3), ones(5, 3, 3), padding=2, **options), ones(2, 2, 5)
    )
    assert fulmen.grouped_conv(ones(0, 4, 3), ones(5, 3, 3), **options).shape == (0, 2, 5)
    assert torch.equal(
        fulmen.chained_matmul(ones(1, 3, 2), ones(1, 2, 0), ones(1, 0, 5), **options), ones(1, 3, 5)
    )
    _, sums = fulmen.contract(
        "mk,nk->mn", ones(3, 4), ones(0, 4), row_reductions=["sum"], backend=backend.name
    )
    assert sums.tolist() == [0, 0, 0]


@pytest.mark.parametrize("sizes", [(3, 17, 5, 33, 9), (7, 700, 1, 4096, 1), (1, 4300, 1, 4096, 2)])
def test_chained_products(backend, sizes):
    """The last two take several pieces of the batch, and of the rows."""
    batch, m, k, n, o = sizes
    if backend.name == "reference" and m > 100:
        pytest.skip("too slow for the reference")

    def small(*shape):
        return torch.randint(-3, 4, shape).to(backend.device, BF16)

    a, b, c = small(batch, m, k), small(batch, k, n), small(batch, n, o)
    first, second = (
        Epilogue(addend=small(batch, m, 1), bias=small(n), activation="relu"),
        Epilogue(addend=small(batch, m, o)),
    )
    got = fulmen.chained_matmul(
        a, b, c, hidden_epilogue=first, epilogue=second, backend=backend.name
    )
    assert same_bits(got, finish(finish(a.float() @ b.float(), first) @ c.float(), second).to(BF16))


def check_reductions(backend, x, axes):
    names = tuple(reversed(REDUCTIONS))
    for name, got in zip(
        names, fulmen.reduce(x, names, axes=axes, backend=backend.name), strict=True
    ):
        check(got, REDUCTIONS[name](x.double(), axes))


@given(st.data())
def test_reductions(portable_backend, data):
    seed(data.draw)
    shape = data.draw(st.lists(st.sampled_from([1, 2, 7, 8, 24, 65]), min_size=1, max_size=4))
    assume(math.prod(shape) < 1 << 18)
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    check_reductions(
        portable_backend,
        array(data.draw, portable_backend.device, data.draw(WIDE_FLOATS), *shape),
        axes,
    )


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 1 << 20), 1), ((1 << 18, 8), 0), ((1 << 18, 8), 1), ((300001, 3), 0), ((700, 4104), 0)],
)
def test_long_and_short_axes(portable_backend, shape, axis):
    check_reductions(
        portable_backend, (normal(*shape) + 1).to(portable_backend.device, BF16), (axis,)
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_of_nan_and_of_nothing(portable_backend, axis):
    x, names = normal(40, 40), tuple(REDUCTIONS)
    x[3, 3], x[5, 5] = math.nan, -math.inf
    for name, got in zip(
        names, portable_backend(fulmen.reduce, x=x, reductions=names, axes=axis), strict=True
    ):
        torch.testing.assert_close(got, REDUCTIONS[name](x, axis), equal_nan=True)
    got = portable_backend(fulmen.reduce, x=x.narrow(axis, 0, 0), reductions=names, axes=axis)
    torch.testing.assert_close(
        torch.stack(got)[:, 7], torch.tensor([0, math.nan, -math.inf, math.inf, 0]), equal_nan=True
    )


X, WEIGHT, MATRIX = torch.ones(1, 5, 5, 6), torch.ones(4, 3, 3, 6), torch.ones(4, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fulmen.grouped_conv(X, WEIGHT, groups=4), "groups: expected a divisor"),
        (lambda: fulmen.grouped_conv(X, WEIGHT, groups=2), "weight: expected a last dimension"),
        (
            lambda: fulmen.grouped_conv(X, WEIGHT, dilation=3),
            "weight: expected dimension 1 to span",
        ),
        (lambda: fulmen.grouped_conv(X, WEIGHT[0]), "weight: expected as many dimensions"),
        (lambda: fulmen.grouped_conv(MATRIX, MATRIX), "x: expected .N, spatial"),
        (lambda: fulmen.grouped_conv(X, WEIGHT, stride=0), "stride: expected at least 1"),
        (
            lambda: fulmen.grouped_conv(X, WEIGHT, padding=(1, 1, 1)),
            "padding: expected one number or 2",
        ),
        (lambda: fulmen.grouped_conv(X, WEIGHT, padding=1 << 21), r"padding\[0\]: expected 0 to"),
        (lambda: fulmen.grouped_conv(X, WEIGHT, padding=1 << 20), "in out's positions"),
        (
            lambda: fulmen.grouped_conv(X, WEIGHT, out=X.clone()),
            r"out: expected .* shape \[1, 3, 3, 4\]",
        ),
        (
            lambda: fulmen.grouped_conv(X, WEIGHT, epilogue=Epilogue(bias=MATRIX)),
            "bias: expected a shape",
        ),
        (lambda: fulmen.grouped_conv(X, WEIGHT, epilogue=Epilogue(scale=0)), "scale: expected"),
        (
            lambda: fulmen.grouped_conv(X, WEIGHT, epilogue=Epilogue(activation="clip", alpha=7)),
            "alpha: expected",
        ),
        (
            lambda: fulmen.grouped_conv(X, WEIGHT, epilogue=Epilogue(activation="mish")),
            "activation: expected",
        ),
        (lambda: fulmen.contract("mk,nk", MATRIX, MATRIX), "equation: expected one like"),
        (lambda: fulmen.contract("mm,nm->n", MATRIX, MATRIX), "'m' twice in a"),
        (lambda: fulmen.contract("mk,nj->mn", MATRIX, MATRIX), "'k' only in a"),
        (lambda: fulmen.contract("mk,kn->mn", MATRIX, MATRIX), "b: expected k = 6 as in a, got 4"),
        (
            lambda: fulmen.contract("gmk,nk->gmn", MATRIX, MATRIX),
            'a: expected the dimensions "gmk"',
        ),
        (
            lambda: fulmen.contract("mk,nk->mn", MATRIX, MATRIX, a_addend=MATRIX.T),
            "a_addend: expected",
        ),
        (lambda: fulmen.chained_matmul(X[0], X[0], X[0]), "b: expected shape"),
        (lambda: fulmen.reduce(X, ["median"]), "reductions: expected one of"),
        (lambda: fulmen.reduce(X, ["sum"], axes=4), "axes: expected at most 3"),
        (lambda: fulmen.reduce(X, ["sum"], axes=(3, -1)), "axes: expected each axis once"),
    ],
)
def test_what_is_impossible_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
