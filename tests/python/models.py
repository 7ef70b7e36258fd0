"""Recording a transformers model's attention layers, and replaying them on paged caches."""

import inspect
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fulmen
from fulmen._bench import formats, kv_formats, oracle
from support import BF16, FP8

transformers = pytest.importorskip("transformers")

BATCH, PAGE_SIZE, ROPE = 2, 16, 64
CACHED = ("kv_a_layernorm", "kv_norm", "compressor.kv_norm")
# The models compute in fp32 on our selection and on FP8 rows like ours. That leaves bf16's rounding
# of q, the rows, the probabilities and the output, each 1.7e-3 of an average row.
TOLERANCE = 1e-2
# Rounding swaps the keys on either side of the cut: the share of the model's that we may lack.
MISSED = {"bf16": 0.01, "fp8": 0.06}
# The share of queries that may differ from an indexer that rounds as we do. Hopper's scores are off
# by 1.5e-4, and the two at the cut are that close for about one query in 200.
SWAPPED = 0.03


def record(model, chunks):
    """Feeds a batch through the model's own cache, that many tokens at a time, and returns for each
    layer what passed through its attention in each of those steps."""
    layers, hooks = [[] for _ in model.layers], []
    for layer, steps in zip(model.layers, layers, strict=True):

        def begin(module, args, kwargs, steps=steps):
            hidden = args[0] if args else kwargs["hidden_states"]
            first = sum(step.hidden.shape[1] for step in steps)
            positions = torch.arange(first, first + hidden.shape[1]).int().repeat(BATCH, 1)
            steps.append(SimpleNamespace(hidden=hidden, positions=positions, indices=None))
            steps[-1].call = args, kwargs

        def keep(module, args, output, steps=steps):
            steps[-1].indices = output

        hooks.append(layer.self_attn.register_forward_pre_hook(begin, with_kwargs=True))
        for name, module in layer.self_attn.named_modules():
            if name.endswith("indexer"):
                hooks.append(module.register_forward_hook(keep))

    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {name: transformers.DynamicCache(config=model.config)}
    for tokens in torch.randint(model.config.vocab_size, (BATCH, sum(chunks))).split(chunks, dim=1):
        model(tokens, use_cache=True, **cache)
    for hook in hooks:
        hook.remove()
    return layers


class RoundedIndexer(TorchFunctionMode):
    """Passes the queries and keys of a model's indexer through `rounded` as it multiplies them."""

    def __init__(self, rounded):
        super().__init__()
        self.rounded = rounded

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and args[1].shape[1:3] == (1, 128):
            args = self.rounded(args[0]), self.rounded(args[1].mT).mT
        return function(*args, **kwargs or {})


def as_in_an_indexers_cache(x, precision, model_type):
    if model_type == "glm_moe_dsa":  # whose RoPE leaves the pairs' halves apart
        x = torch.cat([x[..., :ROPE].unflatten(-1, (2, -1)).mT.flatten(-2), x[..., ROPE:]], dim=-1)
    return formats.decode(*formats.encode(x @ oracle.hadamard_matrix(x), precision), x.dtype)


def as_in_an_fp8_cache(x, format):
    """Of a norm's output, whose last elements stay bf16 in V4's. The scales are powers of two."""
    head, tail = x.tensor_split([512 if format == "v32" else 512 - ROPE], dim=-1)
    blocks = head.unflatten(-1, (-1, kv_formats.BLOCKS[format]))
    scales = (blocks.abs().amax(dim=-1, keepdim=True) / 448).log2().ceil().exp2()
    return torch.cat([((blocks / scales).to(FP8).float() * scales).flatten(-2), tail], dim=-1)


class Replay:
    """A model's attention layer, step by step, with its caches rounded as ours are."""

    def __init__(self, attention, precision):
        self.attention, self.precision = attention, precision
        self.cache = transformers.DynamicCache(config=attention.config)

    def __call__(self, step, select):
        """`select` maps the indexer's selection to the one that attention gets."""

        def own(value):
            return self.cache if isinstance(value, transformers.Cache) else value

        def round_rows(module, args, output):
            return as_in_an_fp8_cache(output, "v4" if model_type == "deepseek_v4" else "v32")

        (args, kwargs), model_type = step.call, self.attention.config.model_type
        with ExitStack() as stack:
            for name, module in self.attention.named_modules():
                if name.endswith("indexer"):
                    stack.enter_context(module.register_forward_hook(lambda *x: select(x[2])))
                elif name in CACHED and self.precision == "fp8":
                    stack.enter_context(module.register_forward_hook(round_rows))
            with RoundedIndexer(lambda x: as_in_an_indexers_cache(x, self.precision, model_type)):
                return self.attention(*map(own, args), **{k: own(v) for k, v in kwargs.items()})[0]


