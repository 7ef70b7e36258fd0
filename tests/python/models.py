"""Recording a transformers model's attention layers, and replaying them on paged caches."""

import inspect
from types import SimpleNamespace

import pytest
import torch

import fulmen
from fulmen._bench import oracle
from support import BF16

transformers = pytest.importorskip("transformers")

BATCH, PAGE_SIZE, ROPE = 2, 16, 64
# The models compute in fp32, so the caches' rounding is most of the difference.
TOLERANCES = {"bf16": 1e-2, "fp8": 8e-2}
# Rounding swaps the keys on either side of the cut: the share of the model's that we may lack.
MISSED = {"bf16": 0.01, "fp8": 0.06}


def record(model, chunks):
    """Feeds a batch through the model's own cache, that many tokens at a time, and returns for each
    layer what passed through its attention in each of those steps."""
    layers = [[] for _ in model.layers]
    for layer, steps in zip(model.layers, layers, strict=True):

        def begin(module, args, kwargs, steps=steps):
            hidden = args[0] if args else kwargs["hidden_states"]
            first = sum(step.hidden.shape[1] for step in steps)
            positions = torch.arange(first, first + hidden.shape[1]).int().repeat(BATCH, 1)
            steps.append(SimpleNamespace(hidden=hidden, positions=positions, indices=None))

        def keep(name, pick, steps=steps):
            return lambda module, args, output: setattr(steps[-1], name, pick(output))

        layer.self_attn.register_forward_pre_hook(begin, with_kwargs=True)
        layer.self_attn.register_forward_hook(keep("output", lambda output: output[0]))
        for name, module in layer.self_attn.named_modules():
            if name.endswith("indexer"):
                module.register_forward_hook(keep("indices", lambda output: output))

    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {name: transformers.DynamicCache(config=model.config)}
    for tokens in torch.randint(model.config.vocab_size, (BATCH, sum(chunks))).split(chunks, dim=1):
        model(tokens, use_cache=True, **cache)
    return layers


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

    def missed(self, step, chosen):
        """The share of a full selection that each query lacks of the model's entries."""
        # Some releases fill the early rows with future positions.
        entries = step.indices.long()
        real = (entries >= 0) & (entries < (step.positions[..., None] + 1) // self.ratio)
        pages = self.table.gather(1, (entries * real).flatten(1) // PAGE_SIZE).view_as(entries)
        theirs = pages * PAGE_SIZE + entries % PAGE_SIZE
        assert torch.equal((chosen >= 0).sum(dim=2), real.sum(dim=2))
        return ((theirs[..., None] != chosen[:, :, None]).all(dim=3) & real).sum(
            dim=2
        ) / chosen.shape[2]


def check_layer(steps, attend, pages, precision):
    """`attend` gives a step's output and the slots chosen, if any. Only the queries that chose the
    model's entries can match its output, so prefill and decode must each have enough of them."""
    compared = {False: [], True: []}
    for step in steps:
        output, chosen = attend(step)
        missed = torch.zeros(step.positions.shape) if chosen is None else pages.missed(step, chosen)
        error = oracle.row_error(output[missed == 0], step.output[missed == 0])
        assert error <= TOLERANCES[precision], f"at position {step.positions[0, 0]}"
        compared[bool(step.positions[0, 0])].append(missed.flatten())
    for missed in map(torch.cat, compared.values()):
        assert missed.mean() <= MISSED[precision]
        assert (missed == 0).float().mean() >= 0.25
