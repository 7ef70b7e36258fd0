"""The mixture-of-experts layer and its steps, against PyTorch in float64 and each other."""

import pytest
import torch

import fulmen
from experts import E4M3_NOISE, check_rows, checked_products, checked_rounding, first_steps
from fulmen._bench import moe_oracle, operands, oracle
from fulmen._bench.operands import INT4, MXFP4, V3_ACTIVATIONS, V3_WEIGHTS, decode
from support import (
    BF16,
    EXAMPLES,
    FP8,
    arrays_in,
    each,
    integers,
    layer_inputs,
    normal,
    on,
    operand,
    same_bits,
)

IDS = torch.tensor([[4, -1], [-1, 9], [7, 7], [5, 4]]).int()
# For the experts 4 to 7, each padded to a multiple of 2.
SERVED = {"experts": 4, "first_expert": 4, "alignment": 2}
ROWS, SOURCES = [[0, -1], [-1, -1], [4, 5], [2, 1]], {0: 0, 1: 3, 2: 3, 4: 2, 5: 2}


def filled(value, byte):
    return each(
        lambda array: torch.full_like(array.view(torch.uint8), byte).view(array.dtype), value
    )


def check_fp8_layer(got, inputs, gate_up=None):
    """Every row is within e4m3's noise of an oracle that keeps the hidden values, most match one
    that rounds its own, and nearly all one that takes ours. `gate_up` is the packed one, if any."""
    products, hidden = first_steps(inputs["x"], inputs["ids"], gate_up or inputs["gate_up"])
    got, inputs = on("cpu", (got, inputs))
    inputs["x"] = moe_oracle.through_fp8(inputs["x"])
    error = oracle.row_error(got, moe_oracle.layer(**inputs))
    assert error <= E4M3_NOISE, f"a row is {error:.2e} from the unrounded one"
    rounded = moe_oracle.layer(**inputs, round_hidden=moe_oracle.through_fp8)
    off = (got - rounded).norm(dim=1) > 1e-2 * rounded.norm(dim=1)
    assert off.sum() <= 1 + len(got) // 3, f"{off.sum()} rows are off by more than 1e-2"

    matrices = enumerate(decode(inputs["gate_up"]))

    def take_ours(_):
        expert, matrix = next(matrices)
        choices = torch.where(inputs["ids"] == expert)
        gated = checked_products(products[choices], inputs["x"][choices[0]] @ matrix.T)
        return checked_rounding(hidden[choices], moe_oracle.swiglu(gated))

    check_rows(got, moe_oracle.layer(**inputs, round_hidden=take_ours))


def test_weights_without_normalizing(portable_backend):
    logits = normal(5, 20)
    weights, ids = portable_backend(
        fulmen.moe_route, logits=logits, topk=3, score="softmax", normalize=False, scale=2.0
    )
    expected = (2 * logits.softmax(dim=1)).topk(3)
    assert torch.equal(ids.long(), expected.indices)
    torch.testing.assert_close(weights, expected.values)


@pytest.mark.parametrize("kind", ["array", "fp8", "fp4", "quantize"])
def test_permuted_rows_and_the_rows_that_no_choice_has(portable_backend, kind):
    x = meant = normal(4, 160, dtype=BF16)
    if kind in ("fp8", "fp4"):
        x = meant = operand(V3_ACTIVATIONS if kind == "fp8" else MXFP4, 4, 160)
    elif kind == "quantize":
        meant = fulmen.Operand(*fulmen.quantize(x, block_size=128, power_of_two=True), (1, 128))
    options = {"quantize": True, "power_of_two": True} if kind == "quantize" else {}
    arguments = {"x": x, "ids": IDS, **SERVED, **options}
    new, *numbers = portable_backend(fulmen.moe_permute, **arguments)
    assert [part.tolist() for part in numbers] == [ROWS, [2, 4, 4, 6], [2, 1, 0, 2]]
    given, *_ = portable_backend(fulmen.moe_permute, **arguments, out=(filled(new, 7), *[None] * 3))
    for got, byte in ((new, 0), (given, 7)):
        expected = filled(got, byte)
        for target, source in zip(arrays_in(expected), arrays_in(meant), strict=True):
            target[list(SOURCES)] = source[list(SOURCES.values())]
        assert same_bits(got, expected)


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("grouping", ["group_ends", "group_counts"])
def test_swiglu_leaves_out_rows(portable_backend, quantize, grouping):
    x = normal(2, 4, 512, dtype=BF16)
    x, groups = (x, [4, 1]) if grouping == "group_counts" else (x.flatten(0, 1), [2, 5])
    expected = moe_oracle.swiglu(x.double())
    expected.view(8, -1)[5:] = 0
    x.view(8, -1)[5:] = torch.nan
    options = {grouping: torch.tensor(groups).int(), "quantize": quantize}
    got = portable_backend(fulmen.swiglu, x=x, **options)
    if quantize:
        checked_rounding(decode(got), expected)
    assert oracle.row_error(decode(got) if quantize else got, expected) <= (
        E4M3_NOISE if quantize else 4e-3
    )