def tiny_mla(model_type, topk):
    """A one-layer DeepSeek-V3.2 or GLM-5, with real head dimensions."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=5000,  # a repeated token gives keys that nearly tie
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=96,
        index_n_heads=32,
        index_topk=topk,
        initializer_range=0.08,
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    return model.eval().requires_grad_(False)


def randomized(model):
    """Norms start at one, and sinks and position biases at zero, which would hide their misuse."""
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if name.endswith(("sinks", "position_bias", "k_norm.bias")):
            parameter.normal_()
        elif name.endswith("norm.weight"):
            parameter.uniform_(0.5, 1.5)
    return model


def rope_tables(frequencies, tokens):
    angles = torch.arange(tokens)[:, None] * frequencies
    return {"cos": angles.cos(), "sin": angles.sin()}


def rotate(x, rope, positions, sign=1):
    """Of [B, n, H, D]."""
    return oracle.rotate_trailing(
        x, rope["cos"][positions, None], sign * rope["sin"][positions, None]
    )


class Pages:
    """A shuffled block table, for caches with an entry for every `ratio` tokens."""

    def __init__(self, backend, tokens, ratio=1):
        self.backend, self.ratio = backend, ratio
        self.count = BATCH * (tokens // ratio // PAGE_SIZE + 1)
        self.table = torch.randperm(self.count).int().view(BATCH, -1)

    def cache(self, shape_of, dim, format):
        """Full of NaN, which no result may show."""
        shape = shape_of(self.count, PAGE_SIZE, dim, format=format)
        if format == "bf16":
            return torch.full(shape, torch.nan, dtype=BF16, device=self.backend.device)
        return torch.full(shape, 255, dtype=torch.uint8, device=self.backend.device)

    def slots(self, positions):
        """Of the entries that these tokens bring."""
        where = {"block_table": self.table, "page_size": PAGE_SIZE, "ratio": self.ratio}
        return self.backend.portable(fulmen.recent_slots, positions=positions, **where)[2]

    def entries(self, slots):
        """Their places in their sequences."""
        places = self.table.flatten().argsort() % self.table.shape[1]
        return torch.where(
            slots < 0, -1, places[slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE
        )

    def missed(self, step, indices, chosen):
        """The share of a full selection that each query lacks of the model's entries."""
        # Some releases fill the early rows with future positions.
        entries = indices.long()
        real = (entries >= 0) & (entries < (step.positions[..., None] + 1) // self.ratio)
        pages = self.table.gather(1, (entries * real).flatten(1) // PAGE_SIZE).view_as(entries)
        theirs = pages * PAGE_SIZE + entries % PAGE_SIZE
        assert torch.equal((chosen >= 0).sum(dim=2), real.sum(dim=2))
        return ((theirs[..., None] != chosen[:, :, None]).all(dim=3) & real).sum(
            dim=2
        ) / chosen.shape[2]


def check_layer(attention, steps, attend, pages, precision):
    """`attend` gives a step's output and the slots chosen, if any."""
    replay, compared, swapped = Replay(attention, precision), {False: [], True: []}, []
    for step in steps:
        output, chosen = attend(step)

        def take_ours(indices, step=step, chosen=chosen):
            swapped.append(pages.missed(step, indices, chosen) > 0)
            return torch.where(swapped[-1][..., None], pages.entries(chosen).to(indices), indices)

        error = oracle.row_error(output, replay(step, take_ours))
        assert error <= TOLERANCE, f"a row is off by {error:.2e} at {step.positions[0, 0]}"
        if chosen is not None:
            missed = pages.missed(step, step.indices, chosen)
            compared[bool(step.positions[0, 0])].append(missed.flatten())
    if steps[0].indices is not None:
        share = torch.cat(swapped, dim=1).float().mean()
        assert share <= SWAPPED, f"{share:.1%} of the queries chose other entries"
        for missed in map(torch.cat, compared.values()):  # prefill, then decode
            assert missed.mean() <= MISSED[precision]
            assert (missed == 0).float().mean() >= 0.25


# What each does to an argument of `sparse_step`, and how `check_layer` then fails.
FAULTS = {
    "scale": (lambda x: 1.02 * x, "a row is off"),
    "index_weights": (lambda x: x * torch.linspace(0.95, 1.05, x.shape[-1]), "chose other entries"),
}


def planted(monkeypatch, name):
    """The failure to expect from now on."""
    step, (change, message) = fulmen.sparse_step, FAULTS[name]
    monkeypatch.setattr(fulmen, "sparse_step", lambda **x: step(**x | {name: change(x[name])}))
    return pytest.raises(AssertionError, match=message)
