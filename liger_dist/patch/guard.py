"""A fused forward that steps aside when its module is no longer the one that was probed."""

from collections.abc import Hashable, Iterator, Sequence
from copy import copy
from functools import lru_cache
from operator import attrgetter
from types import CodeType
from typing import Any, cast

import torch
from torch import Tensor, nn

from liger_dist.patch.swap import Swap, foreign_hook
from liger_dist.patch.trace import Declined

_PLAIN = (bool, int, float, str, tuple, list, torch.dtype, type(None))
_NOT_IN_FORWARD = ("__init__", "extra_repr", "reset_parameters")


def code_names(code: CodeType) -> set[str]:
    """Every global and attribute that `code` names."""
    return set(code.co_names).union(*(code_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def class_names(cls: type[nn.Module]) -> frozenset[str]:
    """Every global and attribute that the methods of a module class name."""
    return _class_names(cast(Hashable, cls), cls.forward)


@lru_cache(maxsize=1024)
def _class_names(cls: Any, _forward: Any) -> frozenset[str]:
    names: set[str] = set()
    for base in cls.__mro__:
        if base in nn.Module.__mro__ or base.__module__.startswith("torch.distributed."):
            continue
        for name, member in vars(base).items():
            member = getattr(member, "fget", member)
            while member is not None and name not in _NOT_IN_FORWARD:
                if isinstance(code := getattr(member, "__code__", None), CodeType):
                    names |= code_names(code)
                member = getattr(member, "__wrapped__", None)
    return frozenset(names - {"training", "forward"})


def settings(module: nn.Module) -> dict[str, Any]:
    """By dotted path, the attributes that the module's code may read, those of its config too. No tensors."""
    return dict(_settings(module, class_names(type(module)), depth=2))


def _settings(owner: Any, names: frozenset[str], depth: int) -> Iterator[tuple[str, Any]]:
    state = {**vars(type(owner)), **getattr(owner, "_parameters", {}), **vars(owner)}
    for name in sorted(names & state.keys()):
        value = state[name]
        if isinstance(value, _PLAIN):
            if not (isinstance(value, tuple | list) and any(isinstance(item, Tensor) for item in value)):
                yield name, copy(value)
        elif isinstance(value, Tensor) or name not in vars(owner):
            continue
        elif callable(value):
            yield name, value
        elif depth and hasattr(value, "__dict__"):
            yield from ((f"{name}.{path}", inner) for path, inner in _settings(value, names, depth - 1))


def settings_key(*modules: nn.Module) -> tuple[Any, ...]:
    """The classes and the plain settings of some modules, for a cache key."""
    return tuple(
        (type(module), repr([item for item in settings(module).items() if isinstance(item[1], _PLAIN)]))
        for module in modules
    )


def _under_accelerate(module: nn.Module) -> bool:
    """Whether `device_map`'s hook, and nothing else, stands between the caller and the class's forward."""
    state = vars(module)
    outer = getattr(state.get("forward"), "func", None)
    return (
        getattr(outer, "__module__", None) == "accelerate.hooks"
        and getattr(state.get("_old_forward"), "__func__", None) is type(module).forward
    )


def has_own_forward(module: nn.Module) -> bool:
    """Whether this instance runs something other than its class's forward."""
    forward = vars(module).get("forward")
    if forward is None or _under_accelerate(module):
        return False
    return getattr(forward, "__func__", None) is not type(module).forward or forward.__self__ is not module


def _watcher(child: nn.Module) -> str | None:
    if hook := foreign_hook(child):
        return f"a hook ({hook})"
    moves_only = type(vars(child).get("_hf_hook")).__name__ in ("NoneType", "AlignDevicesHook")
    return "a forward of its own" if has_own_forward(child) or not moves_only else None


class Guarded(Swap):
    """`bypassed` names the children that the fused form never calls. Raises `Declined` if that would be noticed."""

    def __init__(self, module: nn.Module, bypassed: Sequence[str] = ()) -> None:
        super().__init__(module)
        if has_own_forward(module) or not hasattr(type(module).forward, "__code__"):
            raise Declined("something else has replaced its forward")
        watched = {"__class__.forward.__code__.co_code": type(module).forward.__code__.co_code, **self._settings()}
        self.bypassed: list[nn.Module] = []
        for name in bypassed:
            for path, child in module.get_submodule(name).named_modules(prefix=name):
                if watcher := _watcher(child):
                    raise Declined(f"its child `{path}` has {watcher}, which the fused form would bypass")
                watched |= {path: child} | {f"{path}.{key}": value for key, value in settings(child).items()}
                self.bypassed.append(child)
        self._read = attrgetter(*watched)
        self._probed = tuple(watched.values()) if len(watched) > 1 else next(iter(watched.values()))

    def _settings(self) -> dict[str, Any]:
        return settings(self.module)

    def applies(self) -> bool:
        """Whether the fused form may run now. The compiler gets the stock code, which it fuses by itself."""
        if torch.compiler.is_compiling() or self.removed:
            return False
        if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
            return False
        try:
            return self._read(self.module) == self._probed and not any(map(_watcher, self.bypassed))
        except (AttributeError, RuntimeError):  # a setting was deleted, or has become a tensor
            return False

    def install(self) -> None:
        state = vars(self.module)
        if _under_accelerate(self.module):
            # Beneath the hook, which brings the weights and the input to their device.
            state["_old_forward"] = self
            state.setdefault("_liger_dist_swaps", []).append(self)
        else:
            super().install()
