"""Teach an indexer to follow one attention layer of a pretrained model, and plot what it finds.

The model is SmolLM2-135M (Hugging Face, Apache 2.0), or any other of the Llama family. The text is
the Python Language Reference, copyright the Python Software Foundation, as the interpreter ships
it. This needs `pip install '.[examples]'`.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import fulmen
import fulmen.torch

HEADS, RANK = 8, 128
HELD_OUT_SHARE = 8  # the last eighth of the text
LEARNING_RATE = 2e-3

rotate: Any = apply_rotary_pos_emb


@dataclass(frozen=True)
class Lesson:
    """What went into the layer for one sequence, and what its attention made of that."""

    hidden: Tensor
    rope: tuple[Tensor, Tensor]
    q: Tensor
    k: Tensor
    lse: Tensor
    scale: float

    @property
    def ends(self) -> Tensor:
        return torch.arange(1, len(self.q) + 1, dtype=torch.int32, device=self.q.device)

    def mass(self) -> Tensor:
        """[T, S], in rows that sum to 1."""
        summed = fulmen.attention_mass(self.q, self.k, self.lse, scale=self.scale, ends=self.ends)
        return summed / self.q.shape[1]


def read_sequences(model: str, count: int, length: int) -> Tensor:
    # Some topics repeat others, which would leak into the held-out text.
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    text = " ".join(dict.fromkeys(paragraphs))
    tokens = AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
    if len(tokens) < count * length:
        raise SystemExit(f"--sequences: the text has only {len(tokens) // length} of that length")
    return torch.tensor(tokens[: count * length]).view(count, length)


@torch.no_grad()
def watch_layer(name: str, number: int, sequences: Tensor) -> list[Lesson]:
    model = AutoModel.from_pretrained(name, dtype=torch.float32).to(sequences.device)
    if not 0 <= number < len(model.layers):
        raise SystemExit(f"--layer: expected 0 to {len(model.layers) - 1}, got {number}")
    del model.layers[number + 1 :]
    lessons = []

    def record(attention: Any, _: object, given: dict[str, Any]) -> None:
        hidden, (cos, sin) = given["hidden_states"][0], given["position_embeddings"]
        heads = (-1, attention.head_dim)
        q, k = (layer(hidden).unflatten(1, heads) for layer in (attention.q_proj, attention.k_proj))
        q, k = (x.bfloat16() for x in rotate(q, k, cos[0], sin[0]))
        _, lse = fulmen.flash_attention(
            q[None], k[None], k[None], causal=True, scale=attention.scaling
        )
        lessons.append(Lesson(hidden, (cos[0], sin[0]), q, k, lse[0], attention.scaling))

    model.layers[number].self_attn.register_forward_pre_hook(record, with_kwargs=True)
    for tokens in tqdm(sequences, "Reading"):
        model(tokens[None], use_cache=False)
    return lessons


def project(
    indexer: fulmen.torch.LightningIndexer, lesson: Lesson
) -> tuple[Tensor, Tensor, Tensor]:
    """With the model's own RoPE, without which the indexer could not tell near from far."""
    q, k, weights = indexer.project(lesson.hidden)
    q, k = rotate(q, k[:, None], *lesson.rope)
    return q.bfloat16(), k[:, 0].bfloat16(), weights


def train(lessons: list[Lesson], steps: int) -> fulmen.torch.LightningIndexer:
    hidden, head_dim = lessons[0].hidden.shape[1], lessons[0].q.shape[2]
    indexer = fulmen.torch.LightningIndexer(
        hidden, HEADS, head_dim, RANK, device=lessons[0].q.device
    )
    optimizer = torch.optim.AdamW(indexer.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in (progress := tqdm(range(steps), "Training")):
        lesson = lessons[step % len(lessons)]
        teacher = lesson.q, lesson.k, lesson.lse
        loss = fulmen.torch.indexer_loss(
            *project(indexer, lesson), *teacher, attention_scale=lesson.scale, ends=lesson.ends
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(KL=f"{loss.item():.3f}", refresh=False)
    return indexer


@torch.no_grad()
def captured_mass(indexer: fulmen.torch.LightningIndexer, lesson: Lesson) -> dict[str, Tensor]:
    """Of each way to choose keys, for 1 key and on. Only the queries in the second half count, so
    that all of them have to choose."""
    most = len(lesson.q) // 2
    mass, ends = lesson.mass()[-most:], lesson.ends[-most:]
    q, k, weights = project(indexer, lesson)
    window = ends[:, None] - 1 - torch.arange(most, device=ends.device)
    choices = {
        "The best possible": mass.topk(most).indices,
        "The indexer's top-k": fulmen.indexer_topk(
            q[-most:], k, weights[-most:], most, ends=ends, sorted=True
        ),
        "A sliding window and the first token": torch.cat([0 * window[:, :1], window[:, :-1]], 1),
        "A sliding window": window,
    }
    return {
        name: mass.gather(1, keys.long()).mean(0).cumsum(0).cpu() for name, keys in choices.items()
    }


def plot(curves: dict[str, Tensor], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.semilogx(range(1, len(curve) + 1), 100 * curve, label=name, base=2)
    axes.set(xlabel="Keys for each query", ylabel="Attention mass captured (%)", ylim=(0, 100))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--layer", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024, help="tokens in a sequence")
    parser.add_argument("--sequences", type=int, default=64)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--topk", type=int, default=64, help="the size to print figures for")
    parser.add_argument(
        "--device",
        default="cuda" if torch.cuda.is_available() and "cuda:0" in fulmen.backends() else "cpu",
    )
    parser.add_argument("--plot", type=Path, default=Path("captured_mass.png"))
    options = parser.parse_args()
    if not 1 <= options.topk <= options.length // 2:
        parser.error(f"--topk: expected 1 to half of --length, got {options.topk}")
    if options.sequences < 2 or options.steps < 1:
        parser.error("expected at least 2 --sequences and 1 of --steps")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")
    return options


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    sequences = read_sequences(options.model, options.sequences, options.length)
    lessons = watch_layer(options.model, options.layer, sequences.to(options.device))
    held_out = max(len(lessons) // HELD_OUT_SHARE, 1)
    indexer = train(lessons[:-held_out], options.steps)
    each = [captured_mass(indexer, lesson) for lesson in lessons[-held_out:]]
    curves = {name: torch.stack([one[name] for one in each]).mean(0) for name in each[0]}
    print(f"Attention mass in {options.topk} keys, on held-out text:")
    for name, curve in curves.items():
        print(f"{curve[options.topk - 1]:7.1%}  {name}")
    plot(curves, f"Layer {options.layer} of {options.model}, on held-out text", options.plot)
    print(f"Plot: {options.plot}")


if __name__ == "__main__":
    main()
