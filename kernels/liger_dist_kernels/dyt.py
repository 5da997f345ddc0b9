"""Dynamic tanh: `weight * tanh(alpha * x) + bias`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store, tanh
from liger_dist_kernels.rows import (
    Plan,
    as_rows,
    dense,
    load,
    new_partials,
    new_rows,
    own_tile,
    store_partial,
    sum_partials,
    tile_rows,
)
from liger_dist_kernels.runtime import Launch, by_sizes, cdiv, next_power_of_2


def _forward_plan(width: int) -> Plan:
    block = min(next_power_of_2(width), 1024)
    return Plan(rows=4096 // block, block=block, warps=4)


def _backward_plan(width: int) -> Plan:
    block = min(next_power_of_2(width), 1024)
    # Won on an H100 at 65536 x 4096.
    return Plan(rows=2048 // block, block=block, warps=8, stages=4, programs_per_multiprocessor=2)


@triton.jit(do_not_specialize=["count"])
def _forward(
    x_ptr: tl.tensor,
    alpha: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column, mask = own_tile(count, WIDTH, ROWS, BLOCK)
    y = tanh(load(x_ptr + row * x_stride + column, mask) * tl.load(alpha).to(tl.float32))
    if weight is not None:
        y *= load(weight + column, column < WIDTH)
    if bias is not None:
        y += load(bias + column, column < WIDTH)
    store(out + row * WIDTH + column, y, mask)


@triton.jit(do_not_specialize=["count"])
def _backward(
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    alpha_ptr: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    alpha_partials: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    grad_stride: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    alpha = tl.load(alpha_ptr).to(tl.float32)
    multiplier = 1.0 if weight is None else load(weight + column, column < WIDTH)
    alpha_sums = tl.zeros((ROWS, BLOCK), tl.float32)
    weight_sums, bias_sums = alpha_sums, alpha_sums
    for tile in tl.range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = tile_rows(tile, ROWS)
        mask = (row < count) & (column < WIDTH)
        x, grad = load(x_ptr + row * x_stride + column, mask), load(grad_ptr + row * grad_stride + column, mask)
        y = tanh(x * alpha)
        inner = grad * multiplier * (1 - y * y)
        alpha_sums += inner * x
        weight_sums += grad * y
        bias_sums += grad
        if grad_x is not None:
            store(grad_x + row * WIDTH + column, inner * alpha, mask)
    if alpha_partials is not None:
        tl.store(alpha_partials + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.sum(alpha_sums))
    if bias_partials is not None:
        store_partial(bias_partials, bias_sums, column, WIDTH)
    if weight_partials is not None:
        store_partial(weight_partials, weight_sums, column, WIDTH)


@by_sizes
def _forward_launch(size: int, width: int, stride: int) -> Launch:
    count, (rows, block, warps, *_) = size // (width or 1), _forward_plan(width)
    grid = (cdiv(count, rows) * cdiv(width, block),)
    return Launch(_forward, grid, count, stride, num_warps=warps, WIDTH=width, ROWS=rows, BLOCK=block)


@by_sizes
def _backward_launch(size: int, width: int, strides: tuple[int, int], device: torch.device) -> Launch:
    count, plan = size // (width or 1), _backward_plan(width)
    tiling = {"ROWS": plan.rows, "BLOCK": plan.block, "STAGES": plan.stages, "num_warps": plan.warps}
    return Launch(_backward, plan.persistent_grid(count, width, device), count, *strides, WIDTH=width, **tiling)


def forward(x: Tensor, alpha: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    width, out = x.shape[-1], new_rows(x)
    x, stride = as_rows(x, out, width)
    _forward_launch(x.numel(), width, stride)(x, alpha, dense(weight), dense(bias), out)
    return out


def backward(
    grad: Tensor, x: Tensor, alpha: Tensor, weight: Tensor | None, bias: Tensor | None, needs: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """The gradients of x, alpha, weight and bias, for those that `needs` names."""
    width = x.shape[-1]
    grad_x = new_rows(x) if needs[0] else None
    order = x.contiguous() if grad_x is None else grad_x
    x, x_stride = as_rows(order if grad_x is None else x, order, width)
    grad, grad_stride = as_rows(grad, order, width)
    run = _backward_launch(x.numel(), width, (x_stride, grad_stride), x.device)
    programs, blocks, _ = run.grid
    alpha_partials = new_partials(needs[1], x, programs * blocks, 1)
    weight_partials, bias_partials = (new_partials(need, x, programs, width) for need in needs[2:])
    run(x, grad, alpha, dense(weight), grad_x, alpha_partials, weight_partials, bias_partials)
    return grad_x, sum_partials(alpha_partials, alpha)[0], *sum_partials(weight_partials, weight, bias_partials, bias)
