"""A whole model in vLLM's classes for CUDA, from an FP8 checkpoint, beside transformers'."""

import copy
import re
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype

import fulmen
import oracle
from vllm_kit import CONTEXT, CPU, TOPK, Cache, configure, latent_model, step

# Each request's tokens: those in the cache, and those of this step. The first outgrows TOPK.
STEPS = [[(0, 150)], [(150, 20), (0, 9)], [(170, 1), (9, 1)], [(171, 1), (10, 1)]]
LENGTHS = (172, 11)
QUANTIZED = re.compile(r"(?<!weights)_proj\w*\.weight|indexer\.(wq_b|wk)\.weight")


def tiny(name):
    """A dense layer, then two with experts. GLM's last shares the lists of the one before."""
    sizes = {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "hidden_size": 256,
        "vocab_size": 256,
        "intermediate_size": 256,
        "moe_intermediate_size": 128,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "index_n_heads": 4,
        "initializer_range": 0.1,
    }
    if name == "glm5":
        sizes |= {"indexer_rope_interleave": True, "index_topk_pattern": "FFS"}
    return latent_model(name, 2, **sizes)


def write_checkpoint(folder, config):
    """Returns transformers' model in float32, with the values that the checkpoint stands for."""
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "wide")
    wide, narrow = load_file(folder / "wide/model.safetensors"), {}
    for name, tensor in wide.items():
        if QUANTIZED.search(name):
            narrow[name], narrow[f"{name}_scale_inv"], matrix = oracle.fp8_matrix(*tensor.shape)
            wide[name] = matrix.float()
        else:
            if tensor.ndim == 1:  # norms and biases, which start as ones and zeros
                tensor = tensor + torch.randn_like(tensor) / 10
            if "embed" in name:
                tensor = torch.randn_like(tensor)
            narrow[name] = tensor.bfloat16()
            wide[name] = narrow[name].float()
    save_file(wide, folder / "wide/model.safetensors")
    save_file(narrow, folder / "model.safetensors")
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder / "wide", attn_implementation="eager"
    )


@pytest.fixture(autouse=True)
def _as_on_hopper(monkeypatch):
    """vLLM's CPU platform refuses sparse attention."""
    from vllm.model_executor.layers.attention import mla_attention
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    backend = AttentionBackendEnum.FLASH_ATTN_MLA_SPARSE.get_class()
    monkeypatch.setattr(mla_attention, "get_attn_backend", lambda *_, **__: backend)


def load(config):
    from vllm.model_executor.model_loader import get_model_loader, utils
    from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM

    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        model = utils.initialize_model(config, model_class=DeepseekV32ForCausalLM)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
        utils.process_weights_after_loading(model, config.model_config, CPU)
    return model


def empty_caches(config, model):
    """Bytes of 255 are NaN, in every format."""
    caches, pages = [], 8 * CONTEXT // 64
    for attention in (layer.self_attn for layer in model.model.layers):
        rows = torch.full((pages, 64, 576), torch.nan, dtype=torch.bfloat16)
        caches.append(Cache(config, attention.layer_name, attention, rows.flatten(1), rows))
        if attention.indexer is not None:
            keys, data = (
                attention.indexer.k_cache,
                torch.full((pages, 64, 132), 255, dtype=torch.uint8),
            )
            caches.append(Cache(config, keys.prefix, keys, data.flatten(1), data))
    for cache in caches:
        cache.table = caches[0].table
    return caches


