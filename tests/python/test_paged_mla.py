"""transformers' DeepSeek-V3.2 and GLM-5, in prefill and cached decode, against paged caches."""

from functools import cache, partial

import pytest
import torch

import fulmen
from models import (
    FAULTS,
    ROPE,
    Pages,
    check_layer,
    planted,
    randomized,
    record,
    rope_tables,
    rotate,
    tiny_mla,
)
from support import BF16, Backend

CHUNKS = [90, *[1] * 12, 3, 2]
TOKENS, TOPK = sum(CHUNKS), 24


@cache  # pytest would rebuild a module's fixture for each back end
@torch.random.fork_rng(devices=[])
def recorded(kind):
    model = randomized(tiny_mla(kind, TOPK))
    return model, record(model, CHUNKS)[0]


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa"])
def test_the_layer_runs_on_paged_caches(backend, kind, precision):
    model, steps = recorded(kind)
    attention, indexer = model.layers[0].self_attn, model.layers[0].self_attn.indexer
    rope = rope_tables(model.rotary_emb.inv_freq, TOKENS)
    pages = Pages(backend, TOKENS)
    kv = pages.cache(fulmen.kv_cache_shape, 576, "v32" if precision == "fp8" else "bf16")
    keys = pages.cache(fulmen.indexer_cache_shape, 128, precision)
    # With kv_b_proj folded into the query and the output, all heads share one row a token.
    up = attention.kv_b_proj.weight.unflatten(0, (attention.num_heads, -1))
    to_key, to_value = up.split([attention.qk_nope_head_dim, attention.v_head_dim], dim=1)

    def attend(step):
        hidden, positions, slots = step.hidden, step.positions, pages.slots(step.positions)
        latent, k_rope = attention.kv_a_proj_with_mqa(hidden).tensor_split([-ROPE], dim=2)
        x, tail = attention.kv_a_layernorm(latent), rotate(k_rope[:, :, None], rope, positions)
        backend.portable(fulmen.kv_append, x=x, tail=tail[:, :, 0], cache=kv, slots=slots)

        prepare = partial(
            backend.portable,
            **rope,
            positions=positions.flatten(),
            interleaved=model.config.model_type == "glm_moe_dsa",
            hadamard=True,
            format=precision,
        )
        prepare(
            fulmen.indexer_prepare_k,
            x=indexer.wk(hidden).flatten(0, 1),
            norm="layer",
            norm_weight=indexer.k_norm.weight,
            norm_bias=indexer.k_norm.bias,
            cache=keys,
            slots=slots.flatten(),
        )
        latent_q = attention.q_a_layernorm(attention.q_a_proj(hidden))
        index_q, index_q_scale = prepare(
            fulmen.indexer_prepare_q, x=indexer.wq_b(latent_q).view(-1, indexer.n_heads, 128)
        )

        q = attention.q_b_proj(latent_q).unflatten(2, (attention.num_heads, -1))
        q_nope, q_rope = rotate(q, rope, positions).tensor_split([-ROPE], dim=3)
        q = torch.cat([torch.einsum("bnhd,hdc->bnhc", q_nope, to_key), q_rope], dim=3)
        out, _, chosen = backend(
            fulmen.sparse_step,
            q=q.to(BF16),
            positions=positions,
            scale=attention.scaling,
            kv=kv,
            block_table=pages.table,
            index_q=index_q,
            index_q_scale=index_q_scale,
            index_weights=indexer.weights_proj(hidden),  # a positive factor would change no rank
            index_cache=keys,
            topk=TOPK,
            return_indices=True,
        )
        values = torch.einsum("bnhc,hdc->bnhd", out.float(), to_value)
        return attention.o_proj(values.flatten(2)), chosen

    check_layer(attention, steps, attend, pages, precision)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_small_fault_is_noticed(monkeypatch, fault):
    with planted(monkeypatch, fault):
        test_the_layer_runs_on_paged_caches(Backend("auto", "cpu"), "deepseek_v32", "fp8")
