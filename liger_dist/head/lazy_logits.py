"""What a model's own forward holds in place of its logits, while the call of the head is deferred.

A handle never leaves that forward. The caller gets a tensor, which is in `lazy/`.

The handle records what models do between the head and the loss: scalar factors, tanh, casts, and picking or reshaping
rows. Any other use builds the real logits and replays the record on them, so an unknown model is slower, never wrong.
It is no Tensor subclass: one of those would pass unseen into autograd functions, and lose its gradient there.
"""

import math
import operator
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.node import map_aggregate

from liger_dist._internals.autograd import never_compiled
from liger_dist._types import Kwargs
from liger_dist.config import plain


class LogitsSkipped(AttributeError, RuntimeError):
    """An AttributeError too, so that libraries which probe a model's outputs with `hasattr` pass over the logits."""


class SkippedLogits:
    """Stands for `out.logits` when they were never built."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise LogitsSkipped(
            "liger-dist computed the loss without building the logits; pass skip_logits=False to the model to get "
            'them, or set "loss": false'
        )

    __getattr__ = __array__ = __bool__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls()._refuse()

    def __repr__(self) -> str:
        return "<logits not built: pass skip_logits=False>"


@dataclass(frozen=True)
class LogitsRecipe:
    """The logits are `outer * tanh(scale * head(hidden))`, or `scale * head(hidden)` while `outer` is None."""

    hidden: Tensor
    dtype: torch.dtype
    device: torch.device
    scale: float = 1.0
    outer: float | None = None

    @property
    def transform(self) -> Kwargs:
        """As the `scale` and `softcap` of the ops."""
        if self.outer is None:
            return {"scale": self.scale, "softcap": None}
        return {"scale": self.scale * self.outer, "softcap": abs(self.outer)}


class Source:
    """One deferred call of a head. All handles that derive from it become real together."""

    vocabulary: int

    def __init__(self) -> None:
        self.handles: list[weakref.ref[LazyLogits]] = []
        self.real = False

    def build(self, use: str) -> Tensor:
        """Call the head as the model meant to, because of `use`."""
        raise NotImplementedError

    def cross_entropy(self, logits: "LazyLogits", *args: Any, **kwargs: Any) -> Any:
        """`F.cross_entropy` without logits, or NotImplemented."""
        raise NotImplementedError

    def realise(self, use: str, logits: Tensor | None = None) -> None:
        # In order of creation and before anything else runs, since the real tensors may then be changed in place.
        logits = self.build(use) if logits is None else logits
        self.real = True
        for handle in [handle for reference in self.handles if (handle := reference()) is not None]:
            with torch.set_grad_enabled(handle.grad_mode):
                handle.tensor = logits if handle.parent is None else handle.parent.tensor
                for step in handle.steps:
                    handle.tensor = step(handle.tensor)
            handle.parent = None


class LazyLogits:
    __array_ufunc__ = None  # so that NumPy's numbers leave a product to the handle

    def __init__(self, source: Source, recipe: LogitsRecipe, parent: "LazyLogits | None" = None) -> None:
        self.source, self.recipe, self.parent = source, recipe, parent
        self.steps: list[Callable[[Tensor], Tensor]] = []  # from the parent's tensor, or the head's, to this one
        self.grad_mode = torch.is_grad_enabled()
        self.tensor: Any = None
        source.handles.append(weakref.ref(self))

    def real(self, use: str) -> Tensor:
        if not self.source.real:
            self.source.realise(use)
        return self.tensor

    @never_compiled
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if not self.source.real:
            shape = torch.Size((*self.recipe.hidden.shape[:-1], self.source.vocabulary))
            facts = {"shape": shape, "ndim": len(shape), "dtype": self.recipe.dtype, "device": self.recipe.device}
            if name in facts:
                return facts[name]
            if name in ("size", "dim", "numel", "is_floating_point"):
                return getattr(torch.empty(shape, device="meta"), name)
            if name in _RULES:
                return lambda *args, **kwargs: self.do(name, *args, **kwargs)
        return getattr(self.real(name), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self.do("__getitem__", row) for row in range(len(self)))

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", str(function))
        if args and isinstance(args[0], cls) and not args[0].source.real:
            if function is F.cross_entropy:
                loss = args[0].source.cross_entropy(*args, **kwargs)
                if loss is not NotImplemented:
                    return loss
            elif name in _RULES and function is getattr(torch, name, None):
                return args[0].do(name, *args[1:], **kwargs)
        args, kwargs = _all_real((args, kwargs), name)
        return function(*args, **kwargs)

    @never_compiled
    def do(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """The tensor method `name`, recorded if there is a rule for it."""
        rule, usual = _RULES.get(name), kwargs.keys() <= {"non_blocking", "device", "dtype"}
        if rule is not None and not self.source.real and usual and torch.is_grad_enabled() == self.grad_mode:
            recipe = rule(self, *map(plain, args), *(value for key, value in kwargs.items() if key != "non_blocking"))
            in_place = name in ("__imul__", "__itruediv__")
            # A change in place would have to show through the handles that share this one's memory.
            if recipe is not None and not (in_place and len(self.source.handles) > 1):
                result = self if in_place else LazyLogits(self.source, recipe, self)
                result.recipe = recipe
                result.steps.append(operator.methodcaller(name, *args, **kwargs))
                return result
        args, kwargs = _all_real((args, kwargs), name)
        return getattr(self.real(name), name)(*args, **kwargs)


def _all_real(tree: Any, use: str) -> Any:
    return map_aggregate(tree, lambda leaf: leaf.real(use) if isinstance(leaf, LazyLogits) else leaf)


def _times(logits: LazyLogits, factor: Any = None, *more: Any) -> LogitsRecipe | None:
    if more or type(factor) not in (int, float) or not math.isfinite(factor) or factor == 0:
        return None
    recipe = logits.recipe
    if recipe.outer is None:
        return replace(recipe, scale=recipe.scale * factor)
    return replace(recipe, outer=recipe.outer * factor)


def _over(logits: LazyLogits, divisor: Any = None, *more: Any) -> LogitsRecipe | None:
    return _times(logits, 1 / divisor, *more) if type(divisor) in (int, float) and divisor else None


def _tanh(logits: LazyLogits) -> LogitsRecipe | None:
    return replace(logits.recipe, outer=1.0) if logits.recipe.outer is None else None


def _to(logits: LazyLogits, *targets: Any) -> LogitsRecipe | None:
    recipe = logits.recipe
    for target in targets:
        if isinstance(target, torch.dtype) and target.is_floating_point and target.itemsize > 1:
            recipe = replace(recipe, dtype=target)
        elif isinstance(target, torch.device | str):
            recipe = replace(recipe, device=torch.device(target))
        else:
            return None
    return recipe


def _reshape(logits: LazyLogits, *shape: Any) -> LogitsRecipe | None:
    shape = tuple(map(plain, shape[0])) if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    if not shape or not all(type(size) is int for size in shape):
        return None
    rows, hidden = shape[:-1], logits.recipe.hidden
    if shape[-1] != logits.source.vocabulary and (shape[-1] != -1 or math.prod(rows) != hidden.shape[:-1].numel()):
        return None
    return replace(logits.recipe, hidden=hidden.reshape(*rows, hidden.shape[-1]))


def _flatten(logits: LazyLogits, start: Any = 0, end: Any = -1) -> LogitsRecipe | None:
    hidden = logits.recipe.hidden
    return None if end in (-1, hidden.ndim - 1) else replace(logits.recipe, hidden=hidden.flatten(start, end))


def _index(logits: LazyLogits, index: Any) -> LogitsRecipe | None:
    parts, hidden = index if isinstance(index, tuple) else (index,), logits.recipe.hidden
    if not all(part is Ellipsis or type(part) in (int, slice, Tensor) for part in parts):
        return None
    used = sum(part.ndim if isinstance(part, Tensor) and not part.is_signed() else 1 for part in parts)
    reaches_last = used >= hidden.ndim or any(part is Ellipsis for part in parts)
    if reaches_last and not (isinstance(parts[-1], slice) and parts[-1] == slice(None)):
        return None
    return replace(logits.recipe, hidden=hidden[index])


_RULES: dict[str, Callable[..., LogitsRecipe | None]] = {
    **dict.fromkeys(("mul", "__mul__", "__rmul__", "__imul__"), _times),
    **dict.fromkeys(("div", "__truediv__", "__itruediv__"), _over),
    **dict.fromkeys(("view", "reshape"), _reshape),
    "tanh": _tanh,
    "to": _to,
    "float": lambda logits: _to(logits, torch.float32),
    "contiguous": lambda logits: logits.recipe,
    "flatten": _flatten,
    "__getitem__": _index,
}


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.do(name, *args)


# Python looks operators up on the class, past `__getattr__`.
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_OTHERS = ("neg", "pos", "abs", "getitem", "setitem", "lt", "le", "gt", "ge", "eq", "ne", "float", "int")
for _name in (f"__{word}__" for word in (*_OTHERS, *(side + word for word in _BINARY for side in ("", "r", "i")))):
    if hasattr(Tensor, _name):
        setattr(LazyLogits, _name, _operator(_name))
        setattr(SkippedLogits, _name, SkippedLogits._refuse)
SkippedLogits.__len__ = SkippedLogits.__iter__ = SkippedLogits._refuse  # type: ignore[attr-defined]
del SkippedLogits.__eq__, SkippedLogits.__ne__
