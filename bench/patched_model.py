"""Time one DeepSeek-V3.2 layer of transformers, before and after `fulmen.transformers.patch`.

The layer has the published sizes, a dense MLP and random bfloat16 weights. A time is the median of
three prefills after a warm-up. Memory is the peak of PyTorch's allocator beyond the weights.
"""

import argparse
import statistics
import time
from typing import Any

import torch
import transformers

import fulmen.transformers

REPEATS = 3
CHUNK = 2048


def prefill(model: Any, tokens: torch.Tensor, chunk: int) -> torch.Tensor:
    cache = transformers.DynamicCache(config=model.config)
    return torch.cat([model(part, cache=cache)[0] for part in tokens.split(chunk, dim=1)], dim=1)


def measure(label: str, model: Any, tokens: torch.Tensor, chunk: int) -> torch.Tensor | None:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held, seconds = torch.cuda.memory_allocated(), []
    try:
        for _ in range(1 + REPEATS):
            output = None
            start = time.perf_counter()
            output = prefill(model, tokens, chunk)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
    except torch.OutOfMemoryError:
        print(f"{label}: out of memory")
        return None
    gib = (torch.cuda.max_memory_allocated() - held) / 2**30
    print(f"{label}: {1e3 * statistics.median(seconds[1:]):.1f} ms, {gib:.1f} GiB")
    return output


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    length = parser.parse_args().tokens
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}; transformers {transformers.__version__}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("deepseek_v32", num_hidden_layers=1)
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(config.vocab_size, (1, length))
    measure("Unpatched", model, tokens, length)
    expected = measure(f"Unpatched, in chunks of {CHUNK}", model, tokens, CHUNK)
    fulmen.transformers.patch(model)
    got = measure("Patched", model, tokens, length)
    measure(f"Patched, in chunks of {CHUNK}", model, tokens, CHUNK)
    if got is not None and expected is not None:
        errors = (got.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)
        print(
            f"Difference of a token's output: median {errors.median():.1e}, most {errors.max():.1e}"
        )


if __name__ == "__main__":
    main()
