"""RMSNorm, RoPE, mHC and the grouped projection, against transformers' DeepSeek-V4."""

from functools import cache, partial
from importlib import import_module

import pytest
import torch

import fulmen
from fulmen._bench import oracle
from fulmen._bench.operands import MXFP8, V3_ACTIVATIONS, V3_WEIGHTS, decode
from models import transformers
from support import BF16, EXAMPLES, GEMM_TOLERANCE, integers, normal, on, operand, same_bits

v4 = import_module("transformers.models.deepseek_v4.modeling_deepseek_v4")

TOLERANCES = {torch.float32: 3e-5, BF16: 4e-3, torch.float16: 5e-4}
DIM = 136
V4_ROPE = {"interleaved": True, "trailing": True}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@cache
def config(**changes):
    return transformers.AutoConfig.for_model("deepseek_v4", hidden_size=DIM, **changes)


def randomized(module):
    for parameter in module.parameters():
        parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1)
    return module


def check(got, expected, dtype=torch.float32):
    assert (got.dtype, got.shape) == (dtype, expected.shape)
    assert oracle.row_error(got, expected) <= TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_rms_norm_with_a_weight_and_a_residual(portable_backend, dtype):
    norm = randomized(v4.DeepseekV4RMSNorm(DIM, eps=0.1))
    x, residual = (normal(2, 3, DIM, dtype=dtype) for _ in range(2))
    got, total = portable_backend(
        fulmen.rms_norm, x=x, weight=norm.weight, epsilon=0.1, residual=residual
    )
    assert torch.equal(total, x + residual)
    check(got, norm(total.float()), dtype)


def test_rms_norm_of_transposed_heads_in_place(device):
    q = normal(2, 5, 3, 512, dtype=BF16).to(device).transpose(1, 2)
    expected = v4.DeepseekV4UnweightedRMSNorm()(q.float())
    assert fulmen.rms_norm(q, out=q) is q
    check(q, expected, BF16)


@pytest.mark.parametrize("name", ["rms_norm", "rope"])
@pytest.mark.parametrize(
    ("block_size", "scales"),
    [(128, {}), (64, {"power_of_two": True}), (32, {"scale_format": "ue8m0"})],
)
def test_a_quantized_result_is_the_operand_of_the_plain_one(device, name, block_size, scales):
    operation = getattr(fulmen, name)
    arguments = on(device, EXAMPLES[name]()) | {"quantize": False}
    arguments.pop("residual", None)
    expected = fulmen.quantize_operand(operation(**arguments), "e4m3", (1, block_size), **scales)
    got = operation(**arguments | {"quantize": True}, block_size=block_size, **scales)
    assert same_bits(got, expected)


@pytest.mark.parametrize("inverse", [False, True])
def test_rope_of_a_batch(portable_backend, inverse):
    x, angles, positions = normal(2, 3, 4, 512), 9 * normal(20, 32), torch.randint(20, (2, 3))
    cos, sin = angles.cos(), angles.sin()
    theirs = (
        table[positions].repeat_interleave(2, -1) for table in (cos, -sin if inverse else sin)
    )
    expected = v4.apply_rotary_pos_emb(x, *theirs, unsqueeze_dim=2)
    tables = {"cos": cos, "sin": sin, "positions": positions}
    check(portable_backend(fulmen.rope, x=x, inverse=inverse, **tables, **V4_ROPE), expected)


def test_rope_with_v4s_head_norm(portable_backend):
    x, angles = normal(3, 4, 512), 9 * normal(3, 32)
    theirs = (table[None].repeat_interleave(2, -1) for table in (angles.cos(), angles.sin()))
    normed = torch.nn.functional.rms_norm(x, [512], eps=0.1)
    expected = v4.apply_rotary_pos_emb(normed[None], *theirs, unsqueeze_dim=2)[0]
    options = {"cos": angles.cos(), "sin": angles.sin(), "normalize": True, "epsilon": 0.1}
    check(portable_backend(fulmen.rope, x=x, **options, **V4_ROPE), expected)


