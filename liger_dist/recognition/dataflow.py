"""Run a layer's forward on symbols, to learn exactly which calls it makes.

The code gets no tensors, no builtins but `getattr`, and of its globals only RoPE and the attention registry. So it can
branch on nothing but its module's plain settings, which are recorded, and on which arguments are None. Whatever else it
tries ends the trace.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from liger_dist.modules.rope import rope_calls
from liger_dist.recognition.trace import Declined

ABSENT = object()
_PLAIN = (bool, int, float, str, type(None))
# Decorators that do nothing to a call that is traced here: checkpointing is off, and no old keyword is passed.
_TRANSPARENT = ("transformers/modeling_layers.py", "transformers/utils/deprecation.py", "/layer/layer.py")


class Symbol:
    """The result of `kind`, applied to `args` and `kwargs`. `target` is the module, function or argument concerned."""

    def __init__(self, flow: "Dataflow", kind: str, target: Any = None, args: Any = (), kwargs: Any = None) -> None:
        self.flow, self.kind, self.target, self.args, self.kwargs = flow, kind, target, args, kwargs or {}

    def _refuse(self, *_: Any) -> Any:
        raise Declined("it looks at a value")

    __bool__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__

    def __add__(self, other: Any) -> "Symbol":
        return self.flow.record("add", None, (self, other))

    def __iadd__(self, other: Any) -> "Symbol":
        return self._refuse()

    @property
    def shape(self) -> tuple["Symbol", ...]:
        """Asked of the layer's input or of its norm; `Dataflow.measured` lets the caller check that."""
        self.flow.measured.append(self)
        return self.flow.sizes

    def size(self) -> tuple["Symbol", ...]:
        return self.shape

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in ("view", "reshape", "transpose", "contiguous", "update"):
            raise Declined(f"it uses `{name}`")
        record = self.flow.pair if name == "update" else self.flow.record
        return lambda *args, **kwargs: record(name, None, (self, *args), kwargs)


class Dataflow:
    """`calls` are all that the forward did. `reads` holds each (owner, attribute, value) that it looked at."""

    def __init__(self) -> None:
        self.calls: list[Symbol] = []
        self.reads: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.measured: list[Symbol] = []
        self.entered: list[nn.Module] = []
        self.sizes = tuple(Symbol(self, "size", index) for index in range(3))

    def record(self, kind: str, target: Any, args: Any, kwargs: Any = None) -> Symbol:
        self.calls.append(Symbol(self, kind, target, args, kwargs))
        return self.calls[-1]

    def pair(self, kind: str, target: Any, args: Any, kwargs: Any = None) -> tuple[Symbol, Symbol]:
        call = self.record(kind, target, args, kwargs)
        return Symbol(self, "part", 0, (call,)), Symbol(self, "part", 1, (call,))

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Follow the forward of the module's class."""
        function: Any = type(module).forward
        ropes = rope_calls(function)
        self.entered.append(module)
        self.reads[id(type(module)), "forward"] = type(module), "forward", function
        while hasattr(function, "__wrapped__"):
            renamed = inspect.getclosurevars(function).nonlocals.get("old_name")
            if not function.__code__.co_filename.endswith(_TRANSPARENT) or renamed in kwargs:
                raise Declined("its forward has an unknown decorator")
            function = function.__wrapped__
        if function.__closure__:
            raise Declined("its forward is a closure")
        scope: dict[str, Any] = {"__builtins__": {"getattr": getattr}}
        for name in function.__code__.co_names:
            value = function.__globals__.get(name)
            if name in ropes:
                scope[name] = lambda *args, call=ropes[name], **kwargs: self.pair("rope", call, args, kwargs)
            elif hasattr(type(value), "get_interface"):
                scope[name] = _Registry(self, value)
            elif isinstance(value, FunctionType):
                scope[name] = Symbol(self, "global", (function.__globals__, name))
        copy = FunctionType(function.__code__, scope, argdefs=function.__defaults__)
        copy.__kwdefaults__ = function.__kwdefaults__
        try:
            return copy(Watched(self, module), *args, **kwargs)
        except Declined:
            raise
        except Exception as error:
            raise Declined(f"it does more than call its parts: {error}") from None


class Watched:
    """Stands for a module or a config. A module that applies RoPE is followed; a call of any other is recorded."""

    def __init__(self, flow: Dataflow, owner: Any) -> None:
        self.__dict__.update(_flow=flow, _owner=owner)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._owner, name, ABSENT)
        self._flow.reads[id(self._owner), name] = self._owner, name, value
        if value is ABSENT:
            raise AttributeError(name)
        if isinstance(value, nn.Module) or name == "config":
            return Watched(self._flow, value)
        if type(value) not in _PLAIN:
            raise Declined(f"it reads `{name}`")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        raise Declined(f"it sets `{name}`")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if rope_calls(type(self._owner).forward):
            return self._flow.enter(self._owner, args, kwargs)
        return self._flow.record("module", self._owner, args, kwargs)


class _Registry:
    def __init__(self, flow: Dataflow, registry: Any) -> None:
        self._flow, self._registry = flow, registry

    def get_interface(self, *choice: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._flow.pair("attend", (self._registry, choice), args, kwargs)
