"""SGLang builds its linear layers and experts, loads a checkpoint's tensors, and runs them."""

from unittest import mock

import pytest
import torch
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_exec, get_flags, get_lora, get_parallel
from torch.fx.experimental.proxy_tensor import make_fx

import fulmen
import oracle

HIDDEN, INNER, EXPERTS, TOPK = 512, 256, 8, 3


@pytest.fixture(autouse=True)
def _one_rank():
    load_plugins()
    with get_context().override_server_args(device="cpu"), as_rank():
        yield


def as_rank(split="tp", size=1, rank=0):
    fields = {"moe_tp_size": 1, "moe_tp_rank": 0, "moe_ep_size": 1, "moe_ep_rank": 0}
    for name in ("tp", "attn_tp", f"moe_{split}"):
        fields |= {f"{name}_size": size, f"{name}_rank": rank}
    return get_parallel().override(
        tp_group=mock.Mock(world_size=size, rank_in_group=rank), **fields
    )


def fp8_config(**changes):
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    return Fp8Config.from_config(oracle.FP8_BLOCKS | changes)


def merged_linear(config, bias=False):
    """Two matrices in one, as q's and kv's first projections are. The second ends in mid-block."""
    from sglang.srt.layers.linear import MergedColumnParallelLinear

    options = {"params_dtype": torch.bfloat16, "skip_block_quant_check": True}
    return MergedColumnParallelLinear(HIDDEN, [128, 192], bias, quant_config=config, **options)


def load_linear(layer):
    matrices = []
    for shard, rows in enumerate(layer.output_sizes):
        codes, scales, matrix = oracle.fp8_matrix(rows, HIDDEN)
        for parameter, tensor in [(layer.weight, codes), (layer.weight_scale_inv, scales)]:
            parameter.weight_loader(parameter, tensor, shard)
        matrices.append(matrix)
    layer.quant_method.process_weights_after_loading(layer)
    return torch.cat(matrices)


@pytest.mark.parametrize("shape", [(1,), (37,), (2, 5), (0,)], ids=str)
@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_a_linear_layer(log, scale_fmt, shape):
    layer = merged_linear(fp8_config(scale_fmt=scale_fmt), bias=True)
    matrix, x = load_linear(layer), torch.randn(*shape, HIDDEN).bfloat16()
    layer.bias.normal_()
    out, _ = layer(x)
    assert out.shape == (*shape, 320)
    if len(x):
        expected = oracle.linear(x, matrix, scale_fmt == "ue8m0") + layer.bias
        oracle.assert_rows_close(out, expected, oracle.QUANTIZED_TOLERANCE)
    assert log() == ["Fulmen runs linear layers"]


def test_an_input_that_sglang_has_quantized():
    layer, x = merged_linear(fp8_config()), torch.randn(7, HIDDEN)
    matrix, (codes, scales) = load_linear(layer), oracle.quantize(x)
    for_deepgemm = torch.full((HIDDEN // 128, 8), torch.nan).T[:7].copy_(scales)
    oracle.assert_rows_close(layer((codes, for_deepgemm))[0], oracle.linear(x, matrix))


def test_a_linear_layer_compiles_for_any_token_count(log):
    layer = merged_linear(fp8_config())
    matrix = load_linear(layer)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 33):
        x = oracle.exact_tokens(tokens, HIDDEN)
        oracle.assert_rows_close(compiled(x)[0], x.double() @ matrix.T)
    assert log() == ["Fulmen runs linear layers"]


def test_a_linear_layer_that_is_left_to_sglang_still_compiles(log):
    layer, x = merged_linear(fp8_config(weight_block_size=[32, 32])), torch.randn(3, HIDDEN)
    layer.small_m_w8a16 = False
    layer.quant_method.w8a8_block_fp8_linear = lambda input, **_: input + 1
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x)[0], x + 1)
    assert log()[0].startswith("Fulmen leaves linear layers")


@pytest.mark.parametrize(
    "mode", ["128 x 128", "Marlin", "torch.float16", "padded scales", "--fp8-gemm-backend"]
)
def test_other_linear_layers_are_sglangs(monkeypatch, log, mode):
    from sglang.srt.layers.quantization import fp8_utils

    layer = merged_linear(fp8_config(weight_block_size=[32 if mode == "128 x 128" else 128] * 2))
    layer.small_m_w8a16 = layer.workspace = layer.weight_scale = None
    x, own = torch.randn(3, HIDDEN).bfloat16(), mock.Mock()
    layer.quant_method.w8a8_block_fp8_linear, layer.quant_method.use_marlin = own, mode == "Marlin"
    monkeypatch.setattr(torch.ops.sglang, "apply_fp8_marlin_linear", own, raising=False)
    if mode == "--fp8-gemm-backend":
        backend = fp8_utils.Fp8GemmRunnerBackend.TRITON
        monkeypatch.setattr(fp8_utils, "FP8_GEMM_RUNNER_BACKEND", backend)
    x = {"torch.float16": x.half(), "padded scales": (x.to(oracle.FP8), torch.ones(4, 4))}.get(
        mode, x
    )
    assert layer(x)[0] is own.return_value
    (line,) = log()
    assert line.startswith("Fulmen leaves linear layers to sglang")
    assert line.endswith(mode)


