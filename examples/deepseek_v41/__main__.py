"""Run each kind of DeepSeek-V4.1 layer on Fulmen, and compare with plain PyTorch.

    python examples/deepseek_v41

It prefills, and then decodes: on a GPU by replaying one CUDA graph.
"""

import argparse
from collections.abc import Callable

import plain
import torch
import weights as w
from decoder import Decoder
from torch import Tensor

Step = Callable[[Tensor, Tensor, Tensor], list[Tensor]]
# One different rounding to FP8 or FP4 can move a token further, so the worst few do not count.
MOST_ERROR, PERCENTILE = 0.01, 95


def captured(step: Step, *example: Tensor) -> Step:
    """A step of the example's shapes as one graph. Its positions must be padding."""
    step(*example)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(*example)

    def replay(*inputs: Tensor) -> list[Tensor]:
        for place, given in zip(example, inputs, strict=True):
            place.copy_(given)
        graph.replay()
        return [result.clone() for result in results]

    return replay


def generate(decoder: Decoder, streams: Tensor, pre: Tensor, prompt: int) -> list[Tensor]:
    """The decoder's results for [B, tokens] embeddings, which stand in for sampled tokens."""
    batch, tokens = streams.shape[:2]
    inputs = streams, pre, torch.arange(tokens, dtype=torch.int32).expand(batch, -1)
    steps = [decoder(*(x[:, :prompt].flatten(0, 1) for x in inputs))]
    decode: Step = decoder
    if streams.is_cuda:
        padding = torch.full((batch,), -1, dtype=torch.int32)
        decode = captured(decoder, streams[:, 0].clone(), pre[:, 0].clone(), padding)
    steps += [decode(*(x[:, t] for x in inputs)) for t in range(prompt, tokens)]
    parts = zip(*steps, strict=True)
    return [torch.cat([x.unflatten(0, (batch, -1)) for x in part], 1).float() for part in parts]


def main(device: str, batch: int, prompt: int, new_tokens: int) -> int:
    torch.manual_seed(0)
    with torch.device(device):
        layers, tokens = [w.Layer(kind) for kind in w.KINDS], prompt + new_tokens
        streams = torch.randn(batch, tokens, 1, w.HIDDEN).bfloat16().repeat(1, 1, w.STREAMS, 1)
        pre = torch.eye(w.STREAMS)[0].repeat(batch, tokens, 1)
        decoder, compared = Decoder(layers, batch, tokens), 3 * len(layers) + 1
        results = generate(decoder, streams, pre, prompt)
        results, choices = results[:compared], results[compared:]
        sequences = []
        for b in range(batch):
            attention = plain.Attention(decoder.slots[b], iter([x[b] for x in choices]))
            own = iter([x[b] for x in results])
            sequences.append(plain.follow(layers, streams[b].float(), pre[b], own, attention))
        expected = [torch.stack(same) for same in zip(*sequences, strict=True)]

    parts = ("heads", "after attention", "after experts")
    names = [f"{i} {kind.name}: {part}" for i, kind in enumerate(w.KINDS) for part in parts]
    print(f"A token's relative error on {device}, at the {PERCENTILE}th percentile")
    print(f"{'prefill':>54}{'decode':>8}")
    passed = True
    for name, got, wanted in zip([*names, "hidden state"], results, expected, strict=True):
        by_token = (got - wanted).flatten(2).norm(dim=2) / wanted.flatten(2).norm(dim=2)
        errors = [float(x.quantile(PERCENTILE / 100)) for x in by_token.tensor_split([prompt], 1)]
        print(f"{name:<46}{errors[0]:>8.2%}{errors[1]:>8.2%}")
        passed &= all(error <= MOST_ERROR for error in errors)
    print(f"all are within {MOST_ERROR:.0%}" if passed else f"FAILED: some exceed {MOST_ERROR:.0%}")
    return not passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=101)
    parser.add_argument("--new-tokens", type=int, default=32)
    options = parser.parse_args()
    if min(options.batch, options.prompt, options.new_tokens) < 1:
        parser.error("--batch, --prompt and --new-tokens must be at least 1")
    if options.prompt + options.new_tokens > w.MAX_TOKENS:
        parser.error(f"--prompt and --new-tokens may add up to {w.MAX_TOKENS}")
    raise SystemExit(main(**vars(options)))
