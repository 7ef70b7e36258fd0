"""Exchanges between ranks in one process: all of them send, and then all receive."""

import copy
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import fulmen
from fulmen import Group, GroupConfig, GroupError
from fulmen._bench import exchange, operands, oracle
from fulmen._bench.workload import Source
from support import BF16, layer_inputs, normal, on, operand, same_bits

RANKS, EXPERTS, TOKENS, HIDDEN, TOPK = 8, 16, 9, 256, 3
LOCAL = EXPERTS // RANKS
CONFIG = GroupConfig(max_tokens=TOKENS, max_row_bytes=2 * HIDDEN, experts=EXPERTS, max_choices=TOPK)


@pytest.fixture
def groups(device):
    return Group.in_process(CONFIG, [device] * RANKS)


@pytest.fixture
def alone():
    with Group.in_process(CONFIG, ["cpu"])[0] as group:
        yield group


def routed(device, ranks=RANKS):
    """Each rank's (x, ids, weights). Rank 0 has no tokens, and some choices name no expert."""
    counts = [0, *(TOKENS - rank % 3 for rank in range(ranks - 1))]
    return [
        on(
            device,
            (
                normal(count, HIDDEN, dtype=BF16),
                torch.rand(count, EXPERTS + 2).argsort()[:, :TOPK].int() - 1,
                torch.rand(count, TOPK),
            ),
        )
        for count in counts
    ]


def everywhere(operation, groups, inputs, **options):
    rounds = [operation(g, *mine, **options) for g, mine in zip(groups, inputs, strict=True)]
    return [sent.receive() for sent in rounds]


def joined(inputs):
    return [torch.cat(parts) for parts in zip(*inputs, strict=True)]


def sums_of_copies(x, ids, weights):
    """What a combine gives if the experts change nothing."""
    tokens = torch.arange(len(x), device=x.device).int()[:, None]
    return fulmen.moe_unpermute(x, tokens.where((ids >= 0) & (ids < EXPERTS), -1), weights)


@pytest.mark.parametrize(
    "options", [{}, {"alignment": 4}, {"quantize": True, "power_of_two": True}]
)
def test_a_rank_gets_what_permute_gives_its_experts(groups, device, options):
    inputs = routed(device)
    x, ids, _ = joined(inputs)
    for rank, got in enumerate(everywhere(fulmen.moe_dispatch, groups, inputs, **options)):
        rows, _, *sizes = fulmen.moe_permute(x, ids, LOCAL, first_expert=rank * LOCAL, **options)
        end = int(sizes[0][-1])
        rows = rows.map(lambda a, n=end: a[:n]) if "quantize" in options else rows[:end]
        assert same_bits((got.tokens, got.group_ends, got.group_counts), (rows, *sizes))


@pytest.mark.parametrize("low_latency", [False, True])
def test_an_operand_travels_with_its_scales(device, low_latency):
    [group] = Group.in_process(CONFIG, [device])
    x = on(device, operand(operands.MXFP4, TOKENS, HIDDEN))
    ids = torch.full((TOKENS, 1), 5, dtype=torch.int32, device=device)
    got = fulmen.moe_dispatch(group, x, ids, low_latency=low_latency).receive().tokens
    assert same_bits(got.map(lambda array: array[5]) if low_latency else got, x)
    rows, counts = fulmen.all_to_all(group, x, ids[:1] + TOKENS - 5).receive()
    assert same_bits(rows, x)
    assert counts.tolist() == [[TOKENS]]


def test_scatter_chooses_the_rows(device):
    [group] = Group.in_process(CONFIG, [device])
    x = normal(TOKENS, HIDDEN).half().to(device)
    scatter = 2 * torch.randperm(TOKENS, device=device).int()[:, None]
    sent = fulmen.moe_dispatch(group, x, scatter * 0, scatter=scatter, max_rows=2 * TOKENS)
    rows = sent.receive().tokens
    assert rows[scatter[:, 0]].equal(x)
    assert not rows[1::2].any()


@pytest.mark.parametrize("low_latency", [False, True])
@pytest.mark.parametrize("prereduce", [False, True])
def test_combine_applies_the_dispatchs_weights(groups, device, low_latency, prereduce):
    inputs = routed(device)
    options = {"low_latency": low_latency, "prereduce": prereduce}
    got = everywhere(fulmen.moe_dispatch, groups, inputs, **options)
    everywhere(fulmen.moe_dispatch, groups, routed(device))  # a later one does not disturb it
    out = torch.cat(everywhere(fulmen.moe_combine, groups, [(d.tokens, d) for d in got]))
    expected = sums_of_copies(*joined(inputs))
    assert oracle.row_error(out, expected) <= 2**-7 if prereduce else same_bits(out, expected)


