"""vLLM's loader, layers and metadata builders drive the plugin, on CPU tensors."""

import contextlib
from unittest import mock

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype

import oracle
from vllm_kit import CONTEXT, TOPK, Cache, compressed_model, configure, latent_model, step

MAX_TOKENS = 256
# Each request's tokens: those in the cache, and those of this step.
DECODE = [(700, 1), (5, 1), (191, 1)]
PREFILL = [(300, 21), (0, 3), (120, 14)]
MIXED = [*DECODE, *PREFILL]
LONG = [(400, 1), (130, 140)]  # past the length up to which attention counts a request as decode


class Layer:
    """What the layers of V3.2 and V4 share."""

    @contextlib.contextmanager
    def step(self, requests):
        with step(self.config, self.caches, requests) as metadata:
            yield metadata[self.keys.name] if self.keys else None

    def expected_positions(self, requests, q, weights):
        return [
            oracle.top_positions(
                q[t], weights[t], self.keys.of(r)[: (position + 1) // self.ratio], TOPK
            )
            for t, (r, position) in enumerate(oracle.tokens_of(requests))
        ]


class Latent(Layer):
    ratio = 1

    def __init__(self, folder, model=None, backend="FLASHMLA_SPARSE", **options):
        from vllm.models.deepseek_v32.attention import DeepseekV32Attention
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        self.config = config = configure(folder, model or latent_model("v32"), **options)
        self.chosen = torch.full((MAX_TOKENS, TOPK), -1, dtype=torch.int32)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            self.module = layer = DeepseekV32Attention(
                config,
                config.model_config.hf_config,
                "model.layers.0.self_attn",
                self.chosen,
                AttentionBackendEnum[backend].get_class(),
            )
            layer.W_UV = torch.randn(layer.num_heads, 512, layer.v_head_dim)
            layer.prefill_backend = None
            pages, keys = 8 * CONTEXT // 64, layer.indexer.k_cache
            data, values = oracle.v32_rows(pages * 64)
            data = values.bfloat16() if layer.kv_cache_dtype == "auto" else data
            rows = data.view(pages, -1), values.view(pages, 64, 576)
            self.rows = Cache(config, layer.layer_name, layer, *rows)
            self.keys = Cache(config, keys.prefix, keys, *oracle.index_pages(pages))
        self.caches = [self.rows, self.keys]

    def run(self, index_q, weights, q):
        """The part of the layer's `forward` between its projections."""
        layer = self.module
        out = q.new_empty(len(q), q.shape[1] * layer.v_head_dim)
        layer._sparse_indexer_and_attn(
            *(None, q, None, None, index_q, None, weights, None, None),
            *(q[..., :512], q[..., 512:], out, layer.layer_name),
        )
        return out.unflatten(1, (q.shape[1], -1))

    def inputs(self, tokens):
        q = torch.randn(tokens, self.module.num_heads, 576).bfloat16()
        return *oracle.index_queries(tokens, self.module.indexer.n_head), q

    def check(self, requests, index_q, weights, q, out):
        positions = self.expected_positions(requests, index_q, weights)
        assert torch.equal(self.chosen[: len(positions)], oracle.padded(positions, TOPK))
        latent = [
            oracle.attention(q[t], self.rows.of(r)[positions[t]], self.module.scale)
            for t, (r, _) in enumerate(oracle.tokens_of(requests))
        ]
        expected = torch.einsum("thl,hlv->thv", torch.stack(latent), self.module.W_UV.double())
        oracle.assert_rows_close(out[: len(expected)], expected)


class Compressed(Layer):
    def __init__(self, folder, ratio=4, **options):
        from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

        kinds = {1: "sliding", 4: "compressed_sparse", 128: "heavily_compressed"}
        model = compressed_model(kinds[ratio])
        self.config = config = configure(folder, model, "fp8_ds_mla", **options)
        self.ratio, self.keys, self.entries = ratio, None, None
        self.chosen = torch.full((MAX_TOKENS, TOPK), 12345, dtype=torch.int32)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            layer = DeepseekV4FlashMLAAttention(config, "model.layers.0.attn", self.chosen)
            layer.attn_sink.normal_(4, 1)
            pages, window = 8 * CONTEXT // 256, layer.swa_cache_layer
            self.window = Cache(config, window.prefix, window, *oracle.v4_pages(4 * pages, 64))
            if ratio > 1:
                rows = oracle.v4_pages(pages, 256 // ratio)
                self.entries = Cache(config, layer.prefix, layer, *rows)
            if ratio == 4:
                keys = layer.indexer.k_cache
                self.keys = Cache(config, keys.prefix, keys, *oracle.index_pages(pages))
        self.module = layer
        self.caches = [cache for cache in (self.window, self.entries, self.keys) if cache]

    def select(self, q, weights):
        """Through the operator, as on a GPU. Only the first argument's length is read."""
        return self.module.indexer.indexer_op.forward_cuda(weights, q, None, weights)


@pytest.mark.parametrize("requests", [DECODE, MIXED, LONG], ids=["decode", "mixed", "long"])
@pytest.mark.parametrize(
    ("model", "backend", "cache_dtype", "heads", "kernel"),
    [
        ("v32", "FLASH_ATTN_MLA_SPARSE", "auto", 16, "_forward_mqa_kernel"),
        ("glm5", "FLASHMLA_SPARSE", "auto", 8, "_bf16_flash_mla_kernel"),
        ("glm5", "FLASHMLA_SPARSE", "fp8_ds_mla", 8, "_fp8_flash_mla_kernel"),
        ("v32", "FLASHMLA_SPARSE", "fp8_ds_mla", 32, "_fp8_flash_mla_kernel"),
    ],
)
def test_a_latent_layer(tmp_path, log, model, backend, cache_dtype, heads, kernel, requests):
    layer = Latent(tmp_path, latent_model(model, heads), backend, cache_dtype=cache_dtype)
    inputs = layer.inputs(len(oracle.tokens_of(requests)) + 3)  # with padding
    with layer.step(requests):
        layer.run(*inputs)
        out = layer.run(*inputs)
    layer.check(requests, *inputs, out)
    impl = type(layer.module.impl).__name__
    assert log()[:2] == ["Fulmen runs sparse_attn_indexer", f"Fulmen runs {impl}.{kernel}"]
    assert len(set(log())) == len(log())


def load_weights(layer, reference):
    """Gives vLLM's layer the weights of transformers'."""
    weights = dict(reference.named_parameters())
    joined = [weights.pop(f"{name}.weight") for name in ("q_a_proj", "kv_a_proj_with_mqa")]
    weights["fused_qkv_a_proj.weight"] = torch.cat(joined)
    for name, weight in weights.items():
        layer.get_parameter(name).copy_(weight)
    layer.indexer.process_weights_after_loading()
    up = layer.kv_b_proj.weight.unflatten(0, (layer.num_heads, -1))
    layer.W_UK_T, values = up.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=1)
    layer.W_UV = values.mT
    for linear in layer.modules():
        linear.cpu_linear = torch.nn.functional.linear


@pytest.mark.parametrize("name", ["v32", "glm5"])
def test_a_whole_layer_agrees_with_transformers(tmp_path, name):
    """A prefill and a decode step, with vLLM's own projections, RoPE and cache writers.

    Attention's cache is bf16, since Triton's interpreter converts to FP8 with an error of 8%.
    """
    sizes = {"index_n_heads": 4, "vocab_size": 8, "intermediate_size": 8, "initializer_range": 0.1}
    config, tokens = latent_model(name, 2, indexer_rope_interleave=name == "glm5", **sizes), 200
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    reference, layer = model.layers[0].self_attn, Latent(tmp_path, config)
    load_weights(layer.module, reference)
    x, outs, lists = torch.randn(tokens, 128).bfloat16(), [], []
    for past, new in [(0, tokens - 1), (tokens - 1, 1)]:
        with layer.step([(past, new)]):
            outs.append(layer.module(torch.arange(past, past + new), x[past : past + new]))
        lists.append(layer.chosen[:new].clone())
    chosen = torch.cat(lists)

    def use_ours(module, inputs, own):
        """FP8 scores move a few keys across the threshold."""
        shared = (own[0, -20:, :, None] == chosen[-20:, None]).any(2).float().mean()
        assert shared > 0.9  # lists drawn by chance share 0.67
        return torch.where(chosen < 0, chosen[:, :1], chosen)[None].to(own.dtype)

    seen = []
    reference.indexer.register_forward_hook(use_ours)
    reference.register_forward_hook(lambda module, inputs, out: seen.append(out[0][0]))
    model.layers[0].input_layernorm = torch.nn.Identity()
    model(inputs_embeds=x[None].float())
    oracle.assert_rows_close(torch.cat(outs), seen[0].double(), 0.05)


@pytest.mark.parametrize(
    ("drafts", "requests"),
    [
        (1, [(700, 2), (5, 2), (127, 2)]),
        (1, [(700, 2), (5, 1), (127, 9)]),
        (3, [(700, 4), (5, 4), (126, 4)]),
        (3, [(700, 4), (5, 1), (126, 3), (200, 9)]),
    ],
)
def test_speculative_decoding(tmp_path, drafts, requests):
    layer = Latent(tmp_path, cache_dtype="fp8_ds_mla", drafts=drafts)
    inputs = layer.inputs(len(oracle.tokens_of(requests)))
    with layer.step(requests) as metadata:
        out = layer.run(*inputs)
    assert metadata.num_decode_tokens > 1
    layer.check(requests, *inputs, out)


@pytest.mark.parametrize("requests", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize("ratio", [1, 4, 128])
def test_a_compressed_layer(tmp_path, log, ratio, requests):
    layer, tokens = Compressed(tmp_path, ratio), oracle.tokens_of(requests)
    q = torch.randn(len(tokens), layer.module.padded_heads, 512).bfloat16()
    out = torch.full_like(q, torch.nan)
    positions = [torch.arange((p + 1) // ratio) for _, p in tokens]
    with layer.step(requests):
        if ratio == 4:
            inputs = oracle.index_queries(len(tokens) + 2, 64)
            positions = layer.expected_positions(requests, *inputs)
            expected = oracle.padded(positions, TOPK, len(tokens) + 2)
            assert torch.equal(layer.select(*inputs)[: len(expected)], expected)
        layer.module.forward_mqa(q, None, torch.tensor(tokens)[:, 1], out)
    for t, (r, position) in enumerate(tokens):
        rows = layer.window.of(r)[: position + 1][-128:]
        if ratio > 1:
            rows = torch.cat([rows, layer.entries.of(r)[positions[t]]])
        expected = oracle.attention(q[t], rows, 512**-0.5, layer.module.attn_sink)
        oracle.assert_rows_close(out[t], expected)
    assert "Fulmen runs flash_mla_with_kvcache" in log()
    assert ("Fulmen runs flash_mla_sparse_fwd" in log()) == (requests is MIXED)


@pytest.mark.parametrize(
    ("requests", "megabytes", "chunks"),
    [
        ([(0, 2), (0, 3)], 1, 0),
        ([(0, 3), (900, 40), (0, 2), (600, 9), (0, 3)], 1, 1),
        ([(600, 6), (800, 5)], 0, 11),
    ],
    ids=["no keys", "some without keys", "split requests"],
)
def test_prefill_selection_in_chunks(tmp_path, monkeypatch, requests, megabytes, chunks):
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", str(megabytes))
    layer = Compressed(tmp_path)
    inputs = oracle.index_queries(len(oracle.tokens_of(requests)), 64)
    with layer.step(requests) as metadata:
        chosen = layer.select(*inputs)
    assert len(metadata.prefill.chunks) == chunks
    expected = oracle.padded(layer.expected_positions(requests, *inputs), TOPK)
    assert torch.equal(chosen[: len(expected)], expected)


@pytest.mark.parametrize("rank", [0, 1])
def test_queries_sharded_over_ranks(tmp_path, monkeypatch, rank):
    from vllm.v1.attention.ops import shardq

    layer, requests = Compressed(tmp_path), [(700, 1), (600, 40), (800, 24)]
    group = mock.Mock(world_size=2, rank_in_group=rank)
    monkeypatch.setattr(shardq, "get_tp_group", lambda: group)
    layer.keys.builder.use_shardq = True
    layer.config.attention_config.sparse_mla_shard_q_min_tokens = 1
    inputs = oracle.index_queries(65, 64)
    with layer.step(requests) as metadata:
        chosen = layer.select(*inputs)
    own = metadata.prefill.shardq_gather_indices
    assert 1 < len(own) < 65
    expected = oracle.padded(layer.expected_positions(requests, *inputs), TOPK)
    assert torch.equal(chosen[: len(own)], expected[own])


@pytest.mark.parametrize("drafts", [0, 1, 3])
def test_a_recorded_decode_follows_the_next_steps_metadata(tmp_path, drafts):
    """As a CUDA graph must. Recording fails if the host reads a tensor."""
    layer, new = Latent(tmp_path, drafts=drafts), drafts + 1
    inputs = layer.inputs(3 * new)[:2]
    with layer.step([(0, new)] * 3):
        graph = make_fx(lambda q, weights: select_directly(layer, q, weights))(*inputs)
    requests = [(900, new), (130, new), (0, 0)]  # the last pads the batch
    with layer.step(requests):
        graph(*inputs)
    expected = oracle.padded(layer.expected_positions(requests, *inputs), TOPK, 3 * new)
    assert torch.equal(layer.chosen[: 3 * new], expected)


def select_directly(layer, q, weights, **changes):
    from vllm.models.deepseek_v32.attention import sparse_attn_indexer

    keys = layer.module.indexer.k_cache
    options = {
        "skip_k_cache_insert": True,
        "use_pcp": False,
        "pcp_shard_decode_requests": False,
        "dense_mha_metadata_layer_name": "",
    }
    sizes = (128, "ue8m0", TOPK, 128, CONTEXT, CONTEXT)
    inputs = (weights, keys.prefix, keys.kv_cache, q, None, None, weights)
    return sparse_attn_indexer(*inputs, *sizes, layer.chosen, **options | changes)


def test_a_prefill_by_dense_attention_selects_nothing(tmp_path):
    from vllm.forward_context import get_forward_context
    from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

    layer = Latent(tmp_path)
    layer.chosen[:] = 7
    with layer.step([(0, 9)]):
        attention = get_forward_context().attn_metadata[layer.rows.name]
        attention.num_decode_tokens = 0
        attention.prefill = mock.Mock(route=SparseMLAPrefillRoute.DENSE_MHA)
        select_directly(layer, *layer.inputs(9)[:2], dense_mha_metadata_layer_name=layer.rows.name)
    assert (layer.chosen == 7).all()


def test_decodes_that_need_padding_are_vllms_own(tmp_path, monkeypatch, log):
    from vllm.model_executor.layers import sparse_attn_indexer

    monkeypatch.setattr(sparse_attn_indexer, "pack_seq_triton", mock.Mock(side_effect=EOFError))
    layer = Latent(tmp_path, drafts=1)
    with layer.step([(700, 2), (5, 2), (0, 0)]), pytest.raises(EOFError):
        select_directly(layer, *layer.inputs(4)[:2])
    assert log() == ["Fulmen leaves sparse_attn_indexer to vllm for decodes of unequal length"]


def test_a_profiling_run_is_vllms_own(tmp_path, log):
    layer = Latent(tmp_path)
    with set_forward_context(None, layer.config):
        out = layer.run(*layer.inputs(4))
    assert not out.any()
    assert (layer.chosen == -1).all()
    assert not log()


@pytest.mark.parametrize(
    ("changes", "mode"),
    [
        ({"dcp_world_size": 2}, "context parallelism"),
        ({"use_pcp": True}, "context parallelism"),
        ({"logits_dtype": torch.bfloat16}, "bfloat16 scores"),
        (
            {"candidate_blocks": torch.zeros(3, 8193), "candidate_block_size": 8},
            "over 8192 candidate blocks",
        ),
    ],
)
def test_other_modes_reach_vllms_kernels(tmp_path, monkeypatch, log, changes, mode):
    from vllm.model_executor.layers import sparse_attn_indexer

    monkeypatch.setattr(
        sparse_attn_indexer, "fp8_fp4_paged_mqa_logits", mock.Mock(side_effect=EOFError)
    )
    layer = Latent(tmp_path)
    with layer.step(DECODE), pytest.raises(EOFError):
        select_directly(layer, *layer.inputs(3)[:2], **changes)
    assert (layer.chosen == -1).all()
    assert log() == [f"Fulmen leaves sparse_attn_indexer to vllm for {mode}"]


def test_attention_under_context_parallelism_reaches_flashmla(tmp_path, log):
    layer = Latent(tmp_path, cache_dtype="fp8_ds_mla")
    layer.module.impl.pcp_world_size = 2
    with layer.step(DECODE), pytest.raises(RuntimeError, match="_flashmla_C is not available"):
        layer.run(*layer.inputs(3))
    assert log()[-1].endswith("_fp8_flash_mla_kernel to vllm for context parallelism")
