"""`experts_implementation="fulmen"` against transformers' own experts."""

import copy
from importlib import import_module

import pytest
import torch

import fulmen.transformers
from fulmen._bench import oracle
from models import transformers
from patched import small_batch, small_model
from support import BF16

pytest.importorskip("transformers", minversion="5.27")
quantized = pytest.importorskip("transformers.integrations.finegrained_fp8")

HIDDEN, INNER, EXPERTS, TOKENS = 256, 128, 4, 19
# Each class, and the model type that has it.
CLASSES = {
    "BailingHybridExperts": "bailing_hybrid",
    "BeamExperts": "beam",
    "DeepseekV32Experts": "deepseek_v32",
    "DeepseekV4Experts": "deepseek_v4",
    "Glm5NextTextExperts": "glm5_next",
    "GptOssExperts": "gpt_oss",
    "HYV4Experts": "hy_v4",
    "HYV4VLExperts": "hy_v4_vl",
    "Inkling2Experts": "inkling2",
    "MiniMaxM3VLExperts": "minimax_m3_vl",
    "MuseSparkExperts": "muse_spark",
    "NemotronHExperts": "nemotron_h",
    "OpenAIPrivacyFilterExperts": "openai_privacy_filter",
    "Step3p7Experts": "step3p7",
}
REFUSED = {
    "Inkling2Experts": "no SwiGLU",
    "MuseSparkExperts": "norm after each expert",
    "NemotronHExperts": "no gate",
}


def config_of(kind):
    config = transformers.AutoConfig.for_model(kind).get_text_config()
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "moe_intermediate_size": INNER}
    sizes |= dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), EXPERTS)
    for name, value in sizes.items():
        setattr(config, name, value)
    config._experts_implementation = "fulmen"
    return config


def experts_of(name, device="cpu"):
    """With weights so large that every clamp matters."""
    kind = CLASSES[name]
    modeling = import_module(f"transformers.models.{kind}.modeling_{kind}")
    layer = (0,) if kind in ("bailing_hybrid", "step3p7") else ()
    module = getattr(modeling, name)(config_of(kind), *layer).requires_grad_(False)
    for parameter in module.parameters():
        parameter.normal_(std=0.5)
    return module.to(device, BF16)


def routed(device="cpu", tokens=TOKENS):
    weights, ids = torch.rand(tokens, EXPERTS, device=device).topk(2)
    return torch.randn(tokens, HIDDEN, device=device).bfloat16(), ids, weights


def in_float32(module, x, ids, weights):
    module = copy.deepcopy(module).float()
    module.config._experts_implementation = "eager"
    return module(x.float(), ids, weights)


@pytest.mark.parametrize("name", [name for name in CLASSES if name not in REFUSED])
def test_each_kind_of_gate(name, device):
    module, inputs = experts_of(name, device), routed(device)
    if module.is_transposed:
        with pytest.raises(NotImplementedError, match=f"{name}.*gate_up_proj is stored transposed"):
            module(*inputs)
        for weight in (module.gate_up_proj, module.down_proj):
            weight.data = weight.data.mT.contiguous().mT
    got = module(*inputs)
    assert got.dtype == BF16
    assert oracle.row_error(got, in_float32(module, *inputs)) <= 1e-2


@pytest.mark.parametrize("name", REFUSED)
def test_other_experts_are_refused_by_name(name):
    with pytest.raises(NotImplementedError, match=f"{name}.*{REFUSED[name]}"):
        experts_of(name)(*routed())


