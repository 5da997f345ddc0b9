"""Tensors that have a shape and no memory, and whose ops run in Python."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

from liger_dist._internals import Private
from liger_dist._internals.autograd import Operator
from liger_dist._types import Args, Kwargs

_Tensor = TypeVar("_Tensor", bound=Tensor)

_NOT_LAZY = "a call without labels builds its logits, and one with labels returns none"
_WRAPPER = Private("torch:Tensor._make_wrapper_subclass", _NOT_LAZY)
_DISABLED = Private("torch:_C.DisableTorchFunctionSubclass", _NOT_LAZY)
_ENABLED = Private("torch:_C._EnableTorchFunction", _NOT_LAZY)
_UNDISPATCHED = Private("torch:_C._DisableTorchDispatch", _NOT_LAZY)
CAST = Private("torch:ops.aten._to_copy.default", _NOT_LAZY)
_CORRECTED = Private("torch.utils._python_dispatch:return_and_correct_aliasing", _NOT_LAZY)
_MAP = Private("torch.utils._pytree:tree_map_only", _NOT_LAZY)
_PLAIN_BACKWARD = Private("torch:autograd._is_checkpoint_valid", _NOT_LAZY)
# The ops that give the same values, perhaps in another type or on another device.
COPIES = torch.ops.aten.detach.default, torch.ops.aten.alias.default, torch.ops.aten.clone.default, CAST.value


class Wrapper(Tensor):
    """A subclass gets each op in `__torch_dispatch__` alone, below autograd."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def has_wrappers() -> bool:
    return all((_WRAPPER, _DISABLED, _ENABLED, _UNDISPATCHED, CAST, _CORRECTED, _MAP, _PLAIN_BACKWARD))


def wrapper(kind: type[_Tensor], form: Tensor, device: torch.device) -> _Tensor:
    """Return a tensor of class `kind` with no memory, and with the shape, the strides and the type of `form`."""
    geometry = form.shape, form.stride(), form.storage_offset()
    return _WRAPPER.value(kind, *geometry, dtype=form.dtype, device=device)


def natively() -> AbstractContextManager[object]:
    """A context in which no subclass's `__torch_function__` is asked."""
    return _DISABLED.value()


def undispatched() -> AbstractContextManager[object]:
    """A context in which no `__torch_dispatch__` is asked, for a subclass that has memory of its own."""
    return _UNDISPATCHED.value()


def as_usual() -> AbstractContextManager[object]:
    """A context that undoes `natively`."""
    return _ENABLED.value()


def with_new_geometry(operator: Operator, args: Args, kwargs: Kwargs, result: Tensor) -> Tensor:
    """After an op such as `squeeze_`: give the wrapper that it was called on the shape of `result`."""
    return _CORRECTED.value(operator, args, kwargs, result)


def replaced(kind: type[_Tensor], function: Callable[[_Tensor], Any], tree: Any) -> Any:
    """Return `tree` with `function` applied to each tensor of class `kind`."""
    return _MAP.value(kind, function, tree)


def reaches_all_leaves() -> bool:
    """In a backward: whether it is neither `autograd.grad` nor limited by `inputs`."""
    return _PLAIN_BACKWARD.value()
