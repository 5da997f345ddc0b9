"""KL and Jensen-Shannon divergences, and the total variation, of distributions that exist, term by term."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import LN2, blocks_of, quick_log2, store
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2

_LEAST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def _terms(
    student: tl.tensor,
    teacher: tl.tensor,
    terms: tl.tensor,
    sums: tl.tensor,
    seeds: tl.tensor,
    student_grad: tl.tensor,
    teacher_grad: tl.tensor,
    width: tl.tensor,
    student_row: tl.tensor,
    student_column: tl.tensor,
    teacher_row: tl.tensor,
    teacher_column: tl.tensor,
    seed_row: tl.tensor,
    seed_column: tl.tensor,
    beta: float,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The division and the mask are in 32 bits: in 64 they are a large part of a program's instructions.
    program, blocks = tl.program_id(0), tl.cast(blocks_of(width, BLOCK), tl.int32)
    row, first = (program // blocks).to(tl.int64), (program % blocks).to(tl.int64) * BLOCK
    columns, inside = first + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < tl.minimum(width - first, BLOCK).to(tl.int32)
    x = tl.load(student + row * student_row + columns * student_column, inside, 0.0).to(tl.float32)
    y = tl.load(teacher + row * teacher_row + columns * teacher_column, inside, 0.0).to(tl.float32)

    if KIND == "probabilities":  # a positive `beta` is the least that the logarithm sees
        floored = (beta > 0) & (y < beta)
        seen = tl.where(y == 0, 1.0, tl.where(floored, beta, y))
        if teacher.dtype.element_ty == tl.float32:
            log_y = tl.log(seen)
        else:  # a subnormal is scaled up, since the quick logarithm would take it for 0
            tiny = seen < _LEAST_NORMAL
            log_y = quick_log2(tl.where(tiny, seen * 2.0**24, seen)) * LN2 - tl.where(tiny, 24 * LN2, 0.0)
        gap = tl.where(y == 0, 0.0, log_y - x)
        term, by_x, by_y = y * gap, -y, tl.where(y == 0, 0.0, gap + tl.where(floored, 0.0, 1.0))
    elif KIND == "variation":
        term, by_x = 0.5 * tl.abs(x - y), tl.where(x > y, 0.5, tl.where(x < y, -0.5, 0.0))
        by_y = -by_x
    else:
        p, q = tl.exp(x), tl.exp(y)
        if KIND == "forward":
            term = _weighted(q, y - x)
            by_x, by_y = -q, term + q
        else:
            log_m = tl.log((1 - beta) * p + (beta * q + 1e-37))
            by_x, by_y = (1 - beta) * _weighted(p, x - log_m), beta * _weighted(q, y - log_m)
            term = by_x + by_y

    out = row * width + columns
    if terms is not None:
        store(terms + out, term, inside)
    if sums is not None:
        tl.store(sums + program, tl.sum(tl.where(inside, term, 0.0)))
    if seeds is not None:
        if seed_column is None:
            seed = tl.load(seeds + row * seed_row).to(tl.float32)
        else:
            seed = tl.load(seeds + row * seed_row + columns * seed_column, inside, 0.0).to(tl.float32)
        if student_grad is not None:
            store(student_grad + out, _weighted(seed, by_x), inside)
        if teacher_grad is not None:
            store(teacher_grad + out, _weighted(seed, by_y), inside)


@triton.jit
def _weighted(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """The product, which is 0 for a weight of 0 whatever the value."""
    return weight * tl.where(weight == 0, 0.0, value)


def forward(
    student: Tensor,
    teacher: Tensor,
    kind: str,
    beta: float,
    terms: Tensor | None,
    seeds: Tensor | None = None,
    grad: Tensor | None = None,
) -> Tensor:
    """Of two (rows, width) tensors: fills and returns `terms`, or else returns fp32 partial sums of each row.

    With the sums' `seeds`, the same pass fills the student's `grad`.
    """
    if terms is not None:
        _launch(student, teacher, kind, beta, terms, None, None, None, None)
        return terms
    count, width = student.shape
    sums = torch.empty(count, cdiv(width, _block(width)), dtype=torch.float32, device=student.device)
    _launch(student, teacher, kind, beta, None, sums, seeds, grad, None)
    return sums


def backward(
    student: Tensor, teacher: Tensor, kind: str, beta: float, seeds: Tensor, grads: list[Tensor | None]
) -> None:
    """Fill those of the two contiguous `grads` that exist. seeds: (rows, width), any strides."""
    _launch(student, teacher, kind, beta, None, None, seeds, *grads)


def _block(width: int) -> int:
    return min(next_power_of_2(width), 2048)


def _launch(student: Tensor, teacher: Tensor, kind: str, beta: float, *buffers: Tensor | None) -> None:
    (count, width), seeds = student.shape, buffers[2]
    strides = (
        *student.stride(),
        *teacher.stride(),
        *((0, None) if seeds is None else (seeds.stride(0), seeds.stride(1) or None)),
    )
    grid = (count * cdiv(width, _block(width)),)
    launch(_terms, grid, student, teacher, *buffers, width, *strides, float(beta), KIND=kind, BLOCK=_block(width))
