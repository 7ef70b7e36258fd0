"""The attention layer of transformers' DeepSeek-V3.2, in fp32, against the same on our kernels."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fulmen
from fulmen._bench import formats, oracle
from models import SWAPPED, RoundedIndexer, tiny_mla
from support import BF16

modeling = pytest.importorskip("transformers.models.deepseek_v32.modeling_deepseek_v32")

TOKENS, TOPK, ROPE = 160, 48, 64
ENDS = torch.arange(1, TOKENS + 1, dtype=torch.int32)
# The model computes in fp32, so rounding our inputs to bf16 is most of the difference.
LAYER_TOLERANCE = 1e-2


@pytest.fixture(scope="session")
def layer():
    """A tiny model's layer, with real head dimensions, and what passed through it."""
    model = tiny_mla("deepseek_v32", TOPK)
    seen = SimpleNamespace(attention=model.layers[0].self_attn)

    def keep_layer(module, args, kwargs, output):
        seen.hidden, seen.rope = kwargs["hidden_states"], kwargs["position_embeddings"]
        seen.output = output[0][0]

    def keep_call(module, args, kwargs):
        seen.index = partial(module, *args, **kwargs)

    with (
        seen.attention.register_forward_hook(keep_layer, with_kwargs=True),
        seen.attention.indexer.register_forward_pre_hook(keep_call, with_kwargs=True),
    ):
        model(torch.randint(model.config.vocab_size, (1, TOKENS)), use_cache=False)
    seen.indices = selection(seen)
    seen.latent_q = seen.attention.q_a_layernorm(seen.attention.q_a_proj(seen.hidden))
    return seen


def selection(layer):
    indices = layer.index()[0]
    # Some releases fill the early rows with future positions.
    return oracle.ascending(indices.masked_fill(indices >= ENDS[:, None], -1))


def check_selection(layer, indices, format):
    """Against the model's indexer on queries and keys that are rounded as ours."""
    with RoundedIndexer(
        lambda x: formats.decode(*formats.encode(x.to(BF16).float(), format), x.dtype)
    ):
        share = (selection(layer) != indices).any(dim=1).float().mean()
    assert share <= SWAPPED, f"{share:.1%} of the queries chose other keys"


def indexer_inputs(layer):
    indexer = layer.attention.indexer
    q = indexer.wq_b(layer.latent_q).unflatten(-1, (indexer.n_heads, -1))
    k = indexer.k_norm(indexer.wk(layer.hidden))[:, :, None]
    q[..., :ROPE], k[..., :ROPE] = modeling.apply_rotary_pos_emb(
        q[..., :ROPE], k[..., :ROPE], *layer.rope, unsqueeze_dim=2
    )
    weights = indexer.weights_proj(layer.hidden)[0]  # a positive factor would change no rank
    return {"q": q[0].to(BF16), "k": k[0, :, 0].to(BF16), "weights": weights, "ends": ENDS}


def attend(backend, layer, indices):
    """With kv_b_proj folded into the query and the output, all heads share one row a token."""
    attention = layer.attention
    q = attention.q_b_proj(layer.latent_q).unflatten(-1, (attention.num_heads, -1))
    compressed = attention.kv_a_proj_with_mqa(layer.hidden)
    q_rope, k_rope = modeling.apply_rotary_pos_emb_interleave(
        q[..., -ROPE:], compressed[:, :, None, -ROPE:], *layer.rope, unsqueeze_dim=2
    )
    up = attention.kv_b_proj.weight.unflatten(0, (attention.num_heads, -1))
    to_key, to_value = up.split([attention.qk_nope_head_dim, attention.v_head_dim], dim=1)
    q = torch.cat([torch.einsum("thd,hdc->thc", q[0, ..., :-ROPE], to_key), q_rope[0]], -1)
    kv = torch.cat([attention.kv_a_layernorm(compressed[0, :, :-ROPE]), k_rope[0, :, 0]], -1)
    inputs = {"q": q.to(BF16), "kv": kv.to(BF16), "indices": indices, "scale": attention.scaling}
    out, _ = backend(fulmen.sparse_attention, **inputs)
    return attention.o_proj(torch.einsum("thc,hdc->thd", out.float(), to_value).flatten(1))


def missed(layer, indices):
    """How many of the model's keys each query lacks."""
    return (layer.indices[:, :, None] != indices[:, None]).all(dim=2).sum(dim=1)


def test_the_layer_runs_on_our_kernels(backend, layer):
    indices = backend(fulmen.indexer_topk, **indexer_inputs(layer), topk=TOPK)
    check_selection(layer, indices, "bf16")
    # Rounding to bf16 can swap the keys on either side of the cut.
    swapped = missed(layer, indices) > 0
    assert missed(layer, indices).max() <= 1
    assert swapped.float().mean() < 0.15
    indices[swapped] = layer.indices[swapped]
    assert torch.equal(indices, layer.indices)
    assert oracle.row_error(attend(backend, layer, indices), layer.output) <= LAYER_TOLERANCE


def test_fp8_keeps_nearly_all_of_the_selection(backend, layer):
    inputs = indexer_inputs(layer)
    for name in ("q", "k"):
        inputs[name], inputs[f"{name}_scale"] = fulmen.quantize(inputs[name])
    indices = backend(fulmen.indexer_topk, **inputs, topk=TOPK)
    assert missed(layer, indices)[TOPK:].float().mean() < 0.03 * TOPK
    check_selection(layer, indices, "fp8")


def test_weights_that_are_slightly_off_are_noticed(layer):
    inputs = indexer_inputs(layer)
    inputs["weights"] *= torch.linspace(0.99, 1.01, 32)
    with pytest.raises(AssertionError, match="chose other keys"):
        check_selection(layer, fulmen.indexer_topk(**inputs, topk=TOPK), "bf16")
