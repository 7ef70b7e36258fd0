"""A plain call under PyTorch's tracers is right, or refused."""

import inspect
import os

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fulmen
import fulmen.torch
from fulmen._bench import operands
from support import (
    BF16,
    EXAMPLES,
    FP8,
    arrays_in,
    compressor_inputs,
    dense_inputs,
    each,
    gemm_inputs,
    integers,
    kv_cache,
    layer_inputs,
    normal,
    offsets,
    on,
    operand,
    paged_inputs,
    preparation_inputs,
    python,
    same_bits,
)

# Inductor takes minutes over all the functions, so by default only a few tests use it.
COMPILER = os.environ.get("FULMEN_TEST_COMPILER", "aot_eager")


def slots(count):
    return torch.randperm(24)[:count]


def keys_to_append(tokens):
    cache = paged_inputs()["cache"][:, :, None]
    return preparation_inputs(tokens) | {"cache": cache, "slots": slots(tokens)}


def pages_to_append(tokens):
    caches = {name: dense_inputs()[name] for name in ("k_cache", "v_cache", "kv_scales")}
    rows = {name: normal(tokens, 2, 128) for name in "kv"}
    return rows | caches | {"slots": slots(tokens), "live_rows": integers(0, 5, 10)}


def rows_to_rotate(tokens):
    rows = {"q": normal(tokens, 2, 512), "kv": normal(tokens, 512), "kv_weight": normal(512)}
    tables = {"cos": normal(20, 32), "sin": normal(20, 32), "positions": integers(-1, 20, tokens)}
    return rows | tables | {"cache": kv_cache("v4"), "slots": slots(tokens)}


def tokens_to_compress(tokens):
    state = {"state": normal(1, 8, 512, dtype=BF16), "out": normal(9, 128)}
    return compressor_inputs(tokens) | state | {"cos": None, "sin": None}


def repeated(name, **axes):
    """An example for any number of tokens. They count the first dimension of its first array, and
    of any other of that length, unless `axes` names another."""

    def arguments(tokens):
        example = EXAMPLES[name]()
        length = len(arrays_in(example)[0])

        def resized(array, axis):
            if axis is None and array.shape[:1] != (length,):
                return array
            rows = torch.arange(tokens) % array.shape[axis or 0]
            return array[(slice(None),) * (axis or 0) + (rows,)]

        return {
            key: each(lambda array, key=key: resized(array, axes.get(key)), value)
            for key, value in example.items()
        }

    return arguments


def with_offsets(name):
    return lambda tokens: repeated(name)(tokens) | {"q_offsets": offsets([tokens - 2, 2])}


# Arguments for each function, by the number of tokens, which is a multiple of 3.
CASES = {name: repeated(name) for name in EXAMPLES} | {
    "compress": tokens_to_compress,
    "flash_attention": with_offsets("flash_attention"),
    "gemm": lambda tokens: (
        gemm_inputs()
        | {"a": operand(operands.V3_ACTIVATIONS, tokens, 256), "row_groups": slots(tokens) % 4 - 1}
    ),
    "indexer_prepare_k": keys_to_append,
    "kv_append": lambda tokens: {
        "x": normal(tokens, 512),
        "cache": kv_cache("v4"),
        "slots": slots(tokens),
    },
    "paged_append": pages_to_append,
    "paged_attention": with_offsets("paged_attention"),
    "rope_and_append": rows_to_rotate,
}


def received(rounds):
    return tuple(round.receive() for round in rounds)


def all_to_all(groups, layers):
    """The first round's results are not used, and the peers would wait if it were dropped."""
    for _ in range(2):
        results = received(
            [
                fulmen.all_to_all(group, layer["x"], (layer["ids"][:2] > 1).int())
                for group, layer in zip(groups, layers, strict=True)
            ]
        )
    return results


def dispatched(groups, layers, **options):
    return received(
        [
            fulmen.moe_dispatch(group, layer["x"], layer["ids"], layer["weights"], **options)
            for group, layer in zip(groups, layers, strict=True)
        ]
    )


def moe_dispatch(groups, layers):
    parts = dispatched(groups, layers, low_latency=True, quantize=True, max_rows=96)
    return tuple((part.tokens, part.group_counts) for part in parts)


def moe_combine(groups, layers):
    parts = zip(groups, dispatched(groups, layers, max_rows=96), strict=True)
    return received([fulmen.moe_combine(group, part.tokens, part) for group, part in parts])


