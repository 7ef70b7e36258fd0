"""Top-k, log-probabilities and argsort, against NumPy's stable sort and PyTorch's log_softmax."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fulmen
from fulmen._core.convert import to_numpy
from support import WIDE_FLOATS, each, integers, normal, on, same_bits, seed, through_numpy

SPECIAL = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-40, 1.0])
DISTRIBUTIONS = {
    "normal": lambda x: x,
    "tied": lambda x: x.round(),
    "clustered": lambda x: 1 + x.argsort() * 2.0**-23,
    "rising": lambda x: x.sort().values,
    "falling": lambda x: -x.sort().values,
    "mostly zero": lambda x: (x - 2).relu(),
    "not finite": lambda x: torch.where(x > 1, x, SPECIAL[torch.randint(len(SPECIAL), x.shape)]),
}
WIDTHS = st.integers(0, 70) | st.integers(0, 1100) | st.integers(0, 20_000)
COUNTS = st.integers(0, 12) | st.integers(0, 2500)


@st.composite
def rows(draw):
    seed(draw)
    x = normal(*draw(st.lists(st.integers(0, 3), max_size=2)), draw(WIDTHS))
    return DISTRIBUTIONS[draw(st.sampled_from(list(DISTRIBUTIONS)))](x).to(draw(WIDE_FLOATS))


def stable_order(x, descending):
    """NumPy puts NaN last, and takes -0 to equal +0."""
    keys = x.double().numpy()
    return torch.from_numpy(np.argsort(-keys if descending else keys, kind="stable")).int()


def expected_topk(x, k, lengths=None, largest=True, sorted=True):
    values = x.new_full((*x.shape[:-1], k), -math.inf if largest else math.inf)
    indices = torch.full(values.shape, -1, dtype=torch.int32)
    for row in np.ndindex(x.shape[:-1]):
        counted = x[row] if lengths is None else x[row][: max(lengths[row], 0)]
        best = stable_order(counted, largest)[:k]
        best = best if sorted else best.sort().values
        values[row][: len(best)], indices[row][: len(best)] = counted[best], best
    return values, indices


@given(rows(), COUNTS, st.booleans(), st.booleans(), st.booleans())
def test_topk_is_a_stable_sort(portable_backend, x, k, ragged, largest, by_rank):
    lengths = integers(-2, x.shape[-1] + 3, *x.shape[:-1]) if ragged else None
    call = {"x": x, "k": k, "lengths": lengths, "largest": largest, "sorted": by_rank}
    assert same_bits(portable_backend(fulmen.topk, **call), expected_topk(**call))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_topk_of_a_long_row(portable_backend, distribution):
    x = DISTRIBUTIONS[distribution](normal(140_000))
    assert same_bits(portable_backend(fulmen.topk, x=x, k=2048), expected_topk(x, 2048))


@given(rows(), COUNTS, st.booleans(), st.booleans(), st.booleans())
def test_topk_within_ranges(portable_backend, x, k, by_length, relative, by_rank):
    starts, bounds = integers(-2, x.shape[-1] + 3, 2, *x.shape[:-1])
    first = starts.clamp(0, x.shape[-1])
    ends = (first + bounds.clamp(min=0) if by_length else bounds).clamp(max=x.shape[-1])
    moved = x.gather(-1, (torch.arange(x.shape[-1]) + first[..., None]) % max(x.shape[-1], 1))
    values, indices = expected_topk(moved, k, ends - first, sorted=by_rank)
    indices += first[..., None] * (indices >= 0) * (not relative)
    call = {"starts": starts, "lengths" if by_length else "ends": bounds, "relative": relative}
    got = portable_backend(fulmen.topk, x=x, k=k, sorted=by_rank, **call)
    assert same_bits(got, (values, indices))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_topk_gives_slots_alone(backend, distribution):
    x = DISTRIBUTIONS[distribution](normal(2, 3, 40_000))
    starts, lengths = integers(0, 1000, 2, 3), integers(1000, 39_000, 2, 3)
    table = torch.randperm(2 * 700).view(2, 700)
    call = {"starts": starts, "lengths": lengths, "block_table": table, "page_size": 64}
    slots = backend(fulmen.topk, x=x, k=512, sorted=False, return_values=False, **call)
    for row in np.ndindex(2, 3):
        best = expected_topk(x[row][starts[row] :][: lengths[row]], 512, sorted=False)[1]
        assert slots[row].tolist() == (table[row[0], best // 64] * 64 + best % 64).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_table": torch.zeros(3, 9).int(), "page_size": 4}, "expected B = 2 from x"),
        ({"block_table": torch.zeros(2, 9).int()}, "page_size"),
        ({"page_size": 4}, "block_table"),
    ],
)
def test_topk_refuses_a_table_that_does_not_fit(options, message):
    with pytest.raises(ValueError, match=message):
        fulmen.topk(normal(2, 3, 20), 4, **options)


@given(rows(), st.booleans())
def test_argsort_is_stable(portable_backend, x, descending):
    order = portable_backend(fulmen.argsort, x=x, descending=descending)
    assert same_bits(order, stable_order(x, descending))


@given(rows(), COUNTS, st.floats(0.05, 20), st.booleans())
def test_logprobs_are_a_log_softmax(portable_backend, x, k, temperature, by_rank):
    x = x.nan_to_num(-math.inf, 3, -math.inf)
    x[..., :1] = 0.5  # log_softmax needs one finite logit
    call = {"logits": x, "k": k, "temperature": temperature, "sorted": by_rank}
    logprobs, indices, lse = portable_backend(fulmen.topk_logprobs, **call)
    assert same_bits(indices, expected_topk(x, k, sorted=by_rank)[1])
    scaled = x.double() / temperature
    padded = torch.nn.functional.pad(scaled.log_softmax(-1), (1, 0), value=-math.inf)
    expected = padded.gather(-1, indices.long() + 1), scaled.logsumexp(-1)
    torch.testing.assert_close(
        (logprobs, lse), each(torch.Tensor.float, expected), atol=2e-5, rtol=1e-5
    )


def test_each_row_has_its_temperature_and_length(portable_backend):
    logits, lengths = normal(2, 2, 50), integers(5, 50, 2, 2)
    temperatures = torch.tensor([[0.5, 0], [math.nan, 3]])
    call = {"lengths": lengths, "temperatures": temperatures, "temperature": 2}
    logprobs, _, _ = portable_backend(fulmen.topk_logprobs, logits=logits, k=5, **call)
    logits[torch.arange(50) >= lengths[..., None]] = -math.inf
    expected = (logits / torch.tensor([[0.5, 2], [2, 3]])[..., None]).log_softmax(-1)
    torch.testing.assert_close(logprobs, expected.topk(5).values)


@pytest.mark.parametrize("shape", [(40,), (2, 3, 40), (2, 0, 40)])
def test_numpy_takes_leading_dimensions(shape):
    call = {"x": normal(*shape), "k": 5, "lengths": integers(0, 40, *shape[:-1])}
    assert same_bits(through_numpy(fulmen.topk, **call), expected_topk(**call))


def test_an_input_may_have_any_leading_strides(device):
    x = normal(4, 3, 40)
    result = fulmen.topk(x.to(device).transpose(0, 1)[:, 1:], 5)
    assert same_bits(result, expected_topk(x.transpose(0, 1)[:, 1:], 5))


@pytest.mark.parametrize("shape", [(40,), (2, 3, 40)])
def test_out_is_written_through_leading_dimensions(device, shape):
    x = normal(*shape)
    out = torch.zeros(*shape[:-1], 9, device=device)[..., :5]
    version = out._version
    result = fulmen.topk(on(device, x), 5, out=(out, None))
    assert result[0] is out
    assert out._version > version
    assert same_bits(result, expected_topk(x, 5))


@pytest.mark.parametrize("convert", [torch.Tensor.detach, to_numpy])
def test_an_out_that_would_need_a_copy_is_refused(convert):
    x, out = each(convert, (normal(2, 3, 9), torch.zeros(2, 4, 9, dtype=torch.int32)))
    with pytest.raises(ValueError, match="out: expected indices whose leading dimensions"):
        fulmen.argsort(x, out=out[:, :3])
    assert not out.any()