CHANGES = {
    "act_fn is a GELU": lambda x: setattr(x, "act_fn", torch.nn.GELU()),
    "act_fn has hooks": lambda x: x.act_fn.register_forward_hook(lambda *_: None),
    "_apply_gate is not": lambda x: setattr(x, "_apply_gate", torch.relu),
    "is_concatenated": lambda x: setattr(x, "is_concatenated", False),
    "limit applies after": lambda x: setattr(x, "limit", 7.0),
    "gate_up_proj is torch.float32": lambda x: x.float(),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_change_that_fulmen_would_miss_is_refused(message):
    module = experts_of("Step3p7Experts")
    CHANGES[message](module)
    with pytest.raises(NotImplementedError, match=message):
        module(*routed())


def test_strided_and_empty_inputs():
    module, inputs = experts_of("DeepseekV32Experts"), routed()
    assert torch.equal(module(*(x.mT.contiguous().mT for x in inputs)), module(*inputs))
    assert module(*routed(tokens=0)).shape == (0, HIDDEN)


def test_gradients():
    module, (x, ids, weights) = experts_of("DeepseekV32Experts").requires_grad_(), routed()
    exact = copy.deepcopy(module).float()
    exact.config._experts_implementation = "eager"
    gradients = []
    for experts, tokens in ((module, x), (exact, x.float())):
        inputs = tokens.requires_grad_(), weights.requires_grad_(), *experts.parameters()
        gradients.append(torch.autograd.grad(experts(tokens, ids, weights).square().sum(), inputs))
    for got, expected in zip(*gradients, strict=True):
        assert oracle.row_error(got.flatten(), expected.flatten()) <= 2e-2


def in_fp8(model, **options):
    """As `from_pretrained` replaces its modules, with the experts' weights quantized."""
    settings = transformers.FineGrainedFP8Config(**options)
    holder = torch.nn.ModuleDict({"mlp": torch.nn.ModuleDict({"experts": model})})
    holder.config = model.config
    module = quantized.replace_with_fp8_linear(holder, [], settings).mlp.experts
    return module.to_empty(device=model.down_proj.device).requires_grad_(False)


def rounded_to_fp8(x, power_of_two):
    blocks = x.float().unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
@pytest.mark.parametrize("name", ["DeepseekV32Experts", "DeepseekV4Experts", "MiniMaxM3VLExperts"])
def test_fp8(name, scale_fmt, device):
    """transformers' own forward, with its Triton product written out."""
    module, inputs = in_fp8(experts_of(name, device), scale_fmt=scale_fmt), routed(device)
    for key, parameter in module.named_parameters():
        values = torch.randn(parameter.shape)
        parameter.copy_(values.mul(0.5).sub(1).exp2() if "scale" in key else values)
    got = module(*inputs)

    def linear(x, weight, scales, activation_scale):
        weight = weight.float() * scales.float().kron(
            weight.new_ones(128, 128, dtype=torch.float32)
        )
        return (rounded_to_fp8(x, scale_fmt == "ue8m0") @ weight.T).bfloat16().float()

    module.linear, module.config._experts_implementation = linear, "eager"
    # Unless scales are powers of two, a last bit of one moves every rounding in its block.
    assert oracle.row_error(got, module(*inputs)) <= (2e-2 if scale_fmt == "ue8m0" else 6e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation_scheme": "static"}, "activation_scheme is static"),
        ({"weight_block_size": (32, 32)}, "block_size is"),
        ({"weight_block_size": None}, "block_size is None"),
        ({"expert_dtype": "fp4", "scale_fmt": "ue8m0"}, "gate_up_proj is torch.int8"),
    ],
)
def test_other_quantizations_are_refused(options, message):
    with pytest.raises(NotImplementedError, match=f"FP8Experts.*{message}"):
        in_fp8(experts_of("DeepseekV32Experts"), **options)(*routed())


def test_fp8_refuses_gradients():
    x, ids, weights = routed()
    with pytest.raises(NotImplementedError, match="no gradients"):
        in_fp8(experts_of("DeepseekV32Experts"))(x.requires_grad_(), ids, weights)


def test_a_checkpoint_loads_with_it(tmp_path, monkeypatch):
    model = small_model("deepseek_v4", BF16, index_topk=64)
    model.save_pretrained(tmp_path)
    ours, theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=name)
        for name in ("fulmen", "eager")
    )
    calls, moe_layer = [], fulmen.moe_layer
    monkeypatch.setattr(fulmen, "moe_layer", lambda *a, **k: calls.append(1) or moe_layer(*a, **k))
    inputs = small_batch("cpu", None)
    with torch.no_grad():
        assert oracle.row_error(ours(**inputs).logits, theirs(**inputs).logits) <= 5e-2
    assert len(calls) == 3


def test_it_compiles_whole(device):
    module, inputs = experts_of("DeepseekV4Experts", device), routed(device)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), module(*inputs))
