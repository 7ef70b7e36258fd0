"""Select each query's top-k keys with the indexer, then attend to them."""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import fulmen
from fulmen._cli import placement
from fulmen._core.files import write_atomically

Tensors = dict[str, Any]

REQUIRED = ("index_q", "index_k", "index_weights", "q", "kv")
OPTIONAL = ("index_q_scale", "index_k_scale", "starts", "ends", "sink")
DTYPES = {
    "F32": "float32",
    "BF16": "bfloat16",
    "F16": "float16",
    "F8_E4M3": "float8_e4m3fn",
    "I32": "int32",
    "I64": "int64",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "IN holds index_q [T, Hi, Di], index_k [S, Di], index_weights [T, Hi], q [T, H, D] and "
        "kv [S, D], and may hold index_q_scale [T, Hi], index_k_scale [S], starts [T], ends [T] "
        "and sink [H]. OUT gets indices [T, topk], out [T, H, value_dim] and lse [T, H]."
    )
    add = parser.add_argument
    add("input", type=Path, metavar="IN", help="a safetensors file")
    add("-o", "--output", type=Path, metavar="OUT", required=True, help="the file to write")
    add("--topk", type=int, default=2048, metavar="K", help="keys for each query (default: 2048)")
    add("--scale", type=float, required=True, help="multiplies the attention logits")
    add("--value-dim", type=int, default=512, metavar="V", help="width of out (default: 512)")
    add("--causal", action="store_true", help="the queries are the last T of the S positions")
    add("--quantize", action="store_true", help="quantize index_q and index_k to FP8 first")
    placement.add_arguments(parser)


def _check_output(output: Path, source: Path) -> None:
    if not output.resolve().parent.is_dir():
        raise ValueError(f"--output: there is no folder {output.resolve().parent}")
    if output.exists() and not output.is_file():
        raise ValueError(f"--output: {output} is not a regular file")
    if output.exists() and output.samefile(source):
        raise ValueError(f"--output: {output} is the input")


def _read(path: Path) -> Tensors:
    # safetensors.numpy cannot load FP8.
    try:
        entries = dict(safetensors.deserialize(path.read_bytes()))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from None
    if missing := [name for name in REQUIRED if name not in entries]:
        raise ValueError(f"{path} lacks {', '.join(missing)}; it holds {sorted(entries)}")
    # A misspelt optional tensor would change the result without a word.
    if unknown := sorted(entries.keys() - {*REQUIRED, *OPTIONAL}):
        raise ValueError(f"{path} holds unknown tensors {unknown}; optional: {', '.join(OPTIONAL)}")
    tensors = {}
    for name, entry in entries.items():
        if entry["dtype"] not in DTYPES:
            raise TypeError(f"{name}: got {entry['dtype']}, but run takes {', '.join(DTYPES)}")
        tensors[name] = np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return tensors


def _check_sizes(tensors: Tensors) -> None:
    """What neither operation can see, since each gets only its own tensors."""
    for name, twin, ndim, size in (("q", "index_q", 3, "T"), ("kv", "index_k", 2, "S")):
        for checked in (twin, name):
            if tensors[checked].ndim != ndim:
                shape = list(tensors[checked].shape)
                raise ValueError(f"{checked}: expected {ndim} dimensions, got shape {shape}")
        expected, got = len(tensors[twin]), len(tensors[name])
        if got != expected:
            raise ValueError(f"{name}: expected {size} = {expected} from {twin}, got {got}")


def _causal_ends(tensors: Tensors) -> Any:
    queries, keys = len(tensors["q"]), len(tensors["kv"])
    if "ends" in tensors:
        raise ValueError("--causal: the file already holds ends")
    if queries > keys:
        raise ValueError(f"--causal: expected T at most S = {keys}, got T = {queries}")
    return np.arange(keys - queries + 1, keys + 1, dtype=np.int32)


def _quantize(tensors: Tensors, threads: int | None) -> None:
    for name in ("index_q", "index_k"):
        if f"{name}_scale" in tensors:
            raise ValueError(f"--quantize: the file already holds {name}_scale")
        try:
            tensors[name], tensors[f"{name}_scale"] = fulmen.quantize(
                tensors[name], threads=threads
            )
        except ValueError as error:
            raise ValueError(f"--quantize: {name}: {str(error).split(': ', 2)[-1]}") from None


def _attend(tensors: Tensors, options: argparse.Namespace) -> tuple[Tensors, list[str]]:
    """The results, and the kernels that gave them."""
    where = {"backend": options.backend, "threads": options.threads}

    def select() -> Any:
        return fulmen.indexer_topk(
            tensors["index_q"],
            tensors["index_k"],
            tensors["index_weights"],
            options.topk,
            q_scale=tensors.get("index_q_scale"),
            k_scale=tensors.get("index_k_scale"),
            starts=tensors.get("starts"),
            ends=tensors.get("ends"),
            **where,
        )

    def attend() -> Any:
        return fulmen.sparse_attention(
            tensors["q"],
            tensors["kv"],
            indices,
            scale=options.scale,
            value_dim=options.value_dim,
            sink=tensors.get("sink"),
            **where,
        )

    try:
        indices = select()
    except ValueError as error:
        in_file_names = re.sub(r"\b([qk](_scale)?|weights)\b", r"index_\1", str(error))
        raise ValueError(in_file_names) from None
    out, lse = attend()
    kernels = [fulmen.plan(step).kernel for step in (select, attend)]
    return {"indices": indices, "out": out, "lse": lse}, kernels


def execute(options: argparse.Namespace) -> None:
    _check_output(options.output, options.input)
    tensors = _read(options.input)
    _check_sizes(tensors)
    if options.causal:
        tensors["ends"] = _causal_ends(tensors)
    device = placement.choose_device(options)
    if device != "cpu":
        from fulmen._core.convert import to_numpy, to_torch

        tensors = {name: to_torch(array, device) for name, array in tensors.items()}
    if options.quantize:
        _quantize(tensors, options.threads)
    results, kernels = _attend(tensors, options)
    if device != "cpu":
        results = {name: to_numpy(tensor) for name, tensor in results.items()}
    write_atomically(options.output, safetensors.numpy.save(results))
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in results.items())
    print(f"{options.output}: {shapes}; {' and '.join(kernels)} on {device}")
