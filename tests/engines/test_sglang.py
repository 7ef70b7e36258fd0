"""SGLang's loader, attention backends and cache pools drive the plugin, on CPU tensors.

The model runners are those of the test kit that SGLang ships.
"""

import contextlib
import itertools
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_parallel
from sglang.test.kits.attention_unittest.attention_methods import dsa_attention, dsv4_attention
from torch.fx.experimental.proxy_tensor import make_fx

import oracle

TOPK = 128
# Each request's tokens: those in the cache, and those of this step.
STEPS = {
    "decode": (ForwardMode.DECODE, [(700, 1), (5, 1), (191, 1)]),
    "verify": (ForwardMode.TARGET_VERIFY, [(700, 3), (5, 3), (126, 3)]),
    "draft": (ForwardMode.DRAFT_EXTEND_V2, [(700, 3), (5, 3), (126, 3)]),
    "prefill": (ForwardMode.EXTEND, [(300, 21), (0, 3), (120, 14)]),
}


@pytest.fixture(autouse=True)
def _without_cuda(monkeypatch):
    """Stands in for what only CUDA has, around the calls that the plugin replaces."""
    load_plugins()
    from sglang.srt.layers.attention import deepseek_v4_backend, dsa_backend

    # Its Triton kernel runs in the interpreter, once past an assertion.
    expand = mock.patch.object(torch.Tensor, "is_cuda", True)(dsa_backend.seqlens_expand_triton)
    monkeypatch.setattr(dsa_backend, "seqlens_expand_triton", expand)
    tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda *a, pin_memory=False, **k: tensor(*a, **k))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    backend = dsa_backend.DeepseekSparseAttnBackend
    monkeypatch.setattr(backend, "_call_get_mla_metadata", lambda *_, **__: (None, None))
    monkeypatch.setattr(deepseek_v4_backend, "create_paged_compressor_data", mock.Mock())
    # These keep SGLang from planning for kernels that it will not run.
    monkeypatch.setenv("SGLANG_OPT_USE_TOPK_V2", "0")
    monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1")
    with get_parallel().override(tp_size=1, tp_rank=0, attn_dcp_size=1, attn_dcp_rank=0):
        yield


def case_fields(step):
    mode, requests = STEPS[step] if isinstance(step, str) else step
    past, new = zip(*requests, strict=True)
    return requests, {"name": "", "forward_mode": mode, "prefix_lens": past, "extend_lens": new}


def before_the_drafts(batch, requests):
    """A batch to verify counts only the tokens that were accepted."""
    if batch.forward_mode.is_target_verify():
        batch.seq_lens_cpu = torch.tensor([past for past, _ in requests], dtype=torch.int32)
        batch.seq_lens = batch.seq_lens_cpu.clone()


