"""`kl_div` and `jsd`."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist._internals.tracing import is_traced, outside_compiler
from liger_dist.ops._dispatch import kernels, math_dtype, on_triton, plain_numbers, without_autocast
from liger_dist.ops._layer import Node, differentiate

_NEVER = -1e30  # stands for a log-probability of -inf


@outside_compiler
@plain_numbers
def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`F.kl_div`: `target * (log(target) - input)`, computed in fp32 and keeping only its two arguments.

    reduction: "mean" over all elements, "batchmean", "sum", which give fp32; or "none". A target of 0 gives 0, whatever
    the input. Both arguments are differentiable.
    """
    return floored_kl_div(input, target, reduction, log_target)


@outside_compiler
def floored_kl_div(
    input: Tensor, target: Tensor, reduction: str, log_target: bool, eps: float = 0.0, dtype: torch.dtype | None = None
) -> Tensor:
    """`kl_div` with `log(max(target, eps))`. `dtype` is that of the terms that "none" returns."""
    check_distributions(input, target, reduction, ("mean", "batchmean", "sum", "none"))
    batch = input.shape[0] if input.ndim else 1
    if input.shape != target.shape:
        input, target = torch.broadcast_tensors(input, target)
    kind = "forward" if log_target else "probabilities"
    if reduction == "none":
        return divergence(input, target, kind, eps, each=dtype or torch.result_type(input, target))
    divisor = max({"mean": input.numel(), "batchmean": batch, "sum": 1}[reduction], 1)
    return divergence(input, target, kind, eps, divisor=divisor)


