"""The total variation distance: of distributions, and of logits together with their cross-entropy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist._internals.tracing import outside_compiler
from liger_dist.ops._dispatch import kernels, math_dtype
from liger_dist.ops._divergence import check_distributions, divergence
from liger_dist.ops._layer import Node, differentiate, evaluate, fusable
from liger_dist.ops._tokens import Labels


@outside_compiler
def total_variation(p: Tensor, q: Tensor, counted: Tensor | None, reduction: str) -> Tensor:
    """`|p - q| / 2` in fp32, of two (rows, width) tensors. q is a constant. Rows that are not `counted` give zeros."""
    check_distributions(p, q, reduction, ("mean", "batchmean", "sum", "none"))
    _check_pair(p, q, counted)
    q = q.detach()
    if reduction == "none":
        return divergence(p, q, "variation", 0.0, each=math_dtype(p), counted=counted)
    weights = p.new_ones(p.shape[0], dtype=math_dtype(p)) if counted is None else counted.to(math_dtype(p))
    if reduction != "sum":
        weights = weights / (weights.sum().clamp(min=1) * (max(p.shape[1], 1) if reduction == "mean" else 1))
    # In fp16 the gradient could underflow before the loss scale arrives.
    if torch.is_grad_enabled() and p.requires_grad and p.dtype != torch.float16 and fusable(p, q):
        return _InOnePass.apply(p, q, weights)
    return _total(divergence(p, q, "variation", 0.0, counted=counted), weights)


def _total(sums: Tensor, weights: Tensor) -> Tensor:
    return (sums.where(weights != 0, 0) * weights).sum()


class _InOnePass(Node):
    """Forward writes the gradient too. The first backward hands that over, and a later one computes it again."""

    @staticmethod
    def forward(ctx: Context, p: Tensor, q: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(p, q, weights)
        ctx.early, seeds = [grad := p.new_empty(p.shape)], weights[:, None].expand(p.shape)
        return _total(kernels("divergence").forward(p, q, "variation", 0.0, None, seeds, grad).sum(1), weights)

    @staticmethod
    def backward(ctx: Context, factor: Tensor) -> tuple[Tensor, None, None]:
        p, q, weights = ctx.saved_tensors
        if torch.is_grad_enabled():
            signs = (p.detach().float() - q).sign().where(weights[:, None] != 0, 0)
            return (signs * (weights * factor)[:, None] / 2).to(p.dtype), None, None
        if not ctx.early:
            grad, seeds = p.new_empty(p.shape), (weights * factor)[:, None].expand(p.shape)
            kernels("divergence").backward(p, q, "variation", 0.0, seeds, [grad, None])
        else:
            kernels("rescale").scale(grad := ctx.early.pop(), factor)
        return grad, None, None


@outside_compiler
def cross_entropy_and_variation(student: Tensor, teacher: Tensor, target: Tensor, ignore_index: int) -> Any:
    """In fp32: each row's cross-entropy, and the distance between the two softmaxes. Keeps the logits."""
    check_distributions(student, teacher, "none", ("none",))
    _check_pair(student, teacher, target)
    counted = Labels(target, ignore_index, early=True)
    if student.numel() and fusable(student, teacher):
        labels = target.to(student.device, torch.int64, copy=True)
        both = _Both.apply(student.contiguous(), teacher.detach().contiguous(), labels.contiguous(), ignore_index)
        counted.checked(student.shape[1])  # while the kernel runs, which passes over a label that is out of range
        return both
    tokens = counted.tokens(student.shape[1], student.device)
    both = evaluate(_both, student, teacher.detach(), tokens.spread(tokens.target + 1) - 1)
    return both[0], both[1]


class _Both(Node):
    @staticmethod
    def forward(ctx: Context, student: Tensor, teacher: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
        loss, distance, statistics = kernels("rare.variation").forward(student, teacher, labels, ignored)
        ctx.ignored = ignored
        ctx.save_for_backward(student, teacher, labels, statistics)
        return loss, distance

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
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
