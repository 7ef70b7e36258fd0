"""GPU calls follow PyTorch's current stream and device, and a CUDA graph can capture them."""

import pytest
import torch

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