def test_low_latency_feeds_the_masked_gemm_as_it_is(groups, device):
    inputs = routed(device)
    matrices = on(device, operand(operands.V3_WEIGHTS, EXPERTS, 128, HIDDEN, deviation=1 / 16))
    got = everywhere(fulmen.moe_dispatch, groups, inputs, low_latency=True, quantize=True)
    results = []
    for rank, mine in enumerate(got):
        own = matrices.map(lambda array, r=rank: array[r * LOCAL :][:LOCAL])
        y = fulmen.gemm(mine.tokens, own, group_counts=mine.group_counts, batch_invariant=True)
        results.append((y, mine))
    x, ids, weights = joined(inputs)
    tokens, rows, ends, _ = fulmen.moe_permute(x, ids, EXPERTS, quantize=True)
    y = fulmen.gemm(tokens, matrices, group_ends=ends, batch_invariant=True)
    out = torch.cat(everywhere(fulmen.moe_combine, groups, results))
    assert same_bits(out, fulmen.moe_unpermute(y, rows, weights))


def run_layer(groups, inputs, **options):
    def share(value, rank):
        cut = lambda array: array.chunk(len(groups))[rank]  # noqa: E731
        return value.map(cut) if isinstance(value, fulmen.Operand) else cut(value)

    rounds = [
        fulmen.moe_parallel_layer(
            group, **{name: share(value, group.rank) for name, value in inputs.items()}, **options
        )
        for group in groups
    ]
    for sent in rounds:
        sent.run_experts()
    return torch.cat([sent.receive() for sent in rounds])


def spread_inputs(device, format=operands.V3_WEIGHTS):
    inputs = layer_inputs(tokens=24) | {
        "ids": torch.rand(24, EXPERTS + 1).argsort()[:, :TOPK].int() - 1,
        "gate_up": operand(format, EXPERTS, 256, HIDDEN, deviation=1 / 16),
        "down": operand(format, EXPERTS, HIDDEN, 128, deviation=1 / 11),
        "gate_up_bias": normal(EXPERTS, 256),
        "down_bias": normal(EXPERTS, HIDDEN),
        "addend": normal(24, HIDDEN),
    }
    return on(device, inputs)


@pytest.mark.parametrize("format", [operands.V3_WEIGHTS, operands.MXFP4], ids=str)
def test_the_layers_bits_are_the_same_on_any_number_of_ranks(device, format):
    inputs = spread_inputs(device, format)
    options = {
        "batch_invariant": True,
        "limit": 2.0,
        "alpha": 1.7,
        "up_offset": 1,
        "interleaved": True,
    }
    expected = fulmen.moe_layer(**inputs, **options)
    for count in (1, 2, 4, 8):
        groups = Group.in_process(replace(CONFIG, max_tokens=24), [device] * count)
        assert same_bits(run_layer(groups, inputs, **options), expected)
    reduced = run_layer(groups, inputs, **options, prereduce=True, capacity=3)
    assert 0 < oracle.row_error(reduced, expected) <= 2**-7


def test_a_graph_replays_with_other_tokens_and_capacities(gpu):
    groups = Group.in_process(CONFIG, [gpu] * RANKS)
    inputs, layer = routed(gpu), spread_inputs(gpu)

    def step(capacity):
        mine = [[array[:capacity] for array in arrays] for arrays in inputs]
        got = everywhere(fulmen.moe_dispatch, groups, mine, low_latency=True, capacity=capacity)
        out = everywhere(fulmen.moe_combine, groups, [(d.tokens, d) for d in got])
        return torch.cat(out), sums_of_copies(*joined(mine))

    def whole_layer(_):
        expected = fulmen.moe_layer(**layer, batch_invariant=True)
        return run_layer(groups, layer, batch_invariant=True), expected

    graphs = []
    for function, capacity in ((step, 8), (step, 1), (whole_layer, None)):
        function(capacity)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, function(capacity)))
    for graph, results in graphs * 3:
        for old, new in zip(inputs, routed(gpu), strict=True):
            torch._foreach_copy_(old, new)
        layer["ids"].copy_(layer["ids"].roll(1, 0))
        graph.replay()
        assert same_bits(*results)
    for group in groups:
        group.check()


def test_a_graph_is_refused_a_dispatch_of_unknown_size(gpu):
    [group] = Group.in_process(CONFIG, [gpu])
    x, ids, _ = routed(gpu)[1]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        sent = fulmen.moe_dispatch(group, x, ids)
        with pytest.raises(ValueError, match="max_rows"):
            sent.receive()
        got = sent.receive(x.new_empty(TOKENS * TOPK, HIDDEN))
    graph.replay()
    assert got.group_counts.equal(fulmen.moe_permute(x, ids, EXPERTS)[-1])


