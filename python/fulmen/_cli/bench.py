"""Time the kernels, check what they wrote, and compare them with PyTorch and installed peers."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from fulmen._cli import placement
from fulmen._core.arguments import integer

CHECKOUT_RESULTS = Path("bench/results")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prefixes", nargs="*", metavar="PREFIX", help="only the cases whose names start so")
    add("--list", action="store_true", help="list the cases and run nothing")
    add("--seed", type=int, default=0, help="of the shapes that the serve families draw")
    add("--no-baselines", action="store_true", help="time neither PyTorch nor the peers")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help=f"where to record the results (default: {CHECKOUT_RESULTS}, if it exists)",
    )
    add("--commit", help="the commit to record (default: git's, in a checkout of Fulmen)")
    placement.add_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    if find_spec("torch") is None:
        raise RuntimeError("the benchmark needs PyTorch, which is not installed")
    from fulmen._bench import cases, checkout, runner

    device = placement.choose_device(options)
    chosen = cases.choose(device, options.prefixes, integer("--seed", options.seed, 0))
    if options.list:
        for name, case in chosen.items():
            print(f"{name:44}{case}")
        return
    folder = options.output or (CHECKOUT_RESULTS if CHECKOUT_RESULTS.is_dir() else None)
    commit = options.commit or checkout.commit()
    bench = runner.Runner(
        device, options.backend, options.threads, not options.no_baselines, folder, commit
    )
    if failed := bench.run(chosen):
        raise RuntimeError(f"failed, and not recorded: {', '.join(failed)}")
