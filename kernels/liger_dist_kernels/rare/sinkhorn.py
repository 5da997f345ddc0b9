"""Sinkhorn's iteration on a small matrix for each token. Backward recomputes each iterate, and so keeps no history."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.rows import load
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2


@triton.jit
def _divisor(matrix: tl.tensor, eps: float, AXIS: tl.constexpr) -> tl.tensor:
    total = tl.sum(matrix, AXIS, keep_dims=True) + eps
    return tl.where(total == 0, 1.0, total)  # in the padding


@triton.jit
def _iterate(matrix: tl.tensor, times: tl.tensor, eps: float) -> tl.tensor:
    """Columns, then rows."""
    for _ in range(times):
        matrix /= _divisor(matrix, eps, 1)
        matrix /= _divisor(matrix, eps, 2)
    return matrix


@triton.jit
def _back(grad: tl.tensor, matrix: tl.tensor, eps: float, AXIS: tl.constexpr) -> tl.tensor:
    """Through the division of `matrix` by its sums."""
    divisor = _divisor(matrix, eps, AXIS)
    return (grad - tl.sum(grad * matrix, AXIS, keep_dims=True) / divisor) / divisor


@triton.jit(do_not_specialize=["count", "iterations"])
def _sinkhorn(
    logits: tl.tensor,
    grad_ptr: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    iterations: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Stores the result or, given its gradient, that of the logits."""
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None, None]
    row, column = tl.arange(0, BLOCK)[None, :, None], tl.arange(0, BLOCK)[None, None, :]
    at, inside = (token * SIZE + row) * SIZE + column, (token < count) & (row < SIZE) & (column < SIZE)
    z = tl.where(column < SIZE, load(logits + at, inside), -float("inf"))
    shares = tl.exp(z - tl.max(z, 2, keep_dims=True))
    shares /= tl.sum(shares, 2, keep_dims=True)
    start = tl.where(inside, shares + eps, 0.0)
    last = _iterate(start, iterations - 1, eps)
    if grad_ptr is None:
        tl.store(out + at, last / _divisor(last, eps, 1), inside)
    else:
        grad = tl.where(inside, _back(load(grad_ptr + at, inside), last, eps, 1), 0.0)
        for done in range(iterations - 1):
            matrix = _iterate(start, iterations - 2 - done, eps)
            grad = tl.where(inside, _back(grad, matrix / _divisor(matrix, eps, 1), eps, 2), 0.0)
            grad = tl.where(inside, _back(grad, matrix, eps, 1), 0.0)
        tl.store(out + at, shares * (grad - tl.sum(grad * shares, 2, keep_dims=True)), inside)


def _run(logits: Tensor, grad: Tensor | None, iterations: int, eps: float) -> Tensor:
    out, (count, size, _) = torch.empty_like(logits), logits.shape
    block = next_power_of_2(size)
    tokens = max(256 // block**2, 1)
    plan = {"SIZE": size, "TOKENS": tokens, "BLOCK": block, "num_warps": 1}
    launch(_sinkhorn, (cdiv(count, tokens),), logits, grad, out, count, iterations, eps, **plan)
    return out


def forward(logits: Tensor, iterations: int, eps: float) -> tuple[Tensor]:
    return (_run(logits, None, iterations, eps),)


def backward(grad: Tensor, needs: tuple[bool, ...], logits: Tensor, *options: Any) -> tuple[Tensor]:
    return (_run(logits, grad, *options),)
