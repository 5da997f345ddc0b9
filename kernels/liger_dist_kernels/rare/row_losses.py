"""Losses of rows of logits. Given `seeds`, those of the chunk loop write the gradient over the logits, in row units."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.rare.plans import along_row
from liger_dist_kernels.rows import load
from liger_dist_kernels.runtime import launch
from liger_dist_kernels.softmax import moved_moment, row_unit

# Stands for a logit of -inf, whose probability of 0 would give NaN when multiplied by its logarithm.
_NEVER = tl.constexpr(-1e30)


@triton.jit
def read_logits(row: tl.tensor, columns: tl.tensor, width: tl.tensor, scale: float) -> tl.tensor:
    z = tl.load(row + columns, columns < width, -float("inf")).to(tl.float32) * scale
    return tl.where(z < _NEVER, _NEVER, z)


@triton.jit
def normaliser(top: tl.tensor, total: tl.tensor, z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, tl.max(z))
    return new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top))


@triton.jit
def _kl(
    logits: tl.tensor,
    targets: tl.tensor,
    index: tl.tensor,
    seeds: tl.tensor,
    values: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    target_stride: tl.tensor,
    scale: float,
    eps: float,
    BLOCK: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row * stride
    targets += (row if index is None else tl.load(index + row)) * target_stride
    top, total = -1e30, 0.0
    for start in range(0, width, BLOCK):
        top, total = normaliser(top, total, read_logits(logits, start + first, width, scale))
    log_total, masses, terms = tl.log(total), tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        q, z = load(targets + start + first, start + first < width), read_logits(logits, start + first, width, scale)
        masses += q
        terms += q * (tl.log(tl.where(q == 0, 1.0, tl.maximum(q, eps))) - (z - top - log_total))
    tl.store(values + row, tl.sum(terms))
    if seeds is not None:
        mass, seed = tl.sum(masses), tl.load(seeds + row) * scale
        unit = row_unit(tl.abs(seed * mass))
        tl.store(values + tl.num_programs(0) + row, unit)
        for start in range(0, width, BLOCK):
            q, z = (
                load(targets + start + first, start + first < width),
                read_logits(logits, start + first, width, scale),
            )
            store(logits + start + first, (tl.exp(z - top) * (mass / total) - q) * (seed / unit), start + first < width)


def kl(logits: Tensor, targets: Tensor, index: Tensor | None, seeds: Tensor | None, scale: float, eps: float) -> Tensor:
    """(2, rows): KL(targets[index] ‖ softmax(scale * logits)), and the units."""
    (count, width), values = logits.shape, logits.new_empty(2, len(logits), dtype=torch.float32)
    numbers = width, logits.stride(0), targets.stride(0), scale, eps
    launch(_kl, (count,), logits, targets, index, seeds, values, *numbers, **along_row(width))
    return values


@triton.jit
def _cosine(
    logits: tl.tensor,
    teacher: tl.tensor,
    labels: tl.tensor,
    seeds: tl.tensor,
    values: tl.tensor,
    width: tl.tensor,
    teacher_width: tl.tensor,
    stride: tl.tensor,
    teacher_stride: tl.tensor,
    soft_weight: float,
    hard_weight: float,
    BLOCK: tl.constexpr,
) -> None:
    row, first, rows = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.num_programs(0).to(tl.int64)
    logits += row * stride
    teacher += row * teacher_stride
    top, total, product, squares, teacher_squares = -1e30, 0.0, 0.0, 0.0, 0.0
    for start in range(0, teacher_width, BLOCK):
        columns = start + first
        z, t = load(logits + columns, columns < width), load(teacher + columns, columns < teacher_width)
        top, total = normaliser(top, total, tl.where(columns < width, z, _NEVER))
        product += tl.sum(z * t)
        squares += tl.sum(z * z)
        teacher_squares += tl.sum(t * t)
    inverse, teacher_inverse = tl.rsqrt(tl.maximum(squares, 1e-24)), tl.rsqrt(tl.maximum(teacher_squares, 1e-24))
    cosine, label = product * inverse * teacher_inverse, tl.load(labels + row)
    hard = top - tl.load(logits + label).to(tl.float32) + tl.log(total)
    tl.store(values + row, soft_weight * (1 - cosine) + hard_weight * hard)
    tl.store(values + rows + row, 1 - cosine)
    tl.store(values + 2 * rows + row, hard)
    if seeds is not None:
        on_soft, on_hard = tl.load(seeds + row) * soft_weight * inverse, tl.load(seeds + row) * hard_weight
        unit = row_unit(2 * tl.abs(on_soft) + tl.abs(on_hard))
        tl.store(values + 3 * rows + row, unit)
        tl.debug_barrier()  # every thread has read the label's logit
        for start in range(0, width, BLOCK):
            columns = start + first
            z, t = load(logits + columns, columns < width), load(teacher + columns, columns < width)
            grad = (z * (cosine * inverse) - t * teacher_inverse) * (on_soft / unit)
            share = tl.exp(tl.minimum(z - top, 0.0)) * (1 / total)
            grad += (share - tl.where(columns == label, 1.0, 0.0)) * (on_hard / unit)
            store(logits + columns, grad, columns < width)


def cosine(logits: Tensor, teacher: Tensor, labels: Tensor, seeds: Tensor | None, soft: float, hard: float) -> Tensor:
    """(4, rows): the weighted sum of the next two, the cosine distance, the cross-entropy, and the units.

    The student's logits count as padded with zeros up to the teacher's, of which there are at least as many.
    """
    (count, width), values = logits.shape, logits.new_empty(4, len(logits), dtype=torch.float32)
    numbers = width, teacher.shape[1], logits.stride(0), teacher.stride(0), soft, hard
    launch(_cosine, (count,), logits, teacher, labels, seeds, values, *numbers, **along_row(teacher.shape[1]))
    return values


@triton.jit
def _softmax_statistics(
    logits: tl.tensor, values: tl.tensor, width: tl.tensor, stride: tl.tensor, scale: float, BLOCK: tl.constexpr
) -> None:
    row, first, rows = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.num_programs(0).to(tl.int64)
    top, total, moment = -1e30, 0.0, 0.0  # the moment is of the logits less `top`
    for start in range(0, width, BLOCK):
        z = read_logits(logits + row * stride, start + first, width, scale)
        new_top = tl.maximum(top, tl.max(z))
        decay, shares = tl.exp(top - new_top), tl.exp(z - new_top)
        moment = moved_moment(moment, total, decay, top - new_top) + tl.sum(shares * (z - new_top))
        top, total = new_top, total * decay + tl.sum(shares)
    tl.store(values + row, top + tl.log(total))
    tl.store(values + rows + row, tl.log(total) - moment / total)


def softmax_statistics(logits: Tensor, scale: float) -> Tensor:
    """(2, rows): the log-sum-exp and the entropy of `scale * logits`."""
    (count, width), values = logits.shape, logits.new_empty(2, len(logits), dtype=torch.float32)
    launch(_softmax_statistics, (count,), logits, values, width, logits.stride(0), scale, **along_row(width))
    return values


@triton.jit
def _scaled_softmax(
    logits: tl.tensor,
    lse: tl.tensor,
    factors: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    scale: float,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    shares = tl.exp(read_logits(logits + row * stride, columns, width, scale) - tl.load(lse + row))
    store(logits + row * stride + columns, shares * tl.load(factors + row), columns < width)


def scaled_softmax(logits: Tensor, lse: Tensor, factors: Tensor, scale: float) -> None:
    """Replaces the logits by `factors * softmax(scale * logits)`."""
    (count, width), plan = logits.shape, along_row(logits.shape[1])
    launch(
        _scaled_softmax,
        (count, -(-width // plan["BLOCK"])),
        logits,
        lse,
        factors,
        width,
        logits.stride(0),
        scale,
        **plan,
    )
