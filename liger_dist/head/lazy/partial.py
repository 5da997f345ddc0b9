"""A value for each token, from a call that has dropped its padding or may learn to. Masking it there costs nothing."""

import weakref
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import never_compiled
from liger_dist._internals.subclass import replaced
from liger_dist.tokens.uncomputed import FACTS, Uncomputed, in_autograd_function


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each element of the result comes from one element of the first argument, or is a constant.
_MOVES = _names("getitem view reshape flatten unflatten squeeze unsqueeze transpose roll narrow pad stack cat")
_COPIES = _names("detach clone contiguous to cpu float double half bfloat16 long")
# The result is 0 wherever one operand is.
_PRODUCTS = _names("mul rmul and rand logical_and")
_ELEMENTWISE = _PRODUCTS | _names(
    "add radd sub rsub div truediv neg abs exp pow square clamp clip minimum maximum eq ne lt le gt ge"
)


class Partial(Uncomputed):
    """`known` is right wherever `missing` is false.

    A call that only watches its padding knows all values. This is then an ordinary tensor that reports being read.
    """

    missing: Tensor
    _report: Callable[[], object] | None = None

    @classmethod
    def dropped(cls, known: Tensor, missing: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        tensor = cls.of(known, missing, compute)
        tensor.missing = missing
        return tensor

    @classmethod
    def watched(cls, known: Tensor, missing: Tensor, report: Callable[[], object]) -> Tensor:
        tensor = known.as_subclass(cls)
        vars(tensor).update(known=known, missing=missing, _report=report)
        return tensor

    def whole(self) -> Tensor:
        if self._report is None:
            return super().whole()
        self._report()
        self._whole = self.known
        return self._whole

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, given = kwargs or {}, list[Partial]()
        replaced(cls, given.append, (args, kwargs))
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if given and not in_autograd_function() and all(it._whole is None for it in given):
            result = _followed(name.strip("_") if name.startswith("__") else name, func, args, kwargs, given)
            if result is not None:
                return result
        if name not in FACTS and name != "_base":
            for tensor in given:
                tensor.whole()
        if any(it._report is None for it in given):
            return super().__torch_function__(func, types, args, kwargs)
        args, kwargs = replaced(cls, lambda it: it.known, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """With this, `torch.compile` leaves the tensor out of its graphs."""
        args, kwargs = replaced(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def _followed(name: str, func: Any, args: Any, kwargs: Any, given: list[Partial]) -> Tensor | None:
    def with_each(change: Callable[[Partial], Tensor], arguments: Any = (args, kwargs)) -> Tensor:
        changed = replaced(Partial, change, arguments)
        return func(*changed[0], **changed[1])

    if "out" in kwargs or (missing := _missing(name, func, args, kwargs, given)) is None:
        return None
    known = with_each(lambda it: it.known)
    missing = missing.to(known.device).expand(known.shape).contiguous()
    if name not in _COPIES and not missing.any():
        return known
    if reports := [it._report for it in given if it._report is not None]:
        if len(reports) == len(given):
            return Partial.watched(known, missing, lambda: [report() for report in reports])
        return None
    if name not in _MOVES | _COPIES:  # what stands there must never grow to infinity, which a mask would turn into NaN
        known = known.masked_fill(missing, 0)
    kept = replaced(Tensor, lambda it: it if isinstance(it, Partial) else it.clone(), (args, kwargs))
    again = torch.set_grad_enabled(torch.is_grad_enabled())(with_each)
    result: Any = Partial.dropped(known, missing, lambda: again(Partial.whole, kept))
    for tensor in given:
        tensor._followers.append(weakref.ref(result))
    return result


def _missing(name: str, func: Any, args: Any, kwargs: Any, given: list[Partial]) -> Tensor | None:
    """Where the result depends on a missing value. None if that is not known."""

    def flags(value: Any) -> Any:
        if isinstance(value, Partial):
            return value.missing
        return torch.zeros_like(value, dtype=torch.bool) if isinstance(value, Tensor) else False

    is_first = args and len(given) == 1 and args[0] is given[0]
    if name in _COPIES and is_first:
        return given[0].missing
    if name in ("stack", "cat") and args:
        return func([*map(flags, args[0])], *args[1:], **kwargs)
    if name in _MOVES and is_first and not any(isinstance(it, torch.dtype) for it in (*args, *kwargs.values())):
        return func(given[0].missing, *args[1:], **kwargs)
    if name == "masked_fill" and is_first and len(args) == 3:
        return given[0].missing & ~args[1]
    if func is torch.where and len(args) == 3 and not isinstance(args[0], Partial):
        return torch.where(args[0], flags(args[1]), flags(args[2]))
    if name not in _ELEMENTWISE and not (name in ("min", "max") and len(args) == 2 and isinstance(args[1], Tensor)):
        return None
    missing = reduce(torch.logical_or, (it.missing for it in given))
    for other in args if name in _PRODUCTS else ():
        # The gradient of a factor that has one would need the missing values.
        if isinstance(other, Tensor) and not isinstance(other, Partial) and not other.requires_grad:
            missing = missing & (other != 0)
    return missing
