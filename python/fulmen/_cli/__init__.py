"""The `fulmen` command."""

import argparse
import sys
from collections.abc import Sequence

import fulmen
from fulmen._cli import bench, info, run


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fulmen", description="Kernels for sparse-attention models.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"fulmen {fulmen.__version__}")
    commands = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    for name, module in {"run": run, "info": info, "bench": bench}.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    options = parser.parse_args(arguments)
    try:
        options.execute(options)
    except (MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        print(f"fulmen {options.name}: {cause}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
