import atexit
import gc
import os

import pytest
import torch

import tests.startup.sitecustomize  # noqa: F401
from tests import interpreter

GPU = torch.cuda.is_available()

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.set_num_threads(1)
with torch.device("meta"):  # which notes torch's constructors once, and must not meet the `device` fixture's
    torch.empty(0)

if not GPU:
    interpreter.install()


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the tests have imported


def pytest_unconfigure():
    """Triton's bindings list all that is still frozen at exit as leaked, which buries pytest's summary."""
    atexit.unregister(gc.freeze)
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def triton_device(monkeypatch):
    """The device on which ops run their Triton kernels: the GPU, or the CPU through the interpreter."""
    if not GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cuda" if GPU else "cpu")


@pytest.fixture(params=["torch", "triton"])
def device(request, monkeypatch):
    """Runs a test on both paths. Fresh buffers hold NaN, which exposes what a kernel never wrote."""
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, _poisoned(getattr(owner, name)))
    return request.getfixturevalue("triton_device") if request.param == "triton" else torch.device("cpu")


def _poisoned(allocate):
    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if tensor.is_floating_point():
            tensor.detach().fill_(float("nan"))
        return tensor

    return poisoned