def moe_parallel_layer(groups, layers):
    pairs = zip(groups, layers, strict=True)
    rounds = [fulmen.moe_parallel_layer(group, **layer) for group, layer in pairs]
    for round in rounds:
        round.run_experts()
    return received(rounds)


# For two ranks on one thread, which fail if a compiler reorders their calls.
EXCHANGES = {f.__name__: f for f in (all_to_all, moe_dispatch, moe_combine, moe_parallel_layer)}


def test_no_function_that_takes_tensors_is_left_out():
    without_tensors = {"backends", "indexer_cache_shape", "kv_cache_shape", "plan"}
    without_tensors |= {"get_max_sms", "set_max_sms"}
    functions = {name for name in fulmen.__all__ if inspect.isfunction(getattr(fulmen, name))}
    assert functions - without_tensors == {*CASES, *EXCHANGES}


class Call(torch.nn.Module):
    """A function of its arrays alone."""

    def __init__(self, name, arguments):
        super().__init__()
        self.operation, self.arguments = getattr(fulmen, name), arguments

    def forward(self, *arrays):
        following = iter(arrays)
        return tuple(arrays_in(self.operation(**each(lambda _: next(following), self.arguments))))


def check_same(traced, function, *arguments):
    """In what it returns, and in what it leaves in its arguments."""
    ours, theirs = (each(torch.clone, arguments) for _ in range(2))
    got, expected = traced(*ours), function(*theirs)
    assert same_bits(got, expected)
    assert same_bits(tuple(arrays_in(ours)), tuple(arrays_in(theirs)))


@pytest.fixture(params=CASES)
def case(request, device):
    """A name, arguments for 6 and for 15 tokens, and the first ones' axes that count tokens."""
    few, many = (on(device, CASES[request.param](tokens)) for tokens in (6, 15))
    axes = [
        [d for d in range(a.ndim) if a.shape[d] != b.shape[d]]
        for a, b in zip(arrays_in(few), arrays_in(many), strict=True)
    ]
    assert any(axes)
    return request.param, few, many, axes


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def test_one_compiled_graph_serves_any_number_of_tokens(case):
    name, few, many, axes = case
    operation, counter = getattr(fulmen, name), CompileCounterWithBackend(COMPILER)
    compiled = torch.compile(lambda given: operation(**given), fullgraph=True, backend=counter)

    def marked(arguments):
        for array, dynamic in zip(arrays_in(arguments), axes, strict=True):
            torch._dynamo.mark_dynamic(array, dynamic)
        return compiled(arguments)

    for arguments in (few, many):
        check_same(marked, lambda given: operation(**given), arguments)
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", EXCHANGES)
def test_an_exchange_compiles_whole(name, device):
    config = fulmen.GroupConfig(
        max_tokens=16, max_row_bytes=512, experts=8, max_choices=3, timeout=5
    )
    groups, counter = (
        fulmen.Group.in_process(config, [device] * 2),
        CompileCounterWithBackend(COMPILER),
    )
    compiled = torch.compile(EXCHANGES[name], fullgraph=True, backend=counter)
    for counts in ((6, 9), (15, 7)):
        layers = on(device, tuple(layer_inputs(tokens) for tokens in counts))
        for layer in layers:
            for key in ("x", "weights", "ids"):
                torch._dynamo.mark_dynamic(layer[key], 0)
        assert same_bits(compiled(groups, layers), EXCHANGES[name](groups, layers))
    assert counter.frame_count == 1


def test_a_dispatch_that_waits_for_its_counts_breaks_the_graph():
    config = fulmen.GroupConfig(max_tokens=8, max_row_bytes=512, experts=4, max_choices=3)
    arguments = fulmen.Group.in_process(config, ["cpu"]), [layer_inputs(6)]
    compiled = torch.compile(dispatched, backend="eager")
    assert same_bits(compiled(*arguments)[0].tokens, dispatched(*arguments)[0].tokens)


def test_an_exported_program_serves_any_number_of_tokens(case):
    name, few, many, axes = case
    tokens, call = torch.export.Dim("tokens"), Call(name, few)
    shapes = (tuple(dict.fromkeys(dynamic, tokens) for dynamic in axes),)
    program = torch.export.export(call, tuple(arrays_in(few)), dynamic_shapes=shapes)
    check_same(program.module(), call, *arrays_in(many))


