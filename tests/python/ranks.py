"""What test_ranks.py runs as real processes. Each prints a line of JSON for each check.

    python ranks.py torch DEVICE BACKEND RANKS STORE    forks the ranks, to import PyTorch just once
    mpirun -n RANKS python ranks.py mpi cpu             imports no PyTorch

The expected rows come from the launcher's own all-to-all, and are worked out in NumPy.
"""

import json
import os
import signal
import sys
import time
import traceback
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import numpy as np
from ml_dtypes import bfloat16

import fulmen

TOKENS, HIDDEN, LOCAL_EXPERTS, TOPK = 12, 256, 2, 3
PATIENCE, SHORT_PATIENCE = 120, 0.5


class MpiWorld:
    def __init__(self):
        from mpi4py.MPI import COMM_WORLD

        self.device, self.rank, self.ranks = "cpu", COMM_WORLD.rank, COMM_WORLD.size
        self.communicator, self.barrier = COMM_WORLD, COMM_WORLD.Barrier
        self.all_to_all = COMM_WORLD.alltoall
        self.put = self.get = lambda array: array

    def join(self, config, **options):
        return fulmen.Group.from_mpi(config, self.communicator, device="cpu", **options)


class TorchWorld:
    def __init__(self, device, backend, rank, ranks, store):
        import torch.distributed as dist

        from fulmen._core.convert import to_numpy, to_torch

        self.device, self.rank, self.ranks, self.dist = device, rank, ranks, dist
        self.put, self.get = lambda array: to_torch(array, device), to_numpy
        if backend == "nccl":  # which takes two ranks on one GPU only if they seem to be apart
            os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}
            backend = "cpu:gloo,cuda:nccl"
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        self.store = dist.FileStore(store, ranks)
        dist.init_process_group(
            backend,
            timeout=timedelta(seconds=PATIENCE),
            store=self.store,
            rank=rank,
            world_size=ranks,
        )

    def join(self, config, **options):
        return fulmen.Group.from_torch(config, device=self.device, **options)

    def barrier(self):
        self.all_to_all([np.zeros(1, "uint8")] * self.ranks)

    def all_to_all(self, arrays):
        import torch

        sent = [array.nbytes for array in arrays]
        sizes = torch.empty(self.ranks, dtype=torch.int64)
        self.dist.all_to_all_single(sizes, torch.tensor(sent))
        got = torch.empty(int(sizes.sum()), dtype=torch.uint8)
        joined = np.frombuffer(b"".join(array.tobytes() for array in arrays), "uint8")
        self.dist.all_to_all_single(got, torch.tensor(joined), sizes.tolist(), sent)
        dtype, row = arrays[0].dtype, arrays[0].shape[1:]
        runs = got.split(sizes.tolist())
        return [np.frombuffer(run.numpy().tobytes(), dtype).reshape(-1, *row) for run in runs]


