"""Cross-entropy, and the total variation between the softmaxes of two rows of logits. Ignored rows give zeros."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import log1p, store
from liger_dist_kernels.rare.plans import along_row
from liger_dist_kernels.rare.row_losses import normaliser, read_logits
from liger_dist_kernels.runtime import cdiv, launch


@triton.jit
def _shares(row: tl.tensor, columns: tl.tensor, width: tl.tensor, top: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    """It ends in no product, which the compiler could fuse into a difference: equal rows must give equal shares."""
    return tl.exp(read_logits(row, columns, width, 1.0) - top - log_total)


@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))


@triton.jit
def _log_total(picked: tl.tensor, top: tl.tensor, others: tl.tensor) -> tl.tensor:
    return tl.where(picked == top, log1p(others), tl.log(others + tl.exp(picked - top)))


@triton.jit(do_not_specialize=["ignored"])
def _forward(
    student: tl.tensor,
    teacher: tl.tensor,
    labels: tl.tensor,
    loss: tl.tensor,
    distance: tl.tensor,
    statistics: tl.tensor,
    ignored: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    student += row * width
    teacher += row * width
    label = tl.load(labels + row)
    if (label == ignored) | (label < 0) | (label >= width):
        tl.store(loss + row, 0.0)
        tl.store(distance + row, 0.0)
    else:
        # The label's terms are kept apart: a probability that rounds to 1 would leave no loss and no gradient.
        picked, teacher_picked = read_logits(student, label, width, 1.0), read_logits(teacher, label, width, 1.0)
        top, others, teacher_top, teacher_others = picked, 0.0, teacher_picked, 0.0
        for start in range(0, width, BLOCK):
            rest = start + first != label
            top, others = normaliser(
                top, others, tl.where(rest, read_logits(student, start + first, width, 1.0), -1e30)
            )
            z = tl.where(rest, read_logits(teacher, start + first, width, 1.0), -1e30)
            teacher_top, teacher_others = normaliser(teacher_top, teacher_others, z)
        log_total, teacher_log_total = (
            _log_total(picked, top, others),
            _log_total(teacher_picked, teacher_top, teacher_others),
        )
        distances, signed = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for start in range(0, width, BLOCK):
            p = _shares(student, start + first, width, top, log_total)
            q = _shares(teacher, start + first, width, teacher_top, teacher_log_total)
            gap = tl.where(start + first != label, p - q, 0.0)
            distances += tl.abs(gap)
            signed += p * _sign(gap)
        share, teacher_share = (
            tl.exp(picked - top - log_total),
            tl.exp(teacher_picked - teacher_top - teacher_log_total),
        )
        left, teacher_left = tl.exp(tl.log(others) - log_total), tl.exp(tl.log(teacher_others) - teacher_log_total)
        own_gap, signed_rest = tl.where(share > 0.5, teacher_left - left, share - teacher_share), tl.sum(signed)
        tl.store(loss + row, top - tl.load(student + label).to(tl.float32) + log_total)
        tl.store(distance + row, 0.5 * (tl.sum(distances) + tl.abs(own_gap)))
        own = statistics + row * 7
        tl.store(own, top)
        tl.store(own + 1, log_total)
        tl.store(own + 2, teacher_top)
        tl.store(own + 3, teacher_log_total)
        tl.store(own + 4, signed_rest + share * _sign(own_gap))
        tl.store(own + 5, -left)  # the two slopes at the label
        tl.store(own + 6, share * (_sign(own_gap) * left - signed_rest))


@triton.jit(do_not_specialize=["ignored", "loss_stride", "distance_stride"])
def _backward(
    of_loss: tl.tensor,
    of_distance: tl.tensor,
    student: tl.tensor,
    teacher: tl.tensor,
    labels: tl.tensor,
    statistics: tl.tensor,
    out: tl.tensor,
    ignored: tl.tensor,
    loss_stride: tl.tensor,
    distance_stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    label, own, grad = tl.load(labels + row), statistics + row * 7, tl.zeros((BLOCK,), tl.float32)
    if label != ignored:
        p = _shares(student + row * width, columns, width, tl.load(own), tl.load(own + 1))
        q = _shares(teacher + row * width, columns, width, tl.load(own + 2), tl.load(own + 3))
        on_loss, on_distance = tl.load(of_loss + row * loss_stride), 0.5 * tl.load(of_distance + row * distance_stride)
        at_label = on_loss * tl.load(own + 5) + on_distance * tl.load(own + 6)
        grad = tl.where(columns == label, at_label, p * (on_loss + on_distance * (_sign(p - q) - tl.load(own + 4))))
    store(out + row * width + columns, grad, columns < width)


def forward(student: Tensor, teacher: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, ...]:
    count, width = student.shape
    results = [student.new_empty(shape, dtype=torch.float32) for shape in (count, count, (count, 7))]
    launch(_forward, (count,), student, teacher, labels, *results, ignored, width, **along_row(width))
    return tuple(results)


def backward(
    of_loss: Tensor,
    of_distance: Tensor,
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    statistics: Tensor,
    ignored: int,
) -> Tensor:
    (count, width), out, plan = student.shape, torch.empty_like(student), along_row(min(student.shape[1], 4096))
    tensors = of_loss, of_distance, student, teacher, labels, statistics, out
    launch(
        _backward,
        (count, cdiv(width, plan["BLOCK"])),
        *tensors,
        ignored,
        of_loss.stride(0),
        of_distance.stride(0),
        width,
        **plan,
    )
    return out
