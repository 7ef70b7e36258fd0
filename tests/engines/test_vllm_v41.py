"""vLLM's layers of DeepSeek-V4.1 and their metadata builders drive the plugin, on CPU tensors."""

import importlib
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from vllm.config import set_current_vllm_config
from vllm.transformers_utils.configs.deepseek_v41 import DeepseekV41Config
from vllm.utils.torch_utils import set_default_torch_dtype

import oracle
from vllm_kit import CONTEXT, TOPK, Cache, configure, step

BLOCKS = 32
DECODE = [(900, 1), (0, 1), (383, 1)]
MIXED = [*DECODE, (0, 3), (290, 9)]
PACKAGE = "vllm.models.deepseek_v41.nvidia"
KINDS = {
    "hopper": ("specialized_decode.hopper.attention", "DeepseekV41HopperAttention"),
    "flashmla": ("flashmla", "DeepseekV4FlashMLAAttention"),
}
# A sliding layer, one that selects freely, the source of candidates, and its consumer.
RATIOS = [0, 2, 1, 1]


class Layers:
    def __init__(self, folder, kind="hopper", **options):
        sizes = {"hidden_size": 128, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 1}
        sizes |= {"num_attention_heads": 8, "head_dim": 512, "qk_rope_head_dim": 64}
        sizes |= {"num_hidden_layers": 4, "sliding_window": 128, "compress_ratios": RATIOS}
        sizes |= {"kv_source_layer_ids": [1, 2], "index_source_layer_ids": [1, 2, 3]}
        sizes |= {"index_n_heads": 32, "index_head_dim": 128, "index_topk": TOPK}
        sizes |= {"candidate_source_layer_id": 2, "candidate_topk_blocks": BLOCKS}
        sizes |= {"candidate_block_size": 8, "vocab_size": 8, "rms_norm_eps": 1e-6}
        sizes |= {"max_position_embeddings": CONTEXT, "rope_theta": 1e4, "compress_rope_theta": 1e4}
        sizes |= {"rope_parameters": {"rope_type": "default"}, "n_routed_experts": 2}
        model = DeepseekV41Config(sizes, architectures=["DeepseekV41ForCausalLM"])
        self.config = config = configure(folder, model, "fp8_ds_mla", **options)
        self.chosen = torch.full((64, TOPK), 12345, dtype=torch.int32)
        self.blocks = torch.full((64, BLOCKS), 12345, dtype=torch.int32)
        module, name = KINDS[kind]
        build = getattr(importlib.import_module(f"{PACKAGE}.{module}"), name)
        self.modules, self.windows, self.entries, self.keys = [], [], {}, {}
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            for number, ratio in enumerate(RATIOS):
                layer = build(config, f"model.layers.{number}.attn", self.chosen, None, self.blocks)
                layer.attn_sink.normal_(4, 1)
                window, pages = layer.swa_cache_layer, 8 * CONTEXT // 64
                rows = oracle.v4_pages(2 * pages, 32)
                self.modules.append(layer)
                self.windows.append(Cache(config, window.prefix, window, *rows))
                if layer.is_kv_source:
                    rows, keys = oracle.v4_pages(pages, 64 // ratio), layer.indexer.k_cache
                    self.entries[ratio] = Cache(config, layer.prefix, layer, *rows)
                    rows = oracle.index_pages(pages, 64 // ratio)
                    self.keys[ratio] = Cache(config, keys.prefix, keys, *rows)

    def step(self, requests):
        caches = [*self.windows, *self.entries.values(), *self.keys.values()]
        return step(self.config, caches, requests)

    def select(self, number, q, weights):
        """Through the operator, as on a GPU. Only the first argument's length is read."""
        return self.modules[number].indexer.indexer_op.forward_cuda(weights, q, None, weights)

    def expected(self, requests, inputs):
        """Each layer's lists, and the candidates."""
        lists, blocks = [[] for _ in RATIOS], []
        for t, (r, position) in enumerate(oracle.tokens_of(requests)):
            for number, ratio in list(enumerate(RATIOS))[1:]:
                q, weights = (x[t] for x in inputs[number])
                keys = self.keys[ratio].of(r)[: (position + 1) // ratio]
                allowed = blocks[t] if number == 3 else None
                lists[number].append(oracle.top_positions(q, weights, keys, TOPK, allowed))
                if number == 2:
                    blocks.append(oracle.top_blocks(q, weights, keys, BLOCKS))
        return lists, blocks


@pytest.fixture(autouse=True)
def _without_cuda_kernels(monkeypatch):
    monkeypatch.setattr(
        "vllm.models.deepseek_v41.common.ops.cache_utils.has_cutedsl", lambda: False
    )
    module = importlib.import_module(f"{PACKAGE}.flashmla")
    monkeypatch.setattr(module, "compute_fp8_einsum_recipe", lambda *_: (None, False))
    monkeypatch.setattr(module, "register_dsv41_o_proj_warmup", lambda _: None)


def queries(tokens):
    return [oracle.index_queries(tokens, 32) for _ in RATIOS]


@pytest.mark.parametrize(
    ("kind", "drafts", "requests"),
    [
        ("hopper", 0, DECODE),
        ("hopper", 0, MIXED),
        ("hopper", 1, [(900, 2), (0, 2), (255, 2)]),
        ("flashmla", 0, DECODE),
    ],
    ids=["decode", "mixed", "drafts", "flashmla"],
)
def test_each_kind_of_layer(tmp_path, log, kind, drafts, requests):
    layers, tokens = Layers(tmp_path, kind, drafts=drafts), oracle.tokens_of(requests)
    inputs = queries(len(tokens) + 2)  # with padding
    lists, blocks = layers.expected(requests, inputs)
    with layers.step(requests):
        for number, (layer, ratio) in enumerate(zip(layers.modules, RATIOS, strict=True)):
            if ratio:
                expected = oracle.padded(lists[number], TOPK, len(tokens) + 2)
                assert torch.equal(
                    layers.select(number, *inputs[number])[: len(expected)], expected
                )
            q = torch.randn(len(tokens), layer.padded_heads, 512).bfloat16()
            out = torch.full_like(q, torch.nan)
            layer.forward_mqa(q, None, torch.tensor(tokens)[:, 1], out)
            for t, (r, position) in enumerate(tokens):
                rows = layers.windows[number].of(r)[: position + 1][-128:]
                if ratio:
                    rows = torch.cat([rows, layers.entries[ratio].of(r)[lists[number][t]]])
                expected = oracle.attention(q[t], rows, 512**-0.5, layer.attn_sink)
                oracle.assert_rows_close(out[t], expected)
    assert torch.equal(layers.blocks[: len(tokens)], oracle.padded(blocks, BLOCKS))
    ran = {"sparse_attn_indexer", "sparse_mla" if kind == "hopper" else "flash_mla_with_kvcache"}
    ran |= {"flash_mla_sparse_fwd"} if requests is MIXED else set()
    assert set(log()) == {f"Fulmen runs {name}" for name in ran}


def test_a_recorded_decode_follows_the_next_steps_metadata(tmp_path):
    """As a CUDA graph must. Recording fails if the host reads a tensor."""
    layers, inputs = Layers(tmp_path), queries(3)
    operator = importlib.import_module(f"{PACKAGE}.specialized_decode.hopper.indexer")

    def both(*tensors):
        layers.select(2, *tensors[:2])
        layers.select(3, *tensors[2:])

    name = "dsv41_hopper_sparse_attn_indexer"  # whose inside make_fx would not see
    with (
        mock.patch.object(torch.ops.vllm, name, getattr(operator, name)),
        layers.step([(0, 1)] * 3),
    ):
        graph = make_fx(both)(*inputs[2], *inputs[3])
    requests = [(900, 1), (400, 1), (0, 0)]  # the last pads the batch
    with layers.step(requests):
        graph(*inputs[2], *inputs[3])
    expected = oracle.padded(layers.expected(requests, inputs)[0][3], TOPK, 3)
    assert torch.equal(layers.chosen[:3], expected)


def test_a_ranks_share_of_a_prefills_rows(tmp_path, monkeypatch):
    shards = importlib.import_module(f"{PACKAGE}.specialized_decode.ampere.row_shard")
    layers, requests, inputs = Layers(tmp_path), [(900, 1), (700, 11), (600, 9)], queries(21)
    group = mock.Mock(all_gatherv=lambda own, **_: torch.cat([torch.full((13, TOPK), 7), own]))
    monkeypatch.setattr(shards, "get_tp_group", lambda: group)
    monkeypatch.setattr(shards, "get_tensor_model_parallel_rank", lambda: 1)
    with layers.step(requests) as metadata:
        own = metadata[layers.keys[2].name]
        own.prefill = shards.RowShardedPrefillMetadata.of(own.prefill, [13, 7])
        chosen = layers.select(1, *inputs[1])[:21]
    expected = oracle.padded(layers.expected(requests, inputs)[0][1], TOPK)
    expected[1:14] = 7
    assert torch.equal(chosen, expected)
