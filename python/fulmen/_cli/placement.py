"""The flags that say where a command runs."""

import argparse
from importlib.util import find_spec

from fulmen import _native
from fulmen._core.arguments import integer
from fulmen._core.devices import backends, why_no_gpu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if one is usable)")
    parser.add_argument(
        "--backend", choices=_native.BACKENDS, default="auto", help="force a back end"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="CPU threads (default: all)")


def _why_pytorch_has_no_gpu() -> str | None:
    if find_spec("torch") is None:
        return "a GPU needs PyTorch, which is not installed"
    import torch

    return None if torch.cuda.is_available() else f"PyTorch {torch.__version__} finds no GPU"


def choose_device(options: argparse.Namespace) -> str:
    """The device that the flags ask for or imply, as `fulmen.backends()` names it."""
    if options.threads is not None:
        integer("--threads", options.threads, 1, 1024)
    present = backends()
    able = [
        device
        for device, names in present.items()
        if names and (options.backend == "auto" or options.backend in names)
    ]
    device: str | None = "cuda:0" if options.device == "cuda" else options.device
    if device is None:
        gpus = [name for name in able if name != "cpu"]
        use_gpu = gpus and ("cpu" not in able or not _why_pytorch_has_no_gpu())
        device = gpus[0] if use_gpu else "cpu"
    if device not in present:
        reason = f" ({why_no_gpu()})" if device.startswith("cuda") and len(present) == 1 else ""
        raise ValueError(f"--device: expected {' or '.join(present)}, got {device}{reason}")
    if device not in able:
        names = ", ".join(present[device]) or "no back end"
        raise ValueError(f"--backend: {device} runs {names}, not {options.backend}")
    if device != "cpu" and (objection := _why_pytorch_has_no_gpu()):
        raise ValueError(f"--device: {objection}")
    return device
