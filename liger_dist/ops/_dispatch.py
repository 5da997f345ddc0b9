"""Which path an op takes."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

_KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def on_triton(x: Tensor) -> bool:
    """Whether `x` goes to the Triton kernels. They compute in fp32, so float64 always takes the PyTorch path."""
    return x.dtype in _KERNEL_DTYPES and (x.is_cuda or runs_kernels(x))


def runs_kernels(x: Tensor) -> bool:
    """Whether the device of `x` does: a GPU, or the CPU under Triton's interpreter."""
    return x.is_cuda or (x.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")


@cache
def kernels(name: str) -> ModuleType:
    """A module of `liger_dist_kernels`, imported on first use so that `import liger_dist` loads no Triton."""
    return import_module(f"liger_dist_kernels.{name}")


def math_dtype(x: Tensor) -> torch.dtype:
    """The type in which the PyTorch paths compute."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


# `torch.compiler.disable`, in the form that waits for the first call to import the compiler, and with it Triton.
never_compiled = torch._disable_dynamo
