"""GPU calls follow PyTorch's current stream and device, and a CUDA graph can capture them."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fulmen
from support import EXAMPLES, each, on, overwrite, same_bits


def test_a_call_waits_for_the_current_stream(example, gpu):
    operation, arguments = example
    ready = on(gpu, arguments)
    expected = operation(**ready)
    late = each(torch.zeros_like, ready)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # On any other stream the call would overtake these copies and read zeros.
        torch.cuda._sleep(100_000_000)
        overwrite(late, ready)
        result = operation(**late)
    torch.cuda.synchronize()
    assert same_bits(result, expected)


@pytest.mark.parametrize("forced", ["auto", "gpu"])
def test_a_graph_replays_on_new_inputs(example, gpu, forced):
    operation, arguments = example
    arguments = on(gpu, arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = operation(**arguments, backend=forced)
    for _ in range(3):
        overwrite(arguments, EXAMPLES[operation.__name__]())
        graph.replay()
        assert same_bits(captured, operation(**arguments, backend=forced))


def test_the_tensors_device_wins_over_the_current_one(example, gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    operation, arguments = example
    arguments = on(gpu, arguments)
    with torch.cuda.device(1):
        result = operation(**arguments)
        assert torch.cuda.current_device() == 1
    assert same_bits(result, operation(**arguments))


def test_a_call_leaves_a_threads_context_as_it_was(gpu):
    """A new thread has none, and a caller's green context is not the device's primary one."""
    if torch.version.hip:
        pytest.skip("these contexts are CUDA's")
    driver, x = ctypes.CDLL("libcuda.so.1"), torch.randn(4, 9, device=gpu)
    out, expected = torch.empty_like(x), fulmen.softmax(x)

    def current():
        context = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    def call_in(context):
        assert driver.cuCtxSetCurrent(context) == 0
        fulmen.softmax(x, out=out)
        return current()

    resource, description = ctypes.create_string_buffer(4096), ctypes.c_void_p()
    green, context = ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuDeviceGetDevResource(0, resource, 1) == 0  # all its SMs
    assert driver.cuDevResourceGenerateDesc(ctypes.byref(description), resource, 1) == 0
    assert driver.cuGreenCtxCreate(ctypes.byref(green), description, 0, 1) == 0
    assert driver.cuCtxFromGreenCtx(ctypes.byref(context), green) == 0
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call_in, None).result() in (None, current())
        assert pool.submit(call_in, context).result() == context.value
        assert pool.submit(driver.cuCtxSynchronize).result() == 0
    assert same_bits(out, expected)
    assert driver.cuGreenCtxDestroy(green) == 0
