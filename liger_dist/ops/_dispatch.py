"""Which path an op takes."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from liger_dist.config import plain

_Function = TypeVar("_Function", bound=Callable[..., Any])
KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_NOTHING = nullcontext()


def on_triton(x: Tensor) -> bool:
    """Whether `x` goes to the Triton kernels. They compute in fp32, so float64 always takes the PyTorch path."""
    return x.dtype in KERNEL_DTYPES and (x.is_cuda or (x.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"))


def runs_kernels(x: Tensor) -> bool:
    """Whether the device of `x` does: a GPU, or the CPU under Triton's interpreter."""
    return x.is_cuda or (x.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")


@cache
def kernels(name: str) -> ModuleType:
    """A module of `liger_dist_kernels`, imported on first use so that `import liger_dist` loads no Triton."""
    return import_module(f"liger_dist_kernels.{name}")


def prepare_compiler() -> None:
    """In a process that uses a GPU, start what Triton must do before any kernel, whatever its shapes."""
    if torch.cuda.is_initialized():
        kernels("ahead").hash_triton()


def compile_ahead(run: Callable[[], None], device: torch.device) -> None:
    """Start to compile the kernels that `run` launches, and launch none.

    It runs in a thread of its own, outside the caller's autocast, hooks and dispatch modes, and its backward too.
    """

    def collect() -> None:
        in_this_thread = torch.autograd.set_multithreading_enabled(False)
        with in_this_thread, torch.cuda.device(device), torch.random.fork_rng([device]), kernels("ahead").collecting():
            run()

    if device.type == "cuda":
        with ThreadPoolExecutor(1) as thread:
            thread.submit(collect).result()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The type in which autocast multiplies on the device of `x`, if it is on."""
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and not x.is_meta else None


def math_dtype(x: Tensor) -> torch.dtype:
    """The type in which the PyTorch paths compute."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def plain_numbers(function: _Function) -> _Function:
    """Let a public function take NumPy's numbers, and any other library's, as the numbers that they are."""

    @wraps(function)
    def converted(*args: Any, **kwargs: Any) -> Any:
        given = [value if isinstance(value, Tensor) else plain(value) for value in args]
        return function(*given, **{key: plain(value) for key, value in kwargs.items()})

    return cast(_Function, converted)


def without_autocast(tensor: Tensor) -> Any:
    return _NOTHING if autocast_dtype(tensor) is None else torch.autocast(tensor.device.type, enabled=False)
