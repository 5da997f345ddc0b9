"""PolyNorm: a weighted sum of x³, x² and x, each divided by its root mean square."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.rare.plans import whole_row
from liger_dist_kernels.rows import load
from liger_dist_kernels.runtime import launch


@triton.jit
def _power(x: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    result = tl.full(x.shape, 1.0, tl.float32)
    for _ in tl.static_range(EXPONENT):
        result *= x
    return result


@triton.jit
def _forward(
    x_ptr: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    inverse_rms: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x, y = load(x_ptr + row * WIDTH + columns, columns < WIDTH), tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(3):
        power = _power(x, 3 - i)
        inverse = tl.rsqrt(tl.sum(power * power) / WIDTH + eps)
        tl.store(inverse_rms + row * 3 + i, inverse)
        y += power * (inverse * tl.load(weight + i).to(tl.float32))
    store(out + row * WIDTH + columns, y + tl.load(bias).to(tl.float32), columns < WIDTH)


@triton.jit
def _backward(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight: tl.tensor,
    inverse_rms: tl.tensor,
    grad_x: tl.tensor,
    partials: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside, rows = row * WIDTH + columns, columns < WIDTH, tl.num_programs(0).to(tl.int64)
    x, grad, total = load(x_ptr + at, inside), load(grad_ptr + at, inside), tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(3):
        lower, inverse = _power(x, 2 - i), tl.load(inverse_rms + row * 3 + i)
        normed = lower * x * inverse
        along = tl.sum(grad * normed)
        tl.store(partials + i * rows + row, along)
        total += lower * (grad - normed * (along / WIDTH)) * ((3 - i) * inverse * tl.load(weight + i).to(tl.float32))
    tl.store(partials + 3 * rows + row, tl.sum(grad))
    if grad_x is not None:
        store(grad_x + at, total, inside)


def forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    width, count = x.shape[-1], x.shape[:-1].numel()
    out, inverse_rms = torch.empty_like(x), x.new_empty(count, 3, dtype=torch.float32)
    launch(_forward, (count,), x, weight, bias, out, inverse_rms, eps, WIDTH=width, **whole_row(width))
    return out, inverse_rms


def backward(
    grad: Tensor, needs: tuple[bool, ...], x: Tensor, weight: Tensor, bias: Tensor, inverse_rms: Tensor, eps: float
) -> tuple[Tensor | None, ...]:
    width, count = x.shape[-1], len(inverse_rms)
    grad_x, partials = torch.empty_like(x) if needs[0] else None, inverse_rms.new_empty(4, count)
    launch(_backward, (count,), grad, x, weight, inverse_rms, grad_x, partials, WIDTH=width, **whole_row(width))
    sums = partials.sum(1)
    return grad_x, sums[:3], sums[3].view(bias.shape)
