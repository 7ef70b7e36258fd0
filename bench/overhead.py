"""Time what Python adds to a call, on tensors without queries so that no kernel runs.

Allocating the outputs is timed alone and taken off, since any caller has to do that.
"""

import timeit
from collections.abc import Callable
from functools import partial

import torch

import fulmen
import fulmen.torch

CALLS, REPEATS = 5000, 15


def microseconds(call: Callable[[], object]) -> float:
    return 1e6 * min(timeit.repeat(call, number=CALLS, repeat=REPEATS)) / CALLS


def main() -> None:
    device = "cuda" if torch.cuda.is_available() and "cuda:0" in fulmen.backends() else "cpu"
    q = torch.zeros(0, 64, 576, dtype=torch.bfloat16, device=device)
    k, weights, indices = q.new_zeros(9, 576), q.new_zeros(0, 64), q.new_zeros(0, 8).int()
    allocation = microseconds(lambda: torch.empty(size=(0, 9), dtype=q.dtype, device=q.device))
    print(f"Allocating an output on {device}: {allocation:.1f} us")
    for module in (fulmen, fulmen.torch):
        calls: dict[str, tuple[int, Callable[[], object]]] = {
            "indexer_scores": (1, partial(module.indexer_scores, q, k, weights)),
            "indexer_topk": (1, partial(module.indexer_topk, q, k, weights, 8)),
            "sparse_attention": (2, partial(module.sparse_attention, q, k, indices, scale=1.0)),
        }
        for name, (outputs, call) in calls.items():
            print(f"{module.__name__}.{name}: {microseconds(call) - outputs * allocation:.1f} us")


if __name__ == "__main__":
    main()
