"""V4.1's candidate blocks against SGLang's, and GLM's k-pool against transformers'."""

import pytest
import torch
from safetensors.torch import load_file

import fulmen
from fulmen._bench import oracle
from models import randomized, transformers
from support import DATA, integers, normal, paged_inputs, same_bits, step_inputs

RECORDED = load_file(DATA / "v41_candidates.safetensors")


def test_the_blocks_are_sglangs(portable_backend):
    scores, lengths = RECORDED["source_scores"], RECORDED["lengths"]
    blocks = portable_backend(fulmen.topk_blocks, x=scores, k=20, ends=lengths)
    assert blocks.equal(oracle.ascending(RECORDED["blocks"]).int())


def test_the_selection_among_them_is_sglangs(portable_backend):
    inputs = {name: RECORDED[name] for name in ("q", "k", "weights")}
    limits = {"ends": RECORDED["lengths"], "candidates": RECORDED["blocks"]}
    chosen = portable_backend(fulmen.indexer_topk, **inputs, **limits, topk=24)
    assert chosen.equal(oracle.ascending(RECORDED["indices"]).int())


@pytest.mark.parametrize("keys", ["fp8", "fp4"])
def test_all_blocks_in_any_order_change_nothing(portable_backend, keys):
    inputs = paged_inputs(keys=keys) | {"topk": 9, "slots": True, "return_values": True}
    blocks = torch.cat([torch.randperm(20), integers(-1, 25, 7)]).expand(3, 2, -1)
    got = portable_backend(fulmen.paged_indexer_topk, **inputs, candidates=blocks, candidate_size=4)
    assert same_bits(got, portable_backend(fulmen.paged_indexer_topk, **inputs))


@pytest.mark.parametrize("format", ["fp4", "fp8", "bf16"])
def test_flat_fp4_keys_are_read_in_place(device, format):
    q, q_scale = fulmen.indexer_prepare_q(normal(5, 8, 128).to(device), format=format)
    k, k_scale = fulmen.indexer_prepare_k(normal(300, 128).to(device), format="fp4")
    weights, starts = normal(5, 8).to(device), integers(0, 40, 5).to(device)
    inputs = {"q_scale": q_scale, "k_scale": k_scale, "starts": starts}
    options = {"candidates": torch.tensor([[9, -1, 2]] * 5, device=device), "return_values": True}
    values, indices = fulmen.indexer_topk(q, k, weights, 16, **inputs, **options)
    assert (indices - starts[:, None]).tolist() == [[*range(16, 24), *range(72, 80)]] * 5
    scores = fulmen.indexer_scores(q, k, weights, **inputs)
    torch.testing.assert_close(values, scores.gather(1, indices.long()), rtol=1e-4, atol=1e-3)

    # Widening so many would take 256 GiB.
    many = {"k": k[:1].expand(1 << 30, -1), "k_scale": k_scale[:1].expand(1 << 30, -1)}
    _, tied = fulmen.indexer_topk(q, weights=weights, topk=16, **inputs | many, **options)
    assert tied.equal(indices)


def test_a_step_selects_among_its_candidates(portable_backend):
    inputs = step_inputs() | {"return_indices": True}
    blocks = torch.tensor([2, -1, 0]).expand(*inputs["positions"].shape, -1)
    *_, chosen = portable_backend(fulmen.sparse_step, **inputs, candidates=blocks, candidate_size=4)
    index = {name: inputs.get(f"index_{name}") for name in ("q", "q_scale", "weights", "cache")}
    lengths = (inputs["positions"] + 1) // inputs["ratio"]
    where = {"block_table": inputs["block_table"], "lengths": lengths, "slots": True}
    limits = {"topk": inputs["topk"], "candidates": blocks, "candidate_size": 4}
    assert chosen.equal(portable_backend(fulmen.paged_indexer_topk, **index, **where, **limits))
    assert 0 < (chosen >= 0).sum(dim=-1).max() <= 8


@pytest.mark.parametrize("tail", [True, False])
def test_the_k_pool_is_transformers(portable_backend, tail):
    glm = pytest.importorskip("transformers.models.glm5_next.modeling_glm5_next")
    tokens, pool, topk = 75, 4, 24
    config = transformers.Glm5NextTextConfig(
        hidden_size=64,
        q_lora_rank=32,
        index_n_heads=16,
        index_topk=topk,
        index_kpool=pool,
        index_kpool_always_select_tail=tail,
    )
    indexer = randomized(glm.Glm5NextTextIndexer(config, 0)).requires_grad_(False)
    for parameter in (indexer.index_kpool_compress_ape, indexer.index_kpool_compress_gate):
        parameter.normal_(std=0.3)
    hidden, latent, positions = normal(tokens, 64), normal(tokens, 32), torch.arange(tokens)
    expected = indexer(hidden[None], latent[None], torch.arange(tokens + 1)[None])[0]

    keys = portable_backend(
        fulmen.compress,
        x=indexer.k_norm(indexer.wk(hidden)),
        gate=hidden @ indexer.index_kpool_compress_gate.T,
        bias=indexer.index_kpool_compress_ape,
        normalize=False,
    )
    # The indexer would round q and the keys to bf16, which reorders near ties.
    dots = indexer.wq_b(latent).view(tokens, 16, -1) @ keys.T
    scores = (dots.relu() * indexer.weights_proj(hidden)[..., None]).sum(dim=1)
    _, pools = fulmen.topk(scores, topk // pool, lengths=(positions + 1) // pool)
    got = portable_backend(
        fulmen.expand_pools, pools=pools, positions=positions, ratio=pool, tail=tail
    )
    assert oracle.ascending(got).equal(oracle.ascending(expected))
