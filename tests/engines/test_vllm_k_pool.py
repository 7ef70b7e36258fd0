"""vLLM's layer of GLM's k-pool and its metadata builders drive the plugin, on CPU tensors."""

from unittest import mock

import pytest
import torch
import transformers
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

import oracle
from vllm_kit import CONTEXT, TOPK, Cache, configure, step

POOL, WIDTH = 4, 256
DECODE = [(701, 1), (5, 1), (191, 1)]
MIXED = [*DECODE, (300, 21), (0, 3), (120, 14)]


@pytest.fixture(autouse=True)
def _as_on_hopper(monkeypatch):
    from vllm.models.glm5next.nvidia import sparse_indexer
    from vllm.v1.attention.backends.mla import flashinfer_mla_sparse_sm90 as backend

    platform = mock.Mock(wraps=current_platform, is_cuda_alike=lambda: True)
    monkeypatch.setattr(sparse_indexer, "current_platform", platform)
    monkeypatch.setattr(backend, "_SM90State", mock.Mock(return_value=mock.Mock(max_valid=WIDTH)))


class Layer:
    def __init__(self, folder, cache_dtype="auto", **options):
        from vllm.model_executor.layers.attention import mla_attention
        from vllm.models.glm5next.common.attention import Glm5NextMLAAttention
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        sizes = {"hidden_size": 128, "q_lora_rank": 128, "num_hidden_layers": 4}
        sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8}
        sizes |= {"index_topk": TOPK, "index_kpool": POOL, "indexer_rope_interleave": True}
        model = transformers.Glm5NextConfig(
            text_config=sizes, architectures=["Glm5NextForConditionalGeneration"]
        )
        self.config = config = configure(
            folder, model, cache_dtype, enable_prefix_caching=False, **options
        )
        config.cache_config.block_size = 64 * POOL
        self.chosen = torch.full((64, WIDTH), 12345, dtype=torch.int32)
        backend = AttentionBackendEnum.FLASHINFER_MLA_SPARSE_SM90.get_class()
        with (
            set_current_vllm_config(config),
            set_default_torch_dtype(torch.bfloat16),
            mock.patch.object(mla_attention, "get_attn_backend", return_value=backend),
        ):
            module = Glm5NextMLAAttention(
                *(config, config.model_config.hf_text_config, 128, 8, 256, 0, 256, 128, 512),
                cache_config=config.cache_config,
                prefix="model.layers.3.self_attn",
                topk_indices_buffer=self.chosen,
                skip_rope=True,
            )
            self.indexer, self.attention = module.indexer, module.mla_attn.mla_attn
            self.attention.prefill_backend = None
            pages, keys, tail = 8 * CONTEXT // 256, self.indexer.k_cache, self.indexer.tail_cache
            rows = torch.randn(pages, 256, 512)
            data = rows.view(pages, -1) if cache_dtype == "auto" else rows.flatten(1).byte()
            self.rows = Cache(config, self.attention.layer_name, self.attention, data, rows)
            self.keys = Cache(config, keys.prefix, keys, *oracle.index_pages(pages))
            ring = tail.get_kv_cache_config(config).spec.block_size
            rings = torch.zeros(8 * CONTEXT // ring, 2, ring, 128)
            self.tail = Cache(config, tail.prefix, tail, rings, rings)
            tail.kv_cache = rings

    def step(self, requests):
        return step(self.config, [self.rows, self.keys, self.tail], requests)

    def select(self, requests, q, weights, k=None, gates=None):
        """Without `k`, on the keys that the cache has."""
        positions = torch.zeros(len(q), dtype=torch.long)
        tokens = oracle.tokens_of(requests)
        positions[: len(tokens)] = torch.tensor(tokens)[:, 1]
        self.indexer.indexer_op.skip_k_cache_insert = k is None
        pooling = {"gate_score": gates, "compress_ape": self.indexer.index_kpool_compress_ape}
        return self.indexer.indexer_op.forward_cuda(
            weights, q, k, weights, **pooling, index_kpool=POOL, positions=positions
        )

    def expected(self, requests, q, weights):
        return [
            oracle.pooled_tokens(q[t], weights[t], self.keys.of(r), position, POOL, TOPK)
            for t, (r, position) in enumerate(oracle.tokens_of(requests))
        ]

    def attend(self, q, metadata):
        layer = self.attention
        return layer.impl.forward_mqa(
            (q, q[..., :0]), layer.kv_cache, metadata[self.rows.name], layer
        )


@pytest.mark.parametrize(
    ("drafts", "requests"),
    [(0, DECODE), (0, MIXED), (0, [(0, 30), (8, 3)]), (1, [(701, 2), (5, 2), (130, 2)])],
    ids=["decode", "mixed", "short", "drafts"],
)
def test_a_layer(tmp_path, log, drafts, requests):
    layer, tokens = Layer(tmp_path, drafts=drafts), oracle.tokens_of(requests)
    inputs, q = (
        oracle.index_queries(len(tokens) + 2, 32),
        torch.randn(len(tokens), 8, 512).bfloat16(),
    )
    with layer.step(requests) as metadata:
        chosen = layer.select(requests, *inputs)
        out, _ = layer.attend(q, metadata)
    lists = layer.expected(requests, *inputs)
    assert torch.equal(chosen[: len(tokens) + 2], oracle.padded(lists, WIDTH, len(tokens) + 2))
    for t, (r, _) in enumerate(tokens):
        oracle.assert_rows_close(out[t], oracle.attention(q[t], layer.rows.of(r)[lists[t]], 1 / 16))
    assert log() == [
        "Fulmen runs sparse_attn_indexer_kpool",
        "Fulmen runs FlashInferMLASparseSM90Impl._run_mqa_kernel",
    ]


def test_vllm_still_pools_the_new_keys_before_they_are_scored(tmp_path):
    """A prefill leaves two tokens in the tail, and a second step of decoding completes their pool.

    The new keys are large, so that a query chooses their pools unless it scores them below zero.
    """
    layer = Layer(tmp_path)
    cache, table = layer.indexer.k_cache.kv_cache, layer.keys.table[0]

    def keys():
        pages = cache[table].flatten(1)
        codes = pages[:, : 64 * 128].view(oracle.FP8).double().view(-1, 128)
        return codes * pages[:, 64 * 128 :].view(torch.float32).reshape(-1, 1)

    for (past, new), pools in [((600, 10), [150, 151]), ((610, 1), []), ((611, 1), [152])]:
        before, (q, weights) = keys(), oracle.index_queries(new, 32)
        k, gates = (64 * torch.randn(2, new, 128)).bfloat16()
        with layer.step([(past, new)]):
            chosen = layer.select([(past, new)], q, weights.abs(), k, gates)[new - 1]
        assert (keys() != before).any(1).nonzero().flatten().tolist() == pools
        last = oracle.pooled_tokens(q[-1], weights[-1].abs(), keys(), past + new - 1, POOL, TOPK)
        assert torch.equal(chosen, oracle.padded([last], WIDTH)[0])
        assert all(pool * POOL in chosen for pool in pools)


def test_other_modes_reach_vllms_kernels(tmp_path, monkeypatch, log):
    from vllm.models.glm5next.nvidia import sparse_indexer

    monkeypatch.setattr(sparse_indexer, "fp8_fp4_paged_mqa_logits", mock.Mock(side_effect=EOFError))
    layer = Layer(tmp_path, "fp8")
    layer.indexer.indexer_op.logits_dtype = torch.bfloat16
    with layer.step(DECODE) as metadata:
        with pytest.raises(EOFError):
            layer.select(DECODE, *oracle.index_queries(3, 32))
        out, _ = layer.attend(torch.randn(3, 8, 512).bfloat16(), metadata)
    assert out is metadata[layer.rows.name].state.wrapper.run.return_value
    assert [line.partition(" to vllm for ")[2] for line in log()] == [
        "bfloat16 scores",
        "cache rows of 512 torch.uint8",
    ]
