"""RMSNorm times `1 + scale`, plus `shift`. Each row of those two serves a group of consecutive rows of x."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import narrow, store
from liger_dist_kernels.rare.plans import whole_row
from liger_dist_kernels.rows import load, new_partials, sum_partials
from liger_dist_kernels.runtime import Launch, by_sizes, multiprocessors


@triton.jit(do_not_specialize=["group_rows"])
def _forward(
    x_ptr: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    inverse_rms: tl.tensor,
    group_rows: tl.tensor,
    eps: float,
    offset: float,
    ROUND: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, in_group = columns < WIDTH, row // group_rows * WIDTH + columns
    x = load(x_ptr + row * WIDTH + columns, inside)
    inverse = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(inverse_rms + row, inverse)
    y = x * inverse
    if ROUND:
        y = narrow(y, x_ptr.dtype.element_ty).to(tl.float32)
    if weight is not None:
        y *= offset + load(weight + columns, inside)
    y *= 1 + load(scale + in_group, inside)
    if shift is not None:
        y += load(shift + in_group, inside)
    store(out + row * WIDTH + columns, y, inside)


@triton.jit(do_not_specialize=["groups", "group_rows"])
def _backward(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    inverse_rms: tl.tensor,
    grad_x: tl.tensor,
    weight_partials: tl.tensor,
    scale_partials: tl.tensor,
    shift_partials: tl.tensor,
    groups: tl.tensor,
    group_rows: tl.tensor,
    offset: float,
    ROUND: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid's first axis shares out the groups, and its second the rows of each."""
    columns, part, parts = tl.arange(0, BLOCK), tl.program_id(1), tl.num_programs(1)
    inside = columns < WIDTH
    multiplier = 1.0 if weight is None else offset + load(weight + columns, inside)
    weight_sums = tl.zeros((BLOCK,), tl.float32)
    for index in range(tl.program_id(0), groups, tl.num_programs(0)):
        group = tl.cast(index, tl.int64)
        modulation = 1 + load(scale + group * WIDTH + columns, inside)
        products, sums = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for member in range(part, group_rows, parts):
            row = group * group_rows + member
            inverse = tl.load(inverse_rms + row)
            normed = load(x_ptr + row * WIDTH + columns, inside) * inverse
            grad = load(grad_ptr + row * WIDTH + columns, inside)
            products += grad * (narrow(normed, x_ptr.dtype.element_ty).to(tl.float32) if ROUND else normed)
            sums += grad
            if grad_x is not None:
                inner = grad * multiplier * modulation
                through = inner - normed * (tl.sum(inner * normed) / WIDTH)
                store(grad_x + row * WIDTH + columns, through * inverse, inside)
        weight_sums += products * modulation
        at = (part.to(tl.int64) * groups + group) * WIDTH + columns
        if scale_partials is not None:
            tl.debug_barrier()  # it may replace the scale, which other threads may have loaded
            store(scale_partials + at, products * multiplier, inside)
        if shift_partials is not None:
            store(shift_partials + at, sums, inside)
    if weight_partials is not None:
        tl.store(weight_partials + (tl.program_id(0) * parts + part) * WIDTH + columns, weight_sums, inside)


def forward(
    x: Tensor, scale: Tensor, weight: Tensor | None, shift: Tensor | None, eps: float, offset: float, rounds: bool
) -> tuple[Tensor, ...]:
    width, count = x.shape[-1], x.shape[:-1].numel()
    out, inverse_rms = torch.empty_like(x), x.new_empty(count, dtype=torch.float32)
    run = _forward_launch(count, x.numel() // scale.numel(), width, eps, offset, rounds)
    run(x, weight, scale, shift, out, inverse_rms)
    return out, inverse_rms


def backward(
    grad: Tensor,
    needs: tuple[bool, ...],
    x: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    shift: Tensor | None,
    inverse_rms: Tensor,
    eps: float,
    offset: float,
    rounds: bool,
    over_x: bool,
    over_scale: bool,
) -> tuple[Tensor | None, ...]:
    width = x.shape[-1]
    run = _backward_launch(scale.numel() // width, x.numel() // scale.numel(), width, offset, rounds, x.device)
    across, parts, _ = run.grid
    grad_x = (x if over_x else torch.empty_like(x)) if needs[0] else None
    weight_partials = new_partials(needs[2], x, across * parts, width)
    if parts > 1:
        of_scale, of_shift = (new_partials(needed, x, parts, scale.numel()) for needed in (needs[1], needs[3]))
    else:
        of_scale = (scale if over_scale else torch.empty_like(scale)) if needs[1] else None
        of_shift = torch.empty_like(shift) if shift is not None and needs[3] else None
    run(grad, x, weight, scale, inverse_rms, grad_x, weight_partials, of_scale, of_shift)
    if parts > 1:
        of_scale, of_shift = sum_partials(of_scale, scale, of_shift, shift)
    return grad_x, of_scale, sum_partials(weight_partials, weight)[0], of_shift


@by_sizes
def _forward_launch(count: int, group_rows: int, width: int, eps: float, offset: float, rounds: bool) -> Launch:
    return Launch(_forward, (count,), group_rows, eps, offset, ROUND=rounds, WIDTH=width, **whole_row(width))


@by_sizes
def _backward_launch(
    groups: int, group_rows: int, width: int, offset: float, rounds: bool, device: torch.device
) -> Launch:
    programs = 2 * multiprocessors(device)
    grid = min(groups, programs), min(max(programs // groups, 1), group_rows)
    return Launch(_backward, grid, groups, group_rows, offset, ROUND=rounds, WIDTH=width, **whole_row(width))
