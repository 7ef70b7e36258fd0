"""`fulmen bench serve` on small draws. No time is asserted, and no engine is needed."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch

import fulmen
from fulmen._bench import machine, results, timing
from fulmen._bench.serve import batches, draws, peers
from fulmen._bench.workload import Source
from fulmen._cli import main

SMALL = draws.Limits(3, 110, 2500, (2700, 5000), 5, 6000, 1 << 20, 1 << 19)


@pytest.fixture
def bench(tmp_path, monkeypatch, device):
    """Runs the command, and returns its status and the recorded rows."""
    monkeypatch.setattr(draws, "CPU", SMALL)
    monkeypatch.setattr(draws, "GPU", SMALL)
    monkeypatch.setattr(draws, "CASES", 2)
    monkeypatch.setattr(draws, "HEADS", (8,))
    monkeypatch.setattr(draws, "V41_CANDIDATES", 100)
    monkeypatch.setattr(timing, "CPU_SECONDS", 0)
    monkeypatch.setattr(timing, "REPLAYS", 1)
    monkeypatch.setattr(machine, "measure_ceiling", lambda *_: 1.0)
    monkeypatch.setattr(Source, "has_peers", lambda *_: False)

    def run(*arguments):
        status = main(["bench", *arguments, "--device", device, "-o", str(tmp_path)])
        return status, results.read(tmp_path / machine.results_name(device))

    return run


def test_a_seed_fixes_the_shapes_and_is_in_their_names():
    first, other = draws.cases("cuda:0", 1), draws.cases("cuda:0", 2)
    assert first == draws.cases("cuda:0", 1)
    assert not set(first) & set(other)
    few_sizes = re.compile(r"layer|gemm.f")
    batched = {case for name, case in first.items() if not few_sizes.search(name)}
    assert not batched & set(other.values())
    for family in draws.FAMILIES:
        assert sum(results.drawn_family(name) == family for name in first) >= 16


@pytest.mark.parametrize("seed", range(5))
def test_draws_span_their_ranges(seed):
    cases = draws.cases("cuda:0", seed)
    decodes = [case for name, case in cases.items() if "indexer.decode" in name]
    assert len(decodes[0].lengths) == 1
    assert 128 < len(decodes[-1].lengths) <= 256
    assert all(100 <= min(c.lengths) <= max(c.lengths) <= 2**17 < c.context for c in decodes)
    prefills = [case for name, case in cases.items() if "indexer.prefill" in name]
    assert sum(case.context is not None for case in prefills) == 5
    assert all(tokens > 0 for case in prefills for _, tokens in case.requests)


@pytest.mark.parametrize("seed", range(5))
def test_products_have_whole_blocks(seed):
    products = [case for name, case in draws.cases("cuda:0", seed).items() if ".gemm." in name]
    assert all(case.k % 128 == case.n % 64 == 0 and sum(case.counts) for case in products)


def test_overlapping_lists_overlap():
    seen = torch.tensor([32768, 32768], dtype=torch.int32)
    for shared, least, most in [(True, 0.7, 0.9), (False, 0, 0.1)]:
        first, second = batches.best_keys(Source("cpu"), seen, 2048, shared)
        assert least < torch.isin(first, second).float().mean() < most


def test_every_family_runs_and_is_right(bench, capsys):
    status, rows = bench("serve", "--seed", "4")
    assert (status, len(rows)) == (0, 2 * len(draws.FAMILIES))
    assert all(row["us"] and not row["peer_us"] for row in rows.values())
    assert "serve.step: no peer was timed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "operation", "options"),
    [
        ("topk", "topk", {"lengths": None, "largest": False}),
        ("indexer.decode", "paged_indexer_topk", {"sorted": True}),
        ("sparse.prefill", "sparse_attention", {"scale": 0.05}),
        ("sparse.fp8", "sparse_attention", {"kv_scale": None}),
        ("step", "sparse_step", {"scale": 0.05}),
        ("v41.indexer", "paged_indexer_topk", {"candidates": None}),
        ("v41.sparse", "sparse_attention", {"extra_format": "v41_planar"}),
        ("v41.layer", "rms_norm", {"epsilon": 0.1}),
        ("dense", "paged_attention", {"causal": False}),
        ("latent", "paged_attention", {"scale": 0.05}),
    ],
)
def test_a_wrong_result_fails(bench, monkeypatch, family, operation, options):
    right = getattr(fulmen, operation)
    monkeypatch.setattr(fulmen, operation, lambda *args, **kw: right(*args, **kw | options))
    assert bench(f"serve.{family}")[0] == 1


@pytest.mark.parametrize("agrees", [True, False])
def test_a_peer_is_timed_and_compared(bench, monkeypatch, capsys, agrees):
    def pytorchs_topk(scores, lengths, k, table):
        hidden = torch.arange(scores().shape[1], device=lengths.device) >= lengths[:, None]
        x = (scores() * (1 if agrees else -1)).masked_fill(hidden, -torch.inf)

        def select():
            values, indices = x.topk(k)
            indices = indices.int().masked_fill(values.isinf(), -1)
            return indices if table is None else batches.to_slots(table, indices)

        return select

    monkeypatch.setattr(Source, "has_peers", lambda *_: True)
    monkeypatch.setattr(peers, "topk", pytorchs_topk)
    status, rows = bench("serve.topk")
    assert (status, len(rows)) == ((0, 2) if agrees else (1, 0))
    assert all(row["peer_us"] and float(row["peer_difference"]) == 0 for row in rows.values())
    assert ("x over 2 cases; worst" if agrees else "something else") in capsys.readouterr().out


@pytest.mark.parametrize("times", [(2.0, 3.0), (3.0, 2.0)])
def test_the_faster_of_two_peers_counts(bench, monkeypatch, times):
    def positions(inputs, k, blocks):
        return partial(fulmen.paged_indexer_topk, **inputs, topk=k, candidates=blocks)

    def in_turns(_, ours, dense, listed):
        return [(1.0, ours()), (times[0], ours()), (times[1], listed())]

    monkeypatch.setattr(draws, "CASES", 1)
    monkeypatch.setattr(Source, "has_peers", lambda *_: True)
    monkeypatch.setattr(peers, "indexer_decode", lambda *_: None)
    monkeypatch.setattr(peers, "candidate_decode", positions)
    for timer in (timing.CpuTimer, timing.GpuTimer):
        monkeypatch.setattr(timer, "in_turns", in_turns)
    status, rows = bench("serve.v41.indexer")
    (row,) = rows.values()
    assert (status, float(row["peer_us"]), "vLLM" in row["peer"]) == (0, 2, times[1] == 2)


@pytest.mark.parametrize("family", ["serve.v41.layer", "serve.gemm.formats"])
def test_the_peers_that_pytorch_has_agree(bench, monkeypatch, family):
    monkeypatch.setattr(draws, "CASES", 8)
    monkeypatch.setattr(Source, "has_peers", lambda *_: True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    status, rows = bench(family)
    assert (status, len(rows)) == (0, 8)
    assert all(row["peer_us"] for row in rows.values())


@pytest.mark.parametrize("family", ["fp8", "grouped", "formats"])
def test_a_wrong_product_fails(bench, monkeypatch, family):
    right = fulmen.gemm
    monkeypatch.setattr(fulmen, "gemm", lambda *args, **kw: right(*args, **kw).mul_(1.01))
    assert bench(f"serve.gemm.{family}")[0] == 1


def test_compat_stands_in_for_the_peers(bench, monkeypatch):
    monkeypatch.setattr(Source, "has_peers", lambda *_: True)
    monkeypatch.setattr(peers, "DEEP_GEMM", "fulmen.compat.deep_gemm")
    monkeypatch.setattr(peers, "FLASH_MLA", "fulmen.compat.flash_mla")
    status, rows = bench("serve.gemm.fp8", "serve.gemm.grouped", "serve.latent", "serve.v41.sparse")
    assert (status, len(rows)) == (0, 8)
    assert all(row["peer_us"] for row in rows.values())


def test_a_whole_family_replaces_its_earlier_draws(bench, monkeypatch):
    monkeypatch.setattr(draws, "CPU", replace(SMALL, rows=2))
    bench("serve.topk", "serve.indexer.decode.seed0.00")
    assert len(bench("serve.topk.seed1.00", "--seed", "1")[1]) == 4
    kept = ["serve.indexer.decode.seed0.00", "serve.topk.seed2.00", "serve.topk.seed2.01"]
    assert list(bench("serve.topk", "--seed", "2")[1]) == kept


def test_either_hopper_card_replaces_the_others_draws(tmp_path):
    old = ["serve.topk.seed0.00", "serve.topk.seed0.00@gpu", "serve.step.seed0.00", "topk.fixed"]
    for file in ("h100.csv", "nvidia-h200.csv", "cpu.csv"):
        for case in old:
            results.record(tmp_path / file, {"case": case})
    results.drop_other_draws(tmp_path / "nvidia-h200.csv", old[:1])
    assert list(results.read(tmp_path / "h100.csv")) == old[1:]
    assert list(results.read(tmp_path / "nvidia-h200.csv")) == old
    assert list(results.read(tmp_path / "cpu.csv")) == old