class Experts:
    def __init__(self, config=None, **options):
        from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

        sizes = EXPERTS + options.get("num_fused_shared_experts", 0), HIDDEN, INNER
        options = {"top_k": TOPK, "params_dtype": torch.bfloat16} | options
        self.layer = FusedMoE(*sizes, 0, quant_config=config or fp8_config(), **options)

    def load(self):
        sizes, is_fp4 = (HIDDEN, INNER), self.layer.quant_config.is_fp4_experts
        self.matrices = oracle.load_experts(
            self.layer, self.layer.num_experts, *sizes, is_fp4, "weight_scale_inv"
        )
        self.layer.quant_method.process_weights_after_loading(self.layer)
        return self

    def __call__(self, x, weights, ids):
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        return self.layer(x, StandardTopKOutput(weights, ids, None))


def routed(tokens):
    return oracle.exact_tokens(tokens, HIDDEN), *oracle.routing(tokens, EXPERTS, TOPK)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(("limit", "factor"), [(None, None), (None, 2.5), (10, 1.5)])
def test_experts(log, limit, factor, tokens):
    experts = Experts(swiglu_limit=limit, routed_scaling_factor=factor).load()
    x, weights, ids = routed(tokens)
    expected = oracle.experts(4 * x, weights, ids, experts.matrices, limit or torch.inf)
    out = experts(4 * x, weights, ids)
    oracle.assert_rows_close(out, (factor or 1) * expected, oracle.QUANTIZED_TOLERANCE)
    assert experts(*routed(0)).shape == (0, HIDDEN)
    assert log() == ["Fulmen runs experts"]


def test_a_fused_shared_expert():
    """SGLang's default for DeepSeek: one more expert, which every token chooses."""
    experts = Experts(top_k=TOPK + 1, num_fused_shared_experts=1, routed_scaling_factor=2.5).load()
    x, weights, ids = routed(9)
    weights, ids = (
        torch.nn.functional.pad(a, (0, 1), value=b) for a, b in [(weights, 0.4), (ids, EXPERTS)]
    )
    expected = 2.5 * oracle.experts(x, weights, ids, experts.matrices)
    oracle.assert_rows_close(experts(x, weights, ids), expected, oracle.QUANTIZED_TOLERANCE)


@pytest.mark.parametrize("split", ["ep", "tp"])
def test_two_ranks_shares_add_up(monkeypatch, split):
    """The last rows pad the batch: they hold anything, and choose no expert."""
    from sglang.srt.layers.moe.token_dispatcher import standard

    monkeypatch.setattr(standard, "get_device", lambda: "cpu")
    (x, weights, ids), shares = routed(20), []
    x[-2:], ids[-2:] = torch.nan, -1
    for rank in (0, 1):
        torch.manual_seed(1)
        with as_rank(split, 2, rank):
            experts = Experts().load()
            shares.append(experts(x, weights, ids).double())
    assert experts.layer.w2_weight.shape == ((4, 512, 256) if split == "ep" else (8, 512, 128))
    expected = oracle.experts(x[:-2], weights[:-2], ids[:-2], experts.matrices)
    oracle.assert_rows_close(sum(shares)[:-2], expected, oracle.QUANTIZED_TOLERANCE)


def test_recorded_experts_follow_the_next_steps_routing():
    """As a CUDA graph must. Recording fails if the host reads a tensor."""
    experts, inputs = Experts(routed_scaling_factor=2.5).load(), routed(9)
    graph = make_fx(lambda x, weights, ids: experts(x, weights, ids))(*routed(9))
    assert torch.equal(graph(*inputs), experts(*inputs))


def test_deterministic_inference_is_batch_invariant(monkeypatch):
    layer, experts, inputs = merged_linear(fp8_config()), Experts().load(), routed(3)
    load_linear(layer)
    for name in ("gemm", "moe_layer"):
        monkeypatch.setattr(fulmen, name, mock.Mock(wraps=getattr(fulmen, name)))
    with get_exec().deterministic.override(enable_deterministic_inference=True):
        layer(inputs[0])
        experts(*inputs)
    assert fulmen.gemm.call_args.kwargs["batch_invariant"]
    assert fulmen.moe_layer.call_args.kwargs["batch_invariant"]


def assert_left_to_sglang(experts, log, mode):
    experts.layer.quant_method.apply = mock.Mock(side_effect=EOFError)
    with pytest.raises(EOFError):
        experts(*routed(3))
    assert log() == [f"Fulmen leaves experts to sglang for {mode}"]


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({"activation": "gelu"}, "activations other than SwiGLU"),
        ({"is_gated": False}, "activations other than SwiGLU"),
        ({"gemm1_clamp_limit": 7.0}, "clamps other than DeepSeek-V4's"),
        ({"with_bias": True}, "biases"),
        ({"no_combine": True, "inplace": False}, "outputs that are not combined"),
        ({"apply_router_weight_on_input": True}, "routing weights on the input"),
    ],
)
def test_other_experts_are_sglangs(log, options, mode):
    assert_left_to_sglang(Experts(**options), log, mode)