@pytest.mark.parametrize("normalize", [False, True])
def test_rope_and_append_is_what_precedes_v4s_attention(device, normalize):
    q, kv, weight, angles = normal(2, 3, 4, 512), normal(2, 3, 512), normal(512), 9 * normal(20, 32)
    positions, slots = torch.randint(20, (2, 3)), torch.randperm(8)[:6].view(2, 3)
    tables = angles.cos(), angles.sin()
    theirs = [table[positions].repeat_interleave(2, -1) for table in tables]
    norm = partial(torch.nn.functional.rms_norm, normalized_shape=[512], eps=0.1)
    cache = torch.zeros(2, 4, 512, dtype=BF16)
    inputs = on(device, (q, kv, cache, slots, *tables, positions))
    got, written = fulmen.rope_and_append(
        *inputs, normalize=normalize, kv_weight=weight.to(device), epsilon=0.1
    )
    assert written is inputs[2]
    check(got.cpu(), v4.apply_rotary_pos_emb(norm(q) if normalize else q, *theirs, unsqueeze_dim=2))
    rows = v4.apply_rotary_pos_emb(norm(kv, weight=weight)[:, :, None], *theirs, unsqueeze_dim=2)
    check(written.cpu().flatten(0, 1)[slots], rows[:, :, 0], BF16)


def test_rope_of_halves_is_llamas():
    llama = import_module("transformers.models.llama.modeling_llama")
    x, angles = normal(5, 3, 48), normal(5, 24)
    doubled = angles.repeat(1, 2)
    expected, _ = llama.apply_rotary_pos_emb(x, x, doubled.cos(), doubled.sin())
    check(fulmen.rope(x, angles.cos(), angles.sin()), expected)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("trailing", [False, True])
def test_rope_in_place_agrees_with_the_indexers_at_any_position(device, interleaved, trailing):
    x, cos, sin = on(device, (normal(4, 3, 128, dtype=BF16), normal(9, 32), normal(9, 32)))
    positions = torch.tensor([8, -1, 9, 2**32], device=device)
    options = {"positions": positions, "interleaved": interleaved, "trailing": trailing}
    expected, _ = fulmen.indexer_prepare_q(x, format="bf16", cos=cos, sin=sin, **options)
    fulmen.rope(x, cos, sin, out=x, **options)
    torch.testing.assert_close(x, expected, rtol=0, atol=0, equal_nan=True)


def weights_of(connection):
    return {name: getattr(connection, name) for name in ("fn", "scale", "base")}


def expanded(streams, x, post, comb):
    """As in DeepseekV4DecoderLayer."""
    return post.unsqueeze(-1) * x.unsqueeze(-2) + comb.mT @ streams


@pytest.mark.parametrize(
    ("dtype", "count", "iterations", "epsilon"),
    [(BF16, 4, 20, 1e-6), (torch.float32, 4, 1, 0.01), (torch.float16, 2, 3, 1e-6)],
)
def test_mhc_around_a_sublayer(portable_backend, dtype, count, iterations, epsilon):
    settings = config(
        hc_mult=count, hc_sinkhorn_iters=iterations, hc_eps=epsilon, rms_norm_eps=9 * epsilon
    )
    connection = randomized(v4.DeepseekV4HyperConnection(settings))
    streams = normal(2, 3, count, DIM, dtype=dtype)
    options = {"iterations": iterations, "epsilon": epsilon, "norm_epsilon": 9 * epsilon}
    x, _, post, comb = portable_backend(
        fulmen.mhc_pre, streams=streams, **weights_of(connection), **options
    )
    their_post, their_comb, their_x = connection(streams.float())
    check(x, their_x, dtype)
    check(post, their_post)
    check(comb, their_comb)
    got = portable_backend(fulmen.mhc_post, streams=streams, x=x, post=post, comb=comb)
    check(got, expanded(streams.float(), x.float(), their_post, their_comb), dtype)


def test_v41_collapses_with_the_previous_sublayers_pre(device):
    """V4's own collapse shows what `pre` is, though transformers does not return it."""
    streams = normal(1, 5, 4, DIM).to(device)
    previous = torch.eye(4, device=device)[0].expand(1, 5, 4)
    for _ in range(2):
        connection = randomized(v4.DeepseekV4HyperConnection(config())).to(device)
        their_post, their_comb, collapsed = connection(streams)
        x, pre, post, comb = fulmen.mhc_pre(
            streams, **weights_of(connection), previous_pre=previous
        )
        check(x, (previous[..., None] * streams).sum(2))
        check(fulmen.mhc_collapse(streams, pre), collapsed)
        expected = expanded(streams, x.tanh(), their_post, their_comb)
        check(fulmen.mhc_post(streams, x.tanh(), post, comb, out=streams), expected)
        previous = pre


