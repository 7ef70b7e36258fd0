"""What needs no engine. `make test-engines` tests the plugins inside the real ones."""

import importlib
import importlib.metadata

import pytest

from fulmen import engines

REGISTER = {"vllm": engines.register_vllm, "sglang": engines.register_sglang}


@pytest.mark.parametrize("engine", REGISTER)
def test_a_plugin_does_nothing_until_it_is_turned_on(monkeypatch, engine):
    monkeypatch.delenv("FULMEN_PLUGIN", raising=False)
    installed = []
    hooks = importlib.import_module(f"fulmen.engines._{engine}")
    monkeypatch.setattr(hooks, "install", installed.append)
    REGISTER[engine]()
    assert not installed


@pytest.mark.parametrize(
    ("engine", "version", "parts"),
    [
        ("vllm", "0.36.0+cu129", [{"indexer"}]),
        ("vllm", "0.36.1", []),
        ("sglang", "1.0.1", [{"indexer"}]),
        ("sglang", "1.0.1.post1", []),
    ],
)
def test_only_the_supported_version_is_patched(monkeypatch, caplog, engine, version, parts):
    installed = []
    hooks = importlib.import_module(f"fulmen.engines._{engine}")
    monkeypatch.setattr(hooks, "install", installed.append)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    monkeypatch.setenv("FULMEN_PLUGIN", "indexer")
    REGISTER[engine]()
    assert installed == parts
    assert (version in caplog.text) == (not parts)


@pytest.mark.parametrize(
    ("setting", "parts"),
    [
        ("all", {"indexer", "attention"}),
        ("1", {"indexer", "attention"}),
        ("all, experts", {"indexer", "attention", "experts"}),
        ("linear", {"linear"}),
    ],
)
def test_the_slower_parts_have_to_be_named(monkeypatch, setting, parts):
    installed = []
    monkeypatch.setattr("fulmen.engines._vllm.install", installed.append)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.36.0")
    monkeypatch.setenv("FULMEN_PLUGIN", setting)
    engines.register_vllm()
    assert installed == [parts]


def test_an_unknown_part_is_refused(monkeypatch):
    monkeypatch.setenv("FULMEN_PLUGIN", "indexer,norms")
    with pytest.raises(ValueError, match=r"FULMEN_PLUGIN: .* got 'indexer,norms'"):
        engines.register_vllm()
