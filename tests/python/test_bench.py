"""`fulmen bench` on tiny cases, and the report made from its results. No time is asserted."""

import math
import os
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import date
from xml.etree import ElementTree

import pytest
import torch

import fulmen
from fulmen._bench import cases, checkout, formulas, machine, oracle, results, timing, workload
from fulmen._bench.attention import SparseAttention
from fulmen._bench.basic import Add, Matmul, Softmax
from fulmen._bench.compress import Compress
from fulmen._bench.dense import DenseAttention, PagedAppend
from fulmen._bench.exchange import Combine, Dispatch
from fulmen._bench.gemm import Gemm
from fulmen._bench.indexer import Indexer
from fulmen._bench.kv_cache import KvAppend, KvGather
from fulmen._bench.layer import MhcPost, MhcPre, RmsNorm, Rope
from fulmen._bench.moe import Layer, Permute, Route, Swiglu, Unpermute
from fulmen._bench.operands import BF16, MXFP4, V3_WEIGHTS
from fulmen._bench.paged_attention import SparseDecode
from fulmen._bench.paged_indexer import PagedIndexer
from fulmen._bench.prepare import PrepareK, PrepareQ
from fulmen._bench.quant import ConvertFp8, Dequantize, Quantize, QuantizeOperand
from fulmen._bench.step import SparseStep
from fulmen._bench.tensor import Chain, Contract, Conv, Reduce
from fulmen._bench.topk import Argsort, TopK, TopKLogprobs
from fulmen._bench.training import PASSES, AttentionBackward, IndexerLoss, TrainedIndexer
from fulmen._cli import main
from support import ROOT, python

REPORT = ROOT / "bench/report.py"
INDEXER = Indexer(keys=300, queries=9, heads=8, dim=32, topk=20)
PAGED = PagedIndexer(batch=3, keys=256, next_n=2, heads=8, topk=20)
DECODE = SparseDecode(batch=3, heads=4, next_n=2, keys=128, listed=30)
TINY = {
    "topk": INDEXER,
    "scores": replace(INDEXER, topk=None, dtype="bf16"),
    **{f"pattern.{pattern}": replace(INDEXER, pattern=pattern) for pattern in cases.PATTERNS},
    "sparse": SparseAttention(heads=4, listed=30, queries=9, keys=100),
    "decode.v32": replace(DECODE, ragged=True),
    "decode.v4": replace(DECODE, format="v4", window=64),
    "decode.bf16": replace(DECODE, format="bf16", invariant=True),
    "step.v32": SparseStep(replace(PAGED, next_n=1), heads=4),
    "step.csa": SparseStep(replace(PAGED, next_n=1), heads=4, window=64),
    "attention.contiguous": DenseAttention(2, 32, 32),
    "attention.fp8": DenseAttention(2, 32, 32, 4, "fp8", "fp8"),
    "attention.d192": DenseAttention(2, 32, 32, 4, "fp8", "fp8", True, (192, 128)),
    "attention.decode": DenseAttention(3, 1, 64, 16),
    "append.prefill": PagedAppend(32, "bf16"),
    "append.decode": PagedAppend(16, "fp8", decode=True),
    "softmax": Softmax(5, 300),
    "add": Add(300, "bf16"),
    "matmul": Matmul(9, 20, 30, "f32"),
    "gemm.plain": Gemm(9, 136, 256),
    "gemm.contiguous": Gemm(4, 136, 256, 3, "contiguous", packed=True),
    "gemm.masked": Gemm(4, 136, 256, 3, "masked", BF16, MXFP4),
    "layer.norm": RmsNorm(9, 256),
    "layer.norm.fp8": RmsNorm(9, 256, residual=True, quantize=True),
    "layer.rope": Rope(9, heads=2),
    "layer.rope.fp8": Rope(9, heads=2, quantize=True),
    "layer.mhc_pre": MhcPre(9, 64),
    "layer.mhc_pre.v41": MhcPre(9, 64, delayed=True),
    "layer.mhc_post": MhcPost(9, 64),
    "moe.route": Route(9),
    "moe.permute": Permute(9, 512),
    "moe.swiglu": Swiglu(9),
    "moe.unpermute": Unpermute(9, 256),
    "moe.layer": Layer(9, hidden=256, intermediate=128, experts=10),
    "exchange.dispatch": Dispatch(5, True, 256, 4, 16, quantize=True),
    "exchange.combine": Combine(5, False, 256, 4, 16),
    "kv.append": KvAppend(128, "v4"),
    "kv.gather": KvGather(128, "v32"),
    "compress.prefill": Compress(4, 2, 24),
    "compress.decode.csa": Compress(4, 3, 8, decode=True),
    "compress.decode.hca": Compress(128, 3, 128, decode=True),
    "quantize": Quantize(64, 256),
    "operand.quantize": QuantizeOperand(9, 1024, MXFP4),
    "operand.dequantize": Dequantize(130, 256, V3_WEIGHTS),
    "operand.convert": ConvertFp8(9, 256),
    "paged.fp8": replace(PAGED, ragged=True),
    "paged.fp4": replace(PAGED, format="fp4"),
    "paged.bf16": replace(PAGED, format="bf16", next_n=1),
    "paged.clustered": replace(PAGED, pattern="clustered"),
    "prepare.q": PrepareQ(9, "fp4"),
    "prepare.k": PrepareK(192, "fp8"),
    "rows.topk": TopK(5, 300, 20),
    "rows.tied": TopK(5, 300, 20, "tied"),
    "rows.logprobs": TopKLogprobs(5, 300, 8),
    "rows.argsort": Argsort(5, 300),
    **{f"train.{passes}": TrainedIndexer(passes, 9, 100, 8, 32, listed=30) for passes in PASSES},
    "conv.fused": Conv(2, (6, 5), 8, 64, groups=2, fused=True),
    "conv.int8": Conv(2, (4, 4, 4), 8, 16, stride=2, dtype="int8"),
    "contract.fused": Contract("gmk,gnk->gmn", (2, 16, 9, 64), fused=True),
    "contract.chain": Chain(2, 9, 32, 24),
    "reduce": Reduce((4, 9, 20), (0, 2)),
    "train.dense": TrainedIndexer("backward", 9, 100, 8, 32, deterministic=True),
    "train.attention": AttentionBackward(SparseAttention(4, listed=30, queries=9, keys=100)),
    "train.loss.dense": IndexerLoss(9, 100, None, 8, 32, 4, 64),
    "train.loss.listed": IndexerLoss(9, 100, 30, 8, 32, 4, 64),
}


