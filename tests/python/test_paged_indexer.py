"""The paged indexer, against float64. The dimensions are ones that sm90 takes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fulmen
from fulmen._bench import formats, oracle
from support import (
    ATTENTION_TOLERANCE,
    BF16,
    FORMATS,
    SCORE_TOLERANCE,
    expected_selection,
    integers,
    normal,
    on,
    paged_inputs,
    same_bits,
    seed,
)


@st.composite
def paged_calls(draw):
    seed(draw)
    keys = draw(st.sampled_from(FORMATS))
    inputs = paged_inputs(
        batch=draw(st.integers(1, 3)),
        next_n=draw(st.integers(1, 8)),
        max_pages=draw(st.integers(1, 9)),
        page_size=draw(st.sampled_from([1, 3, 16, 64, 100])),
        heads=draw(st.integers(1, 70)),
        keys=keys,
        queries=draw(st.sampled_from(FORMATS)) if keys == "fp4" else keys,
    )
    table = inputs["block_table"]
    if draw(st.booleans()):
        inputs["block_table"] = integers(-1, len(inputs["cache"]) + 1, *table.shape)
    if draw(st.booleans()):
        inputs["sequences"] = integers(-1, len(table) + 1, len(inputs["q"]))
    return inputs


@given(paged_calls())
def test_scores(backend, inputs):
    scores = backend(fulmen.paged_indexer_scores, **inputs).double()
    expected = oracle.paged_indexer_scores(**inputs)
    # A short row can cancel to nothing, so the bound comes from the size of the terms.
    q = formats.decode(inputs["q"], inputs["q_scale"])
    keys = formats.decode(*formats.from_pages(inputs["cache"], q.shape[-1]))
    sizes = oracle.indexer_scores(q.abs(), keys.abs(), inputs["weights"].abs())
    bound = SCORE_TOLERANCE / 2 * sizes.amax(dim=1, keepdim=True)
    assert scores.shape == expected.shape
    assert ((scores == expected) | ((scores - expected).abs() <= bound)).all()


@given(paged_calls(), st.integers(0, 300), st.booleans())
def test_topk_is_a_stable_sort_of_the_scores(backend, inputs, topk, by_rank):
    options = {"topk": topk, "sorted": by_rank, "return_values": True}
    selection = backend(fulmen.paged_indexer_topk, **inputs, **options)
    scores = backend(fulmen.paged_indexer_scores, **inputs)
    assert same_bits(selection, expected_selection(scores, topk, by_rank))


def test_queries_may_come_by_sequence(backend):
    inputs = paged_inputs(batch=3, next_n=2)
    flat = backend(fulmen.paged_indexer_topk, **inputs, topk=9)
    for name in ("q", "q_scale", "weights", "lengths"):
        inputs[name] = inputs[name].unflatten(0, (3, 2))
    assert same_bits(backend(fulmen.paged_indexer_topk, **inputs, topk=9), flat.view(3, 2, 9))


@pytest.mark.parametrize("max_length", [0, 33, 100])
def test_max_length_sets_the_width(backend, max_length):
    inputs = paged_inputs()
    whole = backend(fulmen.paged_indexer_scores, **inputs)
    expected = torch.nn.functional.pad(whole, (0, 20), value=-torch.inf)[:, :max_length]
    assert same_bits(
        backend(fulmen.paged_indexer_scores, **inputs, max_length=max_length), expected
    )
    kept = {"keep_outside": True, "out": torch.full((6, max_length), 7.0)}
    scores = backend(fulmen.paged_indexer_scores, **inputs, max_length=max_length, **kept)
    assert torch.equal(scores, expected.nan_to_num(neginf=7))


def test_slots_feed_sparse_attention(backend):
    inputs = paged_inputs(next_n=1) | {"lengths": torch.tensor([80, 9, 41]).int(), "topk": 20}
    q, kv_pages = normal(3, 8, 576, dtype=BF16), normal(*inputs["cache"].shape[:2], 576, dtype=BF16)
    slots = backend(fulmen.paged_indexer_topk, **inputs, slots=True)
    out, _ = backend(
        fulmen.sparse_attention, q=q, kv=kv_pages.flatten(0, 1), indices=slots, scale=0.05
    )
    positions = backend(fulmen.paged_indexer_topk, **inputs)
    for t, table in enumerate(inputs["block_table"]):
        kv = kv_pages[table].flatten(0, 1)
        expected, _ = oracle.sparse_attention(q[t, None], kv, positions[t, None], scale=0.05)
        assert oracle.row_error(out[t, None], expected) <= ATTENTION_TOLERANCE


@pytest.mark.parametrize("forced", ["auto", "gpu"])
def test_one_graph_stays_right_as_the_lengths_change(gpu, forced):
    inputs = on(gpu, paged_inputs(batch=4, max_pages=300, page_size=64, heads=64))
    inputs["lengths"].fill_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        indices = fulmen.paged_indexer_topk(**inputs, topk=2048, backend=forced)
    for lasts in ([1, 1, 1, 1], [19200, 0, 2049, 65], [3000, 19200, 19200, 2048], [0, 0, 0, 9000]):
        inputs["lengths"].copy_((torch.tensor(lasts)[:, None] - torch.tensor([1, 0])).flatten())
        graph.replay()
        own_scores = fulmen.paged_indexer_scores(**inputs, backend=forced)
        scores = oracle.paged_indexer_scores(**inputs)
        assert oracle.indexer_topk_error(indices, own_scores, scores) <= SCORE_TOLERANCE
