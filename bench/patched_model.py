"""Time DeepSeek-V3.2's first layers in transformers, with and without `fulmen.transformers.patch`.

The layers have the published widths, dense MLPs and random bfloat16 weights. Each model prefills in
chunks that double until one does not fit, and then generates with the fastest. "decode" is the
part of `generate` after the prompt. A time is the median of three runs after a warm-up. Memory is
the peak of PyTorch's allocator beyond the weights, which only a GPU reports.
"""

import argparse
import csv
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import fulmen.transformers

REPEATS = 3
# For checking this script where there is no GPU.
SMALL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "q_lora_rank": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "index_n_heads": 8,
    "index_topk": 16,
}


class Row(NamedTuple):
    stage: str
    chunk: int
    tokens_per_second: float
    peak_gib: float | None


class Meter:
    """Divides a run into stages, each with its seconds and its peak of memory in GiB."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.held = torch.cuda.memory_allocated() if self.on_gpu else 0
        self.start = 0.0
        self.stages: list[tuple[float, float]] = []
        self.end_stage()
        self.stages.clear()

    def end_stage(self) -> None:
        peak = 0
        if self.on_gpu:
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated() - self.held
            torch.cuda.reset_peak_memory_stats()
        now = time.perf_counter()
        self.stages.append((now - self.start, peak / 2**30))
        self.start = now


def prefill(model: Any, tokens: Tensor, chunk: int) -> Any:
    """Returns the last token's logits."""
    cache = transformers.DynamicCache(config=model.config)
    for part in tokens.split(chunk, dim=1):
        logits = model(part, cache=cache, logits_to_keep=1).logits
    return logits.float()


def generate(model: Any, tokens: Tensor, chunk: int, steps: int, meter: Meter) -> None:
    def end_prompt(so_far: Tensor, scores: Tensor) -> Tensor:
        if not meter.stages:
            meter.end_stage()
        return scores

    options = {"prefill_chunk_size": chunk, "logits_processor": [end_prompt], "do_sample": False}
    model.generate(tokens, max_new_tokens=1 + steps, **options)


def measure(run: Callable[..., object], device: torch.device) -> list[tuple[float, float]]:
    torch.cuda.empty_cache()
    runs = []
    for _ in range(1 + REPEATS):
        meter = Meter(device)
        run(meter)
        meter.end_stage()
        runs.append(meter.stages)
    return [
        (statistics.median(seconds for seconds, _ in stage), max(peak for _, peak in stage))
        for stage in zip(*runs[1:], strict=True)
    ]


def rows_of(model: Any, tokens: Tensor, chunk: int, steps: int) -> Iterator[Row]:
    length = tokens.shape[1]
    rates: dict[int, float] = {}
    while length not in rates:
        chunk = min(chunk, length)
        try:
            [(seconds, peak)] = measure(lambda _, n=chunk: prefill(model, tokens, n), tokens.device)
        except torch.OutOfMemoryError:
            if not rates:
                raise
            print(f"Out of memory in chunks of {chunk}", file=sys.stderr)
            break
        rates[chunk] = length / seconds
        yield Row("prefill", chunk, rates[chunk], peak or None)
        chunk *= 2
    chunk = max(rates, key=rates.__getitem__)
    prompt, decode = measure(partial(generate, model, tokens, chunk, steps), tokens.device)
    peak = max(prompt[1], decode[1])
    yield Row("generate", chunk, (1 + steps) / (prompt[0] + decode[0]), peak or None)
    yield Row("decode", chunk, steps / decode[0], decode[1] or None)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens",
        type=int,
        nargs="+",
        default=[32768, 256],
        help="the prompts' lengths; after a short one, decoding is bound by the host",
    )
    parser.add_argument("--steps", type=int, default=64, help="of decoding")
    parser.add_argument("--layers", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--least-chunk", type=int, default=256)
    parser.add_argument("--small", action="store_true", help="run narrow layers on the CPU")
    options = parser.parse_args()
    if min(*options.tokens, options.steps, options.least_chunk) < 1:
        parser.error("tokens, steps and chunks are positive")
    if not options.small and not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, or --small")
    return options


@torch.inference_mode()
def main() -> None:
    """Writes CSV to the standard output, and the ratios to the standard error."""
    options = arguments()
    device, hardware = ("cpu", "CPU") if options.small else ("cuda", torch.cuda.get_device_name())
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"num_hidden_layers": options.layers} | (SMALL if options.small else {})
    config = transformers.AutoConfig.for_model("deepseek_v32", eos_token_id=None, **sizes)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["hardware", "transformers", "layers", "tokens", "model", *Row._fields])
    for length in options.tokens:
        tokens = torch.randint(config.vocab_size, (1, length), device=device)
        case = hardware, transformers.__version__, options.layers, length
        best: dict[tuple[str, str], float] = {}
        logits = []
        for name, change in (
            ("unpatched", fulmen.transformers.unpatch),
            ("patched", fulmen.transformers.patch),
        ):
            for row in rows_of(change(model), tokens, options.least_chunk, options.steps):
                figures = (None if x is None else f"{x:.5g}" for x in row[2:])
                table.writerow([*case, name, *row[:2], *figures])
                sys.stdout.flush()
                best[name, row.stage] = max(best.get((name, row.stage), 0), row.tokens_per_second)
            logits.append(prefill(model, tokens, row.chunk))
        stages = ("prefill", "generate", "decode")
        ratios = ", ".join(f"{x} {best['patched', x] / best['unpatched', x]:.2f}x" for x in stages)
        error = (logits[1] - logits[0]).norm() / logits[0].norm()
        print(f"{length} tokens: {ratios}; the last logits differ by {error:.1e}", file=sys.stderr)


if __name__ == "__main__":
    main()
