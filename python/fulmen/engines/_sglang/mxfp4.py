"""MXFP4 experts, as a method that SGLang chooses while it builds a model.

The choice is final, since SGLang's own methods reshuffle the weights for their kernels.
"""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import MoeRunnerBackend, get_moe_runner_backend
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod, is_layer_skipped
from sglang.srt.runtime_context import get_device, get_exec, get_model

import fulmen
from fulmen.engines._hooks import decline_if, require_class, require_device
from fulmen.engines._sglang.gemm import require_plain_experts, run_experts

# The first is SGLang's default for DeepSeek-V4 on Hopper.
_RUNNERS = ("flashinfer_mxfp4", "auto", "triton")
# These bring weights that another process has laid out for its kernels, which may be ours or not.
_PROCESSED_FORMATS = ("ipc_cache", "presharded", "remote", "remote_instance", "sharded_state")


class FulmenMxfp4Method(Fp8MoEMethod):  # type: ignore[misc]
    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        super().create_weights(*args, **kwargs, fp4_scale_dtype=torch.float8_e8m0fnu)

    def _resolve_moe_runner_backend(self) -> object:
        """For that one SGLang gives this rank's ids, and weights without the routed factor."""
        return MoeRunnerBackend.TRITON

    def process_weights_after_loading(self, layer: Any) -> None:
        """They stay as the checkpoint has them."""

    def apply(self, layer: Any, dispatch_output: Any) -> object:
        gate_up, down = (
            fulmen.Operand(weight.view(torch.uint8), scales, (1, 32))
            for weight, scales in (
                (layer.w13_weight, layer.w13_weight_scale_inv),
                (layer.w2_weight, layer.w2_weight_scale_inv),
            )
        )
        return run_experts(layer, dispatch_output, gate_up, down, power_of_two=True)


def choose(self: Any, layer: Any, prefix: str) -> object:
    decline_if(not isinstance(layer, FusedMoE) or self.dequant_fp4_to_fp8, None)
    fused = self.packed_modules_mapping
    decline_if(is_layer_skipped(prefix, self.ignored_layers, fused_mapping=fused), None)
    require_class(self, "Fp8Config")
    require_device(torch.empty(0, device=get_device().device))
    require_plain_experts(layer)
    moe, runner = get_exec().moe, get_moe_runner_backend().value
    decline_if(runner not in _RUNNERS, f"the runner {runner}")
    decline_if(moe.flashinfer_mxfp4_moe_precision == "bf16", "activations other than FP8")
    decline_if(moe.enable_paged_experts or moe.kt_weight_path, "experts in host memory")
    dtype = layer.moe_runner_config.params_dtype
    decline_if(dtype != torch.bfloat16, f"{dtype} models")
    if get_model().load_format in _PROCESSED_FORMATS or get_model().weight_cache_mode != "off":
        raise ValueError(
            "FULMEN_PLUGIN: MXFP4 experts need a checkpoint's own layout, which --weight-cache-mode"
            f" and these of --load-format do not promise: {', '.join(_PROCESSED_FORMATS)}"
        )
    return FulmenMxfp4Method(self)
