"""Puts a function of ours in the place of an engine's, which keeps the calls that ours declines."""

import functools
import importlib.abc
import importlib.util
import logging
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

import fulmen

Function = Callable[..., Any]


class Declined(Exception):
    """Leaves a call to the engine. A replacement raises it before it writes anything."""


def decline_if(condition: object, mode: str | None) -> None:
    """`mode` is for the log, or None for a call that computes nothing."""
    if condition:
        raise Declined(mode)


def require_class(instance: object, name: str) -> None:
    """Subclasses serve other models and devices, and give the same methods other meanings."""
    if type(instance).__name__ != name:
        raise Declined(type(instance).__name__)


@functools.cache
def _has_tuned_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or "sm90" in fulmen.backends().get(str(device), ())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_supported(device: torch.device) -> bool:
    """Dynamo would trace through the cache, into the extension."""
    return _has_tuned_kernels(device)


def require_device(tensor: torch.Tensor) -> None:
    """On other GPUs the engines' kernels are the faster, and some caches have other formats."""
    if not _is_supported(tensor.device):
        raise Declined(f"{tensor.device}, which is not Hopper or has no kernels in this build")


@functools.cache
def _log_once(engine: str, level: int, message: str) -> None:
    logging.getLogger(f"{engine}.fulmen").log(level, message)


def standing_in(replacement: Function, original: Function, module: str, name: str) -> Function:
    engine = module.partition(".")[0]

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def log(level: int, message: str) -> None:
        """Runs while Dynamo traces, and stays out of its graph."""
        _log_once(engine, level, message)

    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        try:
            result = replacement(*args, **kwargs)
        except Declined as declined:
            if mode := declined.args[0]:
                log(logging.WARNING, f"Fulmen leaves {name} to {engine} for {mode}")
        else:
            log(logging.INFO, f"Fulmen runs {name}")
            return result
        return original(*args, **kwargs)

    return hook


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name not in self.actions or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            for action in self.actions[name]:
                action(module)

        spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]


_after_import = _AfterImport()
sys.meta_path.insert(0, _after_import)


def when_imported(module: str, action: Callable[[ModuleType], None]) -> None:
    """Engines load plugins in every process, and importing their kernels there may start CUDA."""
    if module in sys.modules:
        action(sys.modules[module])
    else:
        _after_import.actions.setdefault(module, []).append(action)


def replace(module: str, path: str, replacement: Function, label: str | None = None) -> None:
    """`path` is a name in `module`, or Class.method. The log has that, or else `label`."""
    class_name, _, name = path.rpartition(".")

    def patch(imported: ModuleType) -> None:
        owner = getattr(imported, class_name) if class_name else imported
        original = getattr(owner, name)
        setattr(owner, name, standing_in(replacement, original, module, label or path))

    when_imported(module, patch)
