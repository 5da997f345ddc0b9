"""Find all that some modules' code may read: their settings, and the functions, globals and objects that it names.

The walk goes by names, so it finds more than the code really reads. It follows the code of models and of users. The
rest of torch and of the other libraries is trusted to stay as it is, unless somebody replaces a function of theirs.
"""

import dis
import inspect
import logging
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from functools import lru_cache, partial
from numbers import Number
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from liger_dist._home import is_library
from liger_dist._internals.modules import children, hooks

CONSTANTS = (Number, np.generic, str, bytes, range, slice, Enum, torch.dtype, torch.device, type(None), type(...))
CONTAINERS = (tuple, list, dict, set, frozenset, deque)
MUTABLE = (*CONTAINERS, Tensor, np.ndarray)  # or able to hold something that is
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
LONGEST = 4096  # the most items of a container that are looked at

# The parts of the libraries that define what a model computes.
_MODEL_CODE = ("transformers.models.", "transformers.activations", "peft.tuners.", "torch.nn.modules.")
_MACHINERY = ("torch.nn.modules.module", "torch.nn.modules.container")
# The standard library's modules that neither read nor change anything outside the process, such as a clock or a file.
_HARMLESS = frozenset(
    """abc builtins collections contextlib copy dataclasses enum functools inspect itertools logging math numbers
    operator random re types typing warnings""".split()  # noqa: SIM905
)
_WITH_EFFECTS = frozenset(("print", "open", "input", "eval", "exec", "globals"))
_RAW_MEMORY = frozenset(("data", "numpy", "storage", "untyped_storage", "asarray", "to_dlpack"))
_MOST_FUNCTIONS = 300  # of a user's. A walk that finds more has strayed into some other library.


class Table(NamedTuple):
    """A namespace outside the modules. `names` are those that matter in it. Globals have no `owner`."""

    owner: object
    entries: Mapping[str, object]
    names: set[str]


class _Names(NamedTuple):
    attributes: frozenset[str]  # and strings, which `getattr` may take
    globals: frozenset[str]
    imports: frozenset[str]


@lru_cache(maxsize=4096)
def _names(code: CodeType) -> _Names:
    steps = list(dis.get_instructions(code))
    inner = [_names(it) for it in code.co_consts if isinstance(it, CodeType)]
    words = (word for it in code.co_consts for word in (it if type(it) is tuple else (it,)))
    own = (
        {it.argval for it in steps if it.opname.endswith(("_ATTR", "_METHOD", "IMPORT_FROM"))}
        | {word for word in words if type(word) is str and word.isidentifier()},
        {it.argval for it in steps if it.opname.endswith("_GLOBAL")},
        {it.argval for it in steps if it.opname == "IMPORT_NAME"},
    )
    return _Names(*(frozenset(names.union(*(it[index] for it in inner))) for index, names in enumerate(own)))