@pytest.fixture
def bench(tmp_path, monkeypatch, device):
    """Runs the command on the tiny cases, and returns its status and the recorded rows."""
    monkeypatch.setattr(cases, "CPU", TINY)
    monkeypatch.setattr(cases, "GPU", TINY)
    monkeypatch.setattr(timing, "CPU_SECONDS", 0)
    monkeypatch.setattr(machine, "CPU_MATMUL_SIZE", 64)

    def run(*arguments):
        status = main(["bench", *arguments, "--device", device, "-o", str(tmp_path)])
        return status, results.read(tmp_path / machine.results_name(device))

    return run


def test_every_kind_of_case_is_recorded_in_full(bench):
    status, rows = bench()
    assert (status, list(rows)) == (0, list(TINY))
    for row in rows.values():
        assert all(row[column] for column in ("us", "kernel", "ceiling", "pytorch_us", "hardware"))


def test_a_result_names_its_commit_and_date(bench, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    row = bench("add", "--commit", "0123abc")[1]["add"]
    assert row["commit"] == "0123abc"
    assert abs(date.fromisoformat(row["date"]) - date.today()).days <= 1
    monkeypatch.setattr(checkout, "commit", lambda: "4567def")
    assert bench("add")[1]["add"]["commit"] == "4567def"
    monkeypatch.setattr(checkout, "commit", lambda: "")
    assert bench("add")[1]["add"]["commit"] == ""
    assert "pass --commit" in capsys.readouterr().out


def test_only_a_checkout_of_fulmen_gives_a_commit(monkeypatch, tmp_path):
    def git(*arguments):
        who = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *who, *arguments], text=True).strip()

    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    copy = tmp_path / "copy"
    (copy / "bench/results").mkdir(parents=True)
    for name in ("kernel.c", "README.md", "bench/results/cpu.csv"):
        (copy / name).touch()
    shutil.copy(ROOT / "pyproject.toml", copy)
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "fulmen-user"\n')

    def commit_all(folder):
        monkeypatch.chdir(folder)
        git("init", "--quiet")
        git("add", ".")
        git("commit", "--quiet", "-m", "Start")
        return git("rev-parse", "--short", "HEAD")

    commit_all(tmp_path)
    monkeypatch.chdir(copy)
    assert checkout.commit() == ""

    head = commit_all(copy)
    monkeypatch.chdir(copy / "bench")
    for name in ("README.md", "bench/results/cpu.csv"):
        (copy / name).write_text("changed")
    assert checkout.commit() == head
    (copy / "kernel.c").write_text("changed")
    assert checkout.commit() == f"{head}-dirty"

    monkeypatch.setenv("PATH", "")
    assert checkout.commit() == ""


