"""The total variation distance: of distributions, and of logits together with their cross-entropy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import never_compiled
from liger_dist.ops._dispatch import kernels, math_dtype
from liger_dist.ops._divergence import Divergence, check_distributions
from liger_dist.ops._first_order import first_order
from liger_dist.ops._layer import Node, differentiate, evaluate, fusable
from liger_dist.ops._tokens import Labels


@never_compiled
def total_variation(p: Tensor, q: Tensor, counted: Tensor | None, reduction: str) -> Tensor:
    """`|p - q| / 2` in fp32, of two (rows, width) tensors. q is a constant. Rows that are not `counted` give zeros."""
    check_distributions(p, q, reduction, ("mean", "batchmean", "sum", "none"))
    _check_pair(p, q, counted)
    q = q.detach()
    if reduction == "none":
        terms = Divergence.apply(p, q, "variation", 0.0, math_dtype(p), None)
        return terms if counted is None else terms.masked_fill_(~counted[:, None], 0)
    weights = p.new_ones(len(p), dtype=math_dtype(p)) if counted is None else counted.to(math_dtype(p))
    if reduction != "sum":
        weights = weights / (weights.sum().clamp(min=1) * (max(p.shape[1], 1) if reduction == "mean" else 1))
    # In fp16 the gradient could underflow before the loss scale arrives.
    if torch.is_grad_enabled() and p.requires_grad and p.dtype != torch.float16 and fusable(p, q):
        return _InOnePass.apply(p, q, weights)
    return _total(Divergence.apply(p, q, "variation", 0.0, None, None), weights)


def _total(sums: Tensor, weights: Tensor) -> Tensor:
    return (sums.where(weights != 0, 0) * weights).sum()


class _InOnePass(Node):
    """Forward writes the gradient too. The first backward hands that over, and a later one computes it again."""

    @staticmethod
    def forward(ctx: Any, p: Tensor, q: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(p, q, weights)
        ctx.grad, seeds = p.new_empty(p.shape), weights[:, None].expand(p.shape)
        return _total(kernels("divergence").forward(p, q, "variation", 0.0, None, seeds, ctx.grad).sum(1), weights)

    @staticmethod
    @first_order
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor, None, None]:
        (p, q, weights), grad, ctx.grad = ctx.saved_tensors, ctx.grad, None
        if grad is None:
            grad, seeds = p.new_empty(p.shape), (weights * factor)[:, None].expand(p.shape)
            kernels("divergence").backward(p, q, "variation", 0.0, seeds, [grad, None])
        else:
            kernels("rescale").scale(grad, factor)
        return grad, None, None


@never_compiled
def cross_entropy_and_variation(student: Tensor, teacher: Tensor, target: Tensor, ignore_index: int) -> Any:
    """In fp32: each row's cross-entropy, and the distance between the two softmaxes. Keeps the logits."""
    check_distributions(student, teacher, "none", ("none",))
    _check_pair(student, teacher, target)
    counted, labels = Labels(target, ignore_index, early=True), target.to(student.device, torch.int64, copy=True)
    if student.numel() and fusable(student, teacher):
        both = _Both.apply(student.contiguous(), teacher.detach().contiguous(), labels.contiguous(), ignore_index)
        counted.checked(student.shape[1])  # while the kernel runs, which passes over a label that is out of range
        return both
    counted.checked(student.shape[1])
    both = evaluate(_both, student, teacher.detach(), labels.masked_fill_(labels == ignore_index, -1))
    return both[0], both[1]


class _Both(Node):
    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
        loss, distance, statistics = kernels("rare.variation").forward(student, teacher, labels, ignored)
        ctx.ignored = ignored
        ctx.save_for_backward(student, teacher, labels, statistics)
        return loss, distance

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        student, teacher, labels, _ = saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            inputs = student, teacher, labels.masked_fill(labels == ctx.ignored, -1)
            return *differentiate(_both, inputs, (True, False, False), torch.stack(grads)), None
        return kernels("rare.variation").backward(*grads, *saved, ctx.ignored), None, None, None


def _both(student: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
    own, other = (it.to(math_dtype(student)).where(labels[:, None] >= 0, 0) for it in (student, teacher))
    distance = (own.softmax(1) - other.softmax(1)).abs().sum(1) / 2
    return torch.stack((F.cross_entropy(own, labels, ignore_index=-1, reduction="none"), distance))


def _check_pair(student: Tensor, teacher: Tensor, target: Tensor | None) -> None:
    if student.shape != teacher.shape:
        raise ValueError(f"both sides must have the same shape, not {tuple(student.shape)} and {tuple(teacher.shape)}")
    if student.ndim != 2:
        raise ValueError(f"both sides must be 2D, (tokens, vocabulary), not {tuple(student.shape)}; flatten them")
    if target is not None and target.shape != student.shape[:1]:
        raise ValueError(f"target must have shape ({len(student)},), one a token, not {tuple(target.shape)}")
