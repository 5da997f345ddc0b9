"""Copy a forward, so that some of its globals are ours.

A model's functions are found in the globals of its source file, which every instance shares. So a patched instance
runs a copy of its class's forward: the same code, with globals of its own.
"""

import dis
from collections.abc import Callable, Iterable, Mapping
from operator import is_
from types import CellType, FunctionType
from typing import Any, ClassVar, Self

from torch import nn

from liger_dist._home import home, is_library
from liger_dist.probe.code import code_names
from liger_dist.report import Declined
from liger_dist.state.reach import filled_cells


class Rebinding:
    """A forward and the globals that it uses. `of` caches it for as long as those globals stay the same."""

    _known: ClassVar[dict[tuple[type, object], Any]] = {}  # by the subclass and the forward

    def __init__(self, stock: FunctionType) -> None:
        self.chain = [stock]  # the decorators' wrappers, then the forward itself
        while isinstance(inner := getattr(self.chain[-1], "__wrapped__", None), FunctionType):
            self.chain.append(inner)
        self.scope = self.chain[-1].__globals__
        self.names = sorted(code_names(self.chain[-1].__code__) & self.scope.keys())
        self.used = {name: self.scope[name] for name in sorted(_names_used(self.chain[-1], self.scope))}

    @classmethod
    def of(cls, forward: Any) -> Self:
        found = cls._known.get((cls, forward))
        if found is None or not all(map(is_, map(found.scope.get, found.used), found.used.values())):
            found = cls._known[cls, forward] = cls(forward)
        return found

    def definition(self, name: str) -> FunctionType | None:
        """Return the function `name` as its file defines it, inside any wrappers of the libraries. Else None."""
        pending, seen = [self.scope[name]], set[int]()
        for each in pending:
            function = type(each).forward if isinstance(each, nn.Module) else each  # as `kernels` wraps a function
            if isinstance(function, FunctionType) and id(function) not in seen:
                seen.add(id(function))
                if function.__globals__ is self.scope:
                    return function
                pending += [getattr(function, "__wrapped__", None), *_closure(function)] * is_library(home(function))
        return None

    def copy(self, replaced: Mapping[str, object], in_helpers: bool = False) -> Callable[..., Any]:
        """Return a copy of the forward in which some globals are `replaced`.

        With `in_helpers`, the functions of its file through which it reaches a replaced name are copied too.
        """
        if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in dis.get_instructions(self.chain[-1])):
            raise Declined("its forward writes to a global")
        # With `__name__`, torch.compile would resolve these globals in the original module.
        scope = {name: value for name, value in self.scope.items() if name != "__name__"} | dict(replaced)
        for name in self.used.keys() - replaced.keys() if in_helpers else ():
            if (helper := self.definition(name)) and not _names_used(helper, self.scope).isdisjoint(replaced):
                scope[name] = _copy(helper, scope, helper.__closure__)
        copy = _copy(self.chain[-1], scope, self.chain[-1].__closure__)
        for wrapper, wrapped in zip(self.chain[-2::-1], self.chain[:0:-1], strict=True):
            holders = [cell for cell in filled_cells(wrapper).values() if cell.cell_contents is wrapped]
            if not holders:
                raise Declined("its forward has a decorator that cannot be applied to a copy")
            cells = (
                CellType(copy) if any(cell is it for it in holders) else cell for cell in wrapper.__closure__ or ()
            )
            copy = _copy(wrapper, wrapper.__globals__, tuple(cells))
        return copy


def _copy(function: FunctionType, scope: dict[str, Any], cells: tuple[CellType, ...] | None) -> FunctionType:
    # Code of its own, because torch.compile keeps its cache on the code object.
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _closure(function: FunctionType) -> Iterable[object]:
    return [cell.cell_contents for cell in filled_cells(function).values()]


def _names_used(function: FunctionType, scope: dict[str, Any]) -> set[str]:
    """Return the names in `scope` that `function` uses, itself or through the functions that it calls or wraps."""
    names, seen, pending = set[str](), set[object](), list[object]([function])
    while pending:
        each = pending.pop()
        each = type(each).forward if isinstance(each, nn.Module) else each
        if isinstance(each, FunctionType) and each not in seen:
            seen.add(each)
            pending += _closure(each)
            if each.__globals__ is scope:
                names |= (used := code_names(each.__code__) & scope.keys())
                pending += [scope[name] for name in used]
    return names
