"""`rms_norm(x) @ weight` in fp32, for a weight of few columns, in one pass over x in each direction.

TF32 holds bf16 and fp16 values exactly. With an fp32 operand the products are IEEE.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.rows import load, tile_rows
from liger_dist_kernels.runtime import cdiv, launch, multiprocessors, next_power_of_2


@triton.jit(do_not_specialize=["count"])
def _forward(
    x_ptr: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    inverse_rms: tl.tensor,
    count: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    OUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, output = tile_rows(tl.program_id(0), ROWS), tl.arange(0, PADDED)[None, :]
    sums, squares = tl.zeros((ROWS, PADDED), tl.float32), tl.zeros((ROWS, STEP), tl.float32)
    for start in range(0, WIDTH, STEP):
        inner = start + tl.arange(0, STEP)
        x = load(x_ptr + row * WIDTH + inner[None, :], (row < count) & (inner[None, :] < WIDTH))
        w = load(weight + inner[:, None] * OUTS + output, (inner[:, None] < WIDTH) & (output < OUTS))
        sums = tl.dot(x, w, sums, input_precision=PRECISION)
        squares += x * x
    inverse = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + eps)
    tl.store(inverse_rms + row, inverse, row < count)
    tl.store(out + row * OUTS + output, sums * inverse, (row < count) & (output < OUTS))


@triton.jit(do_not_specialize=["count"])
def _backward(
    grad_ptr: tl.tensor,
    along: tl.tensor,
    x_ptr: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    partials: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    OUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`grad_ptr` holds the gradient of `x @ weight`, and `along` what each row's norm adds, as a multiple of x."""
    for first in tl.static_range(0, BLOCK, STEP):  # once, unless the card is too small for that
        column, output = (tl.program_id(0) * BLOCK + first + tl.arange(0, STEP))[None, :], tl.arange(0, PADDED)
        in_weight = (output[:, None] < OUTS) & (column < WIDTH)
        w, sums = load(weight + column * OUTS + output[:, None], in_weight), tl.zeros((PADDED, STEP), tl.float32)
        for tile in range(tl.program_id(1), tl.cdiv(count, ROWS), tl.num_programs(1)):
            row = tile_rows(tile, ROWS)
            inside = (row < count) & (column < WIDTH)
            x = load(x_ptr + row * WIDTH + column, inside)
            grad = load(grad_ptr + row * OUTS + output[None, :], (row < count) & (output[None, :] < OUTS))
            if PRECISION is None:  # to the nearest TF32 value, where the tensor cores would truncate
                nearest = ((grad.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
                grad = tl.where(grad == grad, nearest, grad)
            if grad_x is not None:
                through = tl.dot(grad, w, input_precision=PRECISION)
                store(grad_x + row * WIDTH + column, through + x * load(along + row, row < count), inside)
            if partials is not None:
                sums = tl.dot(tl.trans(grad), x, sums, input_precision=PRECISION)
        if partials is not None:
            at = (tl.program_id(1).to(tl.int64) * WIDTH + column) * OUTS + output[:, None]
            tl.store(partials + at, sums, in_weight)


def _plan(x: Tensor, weight: Tensor) -> dict[str, Any]:
    padded, precision = (
        max(next_power_of_2(weight.shape[1]), 16),
        "ieee" if 4 in (x.itemsize, weight.itemsize) else None,
    )
    tile = {"ROWS": 32 if padded <= 64 else 16, "STEP": min(max(4096 // padded, 16), 128), "PADDED": padded}
    return {
        "WIDTH": len(weight),
        "OUTS": weight.shape[1],
        "PRECISION": precision,
        **tile,
        "num_stages": 2 + (padded <= 64),
    }


def forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    out, plan = x.new_empty(len(x), weight.shape[1], dtype=torch.float32), _plan(x, weight)
    inverse_rms = out.new_empty(len(x), 1)
    launch(_forward, (cdiv(len(x), plan["ROWS"]),), x, weight, out, inverse_rms, len(x), eps, **plan)
    return out, out, inverse_rms


def backward(
    grad: Tensor, needs: tuple[bool, ...], x: Tensor, weight: Tensor, out: Tensor, inverse_rms: Tensor, eps: float
) -> tuple[Tensor | None, ...]:
    plan, scaled = _plan(x, weight), grad * inverse_rms
    along = (scaled * out).sum(1, keepdim=True).mul_(inverse_rms).div_(-len(weight))
    blocks = cdiv(len(weight), plan["STEP"])
    grid = blocks, min(max(4 * multiprocessors(x.device) // blocks, 1), cdiv(len(x), plan["ROWS"]))
    grad_x = torch.empty_like(x) if needs[0] else None
    partials = out.new_empty(grid[1], *weight.shape) if needs[1] else None
    launch(_backward, grid, scaled, along, x, weight, grad_x, partials, len(x), **plan, BLOCK=plan["STEP"])
    return grad_x, None if partials is None else partials.sum(0)