@outside_compiler
@plain_numbers
def jsd(
    student_logprobs: Tensor,
    teacher_logprobs: Tensor,
    *,
    beta: float = 0.5,
    target: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`beta·KL(teacher ‖ m) + (1 - beta)·KL(student ‖ m)` in fp32, where `m = beta·teacher + (1 - beta)·student`.

    beta=0 is KL(teacher ‖ student) and beta=1 the reverse. Both arguments are (..., vocabulary), and differentiable.
    target: (...); tokens where it is `ignore_index` don't count. reduction: "mean" or "sum" over tokens, or "none".
    """
    student, teacher = student_logprobs, teacher_logprobs
    check_distributions(student, teacher, reduction, ("mean", "sum", "none"))
    check_share("beta", beta)
    if student.shape != teacher.shape or not student.ndim:
        raise ValueError(
            f"the student {tuple(student.shape)} and the teacher {tuple(teacher.shape)} must have one shape, "
            "(..., vocabulary); cut both sets of logits to the ids that they share before the log-softmax"
        )
    if target is not None and target.shape != student.shape[:-1]:
        raise ValueError(f"target must be {tuple(student.shape[:-1])}, one a token, not {tuple(target.shape)}")
    sides = (teacher, student) if beta == 1 else (student, teacher)
    counted = None if target is None else target.to(student.device) != ignore_index
    values = divergence(*sides, "mixed" if 0 < beta < 1 else "forward", beta, counted=counted)
    count = max(values.numel(), 1) if counted is None else counted.sum().clamp(min=1)
    return values if reduction == "none" else values.sum() / (count if reduction == "mean" else 1)


def check_share(name: str, value: float) -> None:
    if isinstance(value, Tensor) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number between 0 and 1, not {value!r}")


def check_distributions(student: Tensor, teacher: Tensor, reduction: str, allowed: tuple[str, ...]) -> None:
    if reduction not in allowed:
        raise ValueError(f"reduction must be one of {', '.join(map(repr, allowed))}, not {reduction!r}")
    if not student.is_floating_point() or not teacher.is_floating_point():
        raise TypeError(
            f"both distributions must be floating-point, not {student.dtype} and {teacher.dtype}; "
            "for class indices use cross_entropy"
        )
    if student.device != teacher.device:
        raise ValueError(f"the distributions are on {student.device} and {teacher.device}; move them to one")


def divergence(
    student: Tensor,
    teacher: Tensor,
    kind: str,
    beta: float,
    *,
    each: torch.dtype | None = None,
    divisor: int | None = None,
    counted: Tensor | None = None,
) -> Tensor:
    """Each term in the dtype `each`, or without one their sums over the last axis; or the sum of all by a `divisor`.

    Rows that are not `counted` give zeros, whatever they hold. That is not for a `divisor`.
    """
    if is_traced(student, teacher):
        out = _formula(kind, beta, each, divisor, counted, student, teacher)
    else:
        out = _Divergence.apply(student, teacher, kind, beta, each, divisor, counted)
    if counted is None:
        return out
    return (out.masked_fill if is_traced() else out.masked_fill_)(~(counted[..., None] if each else counted), 0)


def _formula(
    kind: str, beta: float, each: torch.dtype | None, divisor: int | None, counted: Tensor | None, x: Tensor, y: Tensor
) -> Tensor:
    """No derivative of any order meets an infinity, which a factor of zero would turn into NaN."""
    x, y = (it.to(_wide(x, y)) for it in (x, y))
    if counted is not None:
        x, y = (it.where(counted[..., None], 0) for it in (x, y))
    with without_autocast(x):
        if kind == "variation":
            terms = (x - y).abs() / 2
        elif kind == "probabilities":
            terms = y * (y.where(y != 0, 1).clamp(min=beta).log() - x).where(y != 0, 0)
        elif kind == "forward":
            terms = y.exp() * (y - x).where(y.exp() != 0, 0)
        else:
            x, y = x.clamp(min=_NEVER), y.clamp(min=_NEVER)
            log_m = log_mixture(x, y, beta)
            terms = (1 - beta) * x.exp() * (x - log_m) + beta * y.exp() * (y - log_m)
    return terms.to(each) if each else terms.sum() / divisor if divisor else terms.sum(-1)


class _Divergence(Node):
    @staticmethod
    def forward(ctx: Context, student: Tensor, teacher: Tensor, kind: str, beta: float, *rest: Any) -> Tensor:
        each, ctx.divisor, ctx.counted = rest
        # The student's slope in a forward KL depends on the teacher alone, so then the student is let go.
        alone = kind in ("probabilities", "forward") and not ctx.needs_input_grad[1]
        ctx.save_for_backward(teacher if alone else student, teacher)
        ctx.alone = alone
        ctx.settings, ctx.each, ctx.dtypes = (kind, beta), each, (student.dtype, teacher.dtype)
        x, y = _matrix(student), _matrix(teacher)
        out = x.new_empty(x.shape, dtype=each) if each else None
        if on_triton(x) and on_triton(y):
            out = kernels("divergence").forward(x, y, kind, beta, out)
        else:
            out = x.new_empty(len(x), dtype=_wide(x, y)) if out is None else out
            for rows, (terms, _, _) in _by_rows(x, y, kind, beta, x.dtype):
                out[rows] = terms if each else terms.sum(1)
        if ctx.divisor:
            return out.sum().div_(ctx.divisor)
        out = out if each or out.ndim == 1 else out.sum(1)
        # Not a view, so that the caller may change it in place.
        return out.view(student.shape if each else student.shape[:-1]).detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        sides = ctx.saved_tensors
        if torch.is_grad_enabled():
            student = torch.zeros_like(sides[1], dtype=ctx.dtypes[0], requires_grad=True) if ctx.alone else sides[0]
            kind, beta = ctx.settings
            formula = partial(_formula, kind, beta, ctx.each, ctx.divisor, ctx.counted)
            return *differentiate(formula, (student, sides[1]), ctx.needs_input_grad[:2], grad), *[None] * 5
        x, y = map(_matrix, sides)
        seeds = (
            _matrix(grad)
            if ctx.each
            else (grad / ctx.divisor if ctx.divisor else grad.reshape(len(x), 1)).expand(x.shape)
        )
        wanted = zip(ctx.dtypes, ctx.needs_input_grad, strict=False)
        grads = [x.new_empty(x.shape, dtype=dtype) if need else None for dtype, need in wanted]
        if on_triton(x) and on_triton(y) and ctx.dtypes[0] != torch.float64:
            kernels("divergence").backward(x, y, *ctx.settings, seeds, grads)
        else:
            for rows, (_, *slopes) in _by_rows(x, y, ctx.settings[0], ctx.settings[1], ctx.dtypes[0]):
                for out, slope in zip(grads, slopes, strict=True):
                    if out is not None:
                        out[rows] = _weighted(seeds[rows], slope)
        return *(None if out is None else out.view(sides[0].shape) for out in grads), *[None] * 5


def _matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1] if x.ndim else 1)


def _wide(x: Tensor, y: Tensor) -> torch.dtype:
    return torch.promote_types(math_dtype(x), math_dtype(y))


def _by_rows(
    student: Tensor, teacher: Tensor, kind: str, beta: float, least: torch.dtype
) -> Iterator[tuple[slice, tuple[Tensor, ...]]]:
    """The PyTorch path: the terms and their two slopes, a few rows at a time."""
    step, dtype = max(2**20 // max(student.shape[1], 1), 1), torch.promote_types(_wide(student, teacher), least)
    for start in range(0, len(student), step):
        rows = slice(start, start + step)
        x, y = student[rows].to(dtype), teacher[rows].to(dtype)
        if kind == "probabilities":
            gap = (y.clamp(min=beta) if beta else y).log() - x
            yield rows, (_weighted(y, gap), -y, torch.where(y == 0, 0, gap + (y >= beta)))
        elif kind == "variation":
            yield rows, ((x - y).abs() / 2, (x - y).sign() / 2, (y - x).sign() / 2)
        elif kind == "forward":
            terms = _weighted(q := y.exp(), y - x)
            yield rows, (terms, -q, terms + q)
        else:
            log_m = log_mixture(x, y, beta)
            by_x, by_y = (1 - beta) * _weighted(x.exp(), x - log_m), beta * _weighted(y.exp(), y - log_m)
            yield rows, (by_x + by_y, by_x, by_y)


def log_mixture(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """The second derivative of `logaddexp` is NaN where its arguments lie far apart."""
    a, b = student + math.log1p(-beta), teacher + math.log(beta)
    high, low = a.where(a > b, b), b.where(a > b, a)
    return high + (low - high).exp().log1p()


def _weighted(weight: Tensor, value: Tensor) -> Tensor:
    return torch.where(weight == 0, 0, weight * value)