class Rank:
    """One rank's inputs. The last has no tokens, and some choices name no expert."""

    def __init__(self, world, machine):
        self.world, self.machine = world, machine
        self.experts = world.ranks * LOCAL_EXPERTS
        self.config = fulmen.GroupConfig(
            max_tokens=TOKENS,
            max_row_bytes=2 * HIDDEN,
            experts=self.experts,
            max_choices=TOPK,
            timeout=PATIENCE,
        )
        self.random = np.random.default_rng(world.rank)
        count = 0 if world.rank == world.ranks - 1 else TOKENS - world.rank
        self.x = self.normal(count, HIDDEN)
        self.weights = self.random.random((count, TOPK), "float32")
        self.ids = (
            self.random.random((count, self.experts + 1)).argsort()[:, :TOPK].astype("i4") - 1
        )
        self.inputs = [world.put(array) for array in (self.x, self.ids, self.weights)]

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(bfloat16)

    def join(self, **changes):
        return self.world.join(replace(self.config, **changes), machine=self.machine)

    def routed(self, rows):
        """The rows that this rank's experts get, in their order, and how many each gets."""
        chosen = [np.nonzero(self.ids // LOCAL_EXPERTS == r) for r in range(self.world.ranks)]
        got = np.concatenate(self.world.all_to_all([rows[tokens] for tokens, _ in chosen]))
        ids = np.concatenate(self.world.all_to_all([self.ids[choices] for choices in chosen]))
        counts = np.bincount(ids % LOCAL_EXPERTS, minlength=LOCAL_EXPERTS)
        return got[ids.argsort(kind="stable")], counts


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()


@contextmanager
def fails(cause, rank):
    try:
        yield
    except fulmen.GroupError as error:
        if (error.cause, error.rank) != (cause, rank) or f"rank {rank}" not in str(error):
            raise
    else:
        raise AssertionError(f"expected {cause} on rank {rank}")


@contextmanager
def refused(*words):
    try:
        yield
    except ValueError as error:
        if not all(word in str(error) for word in words):
            raise
    else:
        raise AssertionError(f"expected a refusal that says {words}")


def presorted_rows(me, group):
    world = me.world
    counts = me.random.integers(0, 4, (world.ranks, LOCAL_EXPERTS), "int32")
    x = me.normal(counts.sum(), HIDDEN)
    expected = np.concatenate(world.all_to_all(np.split(x, counts.sum(axis=1).cumsum()[:-1])))
    sent = fulmen.all_to_all(group, world.put(x), world.put(counts), max_rows=len(expected))
    rows, got_counts = sent.receive()
    assert_same(world.get(rows), expected)
    assert_same(world.get(got_counts), np.stack(world.all_to_all(list(counts))))
    back, _ = fulmen.all_to_all(group, rows, got_counts, max_rows=len(x)).receive()
    assert_same(world.get(back), x)


def normal_mode(me, group):
    world = me.world
    expected, counts = me.routed(me.x)
    for prereduce in (False, True):
        got = fulmen.moe_dispatch(group, *me.inputs, prereduce=prereduce).receive()
        assert_same(world.get(got.tokens), expected)
        assert world.get(got.group_ends).tolist() == counts.cumsum().tolist()
        # Expert e multiplies by 2^e, which is exact.
        experts = np.arange(LOCAL_EXPERTS).repeat(counts) + world.rank * LOCAL_EXPERTS
        y = (expected * 2.0 ** experts[:, None]).astype(bfloat16)
        out = world.get(fulmen.moe_combine(group, world.put(y), got).receive())
        factors = np.where(me.ids < 0, 0, me.weights * 2.0**me.ids).sum(axis=1, keepdims=True)
        np.testing.assert_allclose(out.astype(float), factors * me.x, rtol=(1 + prereduce) * 2**-8)


def low_latency(me, group):
    world = me.world
    got = fulmen.moe_dispatch(group, *me.inputs, low_latency=True, quantize=True).receive()
    quantized = fulmen.quantize(me.x, block_size=128)
    for rows, mine in zip((got.tokens.values, got.tokens.scales), quantized, strict=True):
        expected, counts = me.routed(mine)
        used = np.arange(world.ranks * TOKENS) < counts[:, None]
        assert_same(world.get(rows)[used], expected)
    assert world.get(got.group_counts).tolist() == counts.tolist()
    out = world.get(fulmen.moe_combine(group, fulmen.dequantize(got.tokens), got).receive())
    x = fulmen.dequantize(fulmen.Operand(*quantized, (1, 128)))
    rows = np.where(me.ids < 0, -1, np.arange(len(x))[:, None]).astype("int32")
    assert_same(out, fulmen.moe_unpermute(x, rows, me.weights))


def the_layer(me, group):
    world = me.world
    shared = np.random.default_rng(99)
    experts = [
        fulmen.quantize_operand(
            shared.standard_normal((me.experts, *shape), "float32") / 16, "e4m3", (128, 128)
        ).map(world.put)
        for shape in ((256, HIDDEN), (HIDDEN, 128))
    ]
    first = world.rank * LOCAL_EXPERTS
    mine = [each.map(lambda array: array[first : first + LOCAL_EXPERTS]) for each in experts]
    x, ids, weights = me.inputs
    out = fulmen.moe_parallel_layer(group, x, weights, ids, *mine, batch_invariant=True).receive()
    expected = fulmen.moe_layer(x, weights, ids, *experts, batch_invariant=True)
    assert_same(world.get(out), world.get(expected))


def a_slow_rank_loses_nothing(me, group):
    world = me.world
    ones = world.put(np.ones((world.ranks, 1), "int32"))
    for number in range(3 * world.ranks):
        if number % world.ranks == world.rank:
            time.sleep(0.01)
        stamps = np.full((world.ranks, 4), 100 * number + world.rank, "int32")
        rows, _ = fulmen.all_to_all(group, world.put(stamps), ones, capacity=1).receive()
        assert world.get(rows)[:, 0].tolist() == [100 * number + r for r in range(world.ranks)]


def only_real_rows(me, group):
    with me.join(synchronize=True) as exact:
        normal_mode(me, exact)
        exact.check()
        me.world.barrier()


def ranks_that_disagree_are_refused(me, group):
    with refused("max_tokens", "rank 1"):
        me.join(max_tokens=TOKENS + (me.world.rank == 1))
    with refused("max_choices", "rank 1"):
        me.join(max_choices=10**6 if me.world.rank == 1 else TOPK)


def _whole_dispatch(group, x, ids, **options):
    fulmen.moe_dispatch(group, x, ids, low_latency=True, **options).receive()
    group.check()


def an_overflow_is_named(me, group):
    count = 5 if me.world.rank == 1 else 4
    x, ids = me.world.put(me.normal(count, HIDDEN)), me.world.put(np.zeros((count, 1), "int32"))
    with me.join() as doomed:
        with fails("overflow", 1):
            _whole_dispatch(doomed, x, ids, capacity=4)
        me.world.barrier()


def a_silent_rank_is_named(me, group):
    with me.join(timeout=SHORT_PATIENCE) as doomed:
        # The others have all sent before any of them starts to wait.
        speaks = me.world.rank != 1
        sent = speaks and fulmen.moe_dispatch(doomed, *me.inputs, low_latency=True)
        me.world.barrier()
        if sent:
            with fails("timeout", 1):
                sent.receive()
                doomed.check()
        me.world.barrier()


def a_rank_that_never_joins_is_named(me):
    world = me.world
    pair = world.dist.new_group([0, 1], backend="gloo")
    if world.rank == 0:
        pair.get_group_store().set_timeout(timedelta(seconds=SHORT_PATIENCE))
        with fails("timeout", 1):
            fulmen.Group.from_torch(me.config, pair, device=world.device)
        pair.get_group_store().set_timeout(timedelta(seconds=PATIENCE))
    world.barrier()


def a_killed_rank_is_named(me):
    """Its dispatch arrives, but it is dead before the combine."""
    world = me.world
    with me.join(timeout=4 * SHORT_PATIENCE) as doomed:
        sent = fulmen.moe_dispatch(doomed, *me.inputs)
        world.barrier()
        got = sent.receive()
        doomed.check()
        world.store.set(f"received {world.rank}", "")
        world.store.wait([f"received {rank}" for rank in range(world.ranks)])
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with fails("timeout", 1):
            fulmen.moe_combine(doomed, got.tokens, got).receive()
            doomed.check()
        world.store.set(f"failed {world.rank}", "")
        world.store.wait([f"failed {rank}" for rank in range(world.ranks) if rank != 1])


CHECKS = (
    presorted_rows,
    normal_mode,
    low_latency,
    the_layer,
    a_slow_rank_loses_nothing,
    only_real_rows,
    ranks_that_disagree_are_refused,
    an_overflow_is_named,
    a_silent_rank_is_named,
)
TORCH_CHECKS = (a_rank_that_never_joins_is_named, a_killed_rank_is_named)
# How many ranks in a row share a machine.
LAYOUTS = {"together": 1024, "pairs": 2, "apart": 1}


def report(name, check, me, *more):
    """A failure ends this rank, since it is then out of step."""
    error = None
    try:
        check(me, *more)
    except Exception:
        error = traceback.format_exc()
    line = json.dumps({"check": name, "rank": me.world.rank, "error": error})
    os.write(1, f"{line}\n".encode())
    if error:
        os._exit(1)


def run_checks(world, layouts):
    for layout in layouts:
        me = Rank(world, world.rank // LAYOUTS[layout])
        with me.join() as group:
            for check in CHECKS:
                report(f"{layout}.{check.__name__}", check, me, group)


def run_torch_rank(device, backend, rank, ranks, store):
    world = TorchWorld(device, backend, rank, ranks, store)
    layouts = LAYOUTS if device == "cpu" else ["apart" if backend == "nccl" else "together"]
    run_checks(world, layouts)
    if backend == "gloo":
        for check in TORCH_CHECKS:
            report(check.__name__, check, Rank(world, 0))


def fork_ranks(device, backend, ranks, store):
    import multiprocessing

    import torch  # noqa: F401

    process = multiprocessing.get_context("fork").Process
    children = [
        process(target=run_torch_rank, args=(device, backend, rank, int(ranks), store))
        for rank in range(int(ranks))
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    print(json.dumps({"exits": [child.exitcode for child in children]}))


if __name__ == "__main__":
    if sys.argv[1] == "mpi":
        run_checks(MpiWorld(), LAYOUTS)
    else:
        fork_ranks(*sys.argv[2:])