def test_unpermute(portable_backend):
    x, weights, addend = normal(6, 90, dtype=BF16), normal(4, 2), normal(4, 90)
    rows = torch.tensor(ROWS).int()
    terms = x[rows] * weights.where(rows >= 0, 0)[..., None]
    arguments = {"x": x, "rows": rows, "weights": weights, "addend": addend}
    got = portable_backend(fulmen.moe_unpermute, **arguments, out=torch.empty(4, 90))
    assert torch.equal(got, terms[:, 0] + terms[:, 1] + addend)


@pytest.mark.parametrize("tokens", [0, 1, 150])
@pytest.mark.parametrize(
    ("format", "activations"),
    [(V3_WEIGHTS, None), (MXFP4, "e4m3"), (MXFP4, None), (INT4, None), (operands.BF16, None)],
    ids=str,
)
def test_the_layer(device, tokens, format, activations):
    inputs = layer_inputs(tokens, format, inner=256)
    got = fulmen.moe_layer(**on(device, inputs), activations=activations).cpu()
    assert (got.dtype, got.shape) == (BF16, inputs["x"].shape)
    if "e4m3" in (format.values, activations):
        check_fp8_layer(got, on(device, inputs))
    else:
        expected = moe_oracle.layer(**inputs, round_hidden=lambda x: x.bfloat16().double())
        assert oracle.row_error(got, expected) <= 4e-3


def test_weights_that_are_slightly_off_are_noticed():
    inputs = layer_inputs(40)
    got = fulmen.moe_layer(**inputs | {"weights": 1.007 * inputs["weights"]})
    with pytest.raises(AssertionError, match="of 40 rows are off"):
        check_fp8_layer(got, inputs)


def test_hidden_values_that_are_slightly_off_are_noticed():
    x = normal(4, 512, dtype=BF16)
    with pytest.raises(AssertionError, match="rounding is off"):
        checked_rounding(
            1.01 * decode(fulmen.swiglu(x, quantize=True)), moe_oracle.swiglu(x.double())
        )


@pytest.mark.parametrize("format", [V3_WEIGHTS, MXFP4], ids=str)
@pytest.mark.parametrize("count", [9, 400])
def test_the_layer_is_its_steps(device, format, count):
    x, weights, ids, gate_up, down = on(device, layer_inputs(count, format)).values()
    options = {"limit": 0.5, "power_of_two": True}
    tokens, rows, ends, _ = fulmen.moe_permute(x, ids, 4, quantize=True, power_of_two=True)
    gated = fulmen.gemm(tokens, gate_up, group_ends=ends, batch_invariant=True)
    hidden = fulmen.swiglu(gated, group_ends=ends, quantize=True, **options)
    outputs = fulmen.gemm(hidden, down, group_ends=ends, batch_invariant=True)
    expected = fulmen.moe_unpermute(outputs, rows, weights, addend=x)
    options |= {"addend": x, "activations": "e4m3", "batch_invariant": True}
    for given in (x, fulmen.quantize_operand(x, "e4m3", (1, 128), power_of_two=True)):
        assert same_bits(fulmen.moe_layer(given, weights, ids, gate_up, down, **options), expected)


