"""CUDA graphs on a CPU, with the same ways to be wrong.

A capture records ops and launches with the bare addresses of their tensors, and with every number from the host. It
allocates from an arena whose blocks are handed out again, as in a pool. A replay runs that record and no Python of the
model's. A CPU cannot run an op without values, so a capture computes in a shadow of the arena, which no replay reads.
"""

import ctypes
import weakref
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import GridExecutor

from liger_dist.graphs.pool import BLOCK, Pool
from liger_dist.ops import _attention

ARENA = 2**25
_recorders = []


def _at(address, size):
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _on(storage, like):
    return torch.empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())


class _Arena:
    def __init__(self):
        self.memory, self.free, self.top = np.full(2 * ARENA, 255, np.uint8), np.ones(ARENA // BLOCK, bool), 0
        self.shadow = self.memory.ctypes.data

    def allocate(self, size):
        count = -(-size // BLOCK)
        first = self.free.tobytes().index(b"\1" * count)
        self.free[first : first + count], self.top = False, max(self.top, (first + count) * BLOCK)
        storage = torch.from_numpy(self.memory[first * BLOCK :][:size]).untyped_storage()
        weakref.finalize(storage, self.free[first : first + count].fill, True)
        return storage

    def for_replays(self, storage, size):
        address = storage.data_ptr()
        return _at(address + ARENA * (0 <= address - self.shadow < ARENA), size)

    def baked(self, tensor):
        storage = tensor.untyped_storage()
        return (
            _on(self.for_replays(storage, storage.nbytes()).untyped_storage(), tensor)
            if tensor.numel()
            else tensor.detach()
        )


class _Recorder(TorchDispatchMode):
    def __init__(self, arena):
        super().__init__()
        self.arena, self.steps = arena, []

    def record(self, function, args, kwargs, results=()):
        self.steps.append((function, *tree_map_only(torch.Tensor, self.arena.baked, (args, kwargs, results))))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = {it.untyped_storage() for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)}
        result, fresh = op(*args, **(kwargs or {})), []

        def moved(tensor):
            if tensor.untyped_storage() in given or not tensor.numel():
                return tensor
            storage = self.arena.allocate(tensor.untyped_storage().nbytes())
            fresh.append(_on(storage, tensor))
            storage.copy_(tensor.untyped_storage())
            return fresh[-1].copy_(args[0]) if op is torch.ops.aten.empty_like.default else fresh[-1]

        result = tree_map_only(torch.Tensor, moved, result)
        if (fresh or op._schema.is_mutable) and "empty" not in op.name():
            self.record(op, args, kwargs or {}, tree_leaves(result) if fresh else ())
        return result


def _replay(steps):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for function, args, kwargs, places in steps:
            for place, found in zip(places, tree_leaves(function(*args, **kwargs)), strict=False):
                if isinstance(place, torch.Tensor):
                    place.copy_(found)


def _capture(pool, function):
    def cut():
        parts.append(recorder.steps)
        recorder.steps = []

    parts, recorder = [], _Recorder(pool.arena)
    _recorders.append(recorder)
    try:
        with torch.random.fork_rng([]), recorder:
            result = function(cut)
    finally:
        _recorders.pop()
    pool.bytes = pool.arena.top
    return [partial(_replay, steps) for steps in (*parts, recorder.steps)], result


def _launch(launch, executor, *args, **kwargs):
    with _disable_current_modes():  # the interpreter's own copies are no part of a layer
        if _recorders:
            _recorders[-1].record(partial(launch, executor), args, kwargs)
        return launch(executor, *args, **kwargs)


def _flash_forward(q, k, v, bounds, scale, causal, reach):
    """Like the kernel, it reads the bounds on the device, and leaves tokens beyond `longest` without a value."""
    (starts, key_starts, longest, _), places, keys = bounds, torch.arange(len(q)), torch.arange(len(k))
    documents, of_keys = (places[:, None] >= starts).sum(1), (keys[:, None] >= key_starts).sum(1)
    behind, groups = (places + (key_starts - starts)[documents])[:, None] - keys, q.shape[1] // k.shape[1]
    seen = (documents[:, None] == of_keys) & ((behind >= 0) | (not causal)) & (behind.abs() <= (reach or len(k)))
    with torch.autocast("cpu", enabled=False):
        scores = torch.einsum("qhd,khd->hqk", q.float(), k.float().repeat_interleave(groups, 1)) * scale
        scores = scores.masked_fill(~seen, -torch.inf)
        out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.float().repeat_interleave(groups, 1))
    beyond = places - starts[documents - 1] >= longest
    return out.masked_fill(beyond[:, None, None], torch.nan).to(q.dtype).contiguous(), scores.logsumexp(-1)


def _flash_backward(grad, q, k, v, out, lse, *pattern):
    with torch.enable_grad():
        inputs = [it.detach().requires_grad_() for it in (q, k, v)]
        grads = torch.autograd.grad(_flash_forward(*inputs, *pattern)[0], inputs, grad)
    unwritten = (torch.arange(len(k)) >= pattern[0][1][-1])[:, None, None]  # the keys of no document
    return grads[0], *(it.masked_fill(unwritten, torch.nan) for it in grads[1:])


def install(patch):
    """`patch` is `setattr`, or pytest's stand-in for that."""
    methods = {
        "device_type": "cpu",
        "_open": lambda pool: setattr(pool, "arena", _Arena()),
        "current_stream": staticmethod(lambda device: 0),
        "mark": staticmethod(lambda device: lambda: True),
        "capture": _capture,
        "refusing_waits": lambda pool: nullcontext(),
        "seconds": lambda pool, function: (function(), 0)[1],
        "take_over_cache": lambda pool: True,
        "_free": lambda pool: 2**40,
        "_reserved": lambda pool: 2**30,
        "words": lambda pool, it: pool.arena.for_replays(it, -(-it.nbytes() // BLOCK) * BLOCK).view(torch.int64),
    }
    for name, method in methods.items():
        patch(Pool, name, method)
    launch = GridExecutor.__call__
    patch(GridExecutor, "__call__", lambda *args, **kwargs: _launch(launch, *args, **kwargs))
    patch(_attention, "has_flash", lambda *_: True)
    patch(_attention, "flash_forward", _flash_forward)
    patch(_attention, "flash_backward", _flash_backward)
