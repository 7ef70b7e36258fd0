"""From the checkout to a wheel, to an installed package."""

import os
import site
from importlib.util import find_spec
from pathlib import Path

import pytest

import fulmen
from support import ROOT, python

MAIN_JOB = """
import fulmen, ml_dtypes, numpy
def ones(*shape):
    return numpy.ones(shape, ml_dtypes.bfloat16)
indices = fulmen.indexer_topk(ones(2, 4, 32), ones(9, 32), ones(2, 4), 3)
out, _ = fulmen.sparse_attention(ones(2, 4, 576), ones(9, 576), indices, scale=0.1)
assert indices.tolist() == [[0, 1, 2]] * 2 and (out == 1).all()
"""
MAPPED = """
def mapped(name):
    return {line.split()[-1] for line in open("/proc/self/maps") if name in line}
"""
THREADS_AND_FORK = """
import os, signal
def threads_after_a_call(count):
    torch.set_num_threads(count)
    assert (fulmen.topk(x, 1)[1][:, 0].numpy() == best).all()
    return len(os.listdir("/proc/self/task"))
import numpy
x = torch.from_numpy(numpy.random.default_rng(0).standard_normal((64, 65536), numpy.float32))
best = x.numpy().argmax(axis=1)
alone = threads_after_a_call(1)
assert threads_after_a_call(5) >= alone + 4
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if (fulmen.topk(x, 1)[1][:, 0].numpy() == best).all() else 1)
print(len(mapped("libgomp")), os.wait()[1])
"""

pytestmark = pytest.mark.packaging


def require(*modules):
    for module in modules:
        if not find_spec(module):
            pytest.skip(f"building needs {module}, from the test extra")


def install(wheel):
    target = wheel.parent / "installed"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", target, wheel)
    return target


def run_from(target, script):
    """With no compiler on the path. -S keeps an editable install's import hook out of the way."""
    path = os.pathsep.join([str(target), *site.getsitepackages()])
    environment = {"PYTHONPATH": path, "PATH": "", "OPENBLAS_NUM_THREADS": "1"}
    return python("-S", "-c", MAPPED + script, cwd=target.parent, env=environment).strip()


def test_a_wheel_built_from_the_sdist_runs_the_main_job(tmp_path):
    require("build", "scikit_build_core", "tvm_ffi")
    settings = ["-Ccmake.define.FULMEN_CUDA=OFF", "-Ccmake.build-type=Debug"]  # the quickest
    said = python("-m", "build", "--no-isolation", *settings, "--outdir", tmp_path, ROOT)
    assert "Fulmen: compiling the CPU kernels alone" in said
    target = install(*tmp_path.glob(f"fulmen-{fulmen.__version__}-cp310-abi3-*.whl"))
    loaded = run_from(target, MAIN_JOB + "print(*mapped('libfulmen'))")
    assert loaded == str(target / "fulmen/libfulmen.so.0")
    for name in ("py.typed", "_native.pyi", "compat/__init__.py", "../bin/fulmen"):
        assert (target / "fulmen" / name).is_file()
    assert not (target / "include").exists()


@pytest.fixture(scope="module")
def manylinux(tmp_path_factory):
    """The library under test, as `make wheel` packages it."""
    require("auditwheel", "build", "scikit_build_core", "tvm_ffi")
    folder = tmp_path_factory.mktemp("manylinux")
    library = Path(fulmen._native.__file__).with_name("libfulmen.so.0")
    python(ROOT / "tools/build_wheel.py", library, folder)
    return install(*folder.glob(f"fulmen-{fulmen.__version__}-cp310-abi3-manylinux*.whl"))


def test_the_manylinux_wheel_brings_its_own_libraries(manylinux):
    loaded = run_from(manylinux, MAIN_JOB + "print(*mapped('libfulmen'), *mapped('libgomp'))")
    assert loaded.split() == [
        str(manylinux / "fulmen" / name) for name in ("libfulmen.so.0", "libgomp.so.1")
    ]


@pytest.mark.parametrize("imports", ["fulmen, torch", "torch, fulmen"])
def test_the_manylinux_wheel_shares_pytorchs_threads_and_forks(manylinux, imports):
    assert run_from(manylinux, f"import {imports}" + THREADS_AND_FORK) == "1 0"