def test_results_merge_by_case(bench, device):
    _, first = bench("topk", "sparse")
    forced = "generic" if device == "cpu" else "gpu"
    bench("topk", "--backend", forced)
    _, rows = bench("topk", "--no-baselines")
    assert list(rows) == ["topk", "sparse", f"topk@{forced}"]
    assert rows["sparse"] == first["sparse"]
    assert not rows["topk"]["pytorch_us"]


@pytest.mark.parametrize(
    ("case", "operation", "options"),
    [
        ("topk", "indexer_topk", {"k_scale": None}),
        ("pattern.clustered", "indexer_topk", {"k_scale": None}),
        ("scores", "indexer_scores", {"k_scale": None}),
        ("sparse", "sparse_attention", {"scale": 0.0425}),
        ("decode.v32", "sparse_attention", {"lengths": None}),
        ("decode.v4", "sparse_attention", {"sink": None}),
        ("attention.contiguous", "flash_attention", {"causal": False}),
        ("attention.fp8", "paged_attention", {"window": 31}),
        ("append.decode", "paged_append", {"kv_scales": None, "live_rows": None}),
        ("gemm.plain", "gemm", {"accumulate": True}),
        ("operand.quantize", "quantize_operand", {"least_amax": 9}),
        ("moe.route", "moe_route", {"keep_groups": 8}),
        ("moe.permute", "moe_permute", {"first_expert": 1}),
        ("moe.swiglu", "swiglu", {"limit": 2}),
        ("moe.layer", "moe_layer", {"alpha": 1.702}),
        ("exchange.dispatch", "moe_dispatch", {"max_rows": 1}),
        ("exchange.combine", "moe_dispatch", {"alignment": 7}),
        ("softmax", "softmax", {"log": True}),
        ("step.csa", "sparse_step", {"window": 63}),
        ("compress.prefill", "compress", {"norm_weight": None}),
        ("compress.decode.hca", "compress", {"state": None}),
        ("paged.fp8", "paged_indexer_topk", {"slots": True}),
        ("prepare.q", "indexer_prepare_q", {"interleaved": True}),
        ("prepare.k", "indexer_prepare_k", {"norm_bias": None}),
        ("rows.topk", "topk", {"sorted": True}),
        ("rows.logprobs", "topk_logprobs", {"temperature": 0.81}),
        ("rows.argsort", "argsort", {"descending": False}),
        ("train.attention", "sparse_attention_backward", {"scale": 0.0425}),
        ("train.loss.dense", "indexer_loss_gradients", {"ends": None}),
    ],
)
def test_a_wrong_result_fails_and_is_not_recorded(bench, monkeypatch, case, operation, options):
    right = getattr(fulmen, operation)
    monkeypatch.setattr(fulmen, operation, lambda *args, **kw: right(*args, **kw | options))
    status, rows = bench(case, "quantize", "--no-baselines")
    assert (status, list(rows)) == (1, ["quantize"])


@pytest.mark.parametrize(
    ("case", "formula"),
    [("train.backward", "scores"), ("train.dense", "scores"), ("train.attention", "attention")],
)
def test_pytorchs_backward_is_timed_without_its_forward(monkeypatch, device, case, formula):
    forwards, right = [], getattr(formulas, formula)
    monkeypatch.setattr(formulas, formula, lambda **inputs: forwards.append(1) or right(**inputs))
    monkeypatch.setattr(workload, "CHUNK_ELEMENTS", 40_000)  # several chunks of attention
    monkeypatch.setattr(timing, "CPU_SECONDS", 0)
    work = TINY[case].prepare(workload.Source(device), "auto")
    assert not forwards
    work.pytorch()
    warmed_up = len(forwards)
    timer = timing.CpuTimer() if device == "cpu" else timing.GpuTimer(device)
    _, gradients = timer(work.pytorch, quick=True)
    assert len(forwards) == warmed_up > 0
    assert work.error(gradients) < 3e-2  # PyTorch rounds every intermediate to bf16