class Latent:
    def __init__(self, step, backend="flashmla_kv", fp8=True, index_heads=64):
        from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

        self.requests, fields = case_fields(step)
        case = dsa_attention.DSAAttentionCase(
            backend="dsa", num_heads=8, num_kv_heads=1, page_size=64, **fields
        )
        with mock.patch.object(dsa_attention, "_populate_dsa_sparse_prefix_kv"):
            fixture = dsa_attention.build_dsa_sparse_attention_fixture(
                mock.Mock(skipTest=pytest.fail),
                case,
                device="cpu",
                dsa_prefill_backend=backend,
                dsa_decode_backend=backend,
                fp8_kv_cache=fp8,
                index_topk=TOPK,
            )
        self.backend, self.batch = fixture.backend, fixture.forward_batch
        self.layer, pool = fixture.actual_module.attn, fixture.runner.token_to_kv_pool
        self.slots = fixture.runner.req_to_token_pool.req_to_token
        self.backend.supports_mha_one_shot = False
        before_the_drafts(self.batch, self.requests)
        self.indexer = Indexer(128, index_heads, 128, 0, TOPK, 128, 1024, 1e4, 0, "ue8m0")

        pages, rows = pool.get_index_k_with_scale_buffer(0), pool.get_key_buffer(0)
        pages[:], keys = oracle.index_pages(len(pages))
        data, self.rows = oracle.v32_rows(len(rows))
        rows[:, 0] = data.view(rows.dtype) if fp8 else self.rows
        self.keys, self.tokens = keys.flatten(0, 1), oracle.tokens_of(self.requests)
        self.index_q, self.weights = oracle.index_queries(len(self.tokens) + 2, index_heads)

    @contextlib.contextmanager
    def step(self):
        with forward_context(ForwardContext(attn_backend=self.backend)):
            self.backend.init_forward_metadata(self.batch)
            yield self.backend.get_indexer_metadata(0, self.batch)

    def select(self, metadata, *more):
        is_prefill = self.batch.forward_mode.is_extend_without_speculative()
        select = self.indexer._get_topk_ragged if is_prefill else self.indexer._get_topk_paged
        return select(self.batch, 0, self.index_q, self.weights[..., None], metadata, *more)

    def attend(self, q, chosen):
        is_decode = self.batch.forward_mode.is_decode()
        forward = self.backend.forward_decode if is_decode else self.backend.forward_extend
        nope, rope = q[..., :512].contiguous(), q[..., 512:].contiguous()
        out = forward(nope, None, None, self.layer, self.batch, q_rope=rope, topk_indices=chosen)
        return out.reshape(len(q), 8, 512)

    def expected_positions(self):
        return [
            oracle.top_positions(
                self.index_q[t], self.weights[t], self.keys[self.slots[r, : position + 1]], TOPK
            )
            for t, (r, position) in enumerate(self.tokens)
        ]

    def expected_slots(self):
        pairs = zip(self.tokens, self.expected_positions(), strict=True)
        return [self.slots[r, positions] for (r, _), positions in pairs]

    def check(self, q, out):
        for t, slots in enumerate(self.expected_slots()):
            expected = oracle.attention(q[t], self.rows[slots], self.layer.scaling)
            oracle.assert_rows_close(out[t], expected)
        assert not out[len(self.tokens) :].any()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("backend", "fp8", "index_heads"),
    [("flashmla_kv", True, 64), ("flashmla_sparse", False, 32), ("fa3", False, 32)],
)
def test_a_latent_layer(log, backend, fp8, index_heads, step):
    layer = Latent(step, backend, fp8, index_heads)
    q = torch.randn(len(layer.index_q), 8, 576).bfloat16()
    with layer.step() as metadata:
        chosen = layer.select(metadata)
        layer.attend(q, chosen)
        out = layer.attend(q, chosen)
    assert torch.equal(chosen, oracle.padded(layer.expected_slots(), TOPK, len(q)))
    layer.check(q, out)
    assert log() == [
        f"Fulmen runs Indexer._get_topk_{'ragged' if step == 'prefill' else 'paged'}",
        f"Fulmen runs DeepseekSparseAttnBackend._forward_{backend}",
    ]


def test_prefill_over_the_rows_that_sglang_gathers():
    layer = Latent("prefill", "flashmla_sparse", fp8=True)
    q = torch.randn(len(layer.index_q), 8, 576).bfloat16()
    chosen = torch.full((len(q), TOPK), -1, dtype=torch.int32)  # as a prefill graph gives it
    with layer.step() as metadata:
        assert metadata.topk_transform_method.name == "RAGGED"
        layer.select(metadata, chosen)
        layer.check(q, layer.attend(q, chosen))


@pytest.mark.parametrize("step", STEPS)
def test_unfused_selection_gives_positions(step):
    with envs.SGLANG_DSA_FUSE_TOPK.override(False):
        layer = Latent(step)
        with layer.step() as metadata:
            chosen = layer.select(metadata)
    assert torch.equal(chosen, oracle.padded(layer.expected_positions(), TOPK, len(chosen)))


@pytest.mark.parametrize("step", ["decode", "verify"])
def test_a_recorded_step_follows_its_metadata(step):
    """As a CUDA graph must. Recording fails if the host reads a tensor."""
    layer = Latent(step)
    q = torch.randn(len(layer.index_q), 8, 576).bfloat16()
    with layer.step() as metadata:
        lengths, table = metadata.get_seqlens_expanded(), metadata.get_page_table_64()
        real = lengths.clone(), table.clone()
        lengths[:], table[:] = 1, 0
        graph = make_fx(lambda q: layer.attend(q, layer.select(metadata)))(q)
        lengths[:], table[:] = real
    layer.check(q, graph(q))