def serve(config, model, tokens, monkeypatch):
    """Returns each request's logits, and each layer's lists, routing weights and experts."""
    with set_current_vllm_config(config):
        caches = empty_caches(config, model)
    lists, results, owners = [], [], []
    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(
            lambda module, inputs, out: lists.append(module.topk_indices_buffer[: len(out)].clone())
        )
    monkeypatch.setattr(fulmen, "moe_layer", spy := mock.Mock(wraps=fulmen.moe_layer))
    for requests in STEPS:
        places = oracle.tokens_of(requests)
        ids = torch.stack([tokens[request][position] for request, position in places])
        with step(config, caches, requests):
            logits = model.compute_logits(model(ids, torch.tensor(places)[:, 1].contiguous()))
        results.append(
            [logits, *lists, *(x for call in spy.call_args_list for x in call.args[1:3])]
        )
        owners += [request for request, _ in places]
        lists.clear()
        spy.reset_mock()
    joined = [torch.cat(parts) for parts in zip(*results, strict=True)]
    return [[x[torch.tensor(owners) == request] for x in joined] for request in range(len(tokens))]


def using_lists(ours):
    def hook(module, inputs, own):
        if len(ours) > TOPK:
            shared = (own[0, -10:, :, None] == ours[-10:, None]).any(2).float().mean()
            assert shared > 0.9  # lists drawn by chance share 0.76
        return torch.where(ours < 0, ours[:, :1], ours)[None].to(own.dtype)

    return hook


def using_routing(weights, ids):
    def hook(module, inputs):
        x, own_ids, own_weights = inputs
        ours = torch.zeros(len(x), 8).scatter(1, ids.long(), weights)
        own = torch.zeros(len(x), 8).scatter(1, own_ids, own_weights)
        agrees = ((ours > 0) == (own > 0)).all(1)
        assert agrees.float().mean() > 0.7  # by chance, 0.08
        oracle.assert_rows_close(ours[agrees], own[agrees].double(), 0.2)
        return x, ids.long(), weights

    return hook


def following(reference, lists, routing):
    """A copy that takes vLLM's choices, since rounding tips a few, and checks them on the way."""
    model = copy.deepcopy(reference)
    layers = model.model.layers
    for layer, ours in zip(layers, lists, strict=True):
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.register_forward_hook(using_lists(ours))
    for layer, weights, ids in zip(layers[1:], routing[::2], routing[1::2], strict=True):
        layer.mlp.experts.register_forward_pre_hook(using_routing(weights, ids))
    return model


def with_fp8_activations(model):
    for name, module in model.named_modules():
        # vLLM folds kv_b_proj into the queries and the output.
        if (QUANTIZED.search(f"{name}.weight") and "kv_b" not in name) or name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, x: (oracle.rounded(x[0]).float(), *x[1:]))
    return model


@pytest.mark.parametrize("name", ["v32", "glm5"])
def test_prefill_and_decode_agree_with_transformers(tmp_path, monkeypatch, log, name):
    """To within what FP8 activations cost transformers' own model."""
    reference, described = write_checkpoint(tmp_path, tiny(name)), tiny(name)
    described.quantization_config = oracle.FP8_BLOCKS
    config = configure(tmp_path, described)
    model, tokens = load(config), [torch.randint(256, (length,)) for length in LENGTHS]
    assert (model.model.layers[2].self_attn.indexer is None) == (name == "glm5")
    with set_forward_context(None, config, slot_mapping={}):  # the profiling run
        assert model(tokens[1], torch.arange(LENGTHS[1])).isfinite().all()
    served = serve(config, model, tokens, monkeypatch)
    for prompt, (logits, *choices) in zip(tokens, served, strict=True):
        follower = following(reference, choices[:3], choices[3:])
        exact = follower(prompt[None]).logits[0]
        rounded = with_fp8_activations(follower)(prompt[None]).logits[0]
        ours, theirs = ((x - exact).norm(dim=1) / exact.norm(dim=1) for x in (logits, rounded))
        assert ours.mean() < 1.3 * theirs.mean()
        assert ours.max() < 2 * theirs.max()
        assert ours[-2:].mean() < 2 * theirs.mean()  # the decode steps
    parts = (
        "linear layers",
        "FP8 experts",
        "sparse_attn_indexer",
        "FlashAttnMLASparseImpl._forward_mqa_kernel",
    )
    assert log() == [f"Fulmen runs {part}" for part in parts]