def test_an_unknown_prefix_is_refused(bench, capsys):
    assert bench("topk", "nothing") == (1, {})
    assert "starts with nothing" in capsys.readouterr().err


@pytest.mark.parametrize("wrong", [math.nan, math.inf, -math.inf])
def test_the_error_measure_misses_nothing_that_is_not_finite(wrong):
    assert oracle.row_error(torch.tensor([[1, 2], [1, wrong]]), torch.tensor([1, 2])) == math.inf


@pytest.mark.parametrize(
    ("gpu_name", "file"),
    [("NVIDIA H100 80GB HBM3", "h100.csv"), ("NVIDIA H200", "nvidia-h200.csv")],
)
def test_only_an_h100_writes_its_file(monkeypatch, gpu_name, file):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: gpu_name)
    assert machine.results_name("cuda:0") == file


def test_every_case_has_a_family():
    family_of = runpy.run_path(str(REPORT))["family_of"]
    assert len({family_of(case) for case in cases.GPU | cases.CPU}) == 11


def test_every_result_names_its_origin():
    for path in (ROOT / "bench/results").glob("*.csv"):
        for case, row in results.read(path).items():
            assert all(row[column] for column in ("hardware", "commit", "date")), case


def test_the_docs_show_the_current_results():
    assert python(REPORT, "--check") == ""


def test_the_report_follows_the_results(tmp_path):
    for folder in ("bench/results", "docs"):
        (tmp_path / folder).mkdir(parents=True)
    for case, pytorch_us, commit, day in [
        ("sparse.prefill.h64", "8000", "aaaaaaa", "2026-01-02"),
        ("sparse.prefill.h64@gpu", "1", "ccccccc", "2026-01-09"),
        ("step.v32.b1.s32k", "500", "bbbbbbb", "2026-01-03"),
        ("train.indexer.backward", "", "aaaaaaa", "2026-01-02"),
    ]:
        row = {"case": case, "us": "1000", "pytorch_us": pytorch_us, "commit": commit, "date": day}
        results.record(tmp_path / "bench/results/h100.csv", row | {"hardware": "A card"})
    for number, peer_us in enumerate(["9", "0.25"]):
        row = {"case": f"serve.topk.seed3.0{number}", "us": "1", "peer_us": peer_us, "shape": "R=7"}
        results.record(tmp_path / "bench/results/nvidia-h200.csv", row)
    page = tmp_path / "docs/page.md"
    page.write_text(
        "<!-- summary h100 -->\nstale\n<!-- /summary -->\nBetween\n"
        "<!-- results h100 sparse.prefill.h64\ntrain.indexer.backward -->\n<!-- /results -->\n"
        "<!-- peers hopper -->\n<!-- /peers -->\n"
    )

    check = [sys.executable, REPORT, "--root", tmp_path, "--check"]
    assert subprocess.run(check, capture_output=True).returncode == 1
    python(REPORT, "--root", tmp_path)
    assert subprocess.run(check).returncode == 0
    summary, rows = page.read_text("utf-8").split("Between")
    assert "| 2 | 2.00x | 1 | 0.50x, `step.v32.b1.s32k` |" in summary
    assert "| 0 of 1 |" in summary
    assert "A card; commits aaaaaaa, bbbbbbb; 2026-01-02 to 2026-01-03." in summary
    assert not any(word in summary for word in ("stale", "@gpu", "ccccccc"))
    assert "| `sparse.prefill.h64` | 1,000 | 8.00x |" in rows
    assert "| `train.indexer.backward` | 1,000 |  |" in rows
    chart = list(ElementTree.parse(tmp_path / "docs/speed.svg").getroot().itertext())
    assert "| 1.50x | 1 of 2 | 0.25x, R=7 |" in rows
    assert {"topk", "1.50x", "0.25x", "1 of 2"} <= set(chart)

    page.write_text("<!-- results h100 sparse.misspelt -->\n<!-- /results -->\n")
    assert "sparse.misspelt" in subprocess.run(check, capture_output=True, text=True).stderr
