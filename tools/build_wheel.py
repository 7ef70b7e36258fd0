"""Packages a built libfulmen.so as a manylinux wheel.

usage: python tools/build_wheel.py LIBRARY OUTPUT_FOLDER

The wheel carries libgomp under its own name. auditwheel would rename it, and a process would then
have two OpenMP runtimes, of which torch.set_num_threads sets only PyTorch's.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command: str | Path) -> None:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(command, check=True, env=os.environ | {"PATH": path})


def main(library: str, output: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        relocated = shutil.copy(library, scratch)
        run("patchelf", "--set-rpath", "$ORIGIN", relocated)
        definitions = {"CUDA": "OFF", "BUILT_LIBRARY": relocated, "BUNDLE_OPENMP": "ON"}
        settings = [f"-Ccmake.define.FULMEN_{name}={value}" for name, value in definitions.items()]
        build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
        run(*build, *settings, "--outdir", scratch, ROOT)
        run("auditwheel", "repair", "--wheel-dir", output, *Path(scratch).glob("*.whl"))


if __name__ == "__main__":
    main(*sys.argv[1:])