def test_deterministic_inference_is_batch_invariant(monkeypatch):
    from sglang.srt.runtime_context import get_exec

    import fulmen

    layer, spy = Latent("decode"), mock.Mock(wraps=fulmen.sparse_attention)
    monkeypatch.setattr(fulmen, "sparse_attention", spy)
    with (
        layer.step() as metadata,
        get_exec().deterministic.override(enable_deterministic_inference=True),
    ):
        layer.attend(torch.randn(5, 8, 576).bfloat16(), layer.select(metadata))
    assert spy.call_args.kwargs["batch_invariant"]


@pytest.mark.parametrize(
    ("attribute", "mode"),
    [
        ("num_local_tokens", "keys that are always chosen"),
        ("linear_gate", "FlashIndexer"),
        ("tp_split_min_rows", "queries sharded over ranks"),
    ],
)
def test_other_indexers_reach_sglangs_kernels(monkeypatch, log, attribute, mode):
    from sglang.srt.layers.attention.dsa import dsa_indexer

    kernel = mock.Mock(side_effect=EOFError)
    monkeypatch.setattr(dsa_indexer, "deepgemm_paged_mqa_logits_split", kernel)
    layer = Latent("decode")
    setattr(layer.indexer, attribute, 4)
    with layer.step() as metadata, pytest.raises(EOFError):
        layer.select(metadata)
    assert log() == [f"Fulmen leaves Indexer._get_topk_paged to sglang for {mode}"]


def test_attention_under_context_parallelism_reaches_flashmla(log):
    layer = Latent("decode")
    layer.backend._call_flash_mla_with_kvcache = mock.Mock(side_effect=EOFError)
    with layer.step() as metadata:
        chosen = layer.select(metadata)
        sizes = {"tp_size": 2, "attn_cp_size": 2, "moe_tp_size": 2}
        with get_parallel().override(**sizes), pytest.raises(EOFError):
            layer.attend(torch.randn(5, 8, 576).bfloat16(), chosen)
    assert log()[-1].endswith("_forward_flashmla_kv to sglang for context parallelism")


POOL = 4


def pooled_layer(monkeypatch, step, prefill="fa3"):
    """The kit's layer as GLM's: no RoPE, and pages that each hold 64 pools."""
    from sglang.srt.layers.attention.dsa.dsa_indexer_kpool import IndexerKPool

    pooling = {"index_kpool": POOL, "index_kpool_compress": True}
    model_config, pool = dsa_attention.TinyDSAModelConfig, dsa_attention.DSATokenToKVPool

    def configure(**sizes):
        config = model_config(**sizes)
        vars(config.hf_config).update(pooling)
        return config

    monkeypatch.setattr(dsa_attention, "DSA_SPARSE_QK_ROPE_HEAD_DIM", 0)
    monkeypatch.setattr(dsa_attention, "TinyDSAModelConfig", configure)
    pool = partial(pool, **pooling, max_running_requests=4)
    monkeypatch.setattr(dsa_attention, "DSATokenToKVPool", pool)
    monkeypatch.setattr(dsa_attention, "_populate_dsa_sparse_prefix_kv", mock.Mock())
    requests, fields = case_fields(step)
    case = dsa_attention.DSAAttentionCase(
        backend="dsa", num_heads=8, num_kv_heads=1, page_size=64 * POOL, **fields
    )
    backends = {"dsa_prefill_backend": prefill, "dsa_decode_backend": "fa3"}
    fixture = dsa_attention.build_dsa_sparse_attention_fixture(
        mock.Mock(skipTest=pytest.fail), case, device="cpu", index_topk=TOPK, **backends
    )
    fixture.backend.supports_mha_one_shot = False
    before_the_drafts(fixture.forward_batch, requests)
    config = SimpleNamespace(**pooling, index_kpool_always_select_tail=True)
    sizes = 128, 32, 128, 0, TOPK, 128, 1024, 1e4, 0, "ue8m0"
    return fixture, IndexerKPool(*sizes, skip_rope=True, config=config), oracle.tokens_of(requests)


