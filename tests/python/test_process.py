"""Living in a Python process: imports, threads and fork."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fulmen
from fulmen._convert import to_numpy
from support import each, indexer_inputs, python, same_bits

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
