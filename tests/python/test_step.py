"""The compressor, slot lists and the one-call step."""

import pytest
import torch

import fulmen
from fulmen._bench import oracle
from support import (
    BF16,
    check_attention,
    compressor_inputs,
    normal,
    on,
    overwrite,
    same_bits,
    step_inputs,
)


@pytest.mark.parametrize(("ratio", "overlap"), [(4, True), (128, False)])
def test_compress_a_whole_sequence(portable_backend, ratio, overlap):
    inputs = compressor_inputs(3 * ratio + 2, ratio, overlap=overlap)
    entries = portable_backend(fulmen.compress, **inputs)
    x, gate, cos, sin = (inputs[name][: 3 * ratio].double() for name in ("x", "gate", "cos", "sin"))
    expected = oracle.compress_windows(
        x, gate, inputs["bias"], inputs["norm_weight"], cos[::ratio], sin[::ratio]
    )
    assert entries.shape == (3, 128)
    assert oracle.row_error(entries, expected) <= 1e-5


def test_compress_in_pieces_gives_the_same_bits(portable_backend):
    inputs = on(portable_backend.device, compressor_inputs()) | {"backend": portable_backend.name}
    whole = fulmen.compress(**inputs)
    entries, state = torch.zeros_like(whole), inputs["x"].new_full((1, 8, 512), torch.nan)
    for positions in torch.arange(22, device=whole.device).int().split([6, 1, 1, 11, 3]):
        piece = {name: inputs[name][positions] for name in ("x", "gate")}
        assert (
            fulmen.compress(**inputs | piece, positions=positions, state=state, out=entries)
            is entries
        )
    assert same_bits(entries, whole)
    assert state._version > 0


def test_recent_slots(portable_backend):
    indices, lengths, slots = portable_backend(
        fulmen.recent_slots,
        positions=torch.tensor([[15, 2], [-1, 9]]).int(),
        block_table=torch.tensor([[5, 0], [7, 3]]).int(),
        sequences=torch.tensor([[1, 1], [0, 0]]).int(),
        page_size=2,
        count=3,
        ratio=4,
    )
    assert indices.tolist() == [[[15, 6, 7], [-1, -1, -1]], [[-1, -1, -1], [10, 11, -1]]]
    assert (lengths.tolist(), slots.tolist()) == ([[4, 0], [0, 2]], [[7, -1], [-1, -1]])


def check_step(inputs, got, backend):
    """Against the back end's own selection, and float64 attention to that and the window."""
    positions = inputs["positions"]
    index = {name: inputs[f"index_{name}"] for name in ("q", "q_scale", "weights", "cache")}
    index |= {"block_table": inputs["block_table"], "lengths": (positions + 1) // 4}
    chosen = fulmen.paged_indexer_topk(**index, topk=20, slots=True, backend=backend)
    assert torch.equal(got[2], chosen)
    inputs, got = on("cpu", inputs), on("cpu", got)
    seen = inputs["positions"][:, None] - torch.arange(24)
    pages = inputs["window_block_table"].repeat_interleave(2, 0).gather(1, seen.clamp(min=0) // 32)
    expected = oracle.sparse_attention(
        **{name: inputs[name] for name in ("q", "kv", "scale", "sink")},
        indices=got[2],
        extra_kv=inputs["window_kv"],
        extra_indices=torch.where(seen < 0, -1, pages * 32 + seen % 32),
    )
    check_attention(got, expected)


def test_a_step_is_its_parts(backend):
    inputs = on(backend.device, step_inputs())
    got = fulmen.sparse_step(**inputs, return_indices=True, backend=backend.name)
    check_step(inputs, got, backend.name)
    assert same_bits(fulmen.sparse_step(**inputs, backend=backend.name), got[:2])


@pytest.mark.parametrize("forced", ["auto", "gpu"])
def test_a_graph_of_a_step_follows_the_lengths(gpu, forced):
    inputs = on(gpu, step_inputs())
    inputs["positions"].fill_(-1)
    rows = normal(6, 512, dtype=BF16).to(gpu)

    def step():
        _, _, slots = fulmen.recent_slots(inputs["positions"], inputs["window_block_table"], 32)
        fulmen.kv_append(rows, inputs["window_kv"], slots)
        return fulmen.sparse_step(**inputs, return_indices=True, backend=forced)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    # No two of a replay's tokens share an offset in their pages, and so a slot.
    for positions in (
        [0, 1, 2, 3, -1, -1],
        [318, 319, 10, 11, 130, 131],
        [-1, 40, 79, 80, 254, 255],
    ):
        overwrite(inputs, {"positions": torch.tensor(positions), "q": normal(6, 8, 512)})
        rows.normal_()
        before = inputs["window_kv"].clone()
        graph.replay()
        assert not torch.equal(inputs["window_kv"], before)
        check_step(inputs, captured, forced)
