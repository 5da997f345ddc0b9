"""Tensors that hold other tensors in place of a storage."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_ATEN = torch.ops.aten
# The ops that give the same values, perhaps in another type or on another device.
COPIES = _ATEN.detach.default, _ATEN.alias.default, _ATEN.clone.default, _ATEN._to_copy.default


class Wrapper(Tensor):
    """A subclass gets each op in `__torch_dispatch__`, below autograd."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def without_storage(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)  # type: ignore[return-value]


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return tree_map_only(Tensor, function, tree)
