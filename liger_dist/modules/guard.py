"""A fused forward that steps aside when its module is no longer the one that was probed."""

from collections.abc import Hashable, Iterator, Sequence
from copy import copy
from functools import cache, lru_cache
from operator import attrgetter
from types import CodeType
from typing import Any, cast

import torch
from torch import Tensor, nn

from liger_dist.engines.zero3 import children_muted
from liger_dist.modules.swap import Swap, foreign_hook
from liger_dist.recognition.trace import Declined
from liger_dist.report import say

_PLAIN = (bool, int, float, str, tuple, list, dict, torch.dtype, type(None))
_TENSOR_NAMES = frozenset(dir(Tensor))
_NOT_IN_FORWARD = ("__init__", "extra_repr", "reset_parameters")


def code_names(code: CodeType) -> set[str]:
    """Every global and attribute that `code` names."""
    return set(code.co_names).union(*(code_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def class_names(cls: type[nn.Module]) -> frozenset[str]:
    """Every global and attribute that the methods of a module class name."""
    return _class_names(cast(Hashable, cls), getattr(cls, "forward", None))  # a scripted module's class has none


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
            yield name, copy(getattr(owner, name))  # a config may map the name to another
        elif isinstance(value, Tensor) or name not in vars(owner):
            continue
        elif callable(value):
            yield name, value
        elif depth and hasattr(value, "__dict__"):
            # The code says `x.dtype`, and `save_pretrained` rewrites `config.dtype`.
            inner = _settings(value, names - _TENSOR_NAMES, depth - 1)
            yield from ((f"{name}.{path}", found) for path, found in inner)


def settings_key(*modules: nn.Module) -> tuple[Any, ...]:
    """The classes and the plain settings of some modules, for a cache key."""
    return tuple(
        (type(each), type(each).forward, repr([item for item in settings(each).items() if isinstance(item[1], _PLAIN)]))
        for each in modules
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


@cache
def _say_changed(kind: str) -> None:
    say(f"liger-dist: a {kind} has changed since `apply`, and runs unfused; call `apply` again")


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
            unchanged = self._read(self.module) == self._probed
        except (AttributeError, RuntimeError):  # a setting was deleted, or has become a tensor
            unchanged = False
        if not unchanged:
            _say_changed(type(self.module).__name__)
        return unchanged and not any(map(_watcher, self.bypassed))

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.bypassed or "ds_id" not in vars(self.module):
            return super().stock(*args, **kwargs)
        # ZeRO-3 needs all ranks to call the same modules, and the others may be running the fused form.
        with children_muted(self.module, self.bypassed):
            return super().stock(*args, **kwargs)

    def install(self) -> None:
        state = vars(self.module)
        if _under_accelerate(self.module):
            # Beneath the hook, which brings the weights and the input to their device.
            state["_old_forward"] = self.forward
            state.setdefault("_liger_dist_swaps", []).append(self)
        else:
            super().install()