@pytest.mark.parametrize("format", [V3_WEIGHTS, MXFP4], ids=str)
def test_packed_experts(device, format):
    inputs = on(device, layer_inputs(format=format, hidden=384))
    packed = {name: fulmen.pack(inputs[name]) for name in ("gate_up", "down")}
    got = fulmen.moe_layer(**inputs | packed, activations="e4m3")
    check_fp8_layer(got, inputs, packed["gate_up"])
    with pytest.raises(ValueError, match=r"gate_up: expected shape \(\.\.\., 256, 352\) from"):
        fulmen.moe_layer(**inputs | packed | {"x": inputs["x"][:, :352]})


def test_experts_split_over_two_calls_add_up(device):
    x, weights, ids, *experts = on(device, layer_inputs()).values()

    def run(first, end, addend=None):
        some = (weight.map(lambda array: array[first:end]) for weight in experts)
        options = {"first_expert": first, "addend": addend, "batch_invariant": True}
        return fulmen.moe_layer(x, weights, ids, *some, **options, out=x.float())

    torch.testing.assert_close(run(1, 4, run(0, 1)), run(0, 4))


@pytest.mark.parametrize("tokens", [5, 300])
def test_one_graph_serves_any_routing(gpu, tokens):
    inputs = on(gpu, layer_inputs(tokens))
    logits = normal(tokens, 4).to(gpu)

    def step():
        inputs["weights"], inputs["ids"] = fulmen.moe_route(logits, 2)
        return fulmen.moe_layer(**inputs)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for favour in (0, 99, -99):
        logits.normal_()[:, 1:3] += favour
        graph.replay()
        assert same_bits(captured, step())
        check_fp8_layer(captured, inputs)


@pytest.mark.parametrize(
    ("operation", "changes", "error", "message"),
    [
        ("moe_route", {"score": "tanh"}, ValueError, "score: expected one of sigmoid"),
        ("moe_route", {"groups": 5}, ValueError, "groups: expected"),
        ("moe_route", {"keep_groups": 0}, ValueError, "keep_groups: expected at least 1"),
        ("moe_route", {"topk": 9}, ValueError, "keep_groups"),
        ("moe_route", {"scale": 0}, ValueError, "scale: expected a positive"),
        ("moe_route", {"tokens": integers(0, 9, 5)}, ValueError, "table|tokens"),
        ("moe_permute", {"ids": IDS}, ValueError, "x: expected shape"),
        ("moe_permute", {"x": normal(5, 256)}, ValueError, "quantize: expected False"),
        (
            "moe_permute",
            {"x": operand(V3_WEIGHTS, 5, 256), "quantize": False},
            ValueError,
            "x: .* one row",
        ),
        ("moe_permute", {"alignment": 0}, ValueError, "alignment: expected at least 1"),
        ("moe_permute", {"out": (normal(15, 256), *[None] * 3)}, TypeError, "out: .* an Operand"),
        (
            "moe_permute",
            {"out": (normal(15, 256, dtype=FP8), *[None] * 3), "quantize": False},
            ValueError,
            "out: .* x's dtype",
        ),
        ("swiglu", {"x": normal(5, 9, dtype=BF16)}, ValueError, "9"),
        ("swiglu", {"limit": 0}, ValueError, "limit: expected a positive"),
        ("swiglu", {"out": operand(operands.MXFP8, 5, 256)}, ValueError, r"out: .*\(1, 128\)"),
        ("moe_unpermute", {"weights": normal(5, 2)}, ValueError, "weights: expected shape"),
        ("moe_layer", {"x": operand(operands.MXFP8, 9, 256)}, ValueError, r"x: .*\(1, 128\)"),
        ("moe_layer", {"x": normal(9, 256, dtype=FP8)}, ValueError, "x_scales: "),
        ("moe_layer", {"weights": integers(0, 4, 9, 3)}, ValueError, "weights: expected dtype"),
        ("moe_layer", {"down": operand(V3_WEIGHTS, 4, 256, 256)}, ValueError, r"down\.values: "),
        ("moe_layer", {"activations": "fp4"}, ValueError, "activations: expected one of"),
    ],
)
def test_refusals(operation, changes, error, message):
    with pytest.raises(error, match=message):
        getattr(fulmen, operation)(**EXAMPLES[operation]() | changes)
