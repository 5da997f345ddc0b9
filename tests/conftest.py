import gc
import importlib
import os
import pkgutil

import pytest
import torch

import tests.startup.sitecustomize  # noqa: F401

GPU = torch.cuda.is_available()

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.set_num_threads(1)

if not GPU:
    # Triton chooses its interpreter when a kernel is defined. Our ops read the variable again at each call, so one
    # process can then test both paths.
    os.environ["TRITON_INTERPRET"] = "1"
    for module in pkgutil.iter_modules(importlib.import_module("liger_dist_kernels").__path__):
        importlib.import_module(f"liger_dist_kernels.{module.name}")
    del os.environ["TRITON_INTERPRET"]

if not GPU and importlib.import_module("triton").__version__.startswith("3.6."):
    # Its interpreter reads a loop's bounds with `int(array)`, which NumPy 2.4 refuses. Later versions don't.
    _interpreter = importlib.import_module("triton.runtime.interpreter")
    _patch_tensor = _interpreter._patch_lang_tensor

    def _patch_index_too(tensor, scope):
        _patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    _interpreter._patch_lang_tensor = _patch_index_too


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the tests have imported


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