class Reach:
    """The walk from `modules`, and what it has found.

    `more` are other functions and objects to start from, or the names of methods other than `forward`. With `calls` the
    walk also covers instance-level forwards, which a call runs and a weightless clone lacks. With `follows_hooks` as
    well, it covers the code of hooks. Attributes of the modules that are named in `ignored` are left out.

    `foreign` says whether any of the code is a user's. `opaque` names something that a user's code uses whose state can
    be neither read nor restored. `raw` says whether the code may change a tensor in a way that autograd cannot see.
    """

    def __init__(
        self, modules: Iterable[nn.Module], *more: object, calls: bool, follows_hooks: bool, ignored: Collection[str]
    ) -> None:
        self.modules = {id(module): module for module in modules}
        self._given = set(self.modules)  # the children of these are not walked, unless they are given too
        self.tables: dict[int, Table] = {}
        self.cells: list[tuple[object, str]] = []  # attributes that stand in no table
        self.generators: list[object] = []
        self.names, self.users_names = {"forward", "__call__", "training"}, set[str]()
        self.foreign = self.raw = False
        self.opaque: str | None = None
        self.ignored = {*ignored, *["forward"] * (not calls), "__call__"}  # in a module's own `__dict__`
        self._seen: dict[tuple[int, bool], object] = {}
        self._budget = _MOST_FUNCTIONS
        self.names.update(it for it in more if isinstance(it, str))
        their_hooks = [hook for it in self.modules.values() for hook in hooks(it)] if calls and follows_hooks else []
        for value in (Tensor, *more, *their_hooks):
            self._visit(value, "", False)
        size = None
        while size != (size := (len(self.names), len(self.users_names), len(self.tables), len(self.modules))):
            self._sweep()

    def _sweep(self) -> None:
        """Visit what the names that are known so far lead to."""
        for key, module in list(self.modules.items()):
            self._visit(type(module), "", False)
            for entries in (vars(module), {} if key in self._given else children(module)):
                self._visit_entries(entries, (entries.keys() & self.names) - self.ignored)
        for table in list(self.tables.values()):
            if table.owner is not None:
                self._visit_entries(table.entries, table.entries.keys() & self.names)

    def _add_table(self, owner: object) -> None:
        self.tables.setdefault(id(owner), Table(owner, vars(owner), self.names))

    def _visit_entries(self, entries: Mapping[str, object], names: Iterable[str]) -> None:
        for name in names:
            self._visit(entries[name], name, name in self.users_names)

    def _visit(self, value: object, name: str, by_user: bool) -> None:
        if isinstance(value, CONSTANTS) or (id(value), by_user) in self._seen:
            return
        self._seen[id(value), by_user] = value
        if isinstance(value, nn.Module):
            self.modules.setdefault(id(value), value)
        elif isinstance(value, CONTAINERS):
            for item in (value.values() if isinstance(value, dict) else value) if len(value) <= LONGEST else ():
                self._visit(item, name, by_user)
        elif isinstance(value, FunctionType):
            self._visit_function(value, name, by_user)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, MethodType):
            self._visit((value.__func__, value.__self__), name, by_user)
        elif isinstance(value, partial):
            self._visit((value.func, value.args, value.keywords), name, by_user)
        elif isinstance(value, staticmethod | classmethod):
            self._visit(value.__func__, name, by_user)
        elif isinstance(value, property):
            if isinstance(value.fget, FunctionType):  # a config's may read a setting of another name
                self.names |= _names(value.fget.__code__).attributes
            self._visit(value.fget, name, by_user)
        elif isinstance(value, GENERATORS):
            self.generators.append(value)
        elif isinstance(value, BuiltinFunctionType):
            if value.__module__ is None:  # a method
                self._visit(value.__self__, name, by_user)
            else:
                self._check_harmless(value.__module__, name, by_user)
        elif not isinstance(value, Tensor | np.ndarray | logging.Logger):
            self._visit_object(value, name, by_user)

    def _visit_class(self, kind: type) -> None:
        if kind is not Tensor and is_library(kind.__module__) and not issubclass(kind, nn.Module):
            return
        for base in kind.__mro__:
            if base.__module__ not in ("builtins", "torch._C"):
                self._add_table(base)
        if issubclass(kind, torch.autograd.Function):
            self.names.add("backward")

    def _visit_object(self, value: object, name: str, by_user: bool) -> None:
        kind = type(value)
        package = value.__name__ if isinstance(value, ModuleType) else kind.__module__
        is_config = hasattr(kind, "attribute_map")
        if package.startswith("liger_dist."):  # a forward of ours, and the one that it covers
            self._visit(getattr(value, "previous", None), name, by_user)
        elif is_config or isinstance(value, SimpleNamespace | Namespace) or not is_library(package):
            self.raw |= package.startswith("triton")
            self.names.update(getattr(kind, "attribute_map", {}).values())
            if inspect.getattr_static(value, "__dict__", None) is None or hasattr(kind, "__next__"):
                return self._note_opaque(name, by_user)
            self._add_table(value)
            for base in kind.__mro__[:-1] if is_config else ():
                self._add_table(base)
            self._visit(kind, name, by_user)
        elif isinstance(value, ModuleType):
            self._check_harmless(package, name, by_user)
        elif hasattr(kind, "get_interface"):  # a registry of transformers', whose functions are judged when chosen
            self.cells += [
                (value, key) for key, it in (vars(kind) | vars(value)).items() if type(it) is dict and "__" not in key
            ]
        elif (inner := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:
            self._visit(inner, name, by_user)
        elif hasattr(kind, "__next__") or package.partition(".")[0] == "os":
            self._note_opaque(name, by_user)
        else:
            self._check_harmless(package, name, by_user)
            if by_user and hasattr(value, "__dict__"):  # such as a Trainer's state
                self._add_table(value)

    def _visit_function(self, function: FunctionType, name: str, by_user: bool) -> None:
        home, names = function.__globals__.get("__name__") or "", _names(function.__code__)
        users = not is_library(home)
        if not (users or name == "forward" or home.startswith(_MODEL_CODE)) or home in _MACHINERY:
            self._check_harmless(home, name, by_user)
            self._visit(vars(function).get("__wrapped__"), name, by_user)
            return
        if users:
            self.foreign, self._budget = True, self._budget - 1
            self.raw |= not _RAW_MEMORY.isdisjoint(names.attributes)
            for builtin in (names.globals & _WITH_EFFECTS) - function.__globals__.keys():
                self._note_opaque(builtin, True)
            for imported in names.imports:
                self._note_opaque(imported, not is_library(imported))
                self._check_harmless(imported, imported, True)
            if self._budget < 0:
                return self._note_opaque(name, True)
            self.users_names |= names.attributes
            self._add_table(function)
            self.cells += (function, "__code__"), (function, "__defaults__"), (function, "__kwdefaults__")
            self._visit((function.__defaults__, function.__kwdefaults__), name, True)
        self.names |= names.attributes
        self._visit_globals(function.__globals__, names.globals, names.attributes, users, set())
        self._visit(vars(function).get("__wrapped__"), name, by_user)
        for variable, cell in filled_cells(function).items():
            if users:
                self.cells.append((cell, "cell_contents"))
                self._visit(cell.cell_contents, variable, True)
            elif isinstance(cell.cell_contents, FunctionType):  # as hub kernels wrap RoPE
                self._visit(cell.cell_contents, variable, by_user)

    def _visit_globals(
        self, scope: dict[str, object], names: Collection[str], attributes: Collection[str], users: bool, met: set[int]
    ) -> None:
        """Visit these globals, and the `attributes` of the Python modules among them, as in `F.linear`."""
        met.add(id(scope))
        table = self.tables.setdefault(id(scope), Table(None, scope, set()))
        table.names.update(names)
        self.users_names.update(names if users else ())
        for name in scope.keys() & names:
            if isinstance(value := scope[name], ModuleType):
                self._check_harmless(value.__name__, name, users)
                if id(vars(value)) not in met:
                    self._visit_globals(vars(value), attributes, attributes, users, met)
            else:
                self._visit(value, name, users)

    def _check_harmless(self, package: str, name: str, by_user: bool) -> None:
        top = package.partition(".")[0].lstrip("_")
        if top in sys.stdlib_module_names and top not in _HARMLESS:
            self._note_opaque(name, by_user)

    def _note_opaque(self, name: str, by_user: bool) -> None:
        if by_user and self.opaque is None:
            self.opaque = name


def filled_cells(function: FunctionType) -> dict[str, CellType]:
    """Return the cells of its closure that have a value, by the names of their variables."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if cell != CellType()}
