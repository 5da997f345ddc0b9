"""Save and restore what some modules' code may read: for a recompute, which repeats its first run, and for a probe."""

import logging
import pickle
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, filterfalse
from operator import is_
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from liger_dist._internals.autograd import version
from liger_dist._internals.engines import is_flat_view, is_fsdp_managed
from liger_dist._internals.modules import buffers_in, inner_tables, parameters
from liger_dist.state.guard import Guard
from liger_dist.state.reach import CONTAINERS, LONGEST, MUTABLE

KEEPS_STATE = "it keeps state from call to call"
_T = TypeVar("_T")
_ABSENT = object()
_IN_PLACE = dict, list, set, deque
_Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]
# The values of a buffer are saved up to so many elements. Larger ones are masks and tables, which nothing changes.
_LARGEST = 2**16


class SavedState:
    """The present state of all that `guard` watches, with the modules' weights, hooks and buffers.

    It keeps all that alive. `earlier` is a state that is about to be restored, and this one then also covers the
    containers and tensors which that changes.
    """

    _contents: list[tuple[_Container, _Container]]  # each container that has items, and a copy
    _empty: list[_Container]
    _values: list[tuple[Any, Any]]  # each small tensor or array, and a copy

    def __init__(self, guard: Guard, earlier: "SavedState | None" = None) -> None:
        self._guard, self._modules = guard, guard.modules()
        states = [*map(vars, self._modules)]
        self._states, self._cells = [*map(dict.copy, states)], [getattr(*cell) for cell in guard.cells]
        self._entries = guard.read_entries() if guard.foreign or earlier else guard.entries
        self._weights = [
            (it, dict(it.items())) for it in map(parameters, filterfalse(is_fsdp_managed, guard.weighted()))
        ]
        self._trained = [(it, it.requires_grad) for _, own in self._weights for it in own.values() if it is not None]
        self._buffers = [*buffers_in(states)]
        found: list[Any] = [*_nested(guard.mutable()), *self._buffers]
        found += [*earlier._empty, *(it[0] for it in (*earlier._contents, *earlier._values))] if earlier else ()
        containers = [*inner_tables(states), *(it for it in found if isinstance(it, _IN_PLACE))]
        self._empty = [*filterfalse(None, containers)]
        self._contents = [
            (it, dict(it.items()) if isinstance(it, dict) else list(it)) for it in filter(None, containers)
        ]
        self._values = [(it, it.copy() if isinstance(it, np.ndarray) else it.clone()) for it in found if _is_small(it)]
        self._versions = self._read_versions()
        generators = (*guard.generators, random, np.random) if guard.foreign else ()
        self._random = [(get, put, get()) for get, put in map(_accessors, generators)]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Restore the saved state for the length of a block. Afterwards the present state returns, whatever ran."""
        if not self._guard.foreign and self._is_current():
            yield
            return
        later = SavedState(self._guard, self)
        self._write()
        try:
            yield
        finally:
            later._write()

    def has_drawn(self) -> bool:
        """Whether a generator that a user's code may use, other than torch's default one, has moved on."""
        return any(_comparable(get()) != _comparable(first) for get, _, first in self._random)

    def _is_current(self) -> bool:
        same_weights = all(all(map(is_, table.values(), own.values())) for table, own in self._weights)
        same_flags = all(weight.requires_grad == flag for weight, flag in self._trained)
        same_buffers = all(map(is_, buffers_in(map(vars, self._modules)), self._buffers))
        same_tensors = same_weights and same_flags and same_buffers and self._read_versions() == self._versions
        return same_tensors and self._guard.holds()

    def _read_versions(self) -> list[int]:
        return [version(it) for it, _ in self._values if isinstance(it, Tensor)]

    def _write(self) -> None:
        for module, state in zip(self._modules, self._states, strict=True):
            _write_entries(None, vars(module), state, self._guard.module_names)
        for table, entries in zip(self._guard.tables, self._entries, strict=True):
            _write_entries(table.owner, table.entries, entries, table.names)
        for (owner, name), value in zip(self._guard.cells, self._cells, strict=True):
            if getattr(owner, name) is not value:
                setattr(owner, name, value)
        for container in filter(None, self._empty):
            container.clear()
        for container, items in (*self._contents, *self._weights):
            _write_contents(container, items)
        for weight, flag in self._trained:
            if weight.requires_grad != flag:
                weight.requires_grad = flag
        for tensor, values in self._values:  # through `.data`: after a new version, autograd refuses a backward
            if tensor.shape == values.shape:
                (tensor if isinstance(tensor, np.ndarray) else tensor.data)[...] = values
        for _, put, first in self._random:
            put(first)


class RandomState:
    """The state of torch's generators for the CPU and for one device."""

    def __init__(self, device: torch.device) -> None:
        self.devices = [device] if device.type == "cuda" else []
        self._states = torch.get_rng_state(), [*map(torch.cuda.get_rng_state, self.devices)]

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for state, device in zip(self._states[1], self.devices, strict=True):
            torch.cuda.set_rng_state(state, device)

    def is_current(self) -> bool:
        now = torch.get_rng_state(), *map(torch.cuda.get_rng_state, self.devices)
        return all(map(torch.equal, now, (self._states[0], *self._states[1])))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Restore the saved state for the length of a block."""
        with torch.random.fork_rng(self.devices):
            self.restore()
            yield


@contextmanager
def leaving_no_trace(guard: Guard) -> Iterator[Callable[[], str | None]]:
    """Undo all that a probe of a user's code does. The libraries' code changes only the clone that it runs on.

    This yields a function that names a side effect which the code has had so far, or returns None.
    """
    if not guard.foreign:
        yield lambda: None
        return
    state, records, handle = SavedState(guard), list[logging.LogRecord](), logging.Logger.handle
    threads = set(threading.enumerate()) - {threading.current_thread()}  # which have no part in the probe

    def held_back(logger: logging.Logger, record: logging.LogRecord) -> None:
        handle(logger, record) if threading.current_thread() in threads else records.append(record)

    def effect() -> str | None:
        found = {KEEPS_STATE: not guard.holds(), "it draws random numbers": state.has_drawn(), "it logs": bool(records)}
        return next((what for what, happened in found.items() if happened), None)

    logging.Logger.handle = held_back  # type: ignore[assignment]
    try:
        with (
            state.applied(),
            torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []),
        ):
            yield effect
    finally:
        logging.Logger.handle = handle  # type: ignore[method-assign]


def as_in_first_run(guard: Guard, function: Callable[..., _T]) -> Callable[..., _T]:
    """Wrap `function`, so that each later call finds the modules as the first did, and leaves no trace on them."""
    first: list[SavedState] = []

    def run(*args: object) -> _T:
        if not first:
            first.append(SavedState(guard))
            return function(*args)
        with first[0].applied():
            return function(*args)

    return run


def _nested(values: list[object]) -> list[object]:
    """Return the values, and the containers, tensors and arrays inside them."""
    found = {id(value): value for value in values}
    for value in (waiting := [*found.values()]):
        if isinstance(value, CONTAINERS) and 0 < len(value) <= LONGEST:
            for item in value.values() if isinstance(value, dict) else value:
                if isinstance(item, MUTABLE) and id(item) not in found:
                    waiting.append(found.setdefault(id(item), item))
    return waiting


def _is_small(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.size <= _LARGEST and value.flags.writeable
    if type(value) is not Tensor or value.requires_grad or value.is_inference() or value.layout != torch.strided:
        return False
    return value.numel() <= _LARGEST and value.is_contiguous() and not is_flat_view(value)


def _write_entries(owner: object, now: Any, first: Mapping[str, object], names: set[str]) -> None:
    for name in (now.keys() | first.keys()) & names:
        old, new = now.get(name, _ABSENT), first.get(name, _ABSENT)
        if old is new or is_flat_view(old) or is_flat_view(new):
            continue
        if isinstance(owner, type):
            delattr(owner, name) if new is _ABSENT else setattr(owner, name, new)
        elif new is _ABSENT:
            del now[name]
        else:
            now[name] = new


def _write_contents(container: _Container, items: Any) -> None:
    def flat(each: _Container) -> Iterable[object]:
        return chain.from_iterable(each.items()) if isinstance(each, dict) else each

    if len(container) != len(items) or not all(map(is_, flat(container), flat(items))):
        container.clear()
        if isinstance(container, dict):
            for key, item in items.items():
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(items)


def _accessors(generator: Any) -> tuple[Callable[[], object], Callable[[Any], object]]:
    """Return the functions that get and set the state of a random generator."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def _comparable(state: object) -> bytes:
    """The state of a random generator may hold arrays, which `==` cannot compare."""
    return pickle.dumps(state.tolist() if isinstance(state, Tensor) else state)
