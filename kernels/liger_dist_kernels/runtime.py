"""The one way in which kernels are launched."""

from functools import cache
from typing import Any

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

# A workgroup has at most 1024 threads, and ROCm's warps have 64.
MAX_WARPS = 16 if torch.version.hip else 32


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, num_warps: int = 4, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, a tensor. An empty grid runs nothing.

    `args` are the kernel's run-time arguments, in order. `constants` are its `tl.constexpr` ones, which come last in
    its signature, and Triton's own options.
    """
    if 0 in grid:
        return
    with torch.cuda.device(args[0].get_device()):
        kernel[grid](*args, num_warps=min(num_warps, MAX_WARPS), **constants)


@cache
def processors(device: torch.device) -> int:
    """How many programs run side by side: the size of a persistent grid."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


# Triton's own two helpers are wrapped for use inside kernels, which costs the host microseconds a call.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
