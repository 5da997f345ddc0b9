"""Give an attention module's own code our RoPE, and our attention within documents.

Both are found in the globals of the model's source file, which every instance shares. So a patched instance runs a
copy of its class's forward: the same code, with globals of its own.
"""

import dis
import re
from collections.abc import Callable, Mapping
from operator import is_
from types import CellType, FunctionType
from typing import Any

from torch import nn

from liger_dist.layers.attention.documents import Registry
from liger_dist.layers.attention.rope import OTHER_INPUTS, RopeCall, signature_of
from liger_dist.probe.code import code_names
from liger_dist.probe.samples import isolated

_NAMED_ROPE = re.compile(r"apply.*(rot|rope)")


def rope_calls(forward: Any) -> dict[str, RopeCall]:
    """By global name, the RoPE functions of a class's forward. The same object for as long as they stay the same."""
    return rebound(forward).calls if isinstance(forward, FunctionType) else {}


class Rebound:
    """The copies of one forward, for as long as the globals that it uses stay what they are."""

    def __init__(self, stock: FunctionType) -> None:
        self.chain = [stock]  # the decorators' wrappers, then the forward itself
        while isinstance(inner := getattr(self.chain[-1], "__wrapped__", None), FunctionType):
            self.chain.append(inner)
        self.scope = self.chain[-1].__globals__
        self.names = sorted(code_names(self.chain[-1].__code__))
        self.calls: dict[str, RopeCall] = {}
        self.refusal: str | None = None
        watched = set(self.names)
        for name in self.names:
            function: Any = self.scope.get(name)
            if signature := signature_of(function):
                watched |= _helpers(function, self.scope)
                call = RopeCall(function, signature, viewed=_views_after(self.chain[-1], name))
                if (reason := isolated(call.refusal)) is None:
                    self.calls[name] = call
                elif _NAMED_ROPE.search(name):
                    self.refusal = f"`{name}`: {reason}"
            elif callable(function) and _NAMED_ROPE.search(name):
                self.refusal = f"`{name}`: {OTHER_INPUTS}"
        self._copies: dict[bool, Callable[..., Any] | None] = {}
        self._watched = {name: self.scope.get(name) for name in watched}

    def current(self) -> bool:
        return all(map(is_, map(self.scope.get, self._watched), self._watched.values()))

    def forward(self, with_rope: bool) -> Callable[..., Any] | None:
        """None if there can be no copy."""
        if with_rope not in self._copies:
            found = {name: self.scope.get(name) for name in self.names}
            registries = {name: Registry(it) for name, it in found.items() if hasattr(type(it), "get_interface")}
            self._copies[with_rope] = self._copy_with({**registries, **(self.calls if with_rope else {})})
        return self._copies[with_rope]

    def _copy_with(self, replaced: Mapping[str, object]) -> Callable[..., Any] | None:
        if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in dis.get_instructions(self.chain[-1])):
            self.refusal = "its forward writes to a global"
            return None
        # With `__name__`, torch.compile would resolve these globals in the original module.
        scope = {name: value for name, value in self.scope.items() if name != "__name__"} | dict(replaced)
        copy = _copy(self.chain[-1], scope, self.chain[-1].__closure__)
        for wrapper, wrapped in zip(self.chain[-2::-1], self.chain[:0:-1], strict=True):
            cells = wrapper.__closure__ or ()
            if (held := CellType(wrapped)) not in cells:
                self.refusal = "its forward has a decorator that cannot be applied to a copy"
                return None
            copy = _copy(wrapper, wrapper.__globals__, tuple(CellType(copy) if c == held else c for c in cells))
        return copy


_copies: dict[Callable[..., Any], Rebound] = {}


def rebound(forward: Any) -> Rebound:
    found = _copies.get(forward)
    if found is None or not found.current():
        found = _copies[forward] = Rebound(forward)
    return found


def _copy(function: FunctionType, scope: dict[str, Any], cells: tuple[CellType, ...] | None) -> FunctionType:
    # Code of its own, because torch.compile keeps its cache on the code object.
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _views_after(forward: FunctionType, name: str) -> bool:
    """Whether `forward` calls some tensor's `view` further down than its first use of `name`."""
    used = [step.argval for step in dis.get_instructions(forward) if step.opcode in dis.hasname]
    return name not in used or not {"view", "view_as"}.isdisjoint(used[used.index(name) :])


def _helpers(function: Any, scope: dict[str, Any]) -> set[str]:
    """The names in `scope` that `function` uses, itself or through the functions that it calls or wraps."""
    names: set[str] = set()
    seen = set()
    pending = [type(function).forward if isinstance(function, nn.Module) else function]
    while pending:
        each = pending.pop()
        if isinstance(each, FunctionType) and each not in seen:
            seen.add(each)
            pending += [cell.cell_contents for cell in each.__closure__ or () if cell != CellType()]
            if each.__globals__ is scope:
                used = code_names(each.__code__) & scope.keys()
                names |= used
                pending += [scope[name] for name in used]
    return names
