"""The generalised Jensen-Shannon divergence between two rows of logits, and its gradient in place of the student's.

One pass finds the normalisers, one the divergence, and one writes the gradient. That of KL(teacher ‖ student) does not
depend on the divergence, so there the last two are one. Logarithms are to base 2, which the hardware computes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import LN2, LOG2E, quick_log2, store
from liger_dist_kernels.runtime import launch, next_power_of_2
from liger_dist_kernels.softmax import row_unit, transform

BLOCK_AND_WARPS = 4096, 8

# Stands for a logit of -inf, whose probability of 0 would give NaN when multiplied by its logarithm.
_NEVER = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["rows"])
def _rows(
    student: tl.tensor,
    teacher: tl.tensor,
    targets: tl.tensor,
    seeds: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    teacher_width: tl.tensor,
    stride: tl.tensor,
    teacher_stride: tl.tensor,
    scale: float,
    softcap: float,
    teacher_scale: float,
    teacher_softcap: float,
    sharpness: float,
    beta: float,
    hard_weight: float,
    SOFTCAP: tl.constexpr,
    TEACHER_SOFTCAP: tl.constexpr,
    KIND: tl.constexpr,
    HARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0).to(tl.int64), rows.to(tl.int64)
    student += row * stride
    teacher += row * teacher_stride
    end = tl.maximum(width, teacher_width)
    k = sharpness * LOG2E

    top, total, teacher_top, teacher_total, hard_top, hard_total = -1e30, 0.0, -1e30, 0.0, -1e30, 0.0
    for start in range(0, end, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        own, _ = _read(student, columns, stride, width, scale, softcap, SOFTCAP)
        v, _ = _read(teacher, columns, teacher_stride, teacher_width, teacher_scale, teacher_softcap, TEACHER_SOFTCAP)
        top, total = _normaliser(top, total, _compared(own, columns, width, teacher_width), k)
        teacher_top, teacher_total = _normaliser(teacher_top, teacher_total, v, k)
        if HARD:
            hard_top, hard_total = _normaliser(hard_top, hard_total, own, LOG2E)
    log_total, teacher_log_total = tl.log2(total), tl.log2(teacher_total)

    loss = 0.0
    if HARD:
        target = tl.load(targets + row)
        picked = transform(tl.load(student + target), scale, softcap, SOFTCAP)[0]
        hard = hard_top - picked + tl.log(hard_total)
        tl.store(values + 2 * rows + row, hard)
        loss = hard_weight * tl.where(hard_weight == 0, 0.0, hard)

    # The student's KL to the mixture, and the divergence.
    own_kl, divergence = 0.0, 0.0
    if KIND != "forward" or seeds is None:
        for start in range(0, end, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            own, _ = _read(student, columns, stride, width, scale, softcap, SOFTCAP)
            v, _ = _read(
                teacher, columns, teacher_stride, teacher_width, teacher_scale, teacher_softcap, TEACHER_SOFTCAP
            )
            log_p = (_compared(own, columns, width, teacher_width) - top) * k - log_total
            log_q = (v - teacher_top) * k - teacher_log_total
            p, q = tl.exp2(log_p), tl.exp2(log_q)
            log_m = _log_mixture(p, q, log_p, log_q, beta, KIND)
            if KIND != "forward":
                own_kl += tl.sum(p * (log_p - log_m))
            if KIND != "reverse":
                divergence += tl.sum(q * (log_q - log_m))
        if KIND == "reverse":
            divergence = own_kl
        elif KIND == "mixed":
            divergence = beta * divergence + (1 - beta) * own_kl

    if seeds is not None:
        seed = tl.load(seeds + row) * scale
        on_soft, on_hard = seed * (1 - hard_weight) * sharpness, seed * hard_weight
        unit = row_unit(tl.abs(on_soft) * (1 + 2 * tl.abs(own_kl)) + tl.abs(on_hard))
        tl.store(values + 3 * rows + row, unit)
        on_soft, on_hard = on_soft / unit, on_hard / unit
        if KIND == "mixed":
            on_soft *= 1 - beta
        tl.debug_barrier()  # every thread has read the target's logit
        for start in range(0, end, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            own, slope = _read(student, columns, stride, width, scale, softcap, SOFTCAP)
            v, _ = _read(
                teacher, columns, teacher_stride, teacher_width, teacher_scale, teacher_softcap, TEACHER_SOFTCAP
            )
            log_p = (_compared(own, columns, width, teacher_width) - top) * k - log_total
            log_q = (v - teacher_top) * k - teacher_log_total
            p, q = tl.exp2(log_p), tl.exp2(log_q)
            if KIND == "forward":
                divergence += tl.sum(q * (log_q - log_p))
                grad = (p - q) * on_soft
            else:
                grad = p * (log_p - _log_mixture(p, q, log_p, log_q, beta, KIND) - own_kl) * (on_soft * LN2)
            if HARD:
                hard_p = tl.exp2((own - hard_top) * LOG2E) * (1 / hard_total)
                grad += (hard_p - tl.where(columns == target, 1.0, 0.0)) * on_hard
            store(student + columns, grad * slope, columns < stride)
    tl.store(values + row, loss + (1 - hard_weight) * LN2 * divergence)
    tl.store(values + rows + row, divergence * LN2)


@triton.jit
def _read(
    logits: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    scale: float,
    softcap: float,
    SOFTCAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # The mask ends with the row's padding, which is aligned: one that ends at an odd width forbids wide loads.
    y, slope = transform(tl.load(logits + columns, columns < stride, 0.0), scale, softcap, SOFTCAP)
    return tl.where(columns < width, tl.maximum(y, _NEVER, propagate_nan=tl.PropagateNan.ALL), _NEVER), slope


@triton.jit
def _compared(own: tl.tensor, columns: tl.tensor, width: tl.tensor, teacher_width: tl.tensor) -> tl.tensor:
    """The student's logits over the teacher's ids: cut short, or padded with zeros."""
    return tl.where(columns < teacher_width, tl.where(columns < width, own, 0.0), _NEVER)


@triton.jit
def _normaliser(top: tl.tensor, total: tl.tensor, y: tl.tensor, k: float) -> tuple[tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, tl.max(y))
    return new_top, total * tl.exp2((top - new_top) * k) + tl.sum(tl.exp2((y - new_top) * k))


@triton.jit
def _log_mixture(
    p: tl.tensor, q: tl.tensor, log_p: tl.tensor, log_q: tl.tensor, beta: float, KIND: tl.constexpr
) -> tl.tensor:
    if KIND == "forward":
        return log_p
    elif KIND == "reverse":
        return log_q
    else:
        # Where both underflow, the result need only be finite: it is multiplied by one of them.
        return quick_log2((1 - beta) * p + (beta * q + 1e-37))


def rows(
    student: Tensor,
    teacher: Tensor,
    target: Tensor,
    seeds: Tensor | None,
    *,
    beta: float,
    temperature: float,
    hard_weight: float,
    scale: float,
    softcap: float | None,
    teacher_scale: float,
    teacher_softcap: float | None,
    apart: bool = False,
) -> Tensor:
    """(4, rows) in fp32: each row's loss, its divergence, its cross-entropy if `apart`, and the unit of its gradient.

    Both sets of logits own their rows' padding, up to the stride. The divergence runs over the teacher's columns. Given
    `seeds`, the gradients of the losses, the student's logits are replaced by their gradient, in those units.
    """
    count, width = student.shape
    values = torch.empty(4, count, dtype=torch.float32, device=student.device)
    most, warps = BLOCK_AND_WARPS
    block = min(next_power_of_2(max(width, teacher.shape[1])), most)
    numbers = scale, softcap or 0, teacher_scale, teacher_softcap or 0, 1 / temperature, beta, hard_weight
    launch(
        _rows,
        (count,),
        *(student, teacher, target, seeds, values, count, width, teacher.shape[1]),
        *(student.stride(0), teacher.stride(0), *map(float, numbers)),
        SOFTCAP=softcap is not None,
        TEACHER_SOFTCAP=teacher_softcap is not None,
        KIND="forward" if beta == 0 else "reverse" if beta == 1 else "mixed",
        HARD=apart or hard_weight > 0,
        BLOCK=block,
        num_warps=max(warps * block // most, 1),
    )
    return values