@pytest.mark.parametrize("mode", ["EPLB", "LoRA", "all-to-all"])
def test_other_settings_are_sglangs(log, mode):
    from sglang.srt.layers.moe.utils import MoeA2ABackend

    experts = Experts()
    group, fields = {
        "EPLB": (get_exec().moe, {"enable_eplb": True}),
        "LoRA": (get_lora(), {"enable_lora": True}),
        "all-to-all": (get_flags().moe, {"a2a_backend": MoeA2ABackend.DEEPEP}),
    }[mode]
    with group.override(**fields):
        assert_left_to_sglang(experts, log, mode)


def with_runner(name):
    from sglang.srt.layers.moe.utils import MoeRunnerBackend

    return get_flags().moe.override(runner_backend=MoeRunnerBackend(name))


def test_another_runner_is_sglangs(log):
    with with_runner("deep_gemm"):
        assert_left_to_sglang(Experts(), log, "the runner deep_gemm")


def test_shards_that_split_a_block_are_sglangs(log):
    with as_rank("tp", 4):
        assert_left_to_sglang(Experts(), log, "weights other than FP8 in blocks of 128 x 128")


def mxfp4_experts(block=128, **options):
    """V4.1's linear layers have blocks of 32."""
    config = fp8_config(weight_block_size=[block, block], scale_fmt="ue8m0")
    config.is_fp4_experts = True
    return Experts(config, **options)


@pytest.mark.parametrize(
    ("runner", "block", "split", "ranks"),
    [
        ("flashinfer_mxfp4", 128, "tp", 1),
        ("flashinfer_mxfp4", 32, "tp", 2),
        ("flashinfer_mxfp4", 128, "ep", 2),
        ("triton", 128, "tp", 1),
    ],
)
def test_mxfp4_experts(monkeypatch, log, runner, block, split, ranks):
    from sglang.srt.layers.moe.token_dispatcher import standard

    monkeypatch.setattr(standard, "get_device", lambda: "cpu")
    (x, weights, ids), shares = routed(20), []
    x[-2:], ids[-2:] = torch.nan, -1
    for rank in range(ranks):
        torch.manual_seed(1)
        with with_runner(runner), as_rank(split, ranks, rank):
            experts = mxfp4_experts(block, swiglu_limit=10, routed_scaling_factor=1.5).load()
            shares.append(experts(x, weights, ids).double())
            assert experts(*routed(0)).shape == (0, HIDDEN)
    assert not experts.layer.should_fuse_routed_scaling_factor_in_topk
    assert experts.layer.w2_weight_scale_inv.itemsize == 1
    expected = oracle.experts(x[:-2], weights[:-2], ids[:-2], experts.matrices, 10, True)
    oracle.assert_rows_close(sum(shares)[:-2], 1.5 * expected, oracle.QUANTIZED_TOLERANCE)
    assert log() == ["Fulmen runs MXFP4 experts"]


def test_mxfp4_experts_get_sglangs_routing():
    """Under its default runner SGLang would put the routed factor into the weights."""
    from sglang.srt.layers.quantization.mxfp4_flashinfer_trtllm_moe import (
        maybe_fuse_routed_scale_and_shared_add,
    )

    with with_runner("flashinfer_mxfp4"):
        experts, inputs = mxfp4_experts(routed_scaling_factor=1.5).load(), routed(9)
        out = make_fx(lambda *inputs: experts(*inputs))(*routed(9))(*inputs)
        out = maybe_fuse_routed_scale_and_shared_add(experts.layer, out, inputs[0], 1.5)
    expected = 1.5 * oracle.experts(*inputs, experts.matrices, power_of_two=True) + inputs[0]
    oracle.assert_rows_close(out, expected, oracle.QUANTIZED_TOLERANCE)


@pytest.mark.parametrize(
    ("runner", "options", "mode"),
    [
        ("marlin", {}, "the runner marlin"),
        ("marlin", {"gemm1_clamp_limit": 7.0}, "clamps other than DeepSeek-V4's"),
        ("triton", {"params_dtype": torch.float16}, "torch.float16 models"),
    ],
)
def test_other_mxfp4_experts_are_sglangs(log, runner, options, mode):
    with with_runner(runner):
        method = mxfp4_experts(**options).layer.quant_method
    assert type(method).__module__.startswith("sglang.")
    assert log() == [f"Fulmen leaves MXFP4 experts to sglang for {mode}"]


def test_mxfp4_weights_from_another_process_are_refused():
    with (
        get_context().override_server_args(load_format="sharded_state", device="cpu"),
        pytest.raises(ValueError, match="need a checkpoint's own layout"),
    ):
        mxfp4_experts()
