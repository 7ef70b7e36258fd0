"""SmolLM2-135M (Hugging Face, Apache 2.0) keeps its predictions when its attention is ours.

The text is the "Execution model" chapter of the Python Language Reference, copyright the Python
Software Foundation and under its licence, as the interpreter ships it. `pytest -s` prints the
differences.
"""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import fulmen
from fulmen._bench import oracle
from support import BF16, FP8, ROOT

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
topics = pytest.importorskip("pydoc_data.topics").topics

MODEL = "HuggingFaceTB/SmolLM2-135M"
FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
PROBE_SECONDS = 5
# A prefill that ends inside a page, some decoding, and a further chunk.
CHUNKS = [250, *[1] * 4, 130]
TOKENS, PAGE_SIZE = sum(CHUNKS), 16
# The worst row of logits, the mean KL divergence, and perplexity's change. Each mode but the first
# makes one more thing FP8.
LIMITS = {
    "bf16": (0.04, 2e-4, 0.005),
    "fp8 cache": (0.25, 0.015, 0.025),
    "fp8 queries": (0.35, 0.03, 0.04),
    "fp8 probabilities": (0.35, 0.03, 0.04),
}


def model_folder():
    cached = [hub.try_to_load_from_cache(MODEL, name) for name in FILES]
    if all(isinstance(path, str) for path in cached):
        return Path(cached[0]).parent
    try:
        # A download retries for long, so one short request first finds out if there is a network.
        hub.get_session().head(hub.hf_hub_url(MODEL, FILES[0]), timeout=PROBE_SECONDS)
        return hub.snapshot_download(MODEL, allow_patterns=list(FILES))
    except Exception as error:
        pytest.skip(f"cannot fetch {MODEL}: {type(error).__name__}: {error}")


@pytest.fixture(scope="module")
def pretrained():
    """The model in float32, the text's tokens, and the logits under its own attention."""
    folder = model_folder()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = " ".join(topics["execmodel"].split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder).encode(text)[:TOKENS])
    with torch.no_grad():
        return model, tokens, model(tokens[None]).logits[0]


class PagedAttention:
    """An attention function for transformers, whose caches are the model's only memory."""

    def __init__(self, config, mode, device):
        self.mode, dtype = mode, BF16 if mode == "bf16" else FP8
        pages, layers = TOKENS // PAGE_SIZE, config.num_hidden_layers
        shape = (layers, 2, pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
        self.caches = torch.full(shape, torch.nan, device=device).to(dtype)
        scales = torch.full((layers, pages, config.num_key_value_heads, 2), torch.nan)
        self.scales = scales.to(device) if dtype == FP8 else [None] * layers
        self.table = torch.randperm(pages).int().to(device)

    def __call__(self, layer, q, k, v, mask, *, scaling, position_ids, **_):
        positions = position_ids[0].int().to(self.table.device)
        q, k, v = (x[0].transpose(0, 1).to(positions.device, BF16) for x in (q, k, v))
        caches, scales = self.caches[layer.layer_idx], self.scales[layer.layer_idx]
        slots = self.table[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        # Rows past a page's end count as all, and those before its start as none.
        live_rows = None if scales is None else positions[0] - PAGE_SIZE * self.table.argsort()
        fulmen.paged_append(k, v, *caches, slots, kv_scales=scales, live_rows=live_rows)
        options = {"scale": scaling, "kv_scales": scales}
        if self.mode in ("fp8 queries", "fp8 probabilities"):
            values, options["q_scale"] = fulmen.quantize(q.flatten())
            q, options["fp8_probabilities"] = values.view(q.shape), self.mode == "fp8 probabilities"
        out, _ = fulmen.paged_attention(q, *caches, self.table[None], positions[-1:] + 1, **options)
        return out[None].float().cpu(), None


def perplexity(logits, tokens):
    return float(torch.nn.functional.cross_entropy(logits[:-1], tokens[1:]).exp())


@pytest.mark.parametrize("mode", LIMITS)
def test_logits_and_perplexity_hold(pretrained, device, mode):
    if mode == "fp8 probabilities" and "sm90" not in fulmen.backends()[device]:
        pytest.skip("only Hopper rounds the probabilities")
    model, tokens, expected = pretrained
    transformers.AttentionInterface.register("fulmen", PagedAttention(model.config, mode, device))
    model.set_attn_implementation("fulmen")
    with torch.no_grad():
        steps = [
            model(tokens[None, positions], position_ids=positions[None], use_cache=False).logits[0]
            for positions in torch.arange(TOKENS).split(CHUNKS)
        ]
    logits = torch.cat(steps)

    error = oracle.row_error(*(x - x.mean(dim=1, keepdim=True) for x in (logits, expected)))
    logs, expected_logs = logits.log_softmax(dim=1), expected.log_softmax(dim=1)
    divergence = float((expected_logs.exp() * (expected_logs - logs)).sum(dim=1).mean())
    ours, own = perplexity(logits, tokens), perplexity(expected, tokens)
    same = int((logits.argmax(dim=1) == expected.argmax(dim=1)).sum())
    print(
        f"\n{mode} on {device}: perplexity {ours:.3f} against {own:.3f}, mean KL "
        f"{divergence:.1e}, worst row of logits {error:.1e}, same top token {same} of {TOKENS}"
    )
    most_error, most_divergence, most_change = LIMITS[mode]
    assert own < 30, "the model does not read the text"
    assert 0 < error <= most_error  # 0 would mean that our attention never ran
    assert divergence <= most_divergence
    assert abs(ours / own - 1) <= most_change


def test_a_distilled_indexer_beats_a_sliding_window(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    sizes = ["--layer=3", "--length=256", "--sequences=16", "--steps=300", "--topk=32"]
    plot = tmp_path / "mass.png"
    example = str(ROOT / "examples/distil_indexer.py")
    monkeypatch.setattr(
        sys, "argv", [example, *sizes, f"--model={model_folder()}", f"--plot={plot}"]
    )
    runpy.run_path(example, run_name="__main__")  # a new process would import everything again
    printed = capsys.readouterr().out
    best, indexer, _, window = map(float, re.findall(r"([\d.]+)%", printed))
    assert best >= indexer > window
    assert plot.read_bytes().startswith(b"\x89PNG")
