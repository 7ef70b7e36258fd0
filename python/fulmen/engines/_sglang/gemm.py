"""Linear layers and experts."""

import importlib
from typing import Any

import torch
from torch import Tensor

import fulmen
from fulmen.engines._hooks import decline_if, require_class, require_device
from fulmen.engines._sglang.settings import is_batch_invariant

_ACTIVATION_BLOCK, _WEIGHT_BLOCK = (1, 128), (128, 128)


def _require_fp8_blocks(method: Any, weight: Tensor) -> None:
    require_device(weight)
    decline_if(method.use_marlin, "weights that are reshuffled for Marlin")
    is_fp8 = weight.dtype == torch.float8_e4m3fn and not method.use_mxfp8
    has_blocks = tuple(method.weight_block_size or ()) == _WEIGHT_BLOCK
    decline_if(not (is_fp8 and has_blocks), "weights other than FP8 in blocks of 128 x 128")


def linear(self: Any, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
    from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend

    require_class(self, "Fp8LinearMethod")
    _require_fp8_blocks(self, layer.weight)
    decline_if(not get_fp8_gemm_runner_backend().is_auto(), "a chosen --fp8-gemm-backend")
    values = x[0] if isinstance(x, tuple) else x
    rows = values.flatten(0, -2)
    if isinstance(x, tuple):
        is_plain = x[1].dtype == torch.float32 and x[1].shape == (len(rows), rows.shape[1] // 128)
        decline_if(not is_plain, "inputs with packed or padded scales")
        a: Any = fulmen.Operand(rows, x[1], _ACTIVATION_BLOCK)
    else:
        decline_if(x.dtype != torch.bfloat16, f"inputs of {x.dtype}")
        power_of_two = getattr(self.quant_config, "scale_fmt", None) == "ue8m0"
        a = fulmen.quantize_operand(rows, "e4m3", _ACTIVATION_BLOCK, power_of_two=power_of_two)
    b: Any = fulmen.Operand(layer.weight, layer.weight_scale_inv, _WEIGHT_BLOCK)
    out: Tensor = fulmen.gemm(a, b, bias=bias, batch_invariant=is_batch_invariant())
    return out.view(*values.shape[:-1], out.shape[1])


def require_plain_experts(layer: Any) -> None:
    from sglang.srt.layers.moe.utils import get_moe_a2a_backend
    from sglang.srt.runtime_context import get_exec, get_lora

    config = layer.moe_runner_config
    decline_if(not get_moe_a2a_backend().is_none(), "all-to-all")
    decline_if(get_exec().moe.enable_eplb, "EPLB")
    decline_if(get_lora().enable_lora, "LoRA")
    decline_if(layer.intermediate_size_per_partition % 128, "shards that split a block")
    decline_if(config.activation != "silu" or not config.is_gated, "activations other than SwiGLU")
    has_clamp = config.gemm1_alpha is not None or config.gemm1_clamp_limit is not None
    decline_if(has_clamp, "clamps other than DeepSeek-V4's")
    decline_if(layer.with_bias, "biases")
    decline_if(config.no_combine, "outputs that are not combined")
    decline_if(config.apply_router_weight_on_input, "routing weights on the input")


def run_experts(
    layer: Any, dispatch_output: Any, gate_up: Any, down: Any, power_of_two: bool = False
) -> object:
    """As SGLang's Triton runner."""
    from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
    from sglang.srt.layers.dp_attention import is_allocation_symmetric
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
    from sglang.srt.runtime_context import get_parallel

    config = layer.moe_runner_config
    x, (weights, ids, *_) = dispatch_output.hidden_states, dispatch_output.topk_output
    if config.routed_scaling_factor not in (None, 1):
        weights = weights * config.routed_scaling_factor
    # An all-reduce follows.
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        out = x.new_empty(x.shape)
    fulmen.moe_layer(
        x,
        weights,
        ids,
        gate_up,
        down,
        limit=config.swiglu_limit,
        activations="e4m3",
        power_of_two=power_of_two,
        expected_rows=max(1, ids.numel() // config.num_experts),
        batch_invariant=is_batch_invariant(),
        out=out,
    )
    return StandardCombineInput(out)


def experts(self: Any, dispatch_output: Any) -> object:
    """For the Triton runner, SGLang keeps FP8 weights as the checkpoint has them."""
    method, x = self.quant_method, dispatch_output.hidden_states
    decline_if(type(method).__name__ == "FulmenMxfp4Method", None)
    require_class(method, "Fp8MoEMethod")
    _require_fp8_blocks(method, self.w13_weight)
    require_plain_experts(self)
    decline_if(not self.runner_backend.is_triton(), f"the runner {self.runner_backend.value}")
    decline_if(x.dtype != torch.bfloat16, f"inputs of {x.dtype}")
    gate_up = fulmen.Operand(self.w13_weight, self.w13_weight_scale_inv, _WEIGHT_BLOCK)
    down = fulmen.Operand(self.w2_weight, self.w2_weight_scale_inv, _WEIGHT_BLOCK)
    return run_experts(self, dispatch_output, gate_up, down)


def choose_mxfp4(self: Any, layer: Any, prefix: str) -> object:
    decline_if(not self.is_fp4_experts, None)
    # That module subclasses SGLang's method.
    return importlib.import_module("fulmen.engines._sglang.mxfp4").choose(self, layer, prefix)
