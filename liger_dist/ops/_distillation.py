"""`linear_distillation`."""

from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist._internals.tracing import is_traced, outside_compiler
from liger_dist.ops._chunks import Loop
from liger_dist.ops._cross_entropy import divided
from liger_dist.ops._dispatch import math_dtype, plain_numbers, without_autocast
from liger_dist.ops._distillation_rows import DistillationRows, Settings, aligned
from liger_dist.ops._head import Head
from liger_dist.ops._head_gradients import Summing
from liger_dist.ops._layer import Node
from liger_dist.ops._tokens import Labels


@outside_compiler
@plain_numbers
def linear_distillation(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    target: Tensor,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    teacher_scale: float = 1.0,
    teacher_softcap: float | None = None,
    pad_student: bool = False,
    ignore_index: int = -100,
    reduction: str = "mean",
    loss_scratch_mib: float = 1024,
    accumulate_fp32: bool = False,
) -> Tensor:
    """`(1 - hard_weight) * jsd(student, teacher, beta) + hard_weight * cross_entropy(student, target)`, chunk by chunk.

    Each side's logits are `softcap * tanh(scale * F.linear(hidden, weight, bias) / softcap)`; the widths may differ.
    The divergence sees them divided by `temperature`, over the ids that both have; `pad_student` instead pads the
    student's with zeros up to a larger teacher's. The cross-entropy sees all of the student's, undivided. The result is
    the fp32 "mean" or "sum" over the tokens that are not ignored.

    The teacher is a constant and gets no gradient, even if it requires one. The student's gradients are computed in
    forward. Both sides' logits together take at most `loss_scratch_mib`.
    `accumulate_fp32` sums the weight's gradient in an fp32 buffer.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", not {reduction!r}; `jsd` gives a value for each token')
    settings = Settings(beta, temperature, hard_weight, scale, softcap, teacher_scale, teacher_softcap)
    student = Head.checked(hidden, weight, bias, target.shape)
    teacher = checked_teacher(teacher_hidden, teacher_weight, teacher_bias, student)
    labels, divisor = Labels(target, ignore_index), 1 if reduction == "sum" else None
    summing: Summing = "fp32" if accumulate_fp32 else "fine"
    return distillation(student, teacher, labels, settings, loss_scratch_mib, divisor, pad_student, summing)


def checked_teacher(hidden: Tensor, weight: Tensor, bias: Tensor | None, student: Head) -> Head:
    try:
        teacher = Head.checked(hidden, weight, bias, student.hidden.shape[:-1])
    except (TypeError, ValueError) as error:
        raise type(error)(f"for the teacher, {error}") from None
    if hidden.device != student.hidden.device:
        raise ValueError(f"the student is on {student.hidden.device} and the teacher on {hidden.device}; move one")
    return teacher


def distillation(
    student: Head | Tensor,
    teacher: Head | Tensor,
    labels: Labels,
    settings: Settings,
    scratch_mib: float,
    divisor: Tensor | float | None,
    pad_student: bool = False,
    summing: Summing = "fine",
) -> Tensor:
    """Each side is a head, or logits that exist. The sum is divided by `divisor`: by default, by the tokens' count."""
    like = student.hidden if isinstance(student, Head) else student
    vocabulary = student.vocabulary if isinstance(student, Head) else student.shape[-1]
    tokens = labels.tokens(vocabulary, like.device)
    rows = DistillationRows(teacher, None if pad_student else vocabulary, tokens, settings)
    divisor = divisor.detach().to(like.device).reshape(()) if isinstance(divisor, Tensor) else divisor
    weights = divided(tokens.weights(math_dtype(like), mean=divisor is None), divisor)
    if isinstance(student, Head):
        return Loop(tokens, rows, scratch_mib, summing).summed(student, weights)[0]
    if tokens.counted is not None or is_traced(student):
        with without_autocast(student):
            values = rows.formula(tokens.rows(student.reshape(-1, vocabulary)).to(weights.dtype))
        return (tokens.masked(values[0]) * weights).sum()
    return _OfLogits.apply(student, rows, weights, scratch_mib, torch.is_grad_enabled() and student.requires_grad)


class _OfLogits(Node):
    """Keeps the gradient of the counted rows in place of the logits, so that the teacher need not outlive forward."""

    @staticmethod
    def forward(ctx: Context, logits: Tensor, rows: DistillationRows, weights: Tensor, *rest: Any) -> Tensor:
        scratch_mib, differentiate = rest
        flat, tokens = logits.reshape(-1, logits.shape[-1]), rows.tokens
        step = max(int(scratch_mib * 2**20 / (rows.bytes_a_row + flat.shape[1] * flat.itemsize)), 1)
        grads = aligned(flat, len(tokens) if differentiate else min(step, len(tokens)))
        values, units = weights.new_empty(2, len(tokens))
        with torch.autocast(flat.device.type, enabled=False):
            for start in range(0, len(tokens), step):
                span = slice(start, min(start + step, len(tokens)))
                block = grads[span] if differentiate else grads[: span.stop - start]
                block.copy_(tokens.rows(flat, span))
                seeds = weights[None, span] if differentiate else None
                (values[span],), units[span] = rows.of_logits(block, span, seeds)
        ctx.save_for_backward(grads, units, tokens.index)
        ctx.shape = logits.shape
        return (values * weights).sum()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("distillation through a head that is not fused has no second derivative; use `ops.jsd`")
        grads, units, index = ctx.saved_tensors
        out, width = grads.new_zeros(ctx.shape), ctx.shape[-1]
        step = max(2**24 // width, 1)  # bounds the fp32 product
        for start in range(0, len(grads), step):
            span = slice(start, min(start + step, len(grads)))
            product = grads[span] * (units[span, None] * grad)
            out.view(-1, width)[span if index is None else index[span]] = product.to(out.dtype)
        return out, None, None, None, None
