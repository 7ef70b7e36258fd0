import hypothesis
import pytest
import torch

import fulmen
from fulmen import _native
from support import EXAMPLES, Backend

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30
)
hypothesis.settings.load_profile("seeded")


def usable_devices():
    present = fulmen.backends()
    return present if torch.cuda.is_available() else {"cpu": present["cpu"]}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=[name for name in _native.BACKENDS if name != "auto"])
def backend(request):
    for device, names in usable_devices().items():
        if request.param in names:
            return Backend(request.param, device)
    pytest.skip(f"no device here runs the {request.param} back end")


@pytest.fixture(scope="session")
def gpu():
    if not usable_devices().get("cuda:0"):
        pytest.skip("no GPU here that both Fulmen and PyTorch can use")
    return "cuda:0"


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture(params=EXAMPLES)
def example(request):
    """Each operation, with valid arguments on the CPU."""
    return getattr(fulmen, request.param), EXAMPLES[request.param]()


@pytest.fixture(scope="session")
def portable_backend(backend):
    if backend.name == "sm90":
        pytest.skip("this operation has no Hopper kernel of its own")
    return backend
