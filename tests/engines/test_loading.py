"""The engine's own loader, in a new process, with each value of the setting."""

import json
import os
import subprocess
import sys

import pytest

ENGINE = os.environ["ENGINE"]
# The loader, then a function that each part replaces.
PROGRAMS = {
    "vllm": (
        "from vllm.plugins import load_general_plugins as load",
        """
from vllm.models.deepseek_v32.attention import sparse_attn_indexer as indexer
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseImpl
from vllm.model_executor.kernels.linear import choose_scaled_mm_linear_kernel as linear
from vllm.model_executor.layers.quantization.fp8 import select_fp8_moe_backend as experts
attention = FlashMLASparseImpl._fp8_flash_mla_kernel
""",
    ),
    "sglang": (
        "from sglang.srt.plugins import load_plugins as load",
        """
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
indexer, attention = Indexer._get_topk_paged, DeepseekSparseAttnBackend._forward_fa3
linear, experts = Fp8LinearMethod.apply, FusedMoE.run_moe_core
""",
    ),
}
LOAD = """
import json, sys, torch
torch.cuda._lazy_init, start = lambda: sys.exit("started CUDA"), torch.cuda._lazy_init
before = set(sys.modules)
load()
torch.cuda._lazy_init = start
assert "fulmen.engines" in sys.modules
assert not [name for name in set(sys.modules) - before if name.startswith(("vllm", "sglang"))]
"""
REPORT = """
parts = {"indexer": indexer, "attention": attention, "linear": linear, "experts": experts}
print(json.dumps([name for name, part in parts.items() if "fulmen" in part.__code__.co_filename]))
"""


def run(*program, setting):
    # vLLM has plugins of its own, which do import its modules.
    environment = os.environ | {"FULMEN_PLUGIN": setting, "VLLM_PLUGINS": "fulmen"}
    command = [sys.executable, "-c", "\n".join(program)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def replaced(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("setting", "parts"),
    [
        ("", []),
        ("indexer,linear", ["indexer", "linear"]),
        ("attention,experts", ["attention", "experts"]),
    ],
)
def test_the_setting_chooses_the_parts(setting, parts):
    loader, imports = PROGRAMS[ENGINE]
    assert replaced(run(loader, LOAD, imports, REPORT, setting=setting)) == parts


def test_modules_that_were_imported_first_are_patched_too():
    loader, imports = PROGRAMS[ENGINE]
    result = run(loader, imports, LOAD, imports, REPORT, setting="experts, linear, all")
    assert replaced(result) == ["indexer", "attention", "linear", "experts"]


def test_another_version_is_left_alone():
    loader, imports = PROGRAMS[ENGINE]
    later = f"""
import importlib.metadata as metadata
version = metadata.version
metadata.version = lambda name: "9.9.9" if name == {ENGINE!r} else version(name)
"""
    result = run(loader, later, LOAD, imports, REPORT, setting="all")
    assert replaced(result) == []
    assert "Fulmen replaces nothing" in result.stdout + result.stderr


def test_an_unknown_part_is_named():
    result = run(PROGRAMS[ENGINE][0], LOAD, setting="indexer,norms")
    assert (
        "FULMEN_PLUGIN: expected a list of some of all, indexer, attention, linear" in result.stderr
    )
