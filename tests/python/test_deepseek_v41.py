"""The example of DeepSeek-V4.1's layers, which compares them with plain PyTorch."""

import runpy

import pytest
import torch

import fulmen
from support import ROOT


@pytest.fixture
def run(monkeypatch):
    folder = ROOT / "examples/deepseek_v41"
    monkeypatch.syspath_prepend(folder)
    with torch.random.fork_rng(devices=[]):
        yield runpy.run_path(str(folder / "__main__.py"))["main"]


def test_every_kind_of_layer_agrees(run, device):
    assert run(device, batch=2, prompt=61, new_tokens=24) == 0


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        ("paged_indexer_topk", {"candidates": None}),
        ("mhc_pre", {"previous_pre": None}),
        ("rope", {"inverse": False}),
    ],
)
def test_a_fault_is_noticed(run, monkeypatch, function, fault):
    right = getattr(fulmen, function)
    monkeypatch.setattr(fulmen, function, lambda *args, **kw: right(*args, **kw | fault))
    assert run("cpu", batch=1, prompt=61, new_tokens=1) == 1
