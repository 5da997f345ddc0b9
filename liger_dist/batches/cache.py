"""The key-value cache of a call that has dropped its padding, where only the model's config asked for one.

Hardly anyone reads it, and padded it would take more memory than the step. So it is filled when it is first read, with
zeros where the mask hides the padding.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

_UPDATES = "_liger_dist_updates"


def fill_on_first_use(key_values: Any, padded: Callable[[Tensor], Tensor], updates: list[tuple[Any, ...]]) -> None:
    vars(key_values)[_UPDATES] = padded, updates
    key_values.__class__ = _unfilled(key_values.__class__)


@cache
def _unfilled(kind: type) -> type:
    """A subclass whose instances become a `kind` again, filled, as soon as anything of theirs is read."""

    def fill_and_get(key_values: Any, name: str) -> Any:
        state = object.__getattribute__(key_values, "__dict__")
        if name not in state and not hasattr(kind, name):  # as when an engine probes an output
            raise AttributeError(name)
        if name == "__class__":
            return kind
        padded, updates = state.pop(_UPDATES)
        object.__setattr__(key_values, "__class__", kind)
        for k, v, args, kwargs in updates:
            key_values.update(*(padded(x.transpose(1, 2)).transpose(1, 2) for x in (k, v)), *args, **kwargs)
        return getattr(key_values, name)

    return type(kind.__name__, (kind,), {"__getattribute__": fill_and_get})
