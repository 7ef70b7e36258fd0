"""Linear layers and experts, as kernels that vLLM chooses while it builds a model.

The choice is final, since vLLM's own kernels may need the weights in another layout.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear import DeepGemmFp8BlockLinearKernel, _get_linear_backend
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

import fulmen
import fulmen._core.operators  # A graph from vLLM's cache calls these without having traced them.
from fulmen.engines._hooks import decline_if, require_class, require_device

# Other models reach into the kernels' objects, to add a norm or to leave the sum to an all-reduce.
_MODELS = ("deepseek_v3", "deepseek_v32", "deepseek_v4", "deepseek_mtp", "glm_moe_dsa")
# These bring weights that another process has laid out for its kernels, which may be ours or not.
_PROCESSED_FORMATS = (
    "ipc_cache",
    "model_share",
    "modelexpress",
    "runai_streamer_sharded",
    "sharded_state",
    "tensorizer",
)
_FP8_BLOCKS = quant_utils.kFp8Static128BlockSym, quant_utils.kFp8Dynamic128Sym


class FulmenLinearKernel(DeepGemmFp8BlockLinearKernel):  # type: ignore[misc]
    """Keeps the quantizer of vLLM's default kernel, which its compiler fuses with the norms."""

    def process_weights_after_loading(self, layer: Any) -> None:
        # V4's `wo_a` runs in DeepGEMM's einsum. The others need no requantizing and no warm-up.
        if getattr(layer, "is_bmm", False):
            super().process_weights_after_loading(layer)
        else:
            super(DeepGemmFp8BlockLinearKernel, self).process_weights_after_loading(layer)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Any:
        a, b = fulmen.Operand(A, As, (1, 128)), fulmen.Operand(B, Bs, (128, 128))
        return fulmen.gemm(a, b, batch_invariant=envs.VLLM_BATCH_INVARIANT)


def _yes(*_: object) -> bool:
    return True


class FulmenExperts(modular_kernel.FusedMoEExpertsModular):  # type: ignore[misc]
    expects_unquantized_inputs = True
    # `_require_plain_experts` has decided these, with a reason for the log.
    _supports_current_device = _supports_quant_scheme = _supports_activation = staticmethod(_yes)
    _supports_parallel_config = _supports_batch_invariance = staticmethod(_yes)

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def activation_format() -> object:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def prepare_mxfp4_weights(layer: object, *tensors_and_key: object) -> object:
        return tensors_and_key[:-1]

    def finalize_weight_and_reduce_impl(self) -> object:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, gate_up: int, hidden: int, *_: object) -> object:
        """`moe_layer` takes its own from PyTorch's allocator, which the memory profile counts."""
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        global_num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: object,
    ) -> None:
        if expert_map is not None:
            topk_ids = expert_map[topk_ids].where(topk_ids >= 0, -1)
        is_fp4 = w1.dtype == torch.uint8
        block = (1, 32) if is_fp4 else (128, 128)
        fulmen.moe_layer(
            hidden_states,
            torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights,
            topk_ids,
            fulmen.Operand(w1, self.w1_scale, block),
            fulmen.Operand(w2, self.w2_scale, block),
            limit=self.activation_config.clamp_limit,
            activations="e4m3",
            power_of_two=is_fp4 or is_deep_gemm_e8m0_used(),
            expected_rows=max(1, topk_ids.numel() // global_num_experts),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            out=output,
        )


def _require_plain_model() -> None:
    decline_if(is_requantization_source(), "weights that it will requantize")
    config = get_current_vllm_config()
    require_device(torch.empty(0, device=config.device_config.device))
    model = config.model_config
    decline_if(model.hf_config.model_type not in _MODELS, f"{model.hf_config.model_type} models")
    decline_if(model.dtype != torch.bfloat16, f"{model.dtype} models")
    decline_if(config.lora_config is not None, "LoRA")
    if (load_format := config.load_config.load_format) in _PROCESSED_FORMATS:
        raise ValueError(
            f"FULMEN_PLUGIN: linear and experts need a checkpoint's own layout, which "
            f"--load-format {load_format} does not promise"
        )


def _require_fp8_blocks(*keys: object) -> None:
    decline_if(keys != _FP8_BLOCKS, "weights other than FP8 in blocks of 128 x 128")


def choose_linear(config: Any, *_: object, quantization: str, **__: object) -> object:
    decline_if(quantization != "fp8_block_w8a8", f"the scheme {quantization}")
    _require_fp8_blocks(config.weight_quant_key, config.activation_quant_key)
    _require_plain_model()
    decline_if(config.out_dtype != torch.bfloat16, f"outputs of {config.out_dtype}")
    backend = _get_linear_backend(quantization=quantization)
    decline_if(backend != "auto", "a chosen --linear-backend")
    return FulmenLinearKernel


def _require_plain_experts(config: Any) -> None:
    _require_plain_model()
    parallel = config.moe_parallel_config
    decline_if(config.moe_backend != "auto", "a chosen --moe-backend")
    decline_if(parallel.enable_eplb, "EPLB")
    decline_if(parallel.use_all2all_kernels or parallel.use_passthrough_all2all, "all-to-all")
    decline_if(parallel.dp_size > 1 or parallel.pcp_size > 1, "data or context parallelism")
    decline_if(config.require_partial_expert_execution, "substituted experts")
    decline_if(config.activation != MoEActivation.SILU, "activations other than SwiGLU")
    has_clamp = config.swiglu_alpha is not None or config.swiglu_beta is not None
    decline_if(has_clamp, "clamps other than DeepSeek-V4's")
    decline_if(config.has_bias, "biases")


def choose_fp8_experts(
    config: Any, weight_key: object, activation_key: object, allow_vllm_cutlass: bool = False
) -> object:
    _require_fp8_blocks(weight_key, activation_key)
    _require_plain_experts(config)
    return fp8.Fp8MoeBackend.OOT, FulmenExperts


def choose_mxfp4_experts(self: Any) -> object:
    require_class(self, "Mxfp4MoEMethod")
    _require_plain_experts(self.moe)
    decline_if(self.activation_key != quant_utils.kMxfp8Dynamic, "activations other than FP8")
    # No member stands for a plugin. Marlin's has the weights padded and described, and no more.
    return mxfp4.Mxfp4MoeBackend.MARLIN, FulmenExperts
