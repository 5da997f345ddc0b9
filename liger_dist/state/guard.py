"""Notice any change to what some modules' code may read. A verdict about that code lasts while its guard holds.

A guard keeps no module and no tensor alive, and the loops of its check run in C.
"""

import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, compress
from operator import call, getitem, is_, itemgetter
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

import numpy as np
from torch import Tensor, nn

from liger_dist._internals.autograd import version
from liger_dist._internals.modules import buffers, outline_of_modules, parameters, weights_in
from liger_dist.report import Declined
from liger_dist.state.reach import CONSTANTS, CONTAINERS, LONGEST, MUTABLE, Reach

_IMMUTABLE = (*CONSTANTS, FunctionType, BuiltinFunctionType, type, ModuleType, property)
_DATA = (*CONSTANTS, *MUTABLE)
_DEEPEST = 4  # levels of nested containers that are compared
_SMALL = 64  # a tensor of at most so many elements is compared by value
_REMEMBERED = 8  # guards: training and evaluation, with adapters on and off, and with weights sharded and gathered
_MOST_VERDICTS = 64
_T = TypeVar("_T")


class Guard:
    """A snapshot of what the code of `modules` may read. It covers no child that is not among them.

    `Reach` explains the arguments. With `calls` it also watches which hooks the modules have, and the classes of their
    weights.
    """

    def __init__(
        self,
        modules: Iterable[nn.Module],
        *more: object,
        calls: bool = True,
        follows_hooks: bool = True,
        ignored: Collection[str] = (),
    ) -> None:
        reach = Reach(modules, *more, calls=calls, follows_hooks=follows_hooks, ignored=ignored)
        self.foreign, self.opaque, self.raw = reach.foreign, reach.opaque, reach.raw
        self.cells, self.generators, self.tables = reach.cells, reach.generators, list(reach.tables.values())
        self.module_names = reach.names - reach.ignored  # those that matter in the modules' own `__dict__`
        self.verdicts: dict[Hashable, Any] = {}
        # Modules with no forward, such as PEFT's many ModuleDicts, come last: only their children matter.
        found = sorted(reach.modules.values(), key=_only_holds)
        self.references, self._called = [*map(weakref.ref, found)], sum(not _only_holds(it) for it in found)
        self._weighted = [weakref.ref(it) for it in found if parameters(it)]
        self._users_names, self._outside = reach.users_names, [table.entries for table in self.tables]
        self._calls = calls
        self._buffered = [
            index for index, it in enumerate(found[: self._called]) if buffers(it).keys() & reach.users_names
        ]
        self._names: list[Collection[str]] = [self.module_names] * self._called
        self._names += [reach.users_names] * len(self._buffered)
        self._names += [table.names for table in self.tables]
        tables, self._outline = self._read()
        self._sizes, self._keys = [*map(len, tables)], [*map(self._watched, tables, self._names)]
        self._owners, self._attributes = [it[0] for it in self.cells], [it[1] for it in self.cells]
        self._freeze(tables)
        self.entries = [] if self.foreign else self.read_entries()
        self._code = self._read_code(tables) if self.foreign else []
        places = ((index, key) for index, keys in enumerate(self._keys) for key in keys)
        self._mutable = [(at, key) for at, key in places if isinstance(tables[at][key], MUTABLE)]

    def _freeze(self, tables: Sequence[Mapping[str, object]]) -> None:
        """Data is compared by value. Other objects are compared by identity, and are held weakly."""
        self._has_data, self._getters, self._values = list[bool](), list[Callable[..., object]](), list[object]()
        self._objects_at, self._object_keys, self._objects = list[int](), list[str](), list[object]()
        for at, (table, keys) in enumerate(zip(tables, self._keys, strict=True)):
            data = {key: _frozen(table[key], key in self._users_names) for key in keys}
            for key in [key for key, it in data.items() if type(it) is _Weak]:
                self._objects_at.append(at)
                self._object_keys.append(key)
                self._objects.append(data.pop(key))
            self._has_data.append(bool(data))
            if data:
                self._getters.append(itemgetter(*data))
                self._values.append(self._getters[-1](data))
        self._values += [_frozen(getattr(*it), True) for it in self.cells]
        self._identities: list[object] = [None] * len(self._objects)

    def holds(self) -> bool:
        """Whether all that it watches is as it was."""
        try:
            if (tables := self._unchanged_tables()) is None:
                return False
            objects = [*map(getitem, map(tables.__getitem__, self._objects_at), self._object_keys)]
            # An object has one plain weak reference. A method that is bound anew has another, and is equal.
            if not all(map(is_, map(weakref.ref, objects), self._identities)):
                if self._objects != objects:
                    return False
                self._identities = [*map(weakref.ref, objects)]
            data = map(call, self._getters, compress(tables, self._has_data))
            return self._values == [*data, *map(getattr, self._owners, self._attributes)]
        except (KeyError, TypeError, ValueError, RuntimeError):  # something is gone, or has become a tensor
            return False

    def remember(self, key: Hashable, decide: Callable[..., _T], *args: object) -> _T:
        """Return `decide(*args)`, or raise its `Declined`. The outcome is cached under `key` on this guard."""
        if (verdict := self.verdicts.get(key, self)) is self:
            if len(self.verdicts) > _MOST_VERDICTS:  # an argument of the call changes at each step
                self.verdicts.clear()
            verdict = self.verdicts[key] = outcome_of(decide, *args)
        if type(verdict) is Declined:
            raise verdict.within()
        return verdict

    def still_reaches(self) -> bool:
        """Whether it still watches the right places. The data there may have changed, as a logger's does."""
        if not self.foreign:
            return self.holds()
        try:
            return (tables := self._unchanged_tables()) is not None and self._read_code(tables) == self._code
        except (KeyError, TypeError, ValueError):
            return False

    def _unchanged_tables(self) -> list[Mapping[str, object]] | None:
        """Return the namespaces, or None if the modules, their hooks or the names in a namespace have changed."""
        tables, now = self._read()
        if now != self._outline:
            return None
        if (sizes := [*map(len, tables)]) != self._sizes:  # engines add attributes, which the model never reads
            if [*map(self._watched, tables, self._names)] != self._keys:
                return None
            self._sizes = sizes
        return tables

    def _read_code(self, tables: Sequence[Mapping[str, object]]) -> list[object]:
        entries = (table[key] for table, keys in zip(tables, self._keys, strict=True) for key in keys)
        values = chain(entries, map(getattr, self._owners, self._attributes))
        return [type(it) if isinstance(it, _DATA) else id(it) for it in values]

    def modules(self) -> list[nn.Module]:
        """Return the modules. They are all alive while the guard holds."""
        return cast("list[nn.Module]", [*map(call, self.references)])

    def weighted(self) -> list[nn.Module]:
        """Return the modules that have parameters."""
        return cast("list[nn.Module]", [*map(call, self._weighted)])

    def weights(self) -> Iterator[Tensor]:
        return weights_in(map(vars, map(call, self._weighted)))

    def read_entries(self) -> list[dict[str, object]]:
        """Return the watched entries of each of `tables`. While the guard holds, `entries` has the same."""
        return [{key: it.entries[key] for key in it.names & it.entries.keys()} for it in self.tables]

    def mutable(self) -> list[object]:
        """Return the containers, tensors and arrays that it watches."""
        tables, _ = self._read()
        return [*(tables[at].get(key) for at, key in self._mutable), *map(getattr, self._owners, self._attributes)]

    def _read(self) -> tuple[list[Mapping[str, object]], list[object]]:
        """Return the namespaces that it watches, and the outline of the modules."""
        modules = cast("list[nn.Module]", [*map(call, self.references)])
        states = [*map(vars, modules)]
        buffered = map(buffers, map(modules.__getitem__, self._buffered))
        outline = outline_of_modules(states, states[: self._called * self._calls])
        return [*states[: self._called], *buffered, *self._outside], [*map(type, modules), *outline]

    def _watched(self, table: Mapping[str, object], names: Collection[str]) -> list[str]:
        """Return the keys to watch.

        A tensor counts only where a user's code names it. A weight, which FSDP1 keeps as an attribute, never does.
        """
        keys = table.keys() & names
        return sorted(key for key in keys if not isinstance(it := table[key], Tensor) or self._is_setting(key, it))

    def _is_setting(self, name: str, tensor: Tensor) -> bool:
        return name in self._users_names and name not in ("weight", "bias") and not tensor.requires_grad


