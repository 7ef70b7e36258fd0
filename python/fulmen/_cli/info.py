"""Show the version, the devices and their back ends."""

import argparse
from pathlib import Path

import fulmen
from fulmen._core.devices import why_no_gpu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def execute(options: argparse.Namespace) -> None:
    print(f"fulmen {fulmen.__version__} in {Path(fulmen.__file__).parent}")
    for device, names in fulmen.backends().items():
        print(f"{device}: {', '.join(names) or 'no back end'}")
    if objection := why_no_gpu():
        print(f"no GPU: {objection}")
