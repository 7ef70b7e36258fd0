"""Time what Python adds to a call, on tensors without queries so that no kernel runs.

Allocating the outputs is timed alone and taken off, since any caller has to do that. The library's
own checks of the arguments are left in.
"""

import timeit
from collections.abc import Callable
from functools import partial

import torch

import fulmen
import fulmen.torch

CALLS, ROUNDS = 500, 200


def main() -> None:
    device = "cuda" if torch.cuda.is_available() and "cuda:0" in fulmen.backends() else "cpu"
    q = torch.zeros(0, 64, 576, dtype=torch.bfloat16, device=device)
    k, weights, indices = q.new_zeros(9, 576), q.new_zeros(0, 64), q.new_zeros(0, 8).int()
    # Each call, with the number of its outputs.
    calls: dict[str, tuple[Callable[[], object], int]] = {
        "allocation": (lambda: torch.empty(size=(0, 9), dtype=q.dtype, device=q.device), 0)
    }
    for module in (fulmen, fulmen.torch):
        calls |= {
            f"{module.__name__}.indexer_scores": (partial(module.indexer_scores, q, k, weights), 1),
            f"{module.__name__}.indexer_topk": (partial(module.indexer_topk, q, k, weights, 8), 1),
            f"{module.__name__}.sparse_attention": (
                partial(module.sparse_attention, q, k, indices, scale=1.0),
                2,
            ),
        }
    # In turns, so that each meets the machine at its quietest.
    rounds = [
        [timeit.timeit(call, number=CALLS) for call, _ in calls.values()] for _ in range(ROUNDS)
    ]
    best = [1e6 * min(seconds) / CALLS for seconds in zip(*rounds, strict=True)]
    for (name, (_, outputs)), us in zip(calls.items(), best, strict=True):
        print(f"{name} on {device}: {us - outputs * best[0]:.1f} us")


if __name__ == "__main__":
    main()
