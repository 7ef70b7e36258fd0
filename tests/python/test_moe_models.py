"""transformers' mixture-of-experts blocks, with tiny random configs, against ours."""

from contextlib import nullcontext
from functools import partial
from importlib import import_module

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fulmen
from experts import check_rows, checked_products, checked_rounding, first_steps
from fulmen._bench import moe_oracle, operands, oracle
from fulmen._bench.operands import MXFP4, V3_WEIGHTS, decode
from models import transformers
from support import BF16, normal, on

TOKENS, HIDDEN, VOCABULARY = 70, 256, 50
# The blocks compute in fp32 on the same weights. We round to bf16 four times, each by 1.7e-3 of an
# average row, and the gate doubles the first.
BF16_TOLERANCE = 1e-2
# With our FP8 activations two of those are left, but the last is of a sum with the shared expert,
# which is up to twice as large.
FP8_TOLERANCE = 8e-3


def tiny_block(model_type, name, *arguments, **sizes):
    config = transformers.AutoConfig.for_model(model_type, hidden_size=HIDDEN, **sizes)
    config._experts_implementation = "eager"
    module = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    block = getattr(module, name)(config, *arguments).eval().requires_grad_(False)
    for parameter in block.parameters():
        parameter.normal_(std=HIDDEN**-0.5)
    for key, buffer in block.named_buffers():
        if key.endswith("correction_bias"):
            buffer.normal_(std=0.1)
    return config, block


def quantized(matrices, format, device):
    """Ours, after giving the block the very same numbers."""
    result = []
    for matrix in matrices:
        weight = fulmen.Operand(matrix.to(BF16).contiguous())
        if format.scales:
            options = {"block": format.block, "scale_format": format.scales}
            weight = fulmen.quantize_operand(weight.values, format.values, **options)
        matrix.copy_(decode(weight))
        result.append(on(device, weight))
    return result


def check_routing(got, router_output):
    """Their choices come in any order."""
    for ours, theirs in zip(*map(by_id, (on("cpu", got), router_output[1:])), strict=True):
        torch.testing.assert_close(ours, theirs, check_dtype=False)


def by_id(routing):
    return [part.gather(1, routing[1].argsort(dim=1)) for part in routing]


class InFp8(TorchFunctionMode):
    """Gives the products of a block's routed experts the FP8 inputs that ours had."""

    def __init__(self, experts, ids, products, hidden):
        super().__init__()
        self.experts, self.ids, self.products, self.hidden = experts, ids, products, hidden

    def ours(self, values, weight):
        """The rows of this weight's expert, in the block's order."""
        expert = weight.storage_offset() // weight.numel()
        return values.transpose(0, 1)[expert == self.ids.T]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            x, weight = args[:2]
            if weight._base is self.experts.gate_up_proj:
                exact = function(moe_oracle.through_fp8(x).float(), weight)
                return checked_products(self.ours(self.products, weight), exact)
            if weight._base is self.experts.down_proj:
                return function(checked_rounding(self.ours(self.hidden, weight), x), weight)
        return function(*args, **kwargs or {})


def check_bf16(got, expected):
    error = oracle.row_error(got, expected)
    assert error <= BF16_TOLERANCE, f"a row is off by {error:.2e}"


def check_deepseek(block, x, extra, routing, format, device, **options):
    """`extra` is what the block and its router take after x."""
    experts = quantized((block.experts.gate_up_proj, block.experts.down_proj), format, device)
    theirs = block.gate(x.float(), *extra)
    chosen = fulmen.moe_route(theirs[0].to(device), **on(device, routing))
    check_routing(chosen, theirs)
    shared = block.shared_experts(x.float())
    out = fulmen.moe_layer(x.to(device), *chosen, *experts, addend=shared.to(device), **options)
    rounding, check = nullcontext(), check_bf16
    if options["activations"] == "e4m3":
        steps = first_steps(*on(device, (x, theirs[2].int())), experts[0], options.get("limit"))
        rounding = InFp8(block.experts, theirs[2], *steps)
        check = partial(check_rows, tolerance=FP8_TOLERANCE)
    with rounding:
        expected = block(x.float()[None], *extra)[0]
    # Without the shared expert, which would dilute an error of ours.
    check(out.cpu() - shared, expected - shared)


