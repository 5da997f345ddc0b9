"""The one way in which kernels are launched."""

from functools import cache
from typing import Any

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

# A workgroup has at most 1024 threads, and ROCm's warps have 64.
MAX_WARPS = 16 if torch.version.hip else 32


# On ROCm Triton also specialises a kernel on the sizes of its tensors, which the key below leaves out.
_DIRECT = not INTERPRETED and not torch.version.hip
_compiled: dict[tuple[Any, ...], tuple[Any, ...]] = {}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, num_warps: int = 4, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, a tensor. An empty grid runs nothing.

    `args` are the kernel's run-time arguments, in order. `constants` are its `tl.constexpr` ones, which come last in
    its signature, and Triton's own options. Triton's dispatch costs the host several times what the launch does, so it
    runs once for each form of call, and the compiled kernel is then launched directly.

    Annotate a kernel's integers as `tl.tensor`: with `int` they have 32 bits, and a stride of 1 is not seen as such.
    """
    if 0 in grid:
        return
    device = args[0].get_device()
    if not _DIRECT or device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            kernel[grid](*args, num_warps=min(num_warps, MAX_WARPS), **constants)
        return
    # The form holds all that Triton specialises on: types, alignment, and whether an integer is 1 or has 64 bits.
    form, values = [kernel.fn, device, num_warps, *constants.values()], []
    for arg in args:
        kind = type(arg)
        if kind is int:
            form.append(1 if arg == 1 else 2 * (arg & 15 == 0) + 4 * (not -0x80000000 <= arg <= 0x7FFFFFFF))
        elif arg is None or kind is float:
            form.append(kind)
        elif isinstance(arg, torch.Tensor):
            form.append(arg.dtype)
            arg = arg.data_ptr()
            form.append(arg & 15 == 0)
        else:  # a tensor descriptor
            form += arg.base.dtype, *arg.block_shape
        values.append(arg)
    known = _compiled.get(key := tuple(form))
    if known is None:
        compiled = kernel[grid](*args, num_warps=min(num_warps, MAX_WARPS), **constants)
        trailing = [constants[name] for name in kernel.arg_names[len(args) :]]
        _compiled[key] = compiled.run, compiled.function, compiled.packed_metadata, trailing
        return
    run, function, metadata, trailing = known
    stream = torch._C._cuda_getCurrentRawStream(device)
    run(*(*grid, 1, 1)[:3], stream, function, metadata, None, None, None, *values, *trailing)


@cache
def processors(device: torch.device) -> int:
    """How many programs run side by side: the size of a persistent grid."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


# Triton's own two helpers are wrapped for use inside kernels, which costs the host microseconds a call.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
