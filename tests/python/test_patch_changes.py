"""What a user does to a patched model, or passes to it, has the effect that it has without."""

import copy
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import fulmen
from fulmen._bench import oracle
from patched import CONFIGS, TOKENS, TOPK, batch, operators_run_by, pair, small_model
from support import BF16, ROOT
from test_ranks import launch

pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.filterwarnings("ignore:.*runs without Fulmen")


def logits_of(models, inputs):
    def logits(model):
        torch.manual_seed(1)  # for dropout
        return model(**inputs).logits

    return [logits(model) for model in models]


def prompt(device="cpu", kind="deepseek_v32"):
    """Three times the top-k, or for V4 enough for an entry of its heaviest compression."""
    length = TOKENS if kind == "deepseek_v4" else 3 * TOPK
    return {"input_ids": batch(device, None)["input_ids"][:2, :length]}


def attention_of(model):
    return model.model.layers[1 if model.config.model_type == "deepseek_v4" else 0].self_attn


def warped(x):
    """Unlike any linear map, and different along each dimension."""
    if isinstance(x, tuple):
        return warped(x[0]), *x[1:]
    if not x.is_floating_point():
        return x[..., :4].repeat_interleave(2, dim=-1)  # the best keys, each twice
    x = 3 * x.tanh()
    x[:, :1] *= -1
    return x


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_hook_on_any_module_of_a_layer(kind):
    models, inputs = pair(kind, "cpu"), {"input_ids": prompt(kind=kind)["input_ids"][:1]}
    for name, _ in attention_of(models[0]).named_modules():
        modules = [attention_of(model).get_submodule(name) for model in models]
        hooks = [x.register_forward_hook(lambda _, __, output: warped(output)) for x in modules]
        assert oracle.row_error(*logits_of(models, inputs)) <= 1e-4, name
        for hook in hooks:
            hook.remove()


def test_a_layer_that_is_wrapped_after_the_patch():
    models, inputs = pair("deepseek_v32", "cpu"), prompt()
    before = models[0](**inputs).logits
    for layer in map(attention_of, models):
        layer.forward = lambda *args, inner=layer.forward, **kwargs: warped(inner(*args, **kwargs))
    expected, got = logits_of(models, inputs)
    assert oracle.row_error(got, expected) <= 1e-4 < oracle.row_error(before, expected)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def prune_and_train(layer):
    prune.l1_unstructured(layer.kv_b_proj, "weight", 0.5)
    layer.kv_b_proj.weight_orig.mul_(2)  # which only its hook carries over


def replace_forward(layer):
    plain = layer.kv_b_proj.forward
    layer.kv_b_proj.forward = lambda x: plain(x).relu()


def add_dropout(layer):
    layer.kv_b_proj = nn.Sequential(nn.Dropout(0.5), layer.kv_b_proj)


CHANGES = {
    "pre-hook": lambda x: x.kv_b_proj.register_forward_pre_hook(lambda _, args: args[0].relu()),
    "pruning": prune_and_train,
    "dropout": add_dropout,
    "forward": replace_forward,
    "subclass": lambda x: setattr(x.kv_b_proj, "__class__", Doubled),
    "parametrized": lambda x: parametrize.register_parametrization(
        x.kv_b_proj, "weight", nn.Tanh()
    ),
    "bias": lambda x: setattr(x.kv_b_proj, "bias", nn.Parameter(x.kv_b_proj.weight[:, 0] * 9)),
    "expand_kv": lambda x: setattr(x, "expand_kv", lambda a, b: type(x).expand_kv(x, a, -b)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_expansion_that_is_more_than_its_weight(device, change):
    models, inputs = pair("deepseek_v32", device), prompt(device)
    before = models[0](**inputs).logits
    for model in models:
        CHANGES[change](attention_of(model))
    with pytest.warns(UserWarning, match="runs without Fulmen, since (kv_b_proj|expand_kv)"):
        expected, got = logits_of(models, inputs)
    assert oracle.row_error(got, expected) <= 1e-4 < oracle.row_error(before, expected)


def test_a_hook_on_every_module():
    def triple(module, args, output):
        return 3 * output if getattr(module, "in_features", 0) == 512 else None

    with nn.modules.module.register_module_forward_hook(triple):
        assert oracle.row_error(*logits_of(pair("deepseek_v32", "cpu"), prompt())) <= 1e-4


@pytest.mark.parametrize("options", [{"lora_dropout": 0.3}, {"use_dora": True}])
def test_an_adapter(options):
    peft = pytest.importorskip("peft")
    models = []
    for model in pair("glm_moe_dsa", "cpu"):
        torch.manual_seed(2)
        targets = ["kv_b_proj", "q_b_proj", "wq_b"]
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options)
        models.append(peft.get_peft_model(model, config).train())
    with torch.no_grad():
        assert oracle.row_error(*logits_of(models, prompt())) <= 1e-4


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("patched_first", [False, True])
def test_offloaded_weights(kind, patched_first):
    accelerate = pytest.importorskip("accelerate")
    model, patched = pair(kind, "cpu")
    offloaded = patched if patched_first else copy.deepcopy(model)
    accelerate.cpu_offload(offloaded, execution_device=torch.device("cpu"))
    fulmen.transformers.patch(offloaded)
    assert oracle.row_error(*logits_of((model, offloaded), prompt(kind=kind))) <= 1e-4
    with torch.no_grad():
        assert "sparse_attention" in operators_run_by(lambda: offloaded(**prompt(kind=kind)))


@pytest.mark.parametrize("block", [(128, 128), None])
def test_a_checkpoint_in_fp8(block):
    quantized = pytest.importorskip("transformers.integrations.finegrained_fp8")
    models = pair("deepseek_v32", "cpu")
    plain = attention_of(models[0]).kv_b_proj
    weight = fulmen.quantize_operand(plain.weight, "e4m3", block or (None, None))
    plain.weight.copy_(fulmen.dequantize(weight, "f32"))
    layer = quantized.FP8Linear(plain.in_features, plain.out_features, block)
    scales = weight.scales.reshape(layer.weight_scale_inv.shape)
    layer.load_state_dict({"weight": weight.values, "weight_scale_inv": scales})
    attention_of(models[1]).kv_b_proj = layer
    with torch.no_grad():
        assert oracle.row_error(*logits_of(models, prompt())) <= 1e-4


@pytest.mark.parametrize("kind", CONFIGS)
def test_options_of_the_call(kind, device):
    models = pair(kind, device, attn_implementation="eager")
    assert oracle.row_error(*logits_of(models, prompt(device, kind) | {"is_causal": False})) <= 1e-4
    inputs = prompt(device, kind)
    expected, got = (model(**inputs, output_attentions=True).attentions for model in models)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-3)


