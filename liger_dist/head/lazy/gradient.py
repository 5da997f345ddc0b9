"""The gradient of logits that do not exist.

An engine hooks the tensors that a module returns, to gather weights and to scale gradients. So all that is computed
from lazy logits must send its gradient back through them, and sends the gradients of the head's operands in its place.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist._internals.subclass import CAST, wrapper

aten = torch.ops.aten
Gradients = Sequence[Tensor | None]  # of the hidden states, the weight, the bias, and the call's own loss

PORT = torch.empty((), dtype=torch.float32, device="meta")
NO_GRADIENT = (
    "the gradient of the logits is asked for, and liger-dist has computed a loss from them without building them; "
    "pass skip_logits=False to the model"
)


class HeadGradient(Tensor):
    """The sum of `terms`, each a factor and gradients. A `dense` gradient of the logits may have been added to it."""

    terms: list[tuple[float, Gradients]]
    dense: Tensor | None

    @classmethod
    def of(cls, form: Tensor, device: torch.device, terms: list[tuple[float, Gradients]], dense: Any = None) -> Self:
        gradient = wrapper(cls, form, device)
        gradient.terms, gradient.dense = terms, dense
        return gradient

    def total(self) -> Gradients:
        return _summed(self.terms)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<gradient of logits that were not built>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = next(it for it in (*args, *(kwargs or {}).values()) if isinstance(it, cls)), kwargs or {}
        terms, dense = first.terms, first.dense
        if func is aten.add.Tensor and not kwargs:
            other = args[args[0] is first]
            more, other = (other.terms, other.dense) if isinstance(other, cls) else ([], other)
            terms, dense = terms + more, other if dense is None else dense if other is None else dense + other
            # Autograd is off here, so the terms of a second derivative are added later.
            if len(terms) > 1 and not any(it is not None and it.requires_grad for _, each in terms for it in each):
                terms = [(1.0, _summed(terms))]
        elif func in (aten.mul.Tensor, aten.div.Tensor) and type(args[1]) in (int, float):
            factor = args[1] if func is aten.mul.Tensor else 1 / args[1]
            terms, dense = [(own * factor, each) for own, each in terms], None if dense is None else dense * factor
        elif func not in (aten.detach.default, aten.clone.default, CAST.value):
            raise RuntimeError(NO_GRADIENT)
        form = torch.empty(first.shape, dtype=kwargs.get("dtype") or first.dtype, device="meta")
        return cls.of(form, kwargs.get("device") or first.device, terms, dense)


class Join(torch.autograd.Function):
    """A loss and a port as one output, and `Part` is the reverse.

    ZeRO-3 notes each output of a module that backward reaches, and its ranks must all have noted the same.
    """

    @staticmethod
    def forward(ctx: Context, loss: Tensor, port: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.device = port.device
        return loss.clone()

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if not isinstance(grad, HeadGradient):
            return grad, None
        return grad.dense, HeadGradient.of(PORT, ctx.device, grad.terms)


class Part(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, joined: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.form, ctx.device = torch.empty_like(joined, device="meta"), joined.device
        return joined.clone(), torch.empty_like(PORT, device=joined.device)

    @staticmethod
    def backward(ctx: Context, of_loss: Tensor | None, of_port: HeadGradient | None) -> Tensor | None:
        return of_loss if of_port is None else HeadGradient.of(ctx.form, ctx.device, of_port.terms, of_loss)


def _summed(terms: list[tuple[float, Gradients]]) -> Gradients:
    totals: list[Tensor | None] = [None] * 4
    for factor, gradients in terms:
        for place, (total, gradient) in enumerate(zip(totals, gradients, strict=True)):
            if gradient is not None and total is not None:
                totals[place] = total.add(gradient, alpha=factor)
            elif gradient is not None:
                totals[place] = gradient if factor == 1 else gradient * factor
    return totals
