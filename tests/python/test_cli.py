"""`fulmen run` and `fulmen info`."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fulmen
from fulmen._bench import oracle
from fulmen._cli import main
from support import (
    ATTENTION_TOLERANCE,
    BF16,
    FP8,
    SCORE_TOLERANCE,
    attention_inputs,
    indexer_inputs,
    normal,
    python,
)

RUN = ["run", "in.safetensors", "-o", "out.safetensors", "--topk", "16", "--scale", "0.05"]
SCALES = {"index_q_scale": None, "index_k_scale": None}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_input(dtype=BF16, **changes):
    """Returns the indexer's and the attention's tensors, before the changes; None drops one."""
    indexer = indexer_inputs(dtype=dtype)
    attention = {name: attention_inputs()[name] for name in ("q", "kv", "sink")}
    tensors = {n if n in ("starts", "ends") else f"index_{n}": t for n, t in indexer.items()}
    tensors |= attention | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, "in.safetensors")
    return indexer, attention


def check_output(indexer, attention):
    got = load_file("out.safetensors")
    scores = oracle.indexer_scores(**indexer)
    assert torch.equal(got["indices"] >= 0, oracle.select(scores, 16) >= 0)
    assert oracle.selection_error(got["indices"], scores) <= SCORE_TOLERANCE
    out, lse = oracle.sparse_attention(**attention, indices=got["indices"], scale=0.05)
    assert oracle.row_error(got["out"], out) <= ATTENTION_TOLERANCE
    torch.testing.assert_close(got["lse"], lse.float(), atol=4e-3, rtol=0)


@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_run(backend, dtype, capsys):
    inputs = write_input(dtype)
    assert main([*RUN, "--backend", backend.name]) == 0
    assert f"sparse_attention.{backend.name}" in capsys.readouterr().out
    check_output(*inputs)


def test_run_takes_int64_and_a_bfloat16_sink(device):
    wide = {name: indexer_inputs()[name].long() for name in ("starts", "ends")}
    sink = attention_inputs()["sink"].bfloat16()
    indexer, attention = write_input(**wide, sink=sink)
    assert main([*RUN, "--device", device]) == 0
    check_output(indexer | wide, attention | {"sink": sink})


def test_run_causal_and_quantized(device):
    indexer, attention = write_input(starts=None, ends=None, **SCALES)
    assert main([*RUN, "--causal", "--quantize", "--device", device]) == 0
    for name in ("q", "k"):
        indexer[name], indexer[f"{name}_scale"] = fulmen.quantize(indexer[name])
    check_output(indexer | {"starts": None, "ends": torch.arange(86, 91)}, attention)


def test_run_without_pytorch():
    inputs = write_input(FP8)
    script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('fulmen')"
    assert "on cpu" in python("-c", script, *RUN)
    check_output(*inputs)


@pytest.fixture
def refusal(tmp_path, capsys):
    """Runs a command that must fail in one line and change no file, and returns the line."""

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}

    def run(*flags):
        (tmp_path / "out.safetensors").write_bytes(b"earlier results")
        before = files()
        assert main([*RUN, *flags]) == 1
        assert files() == before
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"kv": None}, [], "lacks kv"),
        ({"sinks": normal(8)}, [], "unknown tensors ['sinks']"),
        ({"ends": torch.arange(5).short()}, [], "ends: got I16"),
        ({"kv": normal(89, 576, dtype=BF16)}, [], "kv: expected S = 90 from index_k, got 89"),
        ({"q": normal(4, 8, 576, dtype=BF16)}, [], "q: expected T = 5 from index_q, got 4"),
        ({"q": normal(5, 8, 576)}, [], " kv: expected dtype f32, got bf16"),
        ({"index_q": normal()}, [], "index_q: expected 3 dimensions"),
        ({"index_k": normal(90, 64, dtype=BF16)}, [], "index_k: expected shape [S, D] with D = 32"),
        ({}, ["--causal"], "--causal: the file already holds ends"),
        ({}, ["--quantize"], "--quantize: the file already holds index_q_scale"),
        ({"dtype": FP8, **SCALES}, ["--quantize"], "--quantize: index_q: expected dtype"),
        ({}, ["--topk", "-1"], "topk: expected at least 0"),
        ({}, ["--value-dim", "600"], "value_dim at most D = 576"),
        ({}, ["--device", "cuda:99"], "--device: expected cpu"),
        ({}, ["--device", "cpu", "--backend", "sm90"], "not sm90"),
        ({}, ["-o", "./in.safetensors"], "is the input"),
        ({}, ["-o", "."], "not a regular file"),
        ({}, ["-o", "absent/out.safetensors"], "there is no folder"),
    ],
)
def test_run_refuses(refusal, changes, flags, cause):
    write_input(**changes)
    assert cause in refusal(*flags)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_run_refuses_a_link_to_the_input(refusal, link):
    write_input()
    link("in.safetensors", "alias")
    assert "is the input" in refusal("-o", "alias")


def test_run_refuses_unreadable_files(refusal):
    assert "No such file" in refusal()
    write_input()
    os.truncate("in.safetensors", 5000)
    assert "in.safetensors is not a safetensors file" in refusal()


def test_info_lists_every_back_end():
    text = python("-m", "fulmen", "info")
    assert f"fulmen {fulmen.__version__}" in text
    for device, names in fulmen.backends().items():
        assert f"{device}: {', '.join(names)}" in text


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_an_output_that_exists_keeps_its_mode(mode):
    write_input()
    output = Path("out.safetensors")
    output.write_text("old")
    output.chmod(mode)
    assert not main(RUN)
    assert output.stat().st_mode & 0o777 == mode
    assert "out" in load_file(output)
