"""Attention over depth: each token's mean of its blocks, weighted by the softmax of `query · rms_norm(block)`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.rare.plans import whole_row
from liger_dist_kernels.rows import load, new_partials, sum_partials
from liger_dist_kernels.runtime import launch, multiprocessors, next_power_of_2


@triton.jit(do_not_specialize=["depth", "count"])
def _forward(
    blocks: tl.tensor,
    query_ptr: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    depth: tl.tensor,
    count: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    query, sums = load(query_ptr + columns, columns < WIDTH), tl.zeros((BLOCK,), tl.float32)
    top, total = -3e38, 0.0
    for index in range(depth):
        v = load(blocks + (tl.cast(index, tl.int64) * count + token) * WIDTH + columns, columns < WIDTH)
        inverse = tl.rsqrt(tl.sum(v * v) / WIDTH + eps)
        score = tl.sum(v * query) * inverse
        tl.store(statistics + (token * depth + index) * 2, score)
        tl.store(statistics + (token * depth + index) * 2 + 1, inverse)
        new_top = tl.maximum(top, score)
        decay, share = tl.exp(top - new_top), tl.exp(score - new_top)
        sums = sums * decay + share * v
        top, total = new_top, total * decay + share
    store(out + token * WIDTH + columns, sums * (1 / total), columns < WIDTH)


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0.0))


@triton.jit(do_not_specialize=["depth", "count"])
def _backward(
    grad_ptr: tl.tensor,
    blocks: tl.tensor,
    query_ptr: tl.tensor,
    statistics: tl.tensor,
    grad_blocks: tl.tensor,
    partials: tl.tensor,
    depth: tl.tensor,
    count: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns, levels = tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    inside = columns < WIDTH
    query, query_sums = load(query_ptr + columns, inside), tl.zeros((BLOCK,), tl.float32)
    for number in range(tl.program_id(0), count, tl.num_programs(0)):
        token = tl.cast(number, tl.int64)
        grad, own = load(grad_ptr + token * WIDTH + columns, inside), statistics + token * depth * 2
        scores = tl.load(own + levels * 2, levels < depth, -float("inf"))
        shares = tl.exp(scores - tl.max(scores))
        shares /= tl.sum(shares)
        along = tl.zeros((DEPTH,), tl.float32)
        for index in range(depth):
            v = load(blocks + (tl.cast(index, tl.int64) * count + token) * WIDTH + columns, inside)
            along = tl.where(levels == index, tl.sum(v * grad), along)
        score_grads = shares * (along - tl.sum(shares * along))
        for index in range(depth):
            at = (tl.cast(index, tl.int64) * count + token) * WIDTH + columns
            v, score, inverse = load(blocks + at, inside), tl.load(own + index * 2), tl.load(own + index * 2 + 1)
            factor = _pick(score_grads, levels == index) * inverse
            query_sums += factor * v
            if grad_blocks is not None:
                through = factor * (query - v * (score * inverse / WIDTH))
                store(grad_blocks + at, _pick(shares, levels == index) * grad + through, inside)
    if partials is not None:
        tl.store(partials + tl.program_id(0) * WIDTH + columns, query_sums, inside)


def forward(blocks: Tensor, query: Tensor, eps: float) -> tuple[Tensor, ...]:
    depth, count, width = len(blocks), blocks.shape[1:-1].numel(), blocks.shape[-1]
    out, statistics = blocks.new_empty(blocks.shape[1:]), blocks.new_empty(count, depth, 2, dtype=torch.float32)
    launch(_forward, (count,), blocks, query, out, statistics, depth, count, eps, WIDTH=width, **whole_row(width))
    return out, statistics


def backward(
    grad: Tensor, needs: tuple[bool, ...], blocks: Tensor, query: Tensor, statistics: Tensor, eps: float
) -> tuple[Tensor | None, ...]:
    (count, depth, _), width = statistics.shape, len(query)
    programs = min(count, 3 * multiprocessors(grad.device))
    grad_blocks = torch.empty_like(blocks) if needs[0] else None
    partials = new_partials(needs[1], grad, programs, width)
    arguments = grad, blocks, query, statistics, grad_blocks, partials, depth, count
    launch(_backward, (programs,), *arguments, DEPTH=max(next_power_of_2(depth), 32), WIDTH=width, **whole_row(width))
    return grad_blocks, sum_partials(partials, query)[0]
