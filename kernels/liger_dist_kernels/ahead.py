"""Compile kernels side by side, before their first launch.

Triton compiles a kernel when it is first launched, so a step compiles them one after another. Inside `collecting()` a
launch runs nothing, and starts its compilation in a thread instead.
"""

import copy
import fcntl
import hashlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton import knobs
from triton.compiler import make_backend
from triton.runtime import cache as triton_cache
from triton.runtime import driver


class _Thread(threading.local):
    collecting = False


thread = _Thread()
_pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "liger-dist-compile")
# A GEMM in Gluon takes by far the longest, so it waits in no queue: with LoRA a step has 30 kernels.
_gluon_pool = ThreadPoolExecutor(3, "liger-dist-compile-gluon")
_jobs: dict[tuple[int, tuple[Any, ...]], Future[None]] = {}  # by device and `_key`


@contextmanager
def collecting() -> Iterator[None]:
    """For this thread. Whatever a kernel should have written holds anything."""
    thread.collecting = True
    try:
        yield
    finally:
        thread.collecting = False


def start(kernel: Any, device: int, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if (device, key := _key(kernel, args, keywords)) not in _jobs:
        first, pool = [hash_triton(), _build_driver(device)], _gluon_pool if kernel.is_gluon() else _pool
        # Taken here, in the order of the launches. Triton 3.6's hash of a kernel depends on which of the functions that
        # it calls were hashed before, so threads would each time file it under another name, and compile it again.
        name = hashlib.sha256(repr((kernel.cache_key, key)).encode()).hexdigest()
        _jobs[device, key] = pool.submit(_compile, first, kernel, device, name, [*map(_without_memory, args)], keywords)


@cache
def hash_triton() -> Future[Any]:
    """Triton hashes its 400 MB library before it looks in its cache: once, but with no lock, so each thread would."""
    return _pool.submit(getattr(triton_cache, "triton_key", str))


@cache
def _build_driver(device: int) -> Future[Any]:
    """Likewise, but no sooner than a step. It starts processes, whose pipes a data loader's fork would hold open."""

    def build() -> None:
        with torch.cuda.device(device):
            make_backend(driver.active.get_current_target()).hash()

    return _pool.submit(build)


def finish(kernel: Any, device: int, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether it was foreseen. What its job has raised is dropped: the launch compiles for itself, and raises that."""
    job = _jobs.get((device, _key(kernel, args, keywords))) if _jobs else None
    return job is not None and bool(wait([job]))


def _key(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """What Triton specialises on, for tensors that are aligned."""

    def kind(arg: Any, parameter: Any) -> Any:
        if type(arg) is int and not parameter.do_not_specialize:
            return arg == 1, arg % 16 == 0
        if hasattr(arg, "block_shape"):
            return arg.base.dtype, *arg.block_shape
        return arg.dtype if isinstance(arg, Tensor) else type(arg)

    return kernel.fn.__module__, kernel.fn.__name__, *map(kind, args, kernel.params), *keywords.values()


def _without_memory(arg: Any) -> Any:
    if isinstance(arg, Tensor):
        return arg.dtype
    if hasattr(arg, "block_shape"):  # a tensor descriptor
        arg = copy.copy(arg)
        arg.base = arg.base.new_empty(0)
    return arg


def _compile(first: list[Future[Any]], kernel: Any, device: int, name: str, args: list[Any], keywords: Any) -> None:
    wait(first)
    # One rank of a node compiles, and the others then find the result in the cache.
    with Path(knobs.cache.dir, f"{name}.lock").open("a") as lock, torch.cuda.device(device):
        fcntl.flock(lock, fcntl.LOCK_EX)
        kernel.warmup(*args, grid=(1,), **keywords)[1, 1, 1]  # taking a grid builds the launcher, and loads both