def test_ranks_on_threads_of_their_own():
    def rank(group, mine):
        got = fulmen.moe_dispatch(group, *mine, threads=1).receive()
        return fulmen.moe_combine(group, got.tokens, got, threads=1).receive()

    inputs = routed("cpu", 4)
    with ThreadPoolExecutor(4) as pool:
        out = list(pool.map(rank, Group.in_process(CONFIG, ["cpu"] * 4), inputs))
    assert same_bits(torch.cat(out), sums_of_copies(*joined(inputs)))


def failure_of(group, *inputs, **options):
    try:
        fulmen.moe_dispatch(group, *inputs, **options).receive()
    except GroupError as error:
        return error
    return None


@pytest.mark.parametrize("closed", [False, True])
def test_a_silent_rank_is_named_for_good(device, closed):
    groups = Group.in_process(replace(CONFIG, timeout=0.05), [device] * 2)
    if closed:
        groups[1].close()
    error = failure_of(groups[0], *routed(device)[1])
    assert (error.cause, error.rank, "rank 1" in str(error)) == ("timeout", 1, True)
    assert pickle.loads(pickle.dumps(error)).args == error.args
    assert failure_of(groups[0], *routed(device)[1]).rank == 1
    with pytest.raises(GroupError, match="rank 1"):
        groups[0].check()


@pytest.mark.parametrize("options", [{"capacity": 4}, {"max_rows": 2}], ids=["sent", "received"])
def test_no_token_is_dropped_in_silence(device, options):
    [group] = Group.in_process(CONFIG, [device])
    failure_of(group, *routed(device)[1], **options)
    with pytest.raises(GroupError, match="rank 0") as caught:
        group.check()
    assert caught.value.cause == "overflow"


def test_another_call_is_a_mismatch(device):
    groups = Group.in_process(CONFIG, [device] * 2)
    inputs = routed(device)[1]
    fulmen.moe_dispatch(groups[1], *inputs, quantize=True)
    error = failure_of(groups[0], *inputs)
    assert (error.cause, error.rank) == ("mismatch", 1)


def test_a_round_is_received_once_and_survives_a_refusal(alone):
    x, ids, weights = routed("cpu")[1]
    sent = fulmen.moe_dispatch(alone, x, ids, weights)
    with pytest.raises(ValueError, match="the last send's receive"):
        fulmen.moe_dispatch(alone, x, ids)
    with pytest.raises(ValueError, match="out"):
        sent.receive(torch.empty(TOKENS * TOPK, HIDDEN))
    given = torch.full((TOKENS * TOPK + 1, HIDDEN), 7, dtype=BF16)
    got = sent.receive(given)
    assert got.tokens is given
    assert (given[-1] == 7).all()
    back = fulmen.moe_combine(alone, given, got, addend=x)
    with pytest.raises(ValueError, match="received already"):
        sent.receive()
    out = back.receive(torch.empty(TOKENS, HIDDEN))
    torch.testing.assert_close(out, x + sums_of_copies(x.float(), ids, weights))


def test_a_plan_sends_nothing(alone):
    inputs = routed("cpu")[1]
    assert fulmen.plan(fulmen.moe_dispatch, alone, *inputs).kernel.startswith("moe_dispatch")
    assert failure_of(alone, *inputs) is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("group", None),
        ("x", normal(TOKENS, 2 * HIDDEN)),
        ("ids", torch.zeros(TOKENS, TOPK, dtype=torch.int16)),
        ("weights", torch.rand(TOKENS, 1)),
        ("capacity", TOKENS + 1),
        ("max_rows", -1),
        ("alignment", 0),
    ],
)
def test_a_bad_argument_is_named_and_sends_nothing(alone, name, value):
    arguments = dict(zip(("x", "ids", "weights"), routed("cpu")[1], strict=True), group=alone)
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}: "):
        fulmen.moe_dispatch(**arguments | {name: value})
    assert failure_of(**arguments) is None


def test_combine_refuses_rows_in_another_shape(alone):
    got = fulmen.moe_dispatch(alone, *routed("cpu")[1], low_latency=True).receive()
    with pytest.raises(ValueError, match="x: expected shape"):
        fulmen.moe_combine(alone, got.tokens.repeat(1, 2, 1), got)


def test_arrays_must_be_on_the_groups_device(gpu, alone):
    with pytest.raises(ValueError, match="group"):
        fulmen.moe_dispatch(alone, *routed(gpu)[1])


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("timeout", lambda: replace(CONFIG, timeout=0)),
        ("max_tokens", lambda: replace(CONFIG, max_tokens=1.5)),
        ("experts", lambda: Group.in_process(CONFIG, ["cpu"] * 3)),
        ("config", lambda: Group.in_process({}, ["cpu"])),
        ("devices", lambda: Group.in_process(CONFIG, "cpu")),
        ("device", lambda: Group.in_process(CONFIG, ["meta"])),
        ("process_group", lambda: Group.from_torch(CONFIG, device="cpu")),
        ("communicator", lambda: Group.from_mpi(CONFIG, None, device="cpu")),
    ],
)
def test_a_bad_group_is_refused(name, make):
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}: "):
        make()


