"""`tools/test-engine` runs these tests, in an environment that holds one engine and no GPU."""

import logging
import os

import pytest
import torch

os.environ |= {
    "FULMEN_PLUGIN": "all,linear,experts",
    # The engines' Triton kernels build metadata and convert indices. They run in the interpreter,
    # and vLLM keeps Triton without a GPU only if the GPUs are hidden.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_TARGET_DEVICE": "cpu",
}
pytest_plugins = ["vllm_kit"] if os.environ["ENGINE"] == "vllm" else []


@pytest.fixture(autouse=True)
def _as_in_a_worker():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


@pytest.fixture
def log(caplog):
    """Returns the plugin's lines so far, as if this test made the process's first calls."""
    from fulmen.engines._hooks import _log_once

    _log_once.cache_clear()
    for engine in ("vllm", "sglang"):
        caplog.set_level(logging.INFO, f"{engine}.fulmen")
    return lambda: [line.message for line in caplog.records if line.name.endswith(".fulmen")]
