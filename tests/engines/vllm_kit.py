"""What the tests in vLLM share: one rank, stand-ins for CUDA, configurations and caches."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import transformers
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.workspace import init_workspace_manager

import oracle

CPU = torch.device("cpu")
TOPK, CONTEXT = 128, 1024


@pytest.fixture(scope="session", autouse=True)
def _one_rank(tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "file"
    with set_current_vllm_config(configure(tmp_path_factory.mktemp("model"), latent_model("v32"))):
        parallel_state.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        parallel_state.initialize_model_parallel(1, 1)
    init_workspace_manager(CPU)


@pytest.fixture(autouse=True)
def _without_cuda(monkeypatch):
    """Stands in for what only CUDA has, around the calls that the plugin replaces."""
    from vllm import _custom_ops
    from vllm.models.deepseek_v4.common.ops import cache_utils
    from vllm.models.deepseek_v4.nvidia import flashmla
    from vllm.v1.attention.backends.mla import flashmla_sparse, index_group, sparse_swa

    def concat(nope, rope, out):
        out[:, : nope.shape[1]] = torch.cat([nope, rope], dim=-1)

    def upconvert(cache, out, table, starts, requests):
        for pages, start, end in zip(table, starts, [*starts[1:], len(out)], strict=True):
            rows = cache[pages].flatten(0, 1)[: end - start]
            codes = rows[:, :512].view(oracle.FP8).float().unflatten(1, (4, 128))
            nope = codes * rows[:, 512:528].view(torch.float32)[..., None]
            out[start:end] = torch.cat([nope.flatten(1), rows[:, 528:].view(torch.bfloat16)], 1)

    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *a, pin_memory=False, **k: zeros(*a, **k))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for owner, name in [(torch, "Stream"), (torch, "Event"), (torch.cuda, "Event")]:
        monkeypatch.setattr(owner, name, mock.MagicMock())
    monkeypatch.setattr(index_group, "current_stream", mock.MagicMock())
    monkeypatch.setattr(_custom_ops, "concat_mla_q", concat)
    monkeypatch.setattr(_custom_ops, "cp_gather_and_upconvert_fp8_kv_cache", upconvert)
    monkeypatch.setattr(cache_utils, "has_cutedsl", lambda: False)
    monkeypatch.setattr(flashmla, "compute_fp8_einsum_recipe", lambda: (None, False))
    for module in (flashmla_sparse, sparse_swa):
        monkeypatch.setattr(module, "get_mla_metadata", lambda: (object(), None))


def latent_model(name, heads=8, **sizes):
    config = {"v32": transformers.DeepseekV32Config, "glm5": transformers.GlmMoeDsaConfig}[name]
    sizes = {"hidden_size": 128, "q_lora_rank": 128, "num_hidden_layers": 1} | sizes
    return config(
        architectures=[config.__name__.replace("Config", "ForCausalLM")],
        num_attention_heads=heads,
        num_key_value_heads=heads,
        index_topk=TOPK,
        **sizes,
    )


def compressed_model(kind="sliding", **sizes):
    return transformers.DeepseekV4Config(
        architectures=["DeepseekV4ForCausalLM"],
        q_lora_rank=128,
        o_lora_rank=128,
        num_attention_heads=8,
        num_hidden_layers=1,
        layer_types=[f"{kind}_attention"],
        index_topk=TOPK,
        **{"hidden_size": 128} | sizes,
    )


def configure(folder, model, cache_dtype="auto", drafts=0, **options):
    model.save_pretrained(folder)
    config = EngineArgs(  # loads the plugins
        model=str(folder),
        skip_tokenizer_init=True,
        dtype="bfloat16",
        max_model_len=CONTEXT,
        max_num_seqs=8,
        enforce_eager=True,
        attention_config={"sparse_mla_force_mqa": True},
        kernel_config={"enable_jit_warmup": False},
        speculative_config=(
            {"method": "ngram", "num_speculative_tokens": drafts} if drafts else None
        ),
        **options,
    ).create_engine_config()
    # vLLM has adjusted these for its own CPU kernels.
    config.cache_config.block_size = 256 if model.model_type == "deepseek_v4" else 64
    config.cache_config.cache_dtype = cache_dtype
    return config


def spaced(pages, rows):
    """A view of the pages with another layer's between them, as vLLM lays caches out."""
    both = torch.stack([pages, torch.full_like(pages, 255)], dim=1)
    return both[:, 0].view(len(pages), rows, -1)


class Cache:
    """A layer's cache, with vLLM's builder of its metadata."""

    def __init__(self, config, name, layer, data, values):
        spec = layer.get_kv_cache_config(config).spec
        self.name, self.values, self.block_size = name, values, spec.block_size
        self.table = torch.randperm(len(data), dtype=torch.int32).view(8, -1)
        layer.kv_cache = spaced(data, values.shape[1])
        builder = layer.get_attn_backend().get_builder_cls()
        width = {"block_table_width": self.table.shape[1]}
        needs_width = getattr(builder, "requires_block_table_width", False)
        self.builder = builder(spec, [name], config, CPU, **(width if needs_width else {}))
        self.lengths = torch.zeros(8, dtype=torch.int32)

    def of(self, request):
        return self.values[self.table[request]].flatten(0, 1)

    def metadata(self, requests):
        count, size = len(requests), self.block_size
        self.lengths[:count] = torch.tensor([past + new for past, new in requests])
        starts = torch.tensor([0, *itertools.accumulate(new for _, new in requests)]).int()
        owners, positions = torch.tensor(oracle.tokens_of(requests)).T.contiguous()
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=self.lengths[:count],
            seq_lens_cpu_upper_bound=self.lengths[:count].clone(),
            num_reqs=count,
            num_actual_tokens=len(positions),
            max_query_len=max(new for _, new in requests),
            max_seq_len=int(self.lengths[:count].max()),
            block_table_tensor=self.table[:count],
            slot_mapping=self.table[owners, positions // size] * size + positions % size,
            positions=positions,
        )
        return self.builder.build(0, common)


@contextlib.contextmanager
def step(config, caches, requests):
    metadata = {cache.name: cache.metadata(requests) for cache in caches}
    slots = {name: built.slot_mapping for name, built in metadata.items()}
    with set_forward_context(metadata, config, slot_mapping=slots):
        yield metadata
