"""Cross-entropy of logits that exist, as one node on the row kernel. The host's time is half of such a loss."""

from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import last_holders, saved_tensor_hooks
from liger_dist.ops._cross_entropy_rows import RowOptions
from liger_dist.ops._dispatch import kernels
from liger_dist.ops._first_order import first_order
from liger_dist.ops._layer import Node
from liger_dist.ops._tokens import Labels


def logits_loss(
    logits: Tensor, target: Tensor, ignored: int, reduction: str, options: RowOptions, in_place: bool
) -> tuple[Tensor, Tensor, int]:
    """The reduced loss; the kernel's values, with a column for every token; and how many tokens count."""
    labels = Labels(target, ignored, early=True)
    loss, values = _Loss.apply(
        logits, target.to(logits.device, torch.int64, copy=True), labels, reduction, options, in_place
    )
    return loss, values, labels.count()


def saved_logits(ctx: Any) -> Tensor:
    """With `ctx.in_place` they are given up: another node that has saved them then raises."""
    if ctx.spent:
        raise RuntimeError("in_place=True overwrites the logits, so a second backward (retain_graph=True) has none")
    (logits,), ctx.spent = ctx.saved_tensors, ctx.in_place
    if ctx.in_place:
        torch.autograd.graph.increment_version(logits)
    return logits


class _Loss(Node):
    """The kernel passes over a label that is out of range, so it can start before the labels have been checked."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, labels: Labels, *rest: Any) -> tuple[Tensor, Tensor]:
        reduction, options, in_place = rest
        ctx.keywords, classes = options.keywords() | {"ignored": labels.ignore_index}, logits.shape[-1]
        ctx.target = target.reshape(-1)
        values = kernels("cross_entropy").rows(logits.reshape(-1, classes), ctx.target, None, None, **ctx.keywords)
        loss = values[0].view(target.shape).clone() if reduction == "none" else values[0].sum()
        count = labels.checked(classes)
        ctx.factor, ctx.values = 1 / max(count, 1) if reduction == "mean" else 1.0, values.detach()
        ctx.in_place, ctx.spent, ctx.unhooked = in_place and logits.is_contiguous(), False, saved_tensor_hooks() is None
        ctx.save_for_backward(logits.detach())  # an alias, so that any other holder of the logits is counted
        ctx.mark_non_differentiable(values)
        ctx.set_materialize_grads(False)
        return loss if ctx.factor == 1 else loss.mul_(ctx.factor), values

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        logits = saved_logits(ctx)
        over = ctx.in_place or (ctx.unhooked and logits.is_contiguous() and last_holders(logits) == 1)
        flat = logits.reshape(-1, logits.shape[-1])
        grads, seeds = flat if over else flat.new_empty(flat.shape), grad.reshape(-1) if grad.ndim > 1 else grad
        kernels("cross_entropy").rows(
            flat, ctx.target, seeds, grads, known=ctx.values, factor=ctx.factor, **ctx.keywords
        )
        return grads.view(logits.shape), None, None, None, None, None
