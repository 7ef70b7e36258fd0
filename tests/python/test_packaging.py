"""From the checkout to an sdist, to a wheel, to an installed package."""

import os
import site
from importlib.util import find_spec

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
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libfulmen" in line})
"""


@pytest.mark.packaging
def test_a_wheel_built_from_the_sdist_runs_the_main_job(tmp_path):
    for module in ("build", "scikit_build_core", "tvm_ffi"):
        if not find_spec(module):
            pytest.skip(f"building needs {module}, from the test extra")
    settings = ["-Ccmake.define.FULMEN_CUDA=OFF", "-Ccmake.build-type=Debug"]  # the quickest
    python("-m", "build", "--no-isolation", *settings, "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob(f"fulmen-{fulmen.__version__}-cp310-abi3-*.whl")
    target = tmp_path / "installed"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", target, wheel)

    # -S keeps an editable install's import hook out of the way.
    path = os.pathsep.join([str(target), *site.getsitepackages()])
    loaded = python("-S", "-c", MAIN_JOB, cwd=tmp_path, env={"PYTHONPATH": path})
    assert loaded.strip() == str(target / "fulmen/libfulmen.so.0")
    for name in (
        "py.typed",
        "_native.pyi",
        "compat/__init__.py",
        "../bin/fulmen",
    ):
        assert (target / "fulmen" / name).is_file()
    assert not (target / "include").exists()
