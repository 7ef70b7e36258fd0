"""transformers' three kinds of DeepSeek-V4 layer, in prefill and cached decode, against ours."""

from functools import cache

import pytest
import torch

import fulmen
from models import (
    BATCH,
    FAULTS,
    Pages,
    check_layer,
    planted,
    randomized,
    record,
    rope_tables,
    rotate,
    transformers,
)
from support import BF16, Backend

LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
# The prefill ends inside a window of either ratio, and decoding closes HCA's second.
CHUNKS = [246, *[1] * 12, 3, 2]
TOKENS, TOPK, WINDOW = sum(CHUNKS), 16, 24


@cache  # pytest would rebuild a module's fixture for each back end
@torch.random.fork_rng(devices=[])
def recorded():
    """A tiny model with real head dimensions and ratios, and each layer's steps."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "deepseek_v4",
        vocab_size=5000,
        hidden_size=128,
        moe_intermediate_size=32,
        n_routed_experts=4,
        num_experts_per_tok=2,
        num_hidden_layers=len(LAYERS),
        layer_types=LAYERS,
        mlp_layer_types=["moe"] * len(LAYERS),
        num_attention_heads=2,
        q_lora_rank=96,
        o_groups=2,
        o_lora_rank=64,
        index_n_heads=32,
        index_topk=TOPK,
        sliding_window=WINDOW,
        initializer_range=0.08,
    )
    model = randomized(transformers.AutoModel.from_config(config, attn_implementation="eager"))
    return model, record(model, CHUNKS)


class Compressor:
    """Ours, with the weights of one of the model's and a state of its own."""

    def __init__(self, backend, module, rope):
        self.backend, self.module, self.rope = backend.portable, module, rope
        ratio, width = module.position_bias.shape
        self.overlap = width > module.head_dim
        shape = (BATCH, 2 * ratio if self.overlap else ratio, 2 * width)
        self.state = torch.full(shape, torch.nan, device=backend.device)

    def __call__(self, step, slots, out):
        return self.backend(
            fulmen.compress,
            x=self.module.kv_proj(step.hidden),
            gate=self.module.gate_proj(step.hidden),
            bias=self.module.position_bias,
            overlap=self.overlap,
            norm_weight=self.module.kv_norm.weight,
            **self.rope,
            positions=step.positions,
            state=self.state,
            slots=slots,
            out=out,
        )


class Layer:
    def __init__(self, backend, model, number, precision):
        self.backend, self.precision = backend, precision
        self.attention = model.layers[number].self_attn
        compressor = self.attention.compressor
        kind = "compress" if compressor else "main"
        self.rope = rope_tables(getattr(model.rotary_emb, f"{kind}_inv_freq"), TOKENS)
        format = "v4" if precision == "fp8" else "bf16"
        self.recent = Pages(backend, TOKENS)
        self.window_kv = self.recent.cache(fulmen.kv_cache_shape, 512, format)
        self.pages = self.indexer = None
        if compressor:
            self.pages = Pages(backend, TOKENS, compressor.compress_rate)
            self.kv = self.pages.cache(fulmen.kv_cache_shape, 512, format)
            self.compress = Compressor(backend, compressor, self.rope)
            self.indexer = getattr(compressor, "indexer", None)
        if self.indexer:
            self.keys = self.pages.cache(fulmen.indexer_cache_shape, 128, precision)
            self.compress_keys = Compressor(backend, self.indexer, self.rope)

    def index(self, step, slots, latent_q):
        """Appends the indexer's keys, and returns its part of the step."""
        count, options = slots.numel(), {"hadamard": True, "format": self.precision}
        keys = self.compress_keys(
            step, torch.arange(count).int(), torch.full((count, 128), torch.nan)
        )
        run = self.backend.portable
        run(fulmen.indexer_prepare_k, x=keys, cache=self.keys, slots=slots.flatten(), **options)
        q, q_scale = run(
            fulmen.indexer_prepare_q,
            x=self.indexer.q_b_proj(latent_q).view(count, -1, 128),
            **self.rope,
            positions=step.positions.flatten(),
            interleaved=True,
            trailing=True,
            **options,
        )
        return {
            "index_q": q,
            "index_q_scale": q_scale,
            "index_weights": getattr(self.indexer, "scorer", self.indexer).weights_proj(
                step.hidden
            ),
            "index_cache": self.keys,
            "topk": TOPK,
            "return_indices": True,
        }

    def __call__(self, step):
        attention, positions = self.attention, step.positions
        row = rotate(
            attention.kv_norm(attention.kv_proj(step.hidden))[:, :, None], self.rope, positions
        )
        slots = self.recent.slots(positions)
        self.backend.portable(fulmen.kv_append, x=row[:, :, 0], cache=self.window_kv, slots=slots)
        latent_q = attention.q_a_norm(attention.q_a_proj(step.hidden))
        q = attention.q_b_norm(attention.q_b_proj(latent_q).unflatten(2, (-1, 512)))

        entries = {}
        if self.pages:
            slots = self.pages.slots(positions)
            self.compress(step, slots, self.kv)
            entries = {"kv": self.kv, "block_table": self.pages.table, "ratio": self.pages.ratio}
        if self.indexer:
            entries |= self.index(step, slots, latent_q)
        out, _, *chosen = self.backend(
            fulmen.sparse_step,
            q=rotate(q, self.rope, positions).to(BF16),
            positions=positions,
            scale=attention.scaling,
            sink=attention.sinks,
            window_kv=self.window_kv,
            window_block_table=self.recent.table,
            window=WINDOW,
            **entries,
        )
        # The values are the keys, so they come rotated.
        groups = rotate(out.float(), self.rope, positions, sign=-1)
        output = attention.o_b_proj(attention.o_a_proj(groups).flatten(2))
        return output, chosen[0] if chosen else None


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("number", range(len(LAYERS)), ids=LAYERS)
def test_the_layer_runs_on_paged_caches(backend, number, precision):
    model, layers = recorded()
    layer = Layer(backend, model, number, precision)
    check_layer(layer.attention, layers[number], layer, layer.pages, precision)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_small_fault_is_noticed(monkeypatch, fault):
    with planted(monkeypatch, fault):
        test_the_layer_runs_on_paged_caches(Backend("auto", "cpu"), 1, "fp8")
