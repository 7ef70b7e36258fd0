"""vLLM builds its linear layers and experts, loads a checkpoint's tensors, and runs them."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype

import fulmen
import oracle
from vllm_kit import compressed_model, configure, latent_model

HIDDEN, INNER, EXPERTS, TOPK = 512, 256, 8, 3


def fp8_config(folder, name="v32"):
    if name == "v4":
        model = compressed_model(quantization_config=oracle.FP8_BLOCKS)
        return configure(folder, model, "fp8_ds_mla")
    return configure(folder, latent_model(name, quantization_config=oracle.FP8_BLOCKS))


def build(config, kind, *args, **options):
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        return kind(*args, quant_config=config.quant_config, **options)


def merged_linear(config, **options):
    """Two matrices in one, as q's and kv's first projections are. The second ends in mid-block."""
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear

    return build(config, MergedColumnParallelLinear, HIDDEN, [128, 192], prefix="a", **options)


def load_linear(layer):
    is_e8m0, matrices = layer.weight_scale_inv.itemsize == 1, []
    for shard, rows in enumerate(layer.output_sizes):
        codes, scales, matrix = oracle.fp8_matrix(rows, HIDDEN, is_e8m0)
        for parameter, tensor in [(layer.weight, codes), (layer.weight_scale_inv, scales)]:
            parameter.weight_loader(parameter, tensor.to(parameter.dtype), shard)
        matrices.append(matrix)
    address = layer.weight.data_ptr()
    layer.quant_method.process_weights_after_loading(layer)
    assert layer.weight.data_ptr() == address
    return torch.cat(matrices)


@pytest.mark.parametrize("shape", [(1,), (37,), (2, 5), (0,)], ids=str)
@pytest.mark.parametrize(("name", "power_of_two"), [("v32", False), ("glm5", True), ("v4", True)])
def test_a_linear_layer(tmp_path, monkeypatch, log, name, power_of_two, shape):
    from vllm.model_executor.kernels.linear.fp8 import deep_gemm

    monkeypatch.setattr(deep_gemm, "is_deep_gemm_e8m0_used", lambda: power_of_two)
    layer = merged_linear(fp8_config(tmp_path, name), bias=True)
    matrix, x = load_linear(layer), torch.randn(*shape, HIDDEN).bfloat16()
    layer.bias.normal_()
    out, _ = layer(x)
    assert out.shape == (*shape, 320)
    if len(x):
        oracle.assert_rows_close(out, oracle.linear(x, matrix, power_of_two) + layer.bias)
    assert (layer.weight_scale_inv.itemsize == 1) == (name == "v4")
    assert log() == ["Fulmen runs linear layers"]


def test_a_linear_layer_compiles_for_any_token_count(tmp_path, monkeypatch):
    monkeypatch.undo()  # Dynamo needs the real streams
    layer = merged_linear(fp8_config(tmp_path), bias=False)
    matrix = load_linear(layer)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 33):
        x = torch.randn(tokens, HIDDEN).bfloat16()
        oracle.assert_rows_close(compiled(x)[0], oracle.linear(x, matrix))


def test_graphs_that_were_compiled_without_fulmen_are_not_reused(tmp_path):
    from vllm import envs

    fp8_config(tmp_path)
    assert "linear" in envs.compile_factors()["FULMEN_PLUGIN"]


@pytest.mark.parametrize("is_bmm", [False, True])
def test_only_the_einsums_weights_get_deepgemms_layout(tmp_path, monkeypatch, is_bmm):
    from vllm.model_executor.kernels.linear.fp8 import deep_gemm

    convert = mock.Mock(side_effect=lambda wq, ws, **_: (wq, ws))
    monkeypatch.setattr(deep_gemm, "is_deep_gemm_supported", lambda: True)
    monkeypatch.setattr(deep_gemm, "deepgemm_post_process_fp8_weight_block", convert)
    layer = merged_linear(fp8_config(tmp_path, "v4"))
    layer.is_bmm = is_bmm
    load_linear(layer)
    assert convert.called == is_bmm
    assert not hasattr(layer, "deep_gemm_warmup_provider")


class Experts:
    def __init__(self, config, topk=TOPK, **options):
        from vllm.model_executor.layers.fused_moe import FusedMoEFactory

        sizes, self.config = (EXPERTS, topk, HIDDEN, INNER), config
        runner = build(config, FusedMoEFactory, *sizes, prefix="layers.0.experts", **options)
        self.layer = runner.routed_experts

    def load(self):
        is_fp4 = self.layer.w2_weight.dtype == torch.uint8
        self.matrices = oracle.load_experts(self.layer, EXPERTS, HIDDEN, INNER, is_fp4)
        addresses = [x.data_ptr() for x in self.layer.parameters()]
        with set_current_vllm_config(self.config):
            self.layer.quant_method.process_weights_after_loading(self.layer)
        assert [x.data_ptr() for x in self.layer.parameters()] == addresses
        return self

    def __call__(self, x, weights, ids):
        with set_forward_context(None, self.config):  # as in a profiling run
            return self.layer.quant_method.apply(self.layer, x, weights, ids, None, None)


def routed(tokens, topk=TOPK):
    return oracle.exact_tokens(tokens, HIDDEN), *oracle.routing(tokens, EXPERTS, topk)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(
    ("name", "limit", "power_of_two"),
    [("v32", None, False), ("glm5", None, True), ("v32", 3.0, False), ("v4", 3.0, True)],
)
def test_experts(tmp_path, monkeypatch, log, name, limit, power_of_two, tokens):
    from fulmen.engines import _vllm_gemm

    monkeypatch.setattr(_vllm_gemm, "is_deep_gemm_e8m0_used", lambda: name == "glm5")
    experts, inputs = Experts(fp8_config(tmp_path, name), swiglu_limit=limit).load(), routed(tokens)
    expected = oracle.experts(*inputs, experts.matrices, limit or torch.inf, power_of_two)
    oracle.assert_rows_close(experts(*inputs), expected, oracle.QUANTIZED_TOLERANCE)
    assert experts(*routed(0)).shape == (0, HIDDEN)
    assert log() == [f"Fulmen runs {'MXFP4' if name == 'v4' else 'FP8'} experts"]


def with_parallelism(monkeypatch, **fields):
    from vllm.model_executor.layers.fused_moe import layer

    parallel = dataclasses.replace(layer.FusedMoEParallelConfig.make_no_parallel(), **fields)
    monkeypatch.setattr(layer, "make_parallel_config", lambda **_: parallel)


@pytest.mark.parametrize("name", ["v32", "v4"])
@pytest.mark.parametrize("split", ["ep", "tp"])
def test_two_ranks_shares_add_up(tmp_path, monkeypatch, name, split):
    """The last rows pad the batch: they hold anything, and choose no expert."""
    (x, weights, ids), shares = routed(20), []
    x[-2:], ids[-2:] = torch.nan, -1
    for rank in (0, 1):
        torch.manual_seed(1)
        fields = {f"{split}_size": 2, f"{split}_rank": rank, "use_ep": split == "ep"}
        with_parallelism(monkeypatch, **fields)
        experts = Experts(fp8_config(tmp_path, name)).load()
        shares.append(experts(x, weights, ids).double())
    assert experts.layer.w2_weight.shape[0] == (4 if split == "ep" else 8)
    expected = oracle.experts(x, weights, ids, experts.matrices, power_of_two=name == "v4")
    oracle.assert_rows_close(sum(shares)[:-2], expected[:-2], oracle.QUANTIZED_TOLERANCE)
    assert not sum(shares)[-2:].any()


def test_routing_weights_on_the_input(tmp_path):
    experts = Experts(fp8_config(tmp_path), 1, apply_router_weight_on_input=True).load()
    x, weights, ids = routed(9, 1)
    expected = oracle.experts(x * weights.bfloat16(), torch.ones(9, 1), ids, experts.matrices)
    oracle.assert_rows_close(experts(x, weights, ids), expected, oracle.QUANTIZED_TOLERANCE)


def test_recorded_experts_follow_the_next_steps_routing(tmp_path, monkeypatch):
    """As a CUDA graph must. Recording fails if the host reads a tensor."""
    with_parallelism(monkeypatch, ep_size=2, use_ep=True)
    experts, inputs = Experts(fp8_config(tmp_path)).load(), routed(9)
    graph = make_fx(lambda x, weights, ids: experts(x, weights, ids))(*routed(9))
    assert torch.equal(graph(*inputs), experts(*inputs))


def test_batch_invariance(tmp_path, monkeypatch):
    config = fp8_config(tmp_path)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer, experts, inputs = merged_linear(config), Experts(config).load(), routed(3)
    load_linear(layer)
    for name in ("gemm", "moe_layer"):
        monkeypatch.setattr(fulmen, name, mock.Mock(wraps=getattr(fulmen, name)))
    layer(inputs[0])
    experts(*inputs)
    assert fulmen.gemm.call_args.kwargs["batch_invariant"]
    assert fulmen.moe_layer.call_args.kwargs["batch_invariant"]


@pytest.fixture
def own_choice(monkeypatch):
    """Ends a test as vLLM starts to look through its own kernels, of which none runs here."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.oracle.base import MoEKernelOracle

    monkeypatch.setattr(linear, "_resolve_backend_kernels", mock.Mock(side_effect=EOFError))
    monkeypatch.setattr(MoEKernelOracle, "try_backend", mock.Mock(side_effect=EOFError))
    return pytest.raises(EOFError)


