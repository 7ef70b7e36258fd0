"""Tiny transformers models, each with a patched copy."""

import copy

import torch
from torch.utils.flop_counter import FlopCounterMode

import fulmen
from models import randomized, transformers

TOKENS, TOPK = 150, 16
COMMON = {
    "vocab_size": 5000,
    "hidden_size": 128,
    "moe_intermediate_size": 32,
    "q_lora_rank": 96,
    "index_n_heads": 32,
    "index_topk": TOPK,
    "initializer_range": 0.08,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "pad_token_id": 0,
    "eos_token_id": None,
}
LATENT = {"intermediate_size": 64, "num_key_value_heads": 4, "mlp_layer_types": ["dense"] * 3}
CONFIGS = {
    "deepseek_v32": LATENT,
    "glm_moe_dsa": LATENT | {"indexer_types": ["full", "shared", "full"]},
    "deepseek_v4": {
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        "mlp_layer_types": ["moe"] * 3,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "o_groups": 2,
        "o_lora_rank": 64,
        "sliding_window": 24,
    },
}


def pair(kind, device, dtype=torch.float32, **changes):
    """A tiny model with real head dimensions, and a patched copy."""
    config = transformers.AutoConfig.for_model(kind, **COMMON | CONFIGS[kind] | changes)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)).to(
        device
    )
    return model, fulmen.transformers.patch(copy.deepcopy(model))


def batch(device, padding):
    tokens = torch.randperm(4999)[: 3 * TOKENS].view(3, TOKENS) + 1  # repeats would nearly tie
    mask = torch.ones_like(tokens)
    if padding:
        mask[1, :37], mask[2, :140] = 0, 0
    mask = mask.flip(1) if padding == "right" else mask
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.to(device)}


# Every model type that can be patched, with narrow heads and two or three layers.
NARROW = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
LIGHTNING = {"q_lora_rank": 48, "index_n_heads": 32, "index_head_dim": 32, "index_topk": 12}
DENSE = {"mlp_layer_types": ["dense"] * 2}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "v_head_dim": 24}
MLA |= {"qk_nope_head_dim": 16} | LIGHTNING | DENSE
SHARED = MLA | {"indexer_types": ["full", "shared"]}
QWEN = {
    "layer_types": ["indexed_attention"] * 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
QWEN_MOE = QWEN | {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "shared_expert_intermediate_size": 32,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
# Of the types that generate only with a vision tower.
TOWERS = {
    "glm5_next": {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "depth": 1}
    | {"out_hidden_size": 64, "projection_intermediate_size": 32},
    "hy_v4_vl": VISION,
    "mistral_large4": VISION,
}
SMALL = {
    "axk2": MLA,
    "deepseek_v32": MLA,
    "deepseek_v4": CONFIGS["deepseek_v4"]
    | LIGHTNING
    | {"num_hidden_layers": 3, "head_dim": 64, "o_lora_rank": 16, "index_topk": 6}
    | {"hc_sinkhorn_iters": 2, "qk_rope_head_dim": 16},
    "dots3_note_text": MLA
    | {"layer_types": ["indexed_attention", "sliding_attention"], "head_dim": 32}
    | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 32}
    | {"swa_kv_lora_rank": 32, "sliding_window": 8},
    "glm5_next": MLA
    | {"num_hidden_layers": 3, "mlp_layer_types": ["dense"] * 3, "qk_rope_head_dim": 0}
    | {"layer_types": ["indexed_attention", "indexed_attention", "linear_attention"]}
    | {"indexer_types": ["full", "shared", "full"], "index_kpool": 4, "hc_sinkhorn_iters": 2}
    | {"linear_num_heads": 1, "linear_head_dim": 16},
    "glm_moe_dsa": SHARED,
    "hy_v4": SHARED,
    "hy_v4_vl": SHARED
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["indexed_attention", "indexed_attention", "sliding_attention"],
        "index_layers": [0],
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "mlp_only_layers": [0, 1, 2],
        "mlp_only_intermediate_size": 32,
        "sliding_window": 8,
        "index_topk": 8,
        "index_pool_size": 28,
        "index_compression": 4,
        "index_num_heads": 4,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "minimax_m3_vl_text": DENSE
    | {"layer_types": ["indexed_attention", "full_attention"], "dense_intermediate_size": 32}
    | {"num_key_value_heads": 2, "head_dim": 32, "rotary_dim": 16, "index_n_heads": 2}
    | {"index_head_dim": 32, "index_block_size": 5, "index_topk_blocks": 3},
    "mistral_large4": MLA
    | {"num_hidden_layers": 4, "mlp_layer_types": ["dense"] * 4, "no_rope_layers": [1, 1, 0, 1]}
    | {"indexer_types": ["full", "shared", "full", "full"], "kv_source_layers": [0, 0, 2, 0]},
    "qwen4_text": QWEN | {"head_dim": 256, "indexer_head_dim": 256},  # its real widths
    "qwen4_exp_text": QWEN_MOE,
    "qwen4_moe_text": QWEN_MOE
    | {"layer_types": ["linear_attention", "indexed_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
}


def small_model(kind, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    sizes, auto = NARROW | SMALL[kind] | changes, transformers.AutoModelForCausalLM
    if kind in TOWERS:
        sizes = {"text_config": sizes, "vision_config": dict(TOWERS[kind])}
        auto = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(sizes))
    model = randomized(auto.from_config(config, dtype=dtype))
    for name, parameter in model.named_parameters():
        if "softmax_scaling" in name:
            parameter.uniform_(0.1, 0.5)
        elif "index_kpool_compress" in name:
            parameter.normal_(std=1 if name.endswith("ape") else 0.1)
    return model


def small_batch(device, padding):
    tokens = torch.randperm(180)[:144].view(3, 48) + 20  # past those that stand for images
    mask = torch.ones_like(tokens)
    if padding:
        mask[1, :9], mask[2, :45] = 0, 0
    mask = mask.flip(1) if padding == "right" else mask
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.to(device)}


def operators_run_by(function):
    """The names of Fulmen's."""
    ours = {name: getattr(torch.ops.fulmen, name) for name in ("indexer_topk", "sparse_attention")}
    counted = dict.fromkeys(ours.values(), lambda *_, **__: 1)
    with FlopCounterMode(display=False, custom_mapping=counted) as seen:
        function()
    return {name for name, op in ours.items() if op in seen.get_flop_counts()["Global"]}
