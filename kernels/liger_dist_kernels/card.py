"""What a card can do, and the launch settings that fit it.

A kernel's settings are tuned on an H100. Only the compiler knows how much shared memory they take, and that differs
between cards and between releases of Triton. So a kernel that turns out too large is compiled again with less.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from triton import JITFunction
from triton.runtime import driver

Settings = dict[str, Any]  # a kernel's `tl.constexpr` arguments, and Triton's own options

_MOST_THREADS = 1024  # of a block, on every card


@cache
def generation(device: torch.device) -> int | None:
    """The major compute capability of an NVIDIA card: 8 for Ampere and Ada, 9 for Hopper. None on ROCm."""
    return None if torch.version.hip else torch.cuda.get_device_capability(device)[0]


@cache
def shared_memory(device: int) -> int:
    """The most bytes that a program may take."""
    return driver.active.utils.get_device_properties(device)["max_shared_mem"]


def fit(kernel: JITFunction, device: int, args: Sequence[object], tuned: Settings) -> Settings:
    """The first of `candidates` that fits `device`, which must be the current one. It is compiled, and not run.

    If none does, Triton raises, here or at the launch.
    """
    if not isinstance(kernel, JITFunction):  # the interpreter has no limits
        return tuned
    warps = min(tuned["num_warps"], _MOST_THREADS // driver.active.get_current_target().warp_size)
    for settings in candidates(tuned | {"num_warps": warps}):
        if kernel.warmup(*args, grid=(1,), **settings).metadata.shared <= shared_memory(device):
            break
    return settings


def candidates(settings: Settings) -> Iterator[Settings]:
    """These settings, and then ever smaller ones that run on the same grid.

    A kernel's stages are Triton's `num_stages`, or its own constant `STAGES`. Its constant `STEP`, if it has one, is
    how far a loop advances. The second stage hides the loads, so it stays until the steps have become short.
    Warps go last: fewer of them pass less at a time from one layout to another.
    """
    yield settings
    stages = "STAGES" if "STAGES" in settings else "num_stages"
    for name, least in ((stages, 2), ("STEP", 32), (stages, 1), ("STEP", 8), ("num_warps", 4)):
        while (value := settings.get(name, 0)) > least:
            settings = settings | {name: value - 1 if name == stages else value // 2}
            yield settings
