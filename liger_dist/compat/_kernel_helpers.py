"""`liger_kernel.ops.utils`, as far as Axolotl's own kernels use it. Only the stand-in serves it."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import torch
import triton
import triton.language as tl
from packaging.version import Version

torch_to_triton_dtype = {getattr(torch, name): getattr(tl, name) for name in ("float32", "float16", "bfloat16")}
_WIDEST = 65536


def calculate_settings(n: int) -> tuple[int, int]:
    """The block and the number of warps, for a kernel that holds a whole row of `n` elements."""
    if n > _WIDEST:
        raise RuntimeError(f"a row of {n} elements does not fit into one block, which holds {_WIDEST}")
    block = triton.next_power_of_2(n)
    warps = 4 * 2 ** sum(block >= size for size in (2048, 8192, 32768))
    return block, min(warps, 16) if torch.version.hip else warps


def compare_version(package: str, operator: Callable[[Version, Version], bool], target: str) -> bool:
    try:
        return operator(Version(import_module(package).__version__), Version(target))
    except ImportError:
        return False


def ensure_contiguous(fn: Callable[..., Any]) -> Callable[..., Any]:
    def packed(value: object) -> object:
        return value.contiguous() if isinstance(value, torch.Tensor) else value

    @wraps(fn)
    def call(*args: object, **kwargs: object) -> Any:
        return fn(*map(packed, args), **{name: packed(value) for name, value in kwargs.items()})

    return call
