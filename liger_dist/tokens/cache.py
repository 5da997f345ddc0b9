"""The key-value cache of a call that has dropped its padding, where only the model's config asked for one.

Hardly anyone reads it, and padded it would take more memory than the step. So it is filled when it is first read, and
its keys and values are `Uncomputed`. A later call whose mask hides the padding needs no more of them than is known.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from liger_dist.tokens.uncomputed import Uncomputed, known

KeyValueCache: TypeAlias = Any  # of any class of transformers', or of a model's own
_FILL = "_liger_dist_fill"


class Update(NamedTuple):
    """A call of `cache.update(k, v, *args, **kwargs)`."""

    cache: KeyValueCache
    k: Tensor
    v: Tensor
    args: tuple[object, ...]
    kwargs: dict[str, object]


class DeferredCache:
    """Stands for an empty cache, to which attention gives its keys and values, and from which it gets them back."""

    def __init__(self, cache: KeyValueCache, updates: list[Update]) -> None:
        self._cache, self._updates = cache, updates

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._cache)

    def update(self, k: Tensor, v: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        self._updates.append(Update(self._cache, k, v, args, kwargs))
        return k, v


def is_cache(kind: type) -> bool:
    """Not every model's cache derives from transformers' class."""
    return hasattr(kind, "get_seq_length") or "Cache" in kind.__name__


def fill_on_first_use(key_values: KeyValueCache, fill: Callable[[KeyValueCache], None]) -> None:
    object.__setattr__(key_values, _FILL, fill)
    key_values.__class__ = _unfilled(key_values.__class__)


def with_refused_cache(output: Any) -> Any:
    """For a packed row. Given None, a caller who passes the cache on would go on without the context, and not know."""
    from transformers import DynamicCache

    def refuse(key_values: KeyValueCache) -> None:
        fill_on_first_use(key_values, refuse)
        raise RuntimeError(
            "a packed row has no key-value cache, with which its documents would attend to each other; "
            "pass use_cache=True to let them mix"
        )

    if not isinstance(output, Mapping) or not hasattr(output, "past_key_values"):
        return output
    fill_on_first_use(key_values := DynamicCache(), refuse)
    kind: Any = type(output)
    return kind(**{**output, "past_key_values": key_values})


def tensors_in(key_values: object) -> Iterator[tuple[Any, str, Tensor]]:
    """Each layer's keys and values, with the layer and their name there."""
    for layer in getattr(key_values, "layers", ()):
        for name in ("keys", "values"):
            if isinstance(tensor := getattr(layer, name, None), Tensor):
                yield layer, name, tensor


def continue_with(key_values: object, mask: object) -> None:
    """A call is about to use this cache under this mask."""
    first = next(tensors_in(key_values), (None,))[-1]
    if not isinstance(first, Uncomputed) or not isinstance(mask, Tensor) or mask.ndim != 2:
        return
    seen = mask[:, : first.kept.shape[1]].to(first.kept.device).bool()
    if seen.shape == first.kept.shape and not (seen & ~first.kept).any():
        for layer, name, tensor in tensors_in(key_values):
            setattr(layer, name, known(tensor))


@cache
def _unfilled(kind: type) -> type:
    """A subclass whose instances become a `kind` again, filled, as soon as anything of theirs is read."""

    def fill_and_get(key_values: KeyValueCache, name: str) -> Any:
        state = object.__getattribute__(key_values, "__dict__")
        if name not in state and not hasattr(kind, name):  # as when an engine probes an output
            raise AttributeError(name)
        if name == "__class__":
            return kind
        object.__setattr__(key_values, "__class__", kind)
        state.pop(_FILL)(key_values)
        return getattr(key_values, name)

    return type(kind.__name__, (kind,), {"__getattribute__": fill_and_get})