def test_only_all_to_all_does_without_experts():
    group = Group.in_process(replace(CONFIG, experts=None), ["cpu"])[0]
    x, ids, weights = routed("cpu")[1]
    with pytest.raises(ValueError, match="experts"):
        fulmen.moe_dispatch(group, x, ids)
    inputs = layer_inputs()
    with pytest.raises(ValueError, match="experts"):
        fulmen.moe_parallel_layer(group, x, weights, ids, inputs["gate_up"], inputs["down"])
    rows, _ = fulmen.all_to_all(group, x, torch.tensor([[len(x)]])).receive()
    assert same_bits(rows, x)


@pytest.mark.parametrize("same_routing", [False, True])
def test_a_combine_of_different_dispatches_is_a_mismatch(device, same_routing):
    groups = Group.in_process(CONFIG, [device] * 2)
    first, second = routed(device)[1:3], routed(device)[1:3]
    if same_routing:
        second = [(new[0], *old[1:]) for old, new in zip(first, second, strict=True)]
    earlier, later = (everywhere(fulmen.moe_dispatch, groups, inputs) for inputs in (first, second))
    mixed = [(got.tokens, got) for got in (earlier[0], later[1])]
    rounds = [fulmen.moe_combine(group, *mine) for group, mine in zip(groups, mixed, strict=True)]
    for group, sent in zip(groups, rounds, strict=True):
        with pytest.raises(GroupError) as failure:  # noqa: PT012  (a GPU tells only in the second)
            assert sent.receive().isnan().all()
            group.check()
        assert failure.value.cause == "mismatch"


@pytest.mark.parametrize("prereduce", [False, True])
def test_an_exchange_takes_int64_and_float16(groups, device, prereduce):
    inputs = [(x.half(), ids.long(), weights.half()) for x, ids, weights in routed(device)]
    inputs[1][1][0, 0] = 2**32 + 1
    dispatched = everywhere(fulmen.moe_dispatch, groups, inputs, prereduce=prereduce)
    outs = everywhere(fulmen.moe_combine, groups, [(got.tokens, got) for got in dispatched])
    for out, mine in zip(outs, inputs, strict=True):
        torch.testing.assert_close(out, sums_of_copies(*mine), atol=4e-3, rtol=2e-3)


def test_a_group_is_closed_once_and_never_copied(alone):
    with pytest.raises(TypeError, match="copied"):
        copy.copy(alone)
    sent = fulmen.moe_dispatch(alone, *routed("cpu")[1])
    alone.close()
    for use in (sent.receive, alone.check):
        with pytest.raises(ValueError, match="closed"):
            use()
    dropped = weakref.ref(Group.in_process(CONFIG, ["cpu"])[0])
    assert dropped() is None


def test_a_product_waits_for_its_chunks(device):
    a, b = on(device, (normal(600, HIDDEN, dtype=BF16), normal(64, HIDDEN, dtype=BF16)))
    expected, arriving = fulmen.gemm(a, b), torch.full_like(a, torch.nan)
    signals, late = torch.zeros(4, dtype=torch.int32, device=device).split(3)
    chunks = fulmen.Chunks(signals, late, rows=256, first=1, timeout=10)
    source, ones = a.cpu(), torch.ones(3, dtype=torch.int32)
    # PyTorch makes its streams on first use, which waits for the GPU, and so for the product.
    stream = None if device == "cpu" else torch.cuda.Stream()

    def deliver():
        time.sleep(0.02)
        with torch.cuda.stream(stream) if stream else nullcontext():
            for chunk in (1, 2, 0):
                arriving.split(256)[chunk].copy_(source.split(256)[chunk])
                signals[chunk : chunk + 1].copy_(ones[:1])

    signals[:2] = 1
    assert fulmen.gemm(a, b, chunks=replace(chunks, timeout=0.01)).isnan().all()
    assert late.item() == 3
    late.zero_()
    signals.zero_()
    assert not signals.any()  # which waits, so that the other stream finds them clear
    with ThreadPoolExecutor(1) as pool:
        delivery = pool.submit(deliver)
        out = fulmen.gemm(arriving, b, chunks=chunks)
        delivery.result()
    assert late.item() == 0
    assert same_bits(out, expected)


def test_the_benchmarks_pytorch_does_the_same_work():
    for case in (exchange.Dispatch, exchange.Combine):
        work = case(5, hidden=256, ranks=4, experts=16).prepare(Source("cpu"), "auto")
        for ours, theirs in zip(work.run(), work.pytorch(), strict=True):
            assert oracle.row_error(theirs, getattr(ours, "tokens", ours)) <= 2**-6
