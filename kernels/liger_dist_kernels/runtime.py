"""How kernels are launched: `launch` for any call, and `Launch` for one that a model repeats."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
import triton
from torch import Tensor

from liger_dist_kernels import ahead, card

INTERPRETED: bool = triton.knobs.runtime.interpret

# Private names of torch's. Without them, or a compiled kernel's metadata, each launch goes through Triton's dispatch.
_device: Any = getattr(torch._C, "_cuda_getDevice", None)
_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
# On ROCm Triton also specialises a kernel on the sizes of its tensors, which the keys below leave out.
_DIRECT = not INTERPRETED and not torch.version.hip and None not in (_device, _stream)

# Triton's launcher, and the arguments that it takes before and after the kernel's run-time ones.
_Compiled = tuple[Any, tuple[Any, ...], tuple[Any, ...]]
_compiled: dict[tuple[Any, ...], _Compiled] = {}
_fitted: dict[tuple[Any, ...], card.Settings] = {}

# For a function that builds a `Launch` from sizes. It is bounded because lengths change from batch to batch.
by_sizes = lru_cache(maxsize=256)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, num_warps: int = 4, **constants: Any) -> _Compiled | None:
    """Run `kernel` on the device of its first argument, a tensor. An empty grid runs nothing.

    `args` are the kernel's run-time arguments, in order. `constants` are its `tl.constexpr` ones, which come last in
    its signature, and Triton's own options. Triton's dispatch costs the host several times what the launch does, so it
    runs once for each form of call, and the compiled kernel is then launched directly. That kernel is returned.
    Give the settings that are best on an H100: `card.fit` cuts them down for a card that has less.

    Annotate a kernel's integers as `tl.tensor`: with `int` they have 32 bits, and a stride of 1 is not seen as such.
    """
    if 0 in grid:
        return None
    device = args[0].get_device()
    # The form holds all that Triton specialises on: types, alignment, and whether an integer is 1 or has 64 bits.
    form, values = list[Any](), []
    for arg in args:
        kind = type(arg)
        if kind is int:
            form.append(1 if arg == 1 else 2 * (arg & 15 == 0) + 4 * (not -0x80000000 <= arg <= 0x7FFFFFFF))
        elif arg is None or kind is float:
            form.append(kind)
        elif isinstance(arg, Tensor):
            form.append(arg.dtype)
            arg = arg.data_ptr()
            form.append(arg & 15 == 0)
        else:  # a tensor descriptor
            form += arg.base.dtype, *arg.block_shape
        values.append(arg)
    known = _compiled.get(key := (kernel.fn, device, num_warps, *constants.values(), *form))
    if known is None or ahead.thread.intercept or device != _device():
        settings = constants | {"num_warps": num_warps}
        if ahead.thread.intercept and ahead.thread.intercept(kernel, device, args, settings):
            return None
        ahead.finish(kernel, device, args, settings)
        with torch.cuda.device(device):
            settings = _fitted[key] = _fitted.get(key) or card.fit(kernel, device, args, settings)
            compiled = kernel[grid](*args, **settings)
        if not _DIRECT or not hasattr(compiled, "packed_metadata"):
            return None
        trailing = tuple(settings[name] for name in kernel.arg_names[len(args) :])
        known = _compiled[key] = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None), trailing
    else:
        run, leading, trailing = known
        run(*(*grid, 1, 1)[:3], _stream(device), *leading, *values, *trailing)
    return known


class Launch:
    """A call of `launch` in which all is fixed but the tensors, which come first in the kernel's signature.

    Only their types and addresses are looked at again, which halves the host's time. A call's `own` numbers follow
    them. The kernel must annotate those as `tl.int64`, and not be specialised on them.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *numbers: float | None, **constants: Any) -> None:
        self._kernel, self.grid, self._numbers, self._constants = kernel, (*grid, 1, 1)[:3], numbers, constants
        self._aligned: dict[tuple[Any, ...], _Compiled] = {}

    def __call__(self, *tensors: Any, own: Sequence[int] = ()) -> None:
        device, low_bits = tensors[0].get_device(), 0
        form: list[Any] = [device]
        addresses: list[int | None] = []
        for tensor in tensors:
            if tensor is None:
                form.append(None)
                addresses.append(None)
            else:
                form.append(tensor.dtype)
                addresses.append(address := tensor.data_ptr())
                low_bits |= address & 15
        known = self._aligned.get(tuple(form))
        if known is not None and not low_bits and device == _device() and not ahead.thread.intercept:
            run, leading, trailing = known
            run(*self.grid, _stream(device), *leading, *addresses, *own, *trailing)
            return
        known = launch(self._kernel, self.grid, *tensors, *own, *self._numbers, **self._constants)
        if known is not None and not low_bits:
            self._aligned[tuple(form)] = known[0], known[1], self._numbers + known[2]


def has_wide_tiles(x: Tensor) -> bool:
    """Whether tiles of its type may be large: it has 16 bits, and its card has Ampere's shared memory or more."""
    return x.element_size() == 2 and (INTERPRETED or card.shared_memory(x.get_device()) >= 96 * 1024)


@cache
def multiprocessors(device: torch.device) -> int:
    """How many programs run side by side: the size of a persistent grid."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


# Triton's own two helpers are wrapped for use inside kernels, which costs the host microseconds a call.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
