"""GRPO's usual objective as one node, from the negative log-probabilities of rows with a position to spare."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from liger_dist.ops._dispatch import kernels
from liger_dist.ops._first_order import first_order
from liger_dist.ops._layer import Node


class ClippedCosts(Node):
    """Each token's cost; and the kernel's five values for each token, without a gradient."""

    @staticmethod
    def forward(ctx: Any, nll: Tensor, advantages: Tensor, others: Any, settings: Any, weighted: bool) -> Any:
        others = tuple(None if it is None else it.contiguous() for it in others)
        values = kernels("rare.clipped_policy").costs(nll, advantages, others, *map(float, settings), weighted=weighted)
        ctx.slopes = values[4]
        ctx.mark_non_differentiable(values)
        ctx.set_materialize_grads(False)
        return values[0].clone(), values

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        return None if grad is None else F.pad(grad * ctx.slopes, (0, 1)), None, None, None, None