@pytest.mark.parametrize("name", ["v32", "v4"])
@pytest.mark.parametrize(
    ("options", "parallel", "mode"),
    [
        ({"activation": "gelu"}, {}, "activations other than SwiGLU"),
        ({"swiglu_limit": 7.0, "swiglu_alpha": 1.702}, {}, "clamps other than DeepSeek-V4's"),
        ({"has_bias": True}, {}, "biases"),
        ({}, {"ep_size": 2, "use_ep": True, "enable_eplb": True}, "EPLB"),
        ({}, {"ep_size": 2, "use_ep": True, "dp_size": 2}, "all-to-all"),
        ({}, {"dp_size": 2}, "data or context parallelism"),
    ],
)
def test_other_experts_are_vllms(
    tmp_path, monkeypatch, log, own_choice, name, options, parallel, mode
):
    with_parallelism(monkeypatch, **parallel)
    with own_choice:
        Experts(fp8_config(tmp_path, name), **options)
    assert log()[0].endswith(f"experts to vllm for {mode}")


OTHER_SETTINGS = {
    "LoRA": lambda config: setattr(config, "lora_config", LoRAConfig()),
    "qwen3_moe models": lambda config: setattr(
        config.model_config.hf_config, "model_type", "qwen3_moe"
    ),
    "torch.float16 models": lambda config: setattr(config.model_config, "dtype", torch.float16),
    "blocks of 128 x 128": lambda config: setattr(
        config.quant_config, "weight_block_size", [64, 64]
    ),
    "-backend": lambda config: vars(config.kernel_config).update(
        linear_backend="triton", moe_backend="triton"
    ),
}


@pytest.mark.parametrize("mode", OTHER_SETTINGS)
@pytest.mark.parametrize("kind", [merged_linear, Experts])
def test_other_settings_are_vllms(tmp_path, log, own_choice, kind, mode):
    config = fp8_config(tmp_path)
    OTHER_SETTINGS[mode](config)
    with own_choice:
        kind(config)
    assert len(log()) == 1
    assert log()[0].startswith("Fulmen leaves")
    assert log()[0].endswith(mode)


def test_weights_that_another_process_has_laid_out_are_refused(tmp_path):
    config = fp8_config(tmp_path)
    config.load_config.load_format = "model_share"
    with pytest.raises(ValueError, match="--load-format model_share"):
        Experts(config)