def outcome_of(function: Callable[..., _T], *args: object) -> _T | Declined:
    """Return the result of `function`, or the `Declined` that it raises."""
    try:
        return function(*args)
    except Declined as reason:
        return reason.within()


def result_of(outcome: _T | Declined) -> _T:
    """The reverse of `outcome_of`."""
    if isinstance(outcome, Declined):
        raise outcome.within()
    return outcome


class Watch:
    """The guards of the last few states of some modules, so that going back and forth between them costs nothing."""

    def __init__(self) -> None:
        self._guards: list[Guard] = []

    def current(self, build: Callable[[], Guard], exact: bool = True) -> Guard:
        """Return a guard that holds, and build one if none does. Without `exact`, one that `still_reaches` will do."""
        guards = self._guards
        guard = next(filter(Guard.holds if exact else Guard.still_reaches, guards), None) or build()
        if not guards or guards[0] is not guard:
            self._guards = [guard, *(it for it in guards if it is not guard and not it.foreign)][:_REMEMBERED]
        return guard

    def release(self) -> None:
        """Drop the guard on a user's code that the modules no longer reach. Its closures may hold tensors."""
        if self._guards and self._guards[0].foreign and not self._guards[0].still_reaches():
            self._guards = self._guards[1:]


def _only_holds(module: nn.Module) -> bool:
    return type(module) in (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class _Like:
    """It equals any value that has the same `summary` as the first one had."""

    __slots__ = "_first", "_summary"

    def __init__(self, summary: Callable[..., object], value: object) -> None:
        self._summary, self._first = summary, summary(value)

    def __eq__(self, value: object) -> bool:
        return self._summary(value) == self._first


class _Weak:
    """It equals the object that it was given, and holds that weakly."""

    __slots__ = ("_reference",)

    def __init__(self, value: object) -> None:
        self._reference = weakref.WeakMethod(value) if isinstance(value, MethodType) else weakref.ref(value)

    def __eq__(self, value: object) -> bool:
        first = self._reference()
        return first is not None and (first is value or (isinstance(first, MethodType) and first == value))


def _contents(value: object) -> object:
    """Summarise a tensor or an array. One on a GPU is not read, since that would wait for the device."""
    if isinstance(value, Tensor):
        readable = type(value) is Tensor and value.is_cpu and value.numel() <= _SMALL
        return value.tolist() if readable else (id(value), value.is_inference() or version(value))
    return value.tobytes() if isinstance(value, np.ndarray) and value.size <= LONGEST else id(value)


def _plain_parts(value: object) -> object:
    """Return the parts of a `partial` of a function and constants. For any other value, return None."""
    if type(value) is not partial or type(value.func) is not FunctionType:
        return None
    is_plain = all(isinstance(it, CONSTANTS) for it in (*value.args, *value.keywords.values()))
    return (value.func, value.args, dict(value.keywords)) if is_plain else None


def _frozen(value: object, by_user: bool, depth: int = 0) -> object:
    """Return something that equals `value` for as long as that stays as it is now."""
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, Tensor | np.ndarray):
        return _Like(_contents if by_user else type, value)
    if _plain_parts(value):  # TRL makes the function that checkpoints anew at each step
        return _Like(_plain_parts, value)
    if not isinstance(value, CONTAINERS):
        try:
            return _Weak(value)
        except TypeError:
            return value
    if len(value) > LONGEST or depth == _DEEPEST:
        return _Like(len, value)
    if isinstance(value, set | frozenset):
        return set(value)
    if isinstance(value, dict):
        return {key: _frozen(item, by_user, depth + 1) for key, item in value.items()}
    items = [_frozen(item, by_user, depth + 1) for item in value]
    return tuple(items) if isinstance(value, tuple) else deque(items) if isinstance(value, deque) else items