def test_an_option_that_only_the_models_attention_knows():
    inputs = prompt() | {"position_bias": torch.randn(1, 4, 3 * TOPK, 3 * TOPK)}
    assert oracle.row_error(*logits_of(pair("deepseek_v32", "cpu"), inputs)) <= 1e-4


def causal_mask():
    return torch.full((2, 1, TOKENS, TOKENS), -torch.inf).triu(1)


MASKS = {
    "wide": causal_mask,
    "biased": lambda: causal_mask() + causal_mask().mT.roll(-9, 3) + torch.rand(TOKENS),
    "finite": lambda: causal_mask().clamp(min=-1e4),
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_that_is_no_window(mask):
    counts = torch.arange(TOKENS + 1).repeat(2, 1)
    masks = {"sliding_attention": MASKS[mask](), "compression": counts}
    models = pair("deepseek_v4", "cpu")
    inputs = prompt(kind="deepseek_v4") | {"attention_mask": masks}
    assert oracle.row_error(*logits_of(models, inputs)) <= 1e-4


@torch.inference_mode()
def test_a_mask_that_changes_in_place_between_calls():
    model = small_model("deepseek_v4")
    models = model, fulmen.transformers.patch(copy.deepcopy(model))
    hidden = torch.full((1, 1, 40, 40), -torch.inf)
    window = hidden.triu(1) + hidden.tril(-9)
    masks = {"sliding_attention": window, "compression": torch.arange(41)[None]}
    inputs = {"input_ids": torch.arange(1, 41)[None], "attention_mask": masks}
    for _ in range(2):
        assert oracle.row_error(*logits_of(models, inputs)) <= 1e-4
        window[..., 20:, 18] = -torch.inf


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_cache_under_its_older_name(kind):
    def rename(module, args, kwargs):
        kwargs["past_key_values"] = kwargs.pop("cache")
        return args, kwargs

    models, inputs = pair(kind, "cpu"), prompt(kind=kind)
    inputs |= {"max_new_tokens": 4, "do_sample": False}
    for layer in models[1].model.layers:
        layer.self_attn.register_forward_pre_hook(rename, with_kwargs=True)
    assert torch.equal(*(model.generate(**inputs) for model in models))


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("autocast", [False, True])
def test_float16(kind, device, autocast):
    """With room for every key, so that rounding swaps none."""
    models, inputs = pair(kind, device, index_topk=TOKENS), prompt(device, kind)
    with torch.autocast(torch.device(device).type, torch.float16) if autocast else nullcontext():
        got = logits_of(models if autocast else [model.half() for model in models], inputs)
    assert oracle.row_error(*got) <= 1e-2


def test_tensor_and_expert_parallelism(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # it would want a GPU for each rank
    pair("deepseek_v32", "cpu")[0].save_pretrained(tmp_path)
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    sizes |= {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "index_topk": 64}
    small_model("deepseek_v32", BF16, **sizes).save_pretrained(tmp_path / "experts")
    status, output = launch(sys.executable, ROOT / "tests/python/tensor_parallel.py", tmp_path)
    assert (status, output.count("agrees")) == (0, 2), output
