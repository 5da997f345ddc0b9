"""Neighbourhood attention. A tile of positions meets each of its shifted copies, so no scores are ever stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.rows import load
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2


@triton.jit
def _tile(length: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Positions in the sequence, the number of the sequence's first row, and columns."""
    tiles = tl.cdiv(length, ROWS)
    position = (tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS))[:, None]
    return position, (tl.program_id(0) // tiles).to(tl.int64) * length, tl.arange(0, BLOCK)[None, :]


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.sum(a * b, 1, keep_dims=True)


@triton.jit(do_not_specialize=["length", "reach", "dilation"])
def _forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    length: tl.tensor,
    reach: tl.tensor,
    dilation: tl.tensor,
    scale: float,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position, first, column = _tile(length, ROWS, BLOCK)
    own, inside = (first + position) * SIZE + column, (position < length) & (column < SIZE)
    q, sums = load(q_ptr + own, inside) * scale, tl.zeros((ROWS, BLOCK), tl.float32)
    top, total = tl.full((ROWS, 1), -3e38, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for step in range(2 * reach + 1):
        other = position + (step - reach) * dilation
        at, exists = (first + other) * SIZE + column, (other >= 0) & (other < length)
        score = tl.where(exists, _dot(q, load(k_ptr + at, exists & (column < SIZE))), -float("inf"))
        new_top = tl.maximum(top, score)
        decay, share = tl.exp(top - new_top), tl.exp(score - new_top)
        sums = sums * decay + share * load(v_ptr + at, exists & (column < SIZE))
        top, total = new_top, total * decay + share
    total = tl.where(position < length, total, 1.0)
    store(out + own, sums * (1 / total), inside)
    tl.store(lse + first + position, top + tl.log(total), position < length)


@triton.jit(do_not_specialize=["length", "reach", "dilation"])
def _backward(
    grad_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lse: tl.tensor,
    means: tl.tensor,
    grad_q: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    length: tl.tensor,
    reach: tl.tensor,
    dilation: tl.tensor,
    scale: float,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """First for the queries, which fills `means`: each one's mean of the gradients of its probabilities."""
    position, first, column = _tile(length, ROWS, BLOCK)
    own, inside = (first + position) * SIZE + column, (position < length) & (column < SIZE)
    sums, more = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    if QUERIES:
        q, grad = load(q_ptr + own, inside), load(grad_ptr + own, inside)
        normaliser, mean = load(lse + first + position, position < length), tl.zeros((ROWS, 1), tl.float32)
        for step in range(2 * reach + 1):
            other = position + (step - reach) * dilation
            at, exists = (first + other) * SIZE + column, (other >= 0) & (other < length)
            k, v = load(k_ptr + at, exists & (column < SIZE)), load(v_ptr + at, exists & (column < SIZE))
            share = tl.exp(tl.where(exists, _dot(q * scale, k) - normaliser, -float("inf")))
            weighted = share * _dot(grad, v)
            mean += weighted
            sums += weighted * k
            more += share * k
        tl.store(means + first + position, mean, position < length)
        store(grad_q + own, (sums - mean * more) * scale, inside)
    else:
        k, v = load(k_ptr + own, inside), load(v_ptr + own, inside)
        for step in range(2 * reach + 1):
            other = position + (step - reach) * dilation
            at, exists = (first + other) * SIZE + column, (other >= 0) & (other < length) & (position < length)
            q, grad = load(q_ptr + at, exists & (column < SIZE)) * scale, load(grad_ptr + at, exists & (column < SIZE))
            share = tl.exp(tl.where(exists, _dot(q, k) - load(lse + first + other, exists), -float("inf")))
            sums += share * (_dot(grad, v) - load(means + first + other, exists)) * q
            more += share * grad
        store(grad_k + own, sums, inside)
        store(grad_v + own, more, inside)


def _launch(kernel: Any, tensors: tuple[Tensor, ...], window: int, dilation: int, scale: float, **form: bool) -> None:
    *lead, length, size = tensors[0].shape
    block = next_power_of_2(size)
    rows, reach = max(2048 // block, 1), min(window // 2, (length - 1) // dilation)
    grid = (torch.Size(lead).numel() * cdiv(length, rows),)
    launch(kernel, grid, *tensors, length, reach, dilation, scale, **form, SIZE=size, ROWS=rows, BLOCK=block)


def forward(q: Tensor, k: Tensor, v: Tensor, window: int, dilation: int, scale: float) -> tuple[Tensor, ...]:
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
    _launch(_forward, (q, k, v, out, lse), window, dilation, scale)
    return out, lse


def backward(
    grad: Tensor, needs: tuple[bool, ...], q: Tensor, k: Tensor, v: Tensor, lse: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    grads, means = tuple(map(torch.empty_like, (q, k, v))), torch.empty_like(lse)
    for queries in (True, False) if any(needs[1:]) else (True,):
        _launch(_backward, (grad, q, k, v, lse, means, *grads), *options, QUERIES=queries)
    return grads
