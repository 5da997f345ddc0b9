"""Compile kernels side by side, before their first launch.

Triton compiles a kernel when it is first launched, so a step compiles them one after another. Inside `collecting()` a
launch runs nothing, and starts its compilation in a thread instead.
"""

import copy
import fcntl
import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from triton import knobs
from triton.compiler import make_backend
from triton.runtime import build, driver
from triton.runtime import cache as triton_cache

from liger_dist_kernels import card

# Seconds for which to wait for another's compilation. A process that was stopped keeps its locks.
_PATIENCE = 120


# Of a kernel, its device, its arguments and its settings. It returns whether the launch is to be left out.
Interceptor = Callable[[Any, int, tuple[Any, ...], dict[str, Any]], bool]


class _Thread(threading.local):
    intercept: Interceptor | None = None


def _new_pools() -> tuple[ThreadPoolExecutor, ThreadPoolExecutor]:
    """A GEMM in Gluon takes by far the longest, so it waits in no queue behind the other kernels."""
    threads = min(os.cpu_count() or 1, 16)
    return ThreadPoolExecutor(threads, "liger-dist-compile"), ThreadPoolExecutor(3, "liger-dist-compile-gluon")


thread = _Thread()
_pool, _gluon_pool = _new_pools()
_jobs: dict[tuple[int, tuple[Any, ...]], Future[None]] = {}  # by device and `_key`


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Show it each launch of this thread first."""
    before, thread.intercept = thread.intercept, interceptor
    try:
        yield
    finally:
        thread.intercept = before


def collecting() -> AbstractContextManager[None]:
    """For this thread. Whatever a kernel should have written holds anything."""

    def only_compile(kernel: Any, device: int, args: tuple[Any, ...], settings: dict[str, Any]) -> bool:
        start(kernel, device, args, settings)
        return True

    return intercepting(only_compile)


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
    """Likewise, but only for a job. It starts processes, so a fork must wait for it: see `_finish_all`."""

    def set_up() -> None:
        with torch.cuda.device(device):
            make_backend(driver.active.get_current_target()).hash()

    return _pool.submit(set_up)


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
    with _one_rank_at_a_time(name), torch.cuda.device(device):
        settings = card.fit(kernel, device, args, keywords)
        kernel.warmup(*args, grid=(1,), **settings)[1, 1, 1]  # taking a grid builds the launcher, and loads both


@contextmanager
def _one_rank_at_a_time(name: str) -> Iterator[None]:
    """One rank of a node compiles, and the others then find the result in the cache. Without the lock each compiles.

    A record lock belongs to the process and ends with it, whereas a forked child would keep a `flock`. It is polled,
    since the system takes two ranks whose threads wait for different kernels for a deadlock.
    """
    deadline = time.monotonic() + _PATIENCE
    with Path(knobs.cache.dir, f"{name}.lock").open("a") as file:
        with suppress(OSError):  # this file system has no locks
            while time.monotonic() < deadline:
                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except (BlockingIOError, PermissionError):
                    time.sleep(0.01)
        yield


def _finish_all() -> None:
    """A job starts processes, and would wait for ever on a pipe of theirs that a forked data worker holds open."""
    wait([*_jobs.values()], _PATIENCE)


def _forget_threads() -> None:
    """A forked child has none of the threads, so their work would never end there."""
    global _pool, _gluon_pool
    _pool, _gluon_pool = _new_pools()
    _jobs.clear()
    hash_triton.cache_clear()
    _build_driver.cache_clear()


def _loaded_apart(load: Callable[[str, str], ModuleType]) -> Callable[[str, str], ModuleType]:
    """Triton 3.6 gives the launchers of all kernels one name. Python fills an extension that it has loaded before into
    the module of that name, from which another thread may be about to take its own launcher."""
    lock = threading.Lock()

    def load_apart(name: str, path: str) -> ModuleType:
        with lock:
            sys.modules.pop(name, None)
            return load(name, path)

    return load_apart


if hasattr(build, "_load_module_from_path"):  # later releases have one launcher for all
    build._load_module_from_path = _loaded_apart(build._load_module_from_path)
os.register_at_fork(before=_finish_all, after_in_child=_forget_threads)
