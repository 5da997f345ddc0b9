"""Run a module's forward on symbols, to learn exactly which calls it makes.

The code gets no tensors, no builtins but `getattr`, and of its globals only RoPE, the attention registry and a dropout
that is off. So it can branch on nothing but its module's plain settings, and on which arguments are None. Whatever else
it tries ends the trace.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from liger_dist._types import Args, Kwargs
from liger_dist.config import plain
from liger_dist.report import Declined

_PLAIN = (bool, int, float, str, type(None))
# Decorators that do nothing to a call that is traced here: no checkpoint is due, and no old keyword is passed.
_TRANSPARENT = ("transformers/modeling_layers.py", "transformers/utils/deprecation.py", "/layer/layer.py")


class Symbol:
    """The result of `kind`, applied to `args` and `kwargs`. `target` is the module, function or argument concerned."""

    def __init__(
        self, flow: "Dataflow", kind: str, target: Any = None, args: Args = (), kwargs: Kwargs | None = None
    ) -> None:
        self.flow, self.kind, self.target, self.args, self.kwargs = flow, kind, target, args, kwargs or {}

    def _refuse(self, *_: object) -> Any:
        raise Declined("its forward looks at a value, or changes one in place")

    __bool__ = __eq__ = __ne__ = __iadd__ = __imul__ = _refuse
    __hash__ = object.__hash__

    def __add__(self, other: object) -> "Symbol":
        return self.flow.record("add", None, (self, other))

    def __mul__(self, factor: object) -> "Symbol":
        return self.flow.record("scale", factor, (self,))

    __rmul__ = __mul__

    def __getitem__(self, index: object) -> "Symbol":
        return Symbol(self.flow, "part", index, (self,))

    def __iter__(self) -> Iterator["Symbol"]:
        """A symbol unpacks as a pair, which is what attention and some MoE blocks return."""
        return iter((self[0], self[1]))

    @property
    def shape(self) -> tuple["Symbol", ...]:
        """Only attention's input may be asked for this. The caller checks that in `Dataflow.measured`."""
        self.flow.measured.append(self)
        return tuple(Symbol(self.flow, "size", index) for index in range(3))

    def size(self) -> tuple["Symbol", ...]:
        return self.shape

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name not in ("view", "reshape", "transpose", "contiguous", "update"):
            raise Declined(f"its forward uses `{name}`")
        return lambda *args, **kwargs: self.flow.record(name, None, (self, *args), kwargs)


class Dataflow:
    """One symbolic run. `calls` holds all that the forward did."""

    def __init__(self) -> None:
        self.calls: list[Symbol] = []
        self.measured: list[Symbol] = []

    def record(self, kind: str, target: object, args: Args, kwargs: Kwargs | None = None) -> Symbol:
        self.calls.append(Symbol(self, kind, target, args, kwargs))
        return self.calls[-1]

    def run(self, module: nn.Module, args: Args, kwargs: Kwargs, ropes: Mapping[str, object]) -> Any:
        """Follow the forward of the module's class. Its calls of modules and of the `ropes` are only recorded."""
        function: Any = type(module).forward
        self.calls, self.measured = [], []
        while hasattr(function, "__wrapped__"):
            renamed = inspect.getclosurevars(function).nonlocals.get("old_name")
            if not function.__code__.co_filename.endswith(_TRANSPARENT) or renamed in kwargs:
                raise Declined("its forward has an unknown decorator")
            function = function.__wrapped__
        if not isinstance(function, FunctionType) or function.__closure__:
            raise Declined("its forward is a closure")
        scope: dict[str, object] = {"__builtins__": {"getattr": getattr}}
        for name in function.__code__.co_names:
            value = function.__globals__.get(name)
            if name in ropes:
                scope[name] = lambda *args, call=ropes[name], **kwargs: self.record("rope", call, args, kwargs)
            elif hasattr(type(value), "get_interface"):
                scope[name] = _Registry(self, value)
            elif value is nn or value is nn.functional:
                scope[name] = SimpleNamespace(functional=_FUNCTIONAL) if value is nn else _FUNCTIONAL
            elif isinstance(value, FunctionType):
                scope[name] = Symbol(self, "global", value)
        copy = FunctionType(function.__code__, scope, argdefs=function.__defaults__)
        copy.__kwdefaults__ = function.__kwdefaults__
        try:
            return copy(Watched(self, module), *args, **kwargs)
        except Declined:
            raise
        except Exception:
            raise Declined("its forward does more than call its parts") from None

    def close(self) -> None:
        """Drop the symbols. They and their flow refer to each other, and would keep the modules alive."""
        vars(self).clear()


def _dropout(x: Symbol, p: float = 0.5, training: bool = True) -> Symbol:
    if p and training:
        raise Declined("it has dropout")
    return x


_FUNCTIONAL = SimpleNamespace(dropout=_dropout)


class Watched:
    """Stands for a module or a config."""

    def __init__(self, flow: Dataflow, owner: object) -> None:
        self.__dict__.update(_flow=flow, _owner=owner)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._owner, name)
        if isinstance(value, Tensor):  # attention's sinks, say, which it may only pass on
            return Symbol(self._flow, "tensor", Attribute(weakref.ref(self._owner), name))
        if isinstance(value, nn.Module) or name == "config":
            return Watched(self._flow, value)
        if type(value := plain(value)) not in _PLAIN:
            raise Declined(f"its forward reads `{name}`")
        return value

    def __setattr__(self, name: str, value: object) -> None:
        raise Declined(f"its forward sets `{name}`")

    def __call__(self, *args: object, **kwargs: object) -> Symbol:
        return self._flow.record("module", self._owner, args, kwargs)


class _Registry:
    def __init__(self, flow: Dataflow, registry: object) -> None:
        self._flow, self._registry = flow, registry

    def get_interface(self, *choice: object) -> Callable[..., Symbol]:
        return lambda *args, **kwargs: self._flow.record("attend", (self._registry, choice), args, kwargs)


class Argument(NamedTuple):
    """One of a call's values, or an item of one. The last value is whatever the step before has made."""

    position: int
    item: int | None = None


class Attribute(NamedTuple):
    owner: "weakref.ref[object]"
    name: str


def template(value: Any, made: Symbol | None = None) -> Any:
    """Return `value` without symbols, for `fill` to complete. It may hold no computed symbol but `made`."""
    if type(value) in (tuple, list):
        return type(value)(template(item, made) for item in value)
    if type(value) is dict:
        return {key: template(item, made) for key, item in value.items()}
    if made is not None and value is made:
        return Argument(-1)
    computed = type(value) is Symbol and (
        value.kind not in ("input", "global", "tensor") or value.target == Argument(0)
    )
    if computed or type(value) is Watched:
        raise Declined("it passes on something that it has computed beside the hidden states")
    return value.target if type(value) is Symbol else value