@pytest.mark.parametrize("mode", ["real", "pre_dispatch", "symbolic"])
def test_a_recorded_call_replays_on_other_inputs(case, mode):
    name, few, many, _ = case
    call = Call(name, few)
    options = {"pre_dispatch": True} if mode == "pre_dispatch" else {"tracing_mode": mode}
    first = few if mode == "symbolic" else on(arrays_in(few)[0].device, CASES[name](15))
    graph = make_fx(call, **options)(*arrays_in(first))
    graph.graph.eliminate_dead_code()
    graph.recompile()
    check_same(graph, call, *arrays_in(many))


class Decode(torch.nn.Module):
    """Reads a cache before and after it writes to it, and writes only to views."""

    def forward(self, x, pool, places, buffer):
        cache, tokens = pool[1, :, :, None], x.shape[0]
        before = fulmen.kv_gather(cache, places)
        fulmen.kv_append(x, cache, places)
        fulmen.kv_gather(cache, places, out=buffer[tokens : 2 * tokens, 512:])
        return before, fulmen.kv_gather(cache, places)


def decode_inputs(tokens):
    pool = torch.stack([kv_cache("v4") for _ in range(4)])
    return normal(tokens, 512), pool, slots(tokens), normal(30, 1024, dtype=BF16)


def at_an_offset(function, offset):
    """The graph's inputs are views too."""
    return lambda x, pool, places, buffer: function(x, pool[offset:][:2], places, buffer[offset:])


def test_inductor_writes_in_order_in_place_and_where_a_view_lies(device):
    compiled = torch.compile(Decode(), fullgraph=True, dynamic=True)
    for tokens, offset in ((5, 1), (11, 2)):
        inputs = on(device, decode_inputs(tokens))
        check_same(at_an_offset(compiled, offset), at_an_offset(Decode(), offset), *inputs)
    with torch.profiler.profile(profile_memory=True) as profile:
        at_an_offset(compiled, 1)(*inputs)
    sizes = [max(event.cpu_memory_usage, event.device_memory_usage) for event in profile.events()]
    assert 0 < max(sizes) < inputs[1][1].nbytes


def in_place(x, residual, streams, cos, sin, post, comb):
    fulmen.rms_norm(x, residual=residual, out=(x, residual))
    fulmen.rope(x[:, 16:], cos, sin, out=x[:, 16:])
    return fulmen.mhc_post(streams, x, post, comb, out=streams) + 1


def test_an_output_may_be_an_input_too(device):
    shapes = (5, 48), (5, 48), (5, 4, 48), (9, 8), (9, 8), (5, 4), (5, 4, 4)
    compiled = torch.compile(in_place, fullgraph=True, backend=COMPILER)
    check_same(compiled, in_place, *on(device, tuple(normal(*shape) for shape in shapes)))


def test_a_functional_program_declares_what_it_writes():
    program = torch.export.export(Decode(), decode_inputs(5)).run_decompositions()
    assert set(program.graph_signature.user_inputs_to_mutate.values()) == {"pool", "buffer"}
    check_same(program.module(), Decode(), *decode_inputs(5))


class Linear(torch.nn.Module):
    def forward(self, x, weights):
        return fulmen.gemm(fulmen.quantize_operand(x, "e4m3", (1, 128)), weights)


@pytest.mark.parametrize("strict", [False, True])
def test_a_stored_program_takes_an_operand(strict, tmp_path):
    inputs = normal(5, 256), fulmen.pack(operand(operands.V3_WEIGHTS, 136, 256))
    program = torch.export.export(Linear(), inputs, strict=strict)
    program.example_inputs = None  # PyTorch would pickle them
    torch.export.save(program, tmp_path / "linear.pt2")
    check_same(torch.export.load(tmp_path / "linear.pt2").module(), Linear(), *inputs)


def test_the_first_call_of_a_process_compiles_once():
    script = """
import torch, fulmen
torch._dynamo.config.error_on_recompile = True
compiled = torch.compile(lambda x: fulmen.softmax(x), fullgraph=True, backend="eager")
x = torch.randn(4, 9)
for _ in range(2):
    torch.testing.assert_close(compiled(x), x.softmax(1))
"""
    python("-c", script)


