"""An output of a call that has dropped its padding. Its values at the padding are computed when somebody reads it."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from liger_dist._internals.autograd import FORWARD_GRAD, function_of, never_compiled, plain_subclass
from liger_dist._internals.modules import ENGINE_PACKAGES

FACTS = frozenset(
    """shape size ndim dim numel nelement __len__ dtype device layout is_cuda is_cpu is_meta is_sparse is_nested
    is_floating_point is_complex is_contiguous stride element_size nbytes itemsize requires_grad is_leaf grad_fn
    register_hook""".split()  # noqa: SIM905
)
# What engines and trainers do to all outputs, whether or not anybody will read them.
_FOLLOWED = frozenset("detach clone contiguous view_as to float half bfloat16 cpu".split())  # noqa: SIM905
KEEP_PADDING = 'set "unpad": false'


class Uncomputed(Tensor):
    """`known` has the right values wherever `kept` is true, and zeros elsewhere. Any use runs on the whole tensor.

    Its own memory holds one NaN, so that code which goes past `__torch_function__` gets no plausible value.
    """

    known: Tensor
    kept: Tensor  # (rows, length)
    _compute: Callable[[], Tensor]
    _whole: Tensor | None = None
    _followers: "list[weakref.ref[Uncomputed]]"

    @classmethod
    def of(cls, known: Tensor, kept: Tensor, compute: Callable[[], Tensor]) -> Self:
        tensor = plain_subclass(cls, _nan(known.dtype, known.device).expand(known.shape), known.requires_grad)
        vars(tensor).update(known=known, kept=kept, _compute=compute, _followers=[])
        return tensor

    def whole(self) -> Tensor:
        if (function := function_of(self)) and not function.__module__.startswith(
            (*ENGINE_PACKAGES, "torch.nn.parallel.")
        ):
            _refuse_function()
        if self._whole is None:
            self._whole = self._compute()
            for reference in self._followers:  # now, since the whole tensor may then be changed in place
                if (follower := reference()) is not None and follower._whole is None:
                    follower._whole = follower._compute()
        return self._whole

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, cls) and first._whole is None:
            if name == "_base":  # which FSDP2 asks of each output
                return None
            if name in FACTS:
                return func(first.known, *args[1:], **kwargs)
            if name in _FOLLOWED and not any(isinstance(it, cls) and it is not first for it in args):
                return first._followed(lambda x: func(*(x if it is first else it for it in args), **kwargs))
            if name == "__getitem__" and first._picks_real_tokens(args[1]):
                return first.known[args[1]]

        def resolved(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(resolved, value))
            if isinstance(value, cls) and value.known.requires_grad and in_autograd_function():
                _refuse_function()
            return value.whole() if isinstance(value, cls) else value

        return func(*map(resolved, args), **{key: resolved(value) for key, value in kwargs.items()})

    def _followed(self, step: Callable[[Tensor], Tensor]) -> Tensor:
        """An engine's autograd function passes its inputs on as they are, whatever it does to them inside."""
        if in_autograd_function():
            follower = self.of(self.known, self.kept, self.whole)
        else:
            again = torch.set_grad_enabled(torch.is_grad_enabled())(step)
            follower = self.of(step(self.known), self.kept, lambda: again(self.whole()))
        self._followers.append(weakref.ref(follower))
        return follower

    def _picks_real_tokens(self, index: object) -> bool:
        if (
            type(index) is not Tensor
            or index.dtype != torch.bool
            or not index.shape == self.shape[:1] == (self.kept.numel(),)
        ):
            return False
        return not (index.to(self.kept.device) & ~self.kept.flatten()).any()


def known(tensor: Tensor) -> Tensor:
    """For a caller that masks the padding itself."""
    return tensor.known if isinstance(tensor, Uncomputed) and tensor._whole is None else tensor


@cache
def _nan(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)


def in_autograd_function() -> bool:
    return bool(FORWARD_GRAD) and not FORWARD_GRAD.value() and not torch.is_inference_mode_enabled()


def _refuse_function() -> None:
    raise RuntimeError(
        "an output of a call that dropped its padding goes straight into an autograd function, which would lose its "
        f"gradient; give that function `tensor * 1`, or {KEEP_PADDING}"
    )
