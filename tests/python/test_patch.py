"""fulmen.transformers.patch against the unpatched models, at contexts longer than top-k."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fulmen
from fulmen._bench import oracle
from models import randomized, transformers
from support import BF16

pytest.importorskip("transformers", minversion="5.27")

TOKENS, TOPK = 150, 16
COMMON = {
    "vocab_size": 5000,
    "hidden_size": 128,
    "moe_intermediate_size": 32,
    "q_lora_rank": 96,
    "index_n_heads": 32,
    "index_topk": TOPK,
    "initializer_range": 0.08,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "pad_token_id": 0,
    "eos_token_id": None,
}
LATENT = {"intermediate_size": 64, "num_key_value_heads": 4, "mlp_layer_types": ["dense"] * 3}
CONFIGS = {
    "deepseek_v32": LATENT,
    "glm_moe_dsa": LATENT | {"indexer_types": ["full", "shared", "full"]},
    "deepseek_v4": {
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        "mlp_layer_types": ["moe"] * 3,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "o_groups": 2,
        "o_lora_rank": 64,
        "sliding_window": 24,
    },
}


@pytest.fixture(params=CONFIGS)
def kind(request):
    return request.param


def pair(kind, device, dtype=torch.float32, **changes):
    """A tiny model with real head dimensions, and a patched copy."""
    config = transformers.AutoConfig.for_model(kind, **COMMON | CONFIGS[kind] | changes)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)).to(
        device
    )
    return model, fulmen.transformers.patch(copy.deepcopy(model))


def batch(device, padding):
    tokens = torch.randperm(4999)[: 3 * TOKENS].view(3, TOKENS) + 1  # repeats would nearly tie
    mask = torch.ones_like(tokens)
    if padding:
        mask[1, :37], mask[2, :140] = 0, 0
    mask = mask.flip(1) if padding == "right" else mask
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.to(device)}


def row_errors(got, expected):
    return (got.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)


@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_the_logits_in_float32(kind, device, padding):
    model, patched = pair(kind, device)
    inputs = batch(device, padding)
    got, real = patched(**inputs).logits, inputs["attention_mask"].bool()
    assert got.isfinite().all()
    assert oracle.row_error(got[real], model(**inputs).logits[real]) <= 1e-4


def test_the_logits_in_bfloat16(kind, device):
    """Rounding swaps keys at the cut, so the unpatched model's own distance from float32 is the
    yardstick."""
    model, patched = pair(kind, device, BF16)
    inputs = batch(device, "left")
    real = inputs["attention_mask"].bool()
    ours, theirs = (m(**inputs).logits[real] for m in (patched, model))
    exact = model.float()(**inputs).logits[real]
    assert row_errors(ours, exact).mean() <= 1.25 * row_errors(theirs, exact).mean()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["greedy", "beams", "static"],
)
def test_generate_gives_the_same_tokens(kind, device, options):
    model, patched = pair(kind, device)
    inputs = batch(device, "left") | {"max_new_tokens": 10, "do_sample": False} | options
    assert torch.equal(patched.generate(**inputs), model.generate(**inputs))


def test_a_prompt_shorter_than_any_window(kind, device):
    model, patched = pair(kind, device)
    inputs = {"input_ids": torch.tensor([[7]], device=device), "max_new_tokens": 6}
    assert torch.equal(patched.generate(**inputs), model.generate(**inputs))


def test_packed_sequences(device):
    model, patched = pair("deepseek_v32", device)
    inputs = {
        "input_ids": batch(device, None)["input_ids"][:1],
        "position_ids": torch.cat([torch.arange(60), torch.arange(90)])[None].to(device),
        "cu_seq_lens_q": torch.tensor([0, 60, TOKENS], dtype=torch.int32, device=device),
        "use_cache": False,
    }
    assert oracle.row_error(patched(**inputs).logits, model(**inputs).logits) <= 1e-4


def test_a_patched_model_trains(kind, device):
    """With room for every key, so that both models attend to the same ones."""
    inputs = {"input_ids": batch(device, None)["input_ids"][:2, :130], "use_cache": False}
    gradients = []
    for model in pair(kind, device, BF16, index_topk=TOKENS):
        model.train().requires_grad_()(**inputs, labels=inputs["input_ids"]).loss.backward()
        gradients.append(
            {
                name: p.grad
                for name, p in model.named_parameters()
                if "self_attn" in name and p.grad is not None
            }
        )
    assert gradients[0].keys() == gradients[1].keys()
    for name, expected in gradients[0].items():
        assert oracle.row_error(gradients[1][name].flatten(), expected.flatten()) <= 0.15, name


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_layer_that_is_more_than_its_weight():
    models = pair("deepseek_v32", "cpu")
    for model in models:
        model.model.layers[0].self_attn.kv_b_proj.__class__ = Doubled
    inputs = batch("cpu", None)
    assert oracle.row_error(*(model(**inputs).logits for model in models)) <= 1e-4


def test_the_patch_runs_fulmen_and_keeps_the_weights(kind):
    model, patched = pair(kind, "cpu")
    assert fulmen.transformers.patch(patched) is patched
    torch.testing.assert_close(patched.state_dict(), model.state_dict(), rtol=0, atol=0)
    ours = {torch.ops.fulmen.indexer_topk, torch.ops.fulmen.sparse_attention}
    with FlopCounterMode(
        display=False, custom_mapping=dict.fromkeys(ours, lambda *_, **__: 1)
    ) as seen:
        copy.deepcopy(patched)(**batch("cpu", None))
    assert ours <= seen.get_flop_counts()["Global"].keys()


def test_what_it_cannot_do_is_refused_by_name():
    other = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1))
    with pytest.raises(TypeError, match="got GPT2Model"):
        fulmen.transformers.patch(other)
    with pytest.raises(TypeError, match="float16"):
        pair("deepseek_v32", "cpu", torch.float16)
    _, patched = pair("deepseek_v32", "cpu", attention_dropout=0.1)
    with pytest.raises(ValueError, match="attention_dropout"):
        patched.train()(**batch("cpu", None))