def sized_by_shapes(q, k, scales):
    """Numbers that come from sizes are symbolic too."""
    keys = {"kv_scales": scales, "block_size": 12, "q_scale": q.shape[-1] ** -0.5}
    out, lse = fulmen.flash_attention(q, k, k, causal=True, window=q.shape[0], **keys)
    return out, *fulmen.topk(lse, q.shape[0] - 1)


@pytest.mark.parametrize("tracer", ["compile", "make_fx"])
def test_options_may_follow_the_sizes(tracer):
    def inputs(queries, keys):
        q, k = normal(queries, 6, 64, dtype=FP8), normal(keys, 2, 64, dtype=FP8)
        return q, k, 0.5 + torch.rand(-(-keys // 12), 2, 2)

    if tracer == "compile":
        traced = torch.compile(sized_by_shapes, fullgraph=True, dynamic=True, backend=COMPILER)
    else:
        traced = make_fx(sized_by_shapes, tracing_mode="symbolic")(*inputs(5, 42))
    for sizes in ((5, 42), (7, 78)):
        check_same(traced, sized_by_shapes, *inputs(*sizes))


BAD_CALLS = {
    "out: expected indices of shape": lambda x: fulmen.topk(
        x, 3, return_values=False, out=x.new_empty(4, 2, dtype=torch.int32)
    ),
    "x: got a tensor that requires grad": lambda x: fulmen.softmax(x * WEIGHT),
    "lengths: expected": lambda x: fulmen.softmax(x, lengths=x[0].int()),
    "b: expected a .*got list": lambda x: fulmen.matmul(x, [1.0]),
}
WEIGHT = torch.ones(9, requires_grad=True)


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused_as_it_is_without_a_tracer(message):
    function = BAD_CALLS[message]
    for traced in (function, make_fx(function), torch.compile(function, backend="aot_eager")):
        with pytest.raises((TypeError, ValueError), match=message):
            traced(normal(4, 9))


def test_a_recorded_call_refuses_to_drop_a_gradient():
    graph = make_fx(lambda x: fulmen.softmax(x))(normal(4, 9))
    with pytest.raises(ValueError, match="requires grad"):
        graph(normal(4, 9).requires_grad_())


def test_compile_leaves_plans_and_numpy_between_its_graphs():
    def function(x, out):
        kernel = fulmen.plan(fulmen.softmax, x + 1, out=out).kernel
        return kernel, fulmen.softmax(np.zeros((1, 4), np.float32))

    out = torch.zeros(4, 9)
    kernel, quarters = torch.compile(function, backend="eager")(normal(4, 9), out)
    assert kernel.startswith("softmax.")
    assert quarters.tolist() == [[0.25] * 4]
    assert not out.any()


def test_a_mode_that_only_watches_changes_nothing():
    x = normal(4, 9)
    with FlopCounterMode(display=False), torch.device("cpu"):
        got = fulmen.softmax(x)
    assert same_bits(got, fulmen.softmax(x))


class Sum(torch.nn.Module):
    def forward(self, x):
        return fulmen.add(x, x[0])


def with_a_tangent(module, x):
    with forward_ad.dual_level():
        module(forward_ad.make_dual(x, x))


REFUSED = {
    "jit": lambda module, x: torch.jit._get_trace_graph(module, (x,)),
    "symbolic": lambda module, x: torch.fx.symbolic_trace(module),
    "vmap": lambda module, x: torch.vmap(module)(x),
    "functionalize": lambda module, x: torch.func.functionalize(module)(x),
    "jvp": lambda module, x: torch.func.jvp(module, (x,), (x,)),
    "tangent": with_a_tangent,
    "compiled tangent": lambda module, x: torch.compile(with_a_tangent, backend="eager")(module, x),
    "compiled jvp": lambda module, x: torch.compile(REFUSED["jvp"], backend="eager")(module, x),
    "compiled vmap": lambda module, x: torch.compile(torch.vmap(module), backend="eager")(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", REFUSED)
def test_the_other_tracers_are_refused(tracer):
    with pytest.raises((TypeError, NotImplementedError), match=r"^(a|add): "):
        REFUSED[tracer](Sum(), normal(4, 3, 9))


def test_a_graph_holds_no_group():
    config = fulmen.GroupConfig(max_tokens=4, max_row_bytes=64)
    group = fulmen.Group.in_process(config, ["cpu"])[0]
    with pytest.raises(TypeError, match="cannot hold a group"):
        make_fx(lambda x, n: fulmen.all_to_all(group, x, n))(normal(4, 8), torch.tensor([[4]]))
