"""A value for each token, from a call that has dropped its padding or may learn to. Masking it there costs nothing.

It is an ordinary tensor with an ordinary graph, whose memory holds 1 where a value is missing. Before anybody reads
those, the true values are written there, and into all that has been computed from them and that backward will use.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context, base, never_compiled, plain_subclass
from liger_dist._internals.modules import ENGINE_PACKAGES, hook_home
from liger_dist._internals.subclass import natively, replaced, undispatched
from liger_dist.tokens.uncomputed import FACTS, in_autograd_function


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each element of the result comes from one element of the first argument, or is a constant.
_MOVES = _names("getitem view reshape flatten unflatten squeeze unsqueeze transpose roll narrow pad stack cat")
_COPIES = _names("detach clone contiguous to float double half bfloat16 long")
# These refuse a subclass, or would copy it as one.
_OF_MEMORY = _names("numpy tolist __array__ __dlpack__ __repr__ __format__ __reduce_ex__ __deepcopy__")
# The result is 0 wherever one operand is.
_PRODUCTS = _names("mul rmul and rand logical_and")
_ELEMENTWISE = _PRODUCTS | _names(
    "add radd sub rsub div truediv neg abs exp pow square clamp clip minimum maximum eq ne lt le gt ge"
)


class Gap:
    """The missing values of one result. `fill` writes them, and is no more than a report if none is really missing."""

    def __init__(self, fill: Callable[[], object], is_real: bool) -> None:
        self.is_real, self.is_open, self.steps = is_real, True, [fill]

    def close(self) -> None:
        if self.is_open:
            for step in self.steps:
                step()
            self.is_open, self.steps = False, []


class Partial(Tensor):
    missing: Tensor
    gaps: Sequence[Gap]

    @classmethod
    def of(cls, values: Tensor, missing: Tensor, gaps: Sequence[Gap]) -> Tensor:
        # Autograd treats a view differently from a new tensor, so this must be whichever stock's is.
        tensor = _Renamed.apply(values) if base(values) is values else values.as_subclass(cls)
        tensor.missing, tensor.gaps = missing, gaps
        return tensor

    def plain(self) -> Tensor:
        with natively(), undispatched():
            return self.as_subclass(Tensor)

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        given = _partials(args, kwargs)
        gaps = [*dict.fromkeys(gap for tensor in given for gap in tensor.gaps if gap.is_open)]
        # A user's hook may send a gradient to the padding.
        reads = not hook_home(args[-1]).startswith(ENGINE_PACKAGES) if name == "register_hook" else name not in FACTS
        if gaps and reads and name != "_base":
            short = name.strip("_") if name.startswith("__") else name
            may_follow = all(issubclass(kind, cls) or kind is Tensor for kind in types) and not in_autograd_function()
            if may_follow and (result := _followed(short, func, args, kwargs, given, gaps)) is not None:
                return result
            for gap in gaps:
                gap.close()
        if name in _OF_MEMORY or not all(issubclass(kind, cls) or kind is Tensor for kind in types):
            args, kwargs = replaced(cls, cls.plain, (args, kwargs))
            return func(*args, **kwargs)
        with natively():
            return func(*args, **kwargs)

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For readers in C++, such as TorchScript. It also keeps the tensor out of compiled graphs."""
        for gap in [gap for tensor in _partials(args, kwargs) for gap in tensor.gaps if gap.is_open]:
            with torch.overrides.enable_reentrant_dispatch():
                gap.close()
        with natively(), undispatched():
            return func(*args, **kwargs or {})


class _Renamed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, values: Tensor) -> Tensor:
        return plain_subclass(Partial, values, False)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        return grad


def _partials(*arguments: Any) -> list[Partial]:
    found = list[Partial]()
    replaced(Partial, found.append, arguments)
    return found


def _followed(name: str, func: Any, args: Any, kwargs: Any, given: list[Partial], gaps: list[Gap]) -> Tensor | None:
    with natively():
        is_usual = args and "out" not in kwargs and kwargs.get("mode", "constant") == "constant"
        if not is_usual or (missing := _missing(name, func, args, kwargs, given)) is None:
            return None
    plain_args, plain_kwargs = replaced(Partial, Partial.plain, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if result is plain_args[0]:  # a cast to the type that it has
        return args[0]
    if result.device != given[0].missing.device:  # whoever moves them means to keep them
        return None
    missing = missing.expand(result.shape).contiguous()
    if name not in _COPIES and not missing.any():
        return result
    if real := [gap for gap in gaps if gap.is_real]:
        memory = result.data
        if name not in _MOVES | _COPIES:  # what stands there must never grow to infinity, which a mask turns into NaN
            memory.masked_fill_(missing, 1)
        kept = replaced(
            Tensor, lambda it: it.plain().data if isinstance(it, Partial) else it.detach().clone(), (args, kwargs)
        )
        for gap in real:
            gap.steps.append(lambda: _overwrite(memory, missing, func(*kept[0], **kept[1])))
    return Partial.of(result, missing, gaps)


def _overwrite(memory: Tensor, missing: Tensor, values: Tensor) -> None:
    """`memory` is some tensor's `.data`, so that autograd does not take this for a change."""
    with torch.inference_mode():
        memory.copy_(values.where(missing, memory))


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
