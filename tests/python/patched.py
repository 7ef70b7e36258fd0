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


def operators_run_by(function):
    """The names of Fulmen's."""
    ours = {name: getattr(torch.ops.fulmen, name) for name in ("indexer_topk", "sparse_attention")}
    counted = dict.fromkeys(ours.values(), lambda *_, **__: 1)
    with FlopCounterMode(display=False, custom_mapping=counted) as seen:
        function()
    return {name for name, op in ours.items() if op in seen.get_flop_counts()["Global"]}