@pytest.mark.parametrize(
    ("format", "activations"), [(operands.BF16, "bf16"), (V3_WEIGHTS, "e4m3")], ids=str
)
def test_deepseek_v3(device, format, activations):
    sizes = {"n_routed_experts": 32, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    config, block = tiny_block("deepseek_v3", "DeepseekV3MoE", moe_intermediate_size=128, **sizes)
    routing = {"topk": 8, "groups": 8, "keep_groups": 4, "scale": config.routed_scaling_factor}
    routing["bias"] = block.gate.e_score_correction_bias
    x = normal(TOKENS, HIDDEN, dtype=BF16)
    check_deepseek(block, x, (), routing, format, device, activations=activations)


@pytest.mark.parametrize("activations", ["bf16", "e4m3"])
@pytest.mark.parametrize("kind", ["moe", "hash_moe"])
def test_deepseek_v4(device, kind, activations):
    config, block = tiny_block(
        "deepseek_v4",
        "DeepseekV4SparseMoeBlock",
        0,
        vocab_size=VOCABULARY,
        moe_intermediate_size=128,
        n_routed_experts=16,
        num_experts_per_tok=6,
        num_hidden_layers=1,
        mlp_layer_types=[kind],
        swiglu_limit=1.5,  # low enough to matter
    )
    routing = {"topk": 6, "score": config.scoring_func, "scale": config.routed_scaling_factor}
    extra = ()
    if kind == "hash_moe":
        block.gate.tid2eid.copy_(normal(VOCABULARY, 16).topk(6).indices)
        extra = (torch.randint(VOCABULARY, (TOKENS,)),)
        routing |= {"table": block.gate.tid2eid.int(), "tokens": extra[0].int()}
    else:
        routing["bias"] = block.gate.e_score_correction_bias
    options = {"limit": config.swiglu_limit, "activations": activations}
    check_deepseek(
        block, normal(TOKENS, HIDDEN, dtype=BF16), extra, routing, MXFP4, device, **options
    )


def one_expert_scaled(x, weights, ids, gate_up, down):
    down.scales[ids[0, 0]] *= 1.03
    return x, weights, ids, gate_up, down


def all_weights_scaled(x, weights, *rest):
    return x, 1.01 * weights, *rest


def a_few_weights_scaled(x, weights, *rest):
    weights[::10, -1] *= 0.9
    return x, weights, *rest


@pytest.mark.parametrize("fault", [one_expert_scaled, all_weights_scaled, a_few_weights_scaled])
def test_a_small_fault_is_noticed(monkeypatch, fault):
    layer = fulmen.moe_layer
    monkeypatch.setattr(fulmen, "moe_layer", lambda *x, **options: layer(*fault(*x), **options))
    with pytest.raises(AssertionError, match="rows are off"):
        test_deepseek_v3("cpu", V3_WEIGHTS, "e4m3")


def test_gpt_oss(device):
    sizes = {"intermediate_size": 96, "num_local_experts": 8, "num_experts_per_tok": 4}
    _, block = tiny_block("gpt_oss", "GptOssMLP", **sizes)
    theirs, x = block.experts, 4 * normal(TOKENS, HIDDEN, dtype=BF16)  # large enough for the limit
    experts = quantized((theirs.gate_up_proj.mT, theirs.down_proj.mT), MXFP4, device)
    routed = block.router(x.float())
    chosen = fulmen.moe_route(routed[0].to(device), 4, score="softmax")
    check_routing(chosen, routed)
    biases = {
        "gate_up_bias": theirs.gate_up_proj_bias.normal_(),
        "down_bias": theirs.down_proj_bias.normal_(),
    }
    gating = {"limit": theirs.limit, "alpha": theirs.alpha, "up_offset": 1, "interleaved": True}
    out = fulmen.moe_layer(x.to(device), *chosen, *experts, **on(device, biases), **gating)
    check_bf16(out.cpu(), block(x.float()[None])[0][0])