@pytest.mark.parametrize(
    ("step", "form"), [*itertools.product(STEPS, ["slots", "positions"]), ("prefill", "gathered")]
)
def test_a_k_pool(monkeypatch, log, step, form):
    monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", str(int(form != "positions")))
    prefill = "flashmla_sparse_q8" if form == "gathered" else "fa3"
    fixture, indexer, tokens = pooled_layer(monkeypatch, step, prefill)
    backend, batch, pool = fixture.backend, fixture.forward_batch, fixture.runner.token_to_kv_pool
    pages, rows = pool.get_index_k_with_scale_buffer(0), pool.get_key_buffer(0).normal_()
    pages[:], keys = oracle.index_pages(len(pages))
    slots, layer = fixture.runner.req_to_token_pool.req_to_token, fixture.actual_module.attn
    index_q, weights = oracle.index_queries(len(tokens) + 2, 32)
    q = torch.randn(len(tokens), 8, 512).bfloat16()

    name = "_get_topk_ragged_kpool_plan" if step == "prefill" else "_get_topk_paged"
    with forward_context(ForwardContext(attn_backend=backend)):
        backend.init_forward_metadata(batch)
        metadata = backend.get_indexer_metadata(0, batch)
        select = partial(getattr(indexer, name), batch, 0, metadata=metadata)
        # As for a CUDA graph, recording fails if the host reads a tensor.
        graph = make_fx(lambda q, w: select(q, w[..., None]))(index_q, 0 * weights)
        chosen = graph(index_q, weights)
        if form == "slots":
            forward = backend.forward_decode if step == "decode" else backend.forward_extend
            out = forward(q, None, None, layer, batch, q_rope=q[..., :0], topk_indices=chosen[:-2])

    lists = []
    for t, (r, position) in enumerate(tokens):
        own = keys.flatten(0, 1)[slots[r, ::POOL] // POOL]
        listed = oracle.pooled_tokens(index_q[t], weights[t], own, position, POOL, TOPK)
        first = batch.seq_lens[:r].sum() if form == "gathered" else 0
        lists.append(slots[r, listed] if form == "slots" else first + listed)
        if form == "slots":
            expected = oracle.attention(q[t], rows[lists[t], 0], layer.scaling)
            oracle.assert_rows_close(out[t].view(8, 512), expected)
    assert torch.equal(chosen, oracle.padded(lists, TOPK + POOL - 1, len(chosen)))
    assert log()[0] == f"Fulmen runs IndexerKPool.{name}"


V4_STEPS = {
    "decode": (ForwardMode.DECODE, [(2600, 1), (1, 1), (767, 1)]),
    "verify": (ForwardMode.TARGET_VERIFY, [(2600, 3), (1, 3), (766, 3)]),
    "prefill": (ForwardMode.EXTEND, [(2300, 13), (0, 3), (250, 9)]),
}


def compressed_fixture(monkeypatch, step, ratio):
    """The kit's V4 layer, with room for real contexts and its pages in any order."""
    from sglang.kernels.ops.attention import flash_mla_interface
    from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool

    size, pages = 3 * 3072 + 256, torch.randperm(36).view(3, 12) + 1

    def pool(**sizes):
        return DeepSeekV4TokenToKVPool(**sizes | {"c4_size": size // 4, "c128_size": size // 128})

    def slot(request, position, max_context_len):
        return int(pages[request, position // 256]) * 256 + position % 256

    monkeypatch.setattr(dsv4_attention, "DeepSeekV4TokenToKVPool", pool)
    monkeypatch.setattr(dsv4_attention, "_token_loc", slot)
    requests, fields = case_fields(V4_STEPS[step])
    case = dsv4_attention.DSV4AttentionCase(
        backend="dsv4", num_heads=64, page_size=256, compress_ratio=ratio, **fields
    )
    fixture = dsv4_attention.build_dsv4_attention_fixture(
        mock.Mock(skipTest=pytest.fail), case, swa_size=size, max_context_len=3072, device="cpu"
    )
    # The backend binds this only on CUDA.
    fixture.backend._flash_mla_with_kvcache = flash_mla_interface.flash_mla_with_kvcache
    before_the_drafts(fixture.forward_batch, requests)
    return fixture, requests, pages


def fill(buffer, page_size):
    data, values = oracle.v4_pages(len(buffer), page_size)
    buffer.view(torch.uint8)[:, : data.shape[1]] = data
    return values


@pytest.mark.parametrize("ratio", [0, 4, 128])
@pytest.mark.parametrize(
    ("step", "gathers"),
    [("decode", False), ("verify", False), ("prefill", False), ("prefill", True)],
)
def test_a_compressed_layer(monkeypatch, log, step, gathers, ratio):
    monkeypatch.setenv("SGLANG_OPT_FLASHMLA_SPARSE_PREFILL", str(int(gathers)))
    fixture, requests, pages = compressed_fixture(monkeypatch, step, ratio)
    backend, batch, pool = fixture.backend, fixture.forward_batch, fixture.runner.token_to_kv_pool
    tokens = oracle.tokens_of(requests)
    window = fill(pool.get_swa_key_buffer_radix(0), pool.get_swa_key_page_size()).view(-1, 256, 512)
    if ratio:
        entries = fill(pool.get_extra_key_buffer(0), 256 // ratio)
        positions = [torch.arange((position + 1) // ratio) for _, position in tokens]
    q, sink = torch.randn(len(tokens), 64, 512).bfloat16(), 4 + torch.randn(64)

    with forward_context(ForwardContext(attn_backend=backend)):
        backend.init_forward_metadata(batch)
        if ratio == 4:
            buffer = pool.get_index_k_with_scale_buffer(0)
            buffer[:], keys = oracle.index_pages(len(buffer))
            index_q, weights = oracle.index_queries(len(tokens), 64)
            positions = [
                oracle.top_positions(
                    index_q[t], weights[t], keys[pages[r]].flatten(0, 1)[: (p + 1) // 4], 512
                )
                for t, (r, p) in enumerate(tokens)
            ]
            # The indexer's projections and its compressor are CUDA kernels.
            indexer = mock.Mock(layer_id=0, use_fp4_indexer=False)
            indexer.compute_q.return_value = index_q, weights[..., None]
            backend.forward_indexer_compressor = mock.Mock()
            padded = torch.zeros(len(tokens) + 2, 128)
            backend.forward_c4_indexer(padded, padded, indexer, batch)
            backend.forward_indexer_compressor.assert_called_once()
        layer = fixture.actual_module.attn
        out = backend.forward(
            q, q, q, layer, batch, compress_ratio=ratio, save_kv_cache=False, attn_sink=sink
        )

    for t, (r, position) in enumerate(tokens):
        rows = window[pages[r]].flatten(0, 1)[: position + 1][-128:]
        if ratio:
            rows = torch.cat([rows, entries[pages[r]].flatten(0, 1)[positions[t]]])
        oracle.assert_rows_close(out[t], oracle.attention(q[t], rows, 512**-0.5, sink))
    assert log()[-1] == f"Fulmen runs flash_mla_{'sparse_fwd' if gathers else 'with_kvcache'}"


BLOCKS = 96


def v41_layer(number, ratio, index_q, weights):
    """Layer 1 is the source of candidates. SGLang's indexer rounds the given queries to FP4."""
    from sglang.srt.layers.attention.dsv4.dsv41_sparse import DeepseekV41Indexer

    sizes = {"index_n_heads": 32, "index_head_dim": 128, "qk_rope_head_dim": 64, "index_topk": 512}
    sizes |= {"candidate_source_layer_id": 1, "candidate_topk_blocks": BLOCKS}
    sizes |= {"candidate_block_size": 8, "q_lora_rank": 128, "hidden_size": 128}
    config = SimpleNamespace(**sizes, kv_source_layer_ids=[])
    indexer = DeepseekV41Indexer(config, number, 512, None, "")
    indexer.wq_b.forward = lambda _: (index_q.flatten(1).bfloat16(), None)
    indexer.weights_proj.forward = lambda _: (weights.bfloat16(), None)
    indexer.softmax_scale = 32**0.5  # leaves the weights whole
    no_rotation = torch.ones(3072, 32, dtype=torch.complex64)
    return SimpleNamespace(
        indexer=indexer, compressor=None, layer_id=0, compress_ratio=ratio, freqs_cis=no_rotation
    )


def v41_fixture(monkeypatch, step, ratio):
    fixture, requests, pages = compressed_fixture(monkeypatch, step, ratio)
    if step == "verify":
        fixture.forward_batch.spec_info = SimpleNamespace(draft_token_num=3)
    candidates = fixture.backend.decode_candidates
    candidates.topk_blocks, candidates.block_size = BLOCKS, 8
    return fixture, oracle.tokens_of(requests), pages


def run_indexer(fixture, layer, tokens):
    x, positions = torch.zeros(len(tokens), 128), torch.tensor(tokens)[:, 1]
    fixture.backend.forward_low_ratio_sources(
        layer=layer, x=x, q_lora=x, positions=positions, forward_batch=fixture.forward_batch
    )


@pytest.mark.parametrize("ratio", [1, 2])
@pytest.mark.parametrize(
    ("step", "gathers"),
    [("decode", False), ("verify", False), ("prefill", False), ("prefill", True)],
)
def test_two_levels_of_v41(monkeypatch, log, step, gathers, ratio):
    monkeypatch.setenv("SGLANG_OPT_FLASHMLA_SPARSE_PREFILL", str(int(gathers)))
    fixture, tokens, pages = v41_fixture(monkeypatch, step, ratio)
    backend, batch, pool = fixture.backend, fixture.forward_batch, fixture.runner.token_to_kv_pool
    window = fill(pool.get_swa_key_buffer_radix(0), pool.get_swa_key_page_size()).view(-1, 256, 512)
    entries = fill(pool.get_extra_key_buffer(0), 256 // ratio)
    buffer = pool.get_index_k_with_scale_buffer(0)
    buffer[:], keys = oracle.fp4_index_pages(len(buffer), pool.get_index_k_page_size(ratio))
    keys = keys.flatten(0, 1)
    assert torch.equal(pool.get_low_ratio_index_k_dequant(0, torch.arange(99)).double(), keys[:99])
    slots = (pages[..., None] * (256 // ratio) + torch.arange(256 // ratio)).flatten(1)
    q, sink = torch.randn(len(tokens), 64, 512).bfloat16(), 4 + torch.randn(64)
    blocks = [None] * len(tokens)

    with forward_context(ForwardContext(attn_backend=backend)):
        backend.init_forward_metadata(batch)
        for number in range(3):
            index_q, weights = oracle.index_queries(len(tokens), 32)
            run_indexer(fixture, v41_layer(number, ratio, index_q, weights), tokens)
            options = {"compress_ratio": ratio, "save_kv_cache": False, "attn_sink": sink}
            out = backend.forward(q, q, q, fixture.actual_module.attn, batch, **options)
            core = backend.forward_metadata.core_metadata
            got = (core.sparse_raw_indices if gathers else core.sparse_page_indices)(ratio)
            for t, (r, position) in enumerate(tokens):
                inputs = index_q[t], weights[t], keys[slots[r, : (position + 1) // ratio]]
                chosen = oracle.top_positions(*inputs, 512, blocks[t])
                blocks[t] = oracle.top_blocks(*inputs, BLOCKS) if number == 1 else None
                listed = chosen if gathers else slots[r, chosen]
                assert torch.equal(got[t], oracle.padded([listed], 512)[0])
                rows = window[pages[r]].flatten(0, 1)[: position + 1][-128:]
                rows = torch.cat([rows, entries.flatten(0, 1)[slots[r, chosen]]])
                oracle.assert_rows_close(out[t], oracle.attention(q[t], rows, 512**-0.5, sink))
    kind = "prefill" if step == "prefill" else "decode"
    assert log() == [
        f"Fulmen runs FullTopKIndexer.topk_{kind}",
        f"Fulmen runs flash_mla_{'sparse_fwd' if gathers else 'with_kvcache'}",
        f"Fulmen runs DenseBlocksBackend.publish_{kind}",
        f"Fulmen runs DenseBlocksBackend.consume_{kind}",
    ]


def test_too_many_candidates_reach_sglangs_kernels(monkeypatch, log):
    from sglang.srt.layers.attention.dsv4.v41_indexer import dense_blocks

    monkeypatch.setattr(dense_blocks, "decode_scores", mock.Mock(side_effect=EOFError))
    fixture, tokens, _ = v41_fixture(monkeypatch, "decode", 1)
    fixture.backend.decode_candidates.topk_blocks = 8193
    with forward_context(ForwardContext(attn_backend=fixture.backend)):
        fixture.backend.init_forward_metadata(fixture.forward_batch)
        for number in (1, 2):
            with pytest.raises(EOFError):
                run_indexer(fixture, v41_layer(number, 1, *oracle.index_queries(3, 32)), tokens)
    assert [line.partition(" for ")[2] for line in log()] == ["over 8192 candidate blocks"] * 2