def test_v4s_head(portable_backend):
    head, streams = randomized(v4.DeepseekV4HyperHead(config())), normal(2, 3, 4, DIM, dtype=BF16)
    weights = {"fn": head.hc_fn, "scale": head.hc_scale, "base": head.hc_base}
    check(
        portable_backend(fulmen.mhc_head, streams=streams, **weights), head(streams.float()), BF16
    )


@pytest.mark.parametrize("tokens", [0, 1, 9])
def test_the_output_projection(device, tokens):
    linear = randomized(v4.DeepseekV4GroupedLinear(512, 3 * 40, 3)).to(device, BF16)
    heads = normal(tokens, 6, 256, dtype=BF16).to(device)
    got = fulmen.grouped_linear(heads, linear.weight.view(3, 40, 512))
    assert got.shape == (tokens, 3, 40)
    if tokens:
        check(got, linear.float()(heads.float().view(tokens, 3, 512)), BF16)


@pytest.mark.parametrize(
    ("weights", "scales"), [(V3_WEIGHTS, {}), (MXFP8, {"block_size": 32, "scale_format": "ue8m0"})]
)
def test_attentions_output_goes_through_rope_to_the_projection(device, weights, scales):
    x, cos, sin = on(device, (normal(9, 6, 256, dtype=BF16), normal(9, 32), normal(9, 32)))
    a = fulmen.rope(x, cos, sin, inverse=True, quantize=True, **V4_ROPE, **scales)
    b = on(device, operand(weights, 3, 136, 512))
    expected = torch.einsum("tgk,gnk->tgn", decode(a).view(9, 3, 512), decode(b))
    for stored in (b, fulmen.pack(b)):
        assert oracle.row_error(fulmen.grouped_linear(a, stored), expected) <= GEMM_TOLERANCE


STACK = normal(6, 200, dtype=BF16)
REFUSALS = [
    ("rms_norm", {"epsilon": 0}, "epsilon: expected a positive"),
    ("rms_norm", {"weight": normal(199)}, "weight: expected shape"),
    ("rms_norm", {"residual": normal(5, 200)}, "residual: expected dtype bf16"),
    ("rms_norm", {"block_size": 16}, "block_size: expected 32, 64 or 128"),
    ("rms_norm", {"x": normal(200), "residual": None}, "x: expected at least 2 dimensions"),
    ("rms_norm", {"x": STACK[1:], "out": (None, STACK[:5])}, "overlaps x"),
    ("rope", {"cos": normal(20, 49), "sin": normal(20, 49)}, "cos: .* R at most D"),
    ("rope", {"x": normal(21, 96), "positions": None}, "cos: expected a row for each"),
    ("rope", {"x": normal(2, 3, 96), "positions": integers(0, 9, 2, 3)}, "positions: expected"),
    ("mhc_pre", {"fn": normal(4, 160)}, "fn: expected shape"),
    ("mhc_pre", {"iterations": 0}, "iterations: expected at least 1"),
    ("mhc_post", {"comb": normal(5, 4, 3), "post": normal(5, 3)}, "out: expected shape"),
    ("mhc_collapse", {"pre": normal(5, 3)}, "pre: expected float32"),
    ("grouped_linear", {"a": normal(5, 3, 256, dtype=BF16)}, "a: expected shape"),
    ("grouped_linear", {"a": operand(V3_WEIGHTS, 5, 2, 256)}, "a: expected blocks of one row"),
    ("grouped_linear", {"a": operand(V3_ACTIVATIONS, 5, 8, 64)}, "a: .* end with a head"),
    ("grouped_linear", {"b": operand(V3_WEIGHTS, 24, 256)}, "b: expected shape"),
    ("grouped_linear", {"accumulate": True}, "out: expected an array"),
]


@pytest.mark.parametrize(("name", "changes", "message"), REFUSALS)
def test_a_bad_argument_is_named(name, changes, message):
    with pytest.raises(ValueError, match=message):
        getattr(fulmen, name)(**EXAMPLES[name]() | changes)
