"""The entry points that vLLM and SGLang load. They do nothing until FULMEN_PLUGIN is set."""

import importlib
import importlib.metadata
import logging
import os

__all__ = ["register_sglang", "register_vllm"]

_PARTS = ("indexer", "attention", "linear", "experts")
# The parts whose kernels beat the engines' on average. The others have to be named.
_ALL = ("indexer", "attention")


def _chosen_parts() -> set[str]:
    setting = os.environ.get("FULMEN_PLUGIN", "")
    if setting in ("", "0"):
        return set()
    names = [name.strip() for name in setting.split(",")]
    parts = {part for name in names for part in (_ALL if name in ("all", "1") else [name])}
    if not parts.issubset(_PARTS):
        known = ", ".join(("all", *_PARTS))
        raise ValueError(f"FULMEN_PLUGIN: expected a list of some of {known}, got {setting!r}")
    return parts


def _register(engine: str, supported: str) -> None:
    parts = _chosen_parts()
    if not parts:
        return
    # The hooks stand in for private functions, whose meaning any release may change.
    version = importlib.metadata.version(engine)
    if version.partition("+")[0] != supported:
        logging.getLogger(f"{engine}.fulmen").warning(
            "Fulmen replaces nothing: it supports %s %s, and this is %s", engine, supported, version
        )
        return
    importlib.import_module(f"fulmen.engines._{engine}").install(parts)


def register_vllm() -> None:
    _register("vllm", "0.36.0")


def register_sglang() -> None:
    _register("sglang", "1.0.1")
