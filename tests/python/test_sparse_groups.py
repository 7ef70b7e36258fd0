"""Long prefills with few heads, where Hopper may gather the union of neighbours' lists."""

import math

import pytest
import torch

import fulmen
from fulmen._bench import oracle
from support import BF16, check_attention, same_bits

QUERIES, LISTED = 835, 520


def prefill(gpu, heads, dim=576, pool=600, keys=600):
    """Every list is drawn from the first `pool` keys."""
    return {
        "q": torch.randn(QUERIES, heads, dim, device=gpu).to(BF16),
        "kv": torch.randn(keys, dim, device=gpu, dtype=BF16),
        "indices": torch.rand(QUERIES, pool, device=gpu).topk(LISTED).indices.int(),
        "scale": dim**-0.5,
    }


def check(inputs, got=None):
    check_attention(got or fulmen.sparse_attention(**inputs), oracle.sparse_attention(**inputs))


@pytest.mark.parametrize(("heads", "dim"), [(8, 512), (16, 576), (32, 512)])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_neighbours_row_has_no_influence(gpu, heads, dim, poison):
    inputs = prefill(gpu, heads, dim)
    before = fulmen.sparse_attention(**inputs)
    inputs["kv"][77, 300] = poison
    inputs["kv"][5] = poison
    after = fulmen.sparse_attention(**inputs)
    lists_one, lists_other = ((inputs["indices"] == row).any(dim=1) for row in (5, 77))
    spared = ~lists_one & ~lists_other
    assert spared.any()
    assert all(same_bits(a[spared], b[spared]) for a, b in zip(before, after, strict=True))
    assert after[0][lists_one].isnan().all()


@pytest.mark.parametrize(("first", "spacing"), [(0, 400), (290_000, 1), (30_000, 437), (0, 500)])
def test_slots_far_apart(gpu, first, spacing):
    inputs = prefill(gpu, 8, 512, keys=300_000)
    inputs["indices"] = inputs["indices"] * spacing + first
    check(inputs)


def test_a_graph_follows_the_lists(gpu):
    inputs = prefill(gpu, 16, keys=30_000)
    inputs["lengths"] = torch.full((QUERIES,), LISTED, dtype=torch.int32, device=gpu)
    fulmen.sparse_attention(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = fulmen.sparse_attention(**inputs)
    for pool in (30_000, 520, 30_000, 700):
        inputs["indices"].copy_(prefill(gpu, 1, pool=pool)["indices"])
        inputs["lengths"].random_(400, LISTED + 1)
        graph.replay()
        check(inputs, got)
        assert same_bits(got[0], fulmen.sparse_attention(**inputs)[0])
