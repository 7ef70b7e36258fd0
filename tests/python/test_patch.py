"""fulmen.transformers.patch against the unpatched models, at contexts longer than top-k."""

import copy
import re
from functools import partial

import pytest
import torch

import fulmen
from fulmen._bench import oracle
from models import transformers
from patched import CONFIGS, TOKENS, batch, operators_run_by, pair
from support import BF16

pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.filterwarnings("error:.*runs without Fulmen")

# A rounding to bf16 is 1.7e-3 of an average row. About ten lie between two linear layers' outputs,
# and about fifty between the loss and the first layer's gradients. They add in squares.
FORWARD_TOLERANCE, GRADIENT_TOLERANCE = 1.2e-2, 3e-2
# Rounding has no bias, so little of its error lies along the gradient itself.
GAIN_TOLERANCE = 1.5e-2
# A sink's gradient is one sum of terms of either sign, whose cancellation magnifies their errors.
SINK_TOLERANCE = 6e-2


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


def shared_modules(model):
    """Not kv_b_proj, which Fulmen never calls, nor the indexers' own, which have no gradient."""
    return {
        name: module
        for name, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or name.endswith("indexer"))
        and not re.search(r"kv_b_proj|indexer\.", name)
        and not (name.endswith("indexer") and model.config.index_topk >= TOKENS)
    }


def gradients_of(model, tokens, hook, autocast=False):
    for name, module in shared_modules(model).items():
        module.register_forward_hook(partial(hook, name))
    with torch.autocast(tokens.device.type, BF16, enabled=autocast):
        loss = model.train().requires_grad_()(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    gradients = {}
    for name, p in model.named_parameters():
        if "self_attn" in name and p.grad is not None:
            # A layer has four sinks, whose sums can all nearly cancel, so the layers' go together.
            gradients.setdefault("sinks" if "sinks" in name else name, []).append(p.grad.flatten())
    return {name: torch.cat(parts).cpu().double() for name, parts in gradients.items()}


def check_training(model, patched, tokens, autocast=False):
    """The model runs in float32, but goes on from the patched one's selections and linear layers'
    outputs. So no rounding grows through the layers, and both differentiate at the same point."""
    seen = {}

    def keep(name, module, args, output):
        seen[name] = output.detach().to("cpu", copy=True)

    def replace(name, module, args, output):
        if not output.is_floating_point():
            return seen[name]
        error = oracle.row_error(seen[name].flatten(), output.detach().flatten())
        assert error <= FORWARD_TOLERANCE, f"the output of {name} is off by {error:.2e}"
        return output + (seen[name] - output).detach()

    got = gradients_of(patched, tokens, keep, autocast)
    expected = gradients_of(model.float().cpu(), tokens.cpu(), replace)
    assert got.keys() == expected.keys()
    for name, right in expected.items():
        error, gain = oracle.row_error(got[name], right), got[name] @ right / (right @ right)
        message = f"the gradient of {name} is off by {error:.2e}, with a gain of {gain:.4f}"
        assert error <= (SINK_TOLERANCE if name == "sinks" else GRADIENT_TOLERANCE), message
        assert abs(gain - 1) <= GAIN_TOLERANCE or name == "sinks", message


def test_a_patched_model_trains(kind, device):
    check_training(*pair(kind, device, BF16), batch(device, None)["input_ids"][:2, :130])


def with_gradient_times(factor, x):
    x = x.clone()
    x.register_hook(lambda gradient: factor * gradient)
    return x


def without_a_key(indices):
    """In every 32nd list."""
    indices = indices.clone()
    indices[31::32, 0] = -1
    return indices


# The model, an argument of attention, and what happens to it.
FAULTS = {
    "dq": ("deepseek_v32", "q", partial(with_gradient_times, 1.03)),
    "dkv": ("glm_moe_dsa", "kv", partial(with_gradient_times, 0.97)),
    "dsink": ("deepseek_v4", "sink", partial(with_gradient_times, 1.1)),
    "dropped key": ("deepseek_v32", "indices", without_a_key),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_small_fault_in_training_is_noticed(monkeypatch, fault):
    (kind, argument, change), attend = FAULTS[fault], fulmen.torch.sparse_attention

    def faulty(q, kv, indices, **options):
        given = {"q": q, "kv": kv, "indices": indices} | options
        return attend(**given | {argument: change(given[argument])})

    monkeypatch.setattr(fulmen.torch, "sparse_attention", faulty)
    with pytest.raises(AssertionError, match="is off by"):
        check_training(*pair(kind, "cpu", BF16), batch("cpu", None)["input_ids"][:1, :70])


def test_the_patch_runs_fulmen_and_keeps_the_weights(kind):
    model, patched = pair(kind, "cpu")
    assert fulmen.transformers.patch(patched) is patched
    torch.testing.assert_close(patched.state_dict(), model.state_dict(), rtol=0, atol=0)
    ran = operators_run_by(lambda: copy.deepcopy(patched)(**batch("cpu", None)))
    assert ran == {"indexer_topk", "sparse_attention"}


def test_a_patched_model_compiles_whole(kind, device):
    """Tracing is slow, so without the layers and iterations that only repeat earlier ones."""
    patched = pair(kind, device, hc_sinkhorn_iters=2)[1]
    del patched.model.layers[{"deepseek_v32": 1, "glm_moe_dsa": 2, "deepseek_v4": 3}[kind] :]
    inputs = batch(device, "left") | {"use_cache": False}
    torch.compiler.reset()  # or what differs from an earlier test's model is traced as dynamic
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert oracle.row_error(compiled(**inputs).logits, patched(**inputs).logits) <= 1e-4


def test_a_model_in_float32_trains_under_autocast(kind, device):
    """With room for every key, so that the indexers need no hook and take their usual path."""
    models = pair(kind, device, index_topk=TOKENS)
    check_training(*models, batch(device, None)["input_ids"][:1], autocast=True)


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
