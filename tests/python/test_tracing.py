"""A plain call under PyTorch's tracers is right, or refused."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fulmen
from support import EXAMPLES, arrays_in, each, kv_cache, normal, on, same_bits


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_recorded_call_replays_on_other_inputs(example, device, pre_dispatch):
    operation, arguments = example

    def call(*arrays):
        following = iter(arrays)
        return arrays_in(operation(**each(lambda _: next(following), arguments)))

    graph = make_fx(call, pre_dispatch=pre_dispatch)(*arrays_in(on(device, arguments)))
    graph.graph.eliminate_dead_code()
    graph.recompile()
    others = arrays_in(on(device, EXAMPLES[operation.__name__]()))
    assert same_bits(tuple(graph(*others)), tuple(call(*others)))


def test_a_recorded_call_writes_to_its_cache():
    x, slots, cache = normal(3, 512), torch.tensor([5, 40, 1]), kv_cache("v4")
    graph = make_fx(lambda *arrays: fulmen.kv_append(*arrays))(-x, cache.clone(), slots)
    replayed = cache.clone()
    graph(x, replayed, slots)
    assert same_bits(replayed, fulmen.kv_append(x, cache, slots))


def test_a_mode_that_only_watches_changes_nothing():
    x = normal(4, 9)
    with FlopCounterMode(display=False), torch.device("cpu"):
        got = fulmen.softmax(x)
    assert same_bits(got, fulmen.softmax(x))


def test_compile_runs_the_call_between_its_graphs():
    compiled = torch.compile(lambda x: fulmen.softmax(x + 1) * 2, backend="aot_eager")
    for x in (normal(4, 9), normal(4, 9), normal(5, 7)):
        assert same_bits(compiled(x), fulmen.softmax(x + 1) * 2)


class Sum(torch.nn.Module):
    def forward(self, x):
        return fulmen.add(x, x[0])


def with_a_tangent(module, x):
    with forward_ad.dual_level():
        module(forward_ad.make_dual(x, x))


REFUSED = {
    "jit": lambda module, x: torch.jit._get_trace_graph(module, (x,)),
    "symbolic": lambda module, x: torch.fx.symbolic_trace(module),
    "fake": lambda module, x: make_fx(module, tracing_mode="fake")(x),
    "export": lambda module, x: torch.export.export(module, (x,)),
    "vmap": lambda module, x: torch.vmap(module)(x),
    "functionalize": lambda module, x: torch.func.functionalize(module)(x),
    "jvp": lambda module, x: torch.func.jvp(module, (x,), (x,)),
    "tangent": with_a_tangent,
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
