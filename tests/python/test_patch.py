"""fulmen.transformers.patch against the unpatched models, at contexts longer than top-k."""

import copy

import pytest
import torch

import fulmen
from fulmen._bench import oracle
from models import transformers
from patched import CONFIGS, TOKENS, batch, operators_run_by, pair
from support import BF16

pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.filterwarnings("error:.*runs without Fulmen")


@pytest.fixture(params=CONFIGS)
def kind(request):
    return request.param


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


def test_the_patch_runs_fulmen_and_keeps_the_weights(kind):
    model, patched = pair(kind, "cpu")
    assert fulmen.transformers.patch(patched) is patched
    torch.testing.assert_close(patched.state_dict(), model.state_dict(), rtol=0, atol=0)
    ran = operators_run_by(lambda: copy.deepcopy(patched)(**batch("cpu", None)))
    assert ran == {"indexer_topk", "sparse_attention"}


def test_a_patched_model_compiles_whole(kind, device):
    patched = pair(kind, device)[1]
    inputs = batch(device, "left") | {"use_cache": False}
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert oracle.row_error(compiled(**inputs).logits, patched(**inputs).logits) <= 1e-4


def test_a_model_in_float32_trains_under_autocast(kind, device):
    inputs = {"input_ids": batch(device, None)["input_ids"][:1], "use_cache": False}
    gradients = []
    for model in pair(kind, device, index_topk=TOKENS):
        with torch.autocast(torch.device(device).type, BF16):
            loss = model.requires_grad_()(**inputs, labels=inputs["input_ids"]).loss
        gradients += torch.autograd.grad(loss, model.model.layers[1].self_attn.q_b_proj.weight)
    assert oracle.row_error(*(gradient.flatten() for gradient in gradients)) <= 0.15


def test_what_it_cannot_do_is_refused_by_name():
    other = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1))
    with pytest.raises(TypeError, match="got GPT2Model"):
        fulmen.transformers.patch(other)
    with pytest.raises(TypeError, match="float16"):
        pair("deepseek_v32", "cpu", torch.float16)
    _, patched = pair("deepseek_v32", "cpu", attention_dropout=0.1)
    with pytest.raises(ValueError, match="attention_dropout"):
        patched.train()(**batch("cpu", None))
    model = pair("deepseek_v32", "cpu")[0]
    model.model.layers[1].self_attn.forward = lambda *args, **kwargs: None
    with pytest.raises(TypeError, match="DeepseekV32Attention whose forward has been replaced"):
        fulmen.transformers.patch(model)
