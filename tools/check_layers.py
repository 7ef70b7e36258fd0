"""Checks that each family, in C and in Python, uses only the families that USES gives it.

usage: python tools/check_layers.py [ROOT]
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PLATFORMS = ["cpu", "gpu", "sm90"]

# A layer may use core, what it lists, and what those may use. It lists only earlier ones, so there
# is no cycle.
USES = {
    "core": [],
    "cpu": [],
    "gpu": [],
    "sm90": ["gpu"],
    "quant": PLATFORMS,
    "topk": PLATFORMS,
    "kv_cache": PLATFORMS,
    "tensor": PLATFORMS,
    "gemm": ["quant"],
    "layer": ["gemm", "kv_cache"],
    "indexer": ["quant", "topk", "kv_cache"],
    "attention": ["indexer"],
    "moe": ["gemm", "topk"],
    "train": ["indexer"],
    "exchange": ["moe"],
}

ALLOWED: dict[str, set[str]] = {}
for layer, listed in USES.items():
    ALLOWED[layer] = {"core", layer}.union(*(ALLOWED[other] for other in listed))

Use = tuple[Path, str, str]  # a file, its layer, and a layer that it uses


def c_uses(src: Path) -> Iterator[Use]:
    for path in sorted(src.rglob("*")):
        if path.suffix in (".c", ".h", ".cu", ".cuh"):
            layer = path.relative_to(src).parts[0]
            yield path, layer, layer
            for header in re.findall(r'^\s*#\s*include "(.+)"', path.read_text(), re.MULTILINE):
                beside = (path.parent / header).resolve()
                found = beside.relative_to(src) if beside.exists() else Path(header)
                yield path, layer, found.parts[0]


def python_layer(name: list[str]) -> str:
    """Of a dotted name, without its leading `fulmen`."""
    if name[0] == "_ops":
        return name[1]
    return {"_core": "core", "_native": "core", "_operand": "quant"}.get(name[0], name[0])


def imported_names(path: Path, package: list[str]) -> Iterator[list[str]]:
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from ([*base, *module, alias.name] for alias in node.names)


def python_uses(package: Path) -> Iterator[Use]:
    paths = [*package.glob("_core/**/*.py"), *package.glob("_ops/**/*.py"), package / "_operand.py"]
    for path in sorted(set(paths) - {package / "_ops/__init__.py"}):
        own = list(path.relative_to(package.parent).with_suffix("").parts)
        layer = python_layer(own[1:])
        yield path, layer, layer
        for name in imported_names(path, own[:-1]):
            if name[0] == "fulmen":
                yield path, layer, python_layer(name[1:] or ["the whole package"])


def faults(root: Path) -> Iterator[str]:
    for path, layer, used in dict.fromkeys(
        [*c_uses(root / "src"), *python_uses(root / "python/fulmen")]
    ):
        if layer not in ALLOWED:
            yield f"{path.relative_to(root)}: {layer} is no layer"
        elif used not in ALLOWED[layer]:
            yield f"{path.relative_to(root)}: {layer} may not use {used}"


if __name__ == "__main__":
    tree = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1]
    sys.exit("\n".join(faults(tree.resolve())) or None)
