"""Stop a user's code where it would branch on the size or the values of its batch. A sample takes one way only."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from liger_dist._home import is_library
from liger_dist._types import Args, Kwargs
from liger_dist.probe.trace import TorchFunction, name_of
from liger_dist.report import Declined

_READS = frozenset(("__bool__", "__int__", "__float__", "__len__", "item", "numpy", "__array__", "equal", "allclose"))


def _refuse() -> NoReturn:
    raise Declined("its code depends on the size or the values of the batch")


class _Size(int):
    """A size of the batch. Code may add to it, multiply it, pass it to PyTorch, and compare it with 0 or a size."""

    __hash__ = int.__hash__


def _arithmetic(name: str) -> Callable[[int, object], int]:
    return lambda size, other: _Size(getattr(int, name)(size, other)) if isinstance(other, int) else NotImplemented


def _comparison(name: str) -> Callable[[int, object], bool]:
    return lambda size, other: getattr(int, name)(size, other) if type(other) is _Size or other == 0 else _refuse()


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul"):
    setattr(_Size, f"__{_name}__", _arithmetic(f"__{_name}__"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Size, f"__{_name}__", _comparison(f"__{_name}__"))
for _name in ("floordiv", "mod", "divmod", "truediv", "float"):
    setattr(_Size, f"__{_name}__", lambda *_: _refuse())


class NoBranches(TorchFunctionMode):
    """Raises `Declined` at such a branch. The libraries' code may branch, since each way gives the same result.

    With `in_models`, transformers' models may not either, since their attention may scale by the length of a row.
    """

    def __init__(self, in_models: bool = False) -> None:
        super().__init__()
        self._in_models = in_models

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        name = name_of(func)
        result, tensor = func(*args, **(kwargs or {})), args[0] if args else None
        if not isinstance(tensor, Tensor) or isinstance(tensor, nn.Parameter) or not self._watches(_caller()):
            return result
        if name in _READS or (name == "tolist" and tensor.is_floating_point()):
            _refuse()
        if name in ("__getitem__", "__setitem__") and _has_far_bound(tensor, args[1]):
            _refuse()
        if name not in ("shape", "size", "numel"):
            return result
        width = tensor.shape[-1] if tensor.is_floating_point() and tensor.ndim > 1 else None
        if isinstance(result, int):
            return result if result == width else _Size(result)
        return torch.Size([size if size == width else _Size(size) for size in result])

    def _watches(self, module: str) -> bool:
        return not is_library(module) or (self._in_models and module.startswith("transformers.models."))


def _has_far_bound(tensor: Tensor, index: object) -> bool:
    """Whether a slice has a bound that a small sample does not reach, as in `x[:, 512:]`."""
    parts = index if isinstance(index, tuple) else (index,)
    if tensor.is_floating_point() and (len(parts) >= tensor.ndim > 1 or any(part is ... for part in parts[:-1])):
        parts = parts[:-1]  # which cuts the features
    bounds = (bound for part in parts if isinstance(part, slice) for bound in (part.start, part.stop))
    return any(type(bound) is int and abs(bound) > 1 for bound in bounds)


def _caller() -> str:
    frame: Any = inspect.currentframe()
    frame = frame.f_back
    while frame.f_code.co_name == "__torch_function__" or frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")
