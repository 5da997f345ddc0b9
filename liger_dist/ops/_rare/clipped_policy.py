"""GRPO's usual objective as one node, from the negative log-probabilities of rows with a position to spare."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels
from liger_dist.ops._layer import Node, differentiate
from liger_dist.ops._lent import Lent


class ClippedCosts(Node):
    """Each token's cost; and the kernel's five values for each token, without a gradient.

    `formula(nll, advantages, *others)` gives the same costs in plain PyTorch, for a second derivative.
    """

    @staticmethod
    def forward(
        ctx: Context, nll: Tensor, advantages: Tensor, others: Any, formula: Callable[..., Tensor], *rest: Any
    ) -> Any:
        settings, weighted = rest
        ctx.save_for_backward(nll)
        ctx.formula = formula
        ctx.constants = [None if it is None else Lent("each input of the loss", it) for it in (advantages, *others)]
        others = tuple(None if it is None else it.contiguous() for it in others)
        values = kernels("rare.clipped_policy").costs(nll, advantages, others, *map(float, settings), weighted=weighted)
        ctx.slopes = values[4]
        ctx.mark_non_differentiable(values)
        ctx.set_materialize_grads(False)
        return values[0].clone(), values

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        (nll,), found = ctx.saved_tensors, None
        if grad is not None and torch.is_grad_enabled():
            constants = [None if it is None else it() for it in ctx.constants]
            (found,) = differentiate(lambda nll: ctx.formula(nll, *constants), (nll,), (True,), grad)
        elif grad is not None:
            found = F.pad(grad * ctx.slopes, (0, 1))
        return found, None, None, None, None, None
