"""Living in a Python process: imports, threads, signals and fork."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fulmen
from fulmen._core.convert import to_numpy
from support import BF16, each, indexer_inputs, python, same_bits

NUMPY_CALL = """
import sys, numpy, ml_dtypes, fulmen
q, k = (numpy.ones(shape, ml_dtypes.bfloat16) for shape in ((64, 4, 32), (4096, 32)))
weights = numpy.ones((64, 4), "float32")
def right():
    return (fulmen.indexer_topk(q, k, weights, 3, threads=2) == [0, 1, 2]).all()
assert right()
"""


def test_pytorch_is_never_imported():
    assert python("-c", NUMPY_CALL + "print('torch' in sys.modules)") == "False\n"


def test_pytorch_can_come_later_and_share_the_thread_pool():
    script = "import torch; print(torch.ones(1 << 20).sum().item() == 1 << 20 and right())"
    assert python("-c", NUMPY_CALL + script) == "True\n"


def test_a_forked_child_does_not_hang():
    script = (
        "import os, signal\n"
        "if os.fork() == 0:\n"
        "    signal.alarm(30)\n"
        "    os._exit(0 if right() else 1)\n"
        "print(os.wait()[1])"
    )
    assert python("-c", NUMPY_CALL + script) == "0\n"


def test_a_worker_may_import_fulmen_after_pytorch_used_its_threads():
    script = """
import os, signal, torch
torch.set_num_threads(4)
x = torch.randn(512, 65536)
best = x.argmax(dim=1).numpy()
if os.fork() == 0:
    signal.alarm(60)
    import fulmen
    os._exit(0 if (fulmen.topk(x, 1, threads=4)[1].numpy()[:, 0] == best).all() else 1)
print(os.wait()[1])
"""
    assert python("-c", script) == "0\n"


def repeated(*shape, dtype=BF16):
    """Any number of rows, in the memory of one."""
    return torch.ones(shape[-1], dtype=dtype).expand(shape)


def zeros(*shape):
    return torch.zeros(1, dtype=torch.int32).expand(shape)


# Each takes minutes at the least.
ENDLESS = {
    "matmul": lambda: (repeated(512, 1).expand(-1, 2**30), repeated(2**30, 512)),
    "gemm": lambda: (repeated(4096, 2**22), repeated(2048, 2**22)),
    "indexer_topk": lambda: (repeated(8, 64, 128), repeated(2**30, 128), repeated(8, 64), 4),
    "topk": lambda: (repeated(2**20, 2**20), 4),
    "sparse_attention": lambda: (repeated(2, 64, 576), repeated(8, 576), zeros(2, 2**30)),
    "flash_attention": lambda: (repeated(64, 8, 128), *[repeated(2**28, 1, 128)] * 2),
    "reduce": lambda: (repeated(2**20, 2**20),),
    "moe_unpermute": lambda: (repeated(8, 4096), zeros(2, 2**30)),
    "merge_attention": lambda: (repeated(2**30, 1, 8, 512), zeros(2**30, 1, 8).view(torch.float32)),
}
OPTIONS = {
    "sparse_attention": {"scale": 1},
    "flash_attention": {"causal": True},
    "reduce": {"reductions": ("sum",)},
}


@pytest.mark.parametrize("name", ENDLESS)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_signal_ends_a_long_call(name, backend):
    arguments = ENDLESS[name]()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            getattr(fulmen, name)(*arguments, **OPTIONS.get(name, {}), backend=backend)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_concurrent_calls_agree(example):
    operation, arguments = example
    expected = operation(**arguments)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: operation(**arguments), range(16)))
    assert all(same_bits(result, expected) for result in results)


def test_the_gil_is_released():
    inputs = each(to_numpy, indexer_inputs(keys=4096))
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread runs only if a call lets it
    try:
        other.start()
        go.set()
        for _ in range(1000):
            if not ran.is_set():
                fulmen.indexer_topk(**inputs, topk=1, backend="reference")
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)
        other.join()
