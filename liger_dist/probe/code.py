"""What a module's code names, and which of its settings it may therefore read."""

from collections.abc import Hashable, Iterator
from copy import copy
from functools import lru_cache
from numbers import Integral, Number
from types import CodeType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from liger_dist._internals.modules import own_tensor, parameters
from liger_dist._internals.parallel import is_tensor_parallel, local_shape

_PLAIN = (Number, np.generic, str, tuple, list, dict, torch.dtype, type(None))
_TENSOR_NAMES = frozenset(dir(Tensor))
_NOT_IN_FORWARD = ("__init__", "extra_repr", "reset_parameters")


def code_names(code: CodeType) -> set[str]:
    """Every global and attribute that `code` names."""
    return set(code.co_names).union(*(code_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def class_names(cls: type[nn.Module]) -> frozenset[str]:
    """Every global and attribute that the methods of a module class name."""
    return _class_names(cast(Hashable, cls), getattr(cls, "forward", None))  # a scripted module's class has none


@lru_cache(maxsize=1024)
def _class_names(cls: Any, _forward: object) -> frozenset[str]:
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
    """Return the attributes that the module's code may read, and its config's, by dotted path. Tensors are left out."""
    return dict(_settings(module, class_names(type(module)), depth=2))


def _settings(owner: object, names: frozenset[str], depth: int) -> Iterator[tuple[str, Any]]:
    weights = parameters(owner).items() if isinstance(owner, nn.Module) else ()  # by key, ZeRO-3 would gather them
    state = {**vars(type(owner)), **dict(weights), **vars(owner)}
    for name in sorted(names & state.keys()):
        value = state[name]
        if isinstance(value, _PLAIN):
            is_alias = name in getattr(type(owner), "attribute_map", ())  # in a config
            yield name, copy(getattr(owner, name) if is_alias else value)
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


def features(child: nn.Module | None) -> tuple[int, int] | None:
    """Return the input and output sizes of a Linear, a Conv1D, or an adapter or quantised layer in their place."""
    if child is not None and is_tensor_parallel(child) and isinstance(own_tensor(child, "weight"), Tensor):
        return local_shape(own_tensor(child, "weight"))[::-1][:2]  # type: ignore[return-value]
    for names in (("in_features", "out_features"), ("nx", "nf")):
        inner, outer = (getattr(child, name, None) for name in names)
        if isinstance(inner, Integral) and isinstance(outer, Integral):
            return int(inner), int(outer)
    return None
