"""Mix each token's residual streams: `mix @ x + gain ⊗ update`, summed in fp32. x: (tokens, streams, width)."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.rows import load
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2


@triton.jit
def _forward(
    x: tl.tensor,
    mix: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    INS: tl.constexpr,
    OUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, row = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None]
    column, own = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :], token * OUTS + row
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for i in tl.static_range(INS):
        sums += load(mix + own * INS + i, row < OUTS) * load(x + (token * INS + i) * WIDTH + column, column < WIDTH)
    if update is not None:
        sums += load(gain + own, row < OUTS) * load(update + token * WIDTH + column, column < WIDTH)
    store(out + own * WIDTH + column, sums, (row < OUTS) & (column < WIDTH))


@triton.jit
def _backward(
    grad_ptr: tl.tensor,
    x: tl.tensor,
    mix: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    grad_x: tl.tensor,
    grad_update: tl.tensor,
    partials: tl.tensor,
    INS: tl.constexpr,
    OUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, row = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None]
    column, own = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :], token * OUTS + row
    inside = column < WIDTH
    grad = load(grad_ptr + own * WIDTH + column, (row < OUTS) & inside)
    partials += ((token * tl.num_programs(1) + tl.program_id(1)) * OUTS + row) * (INS + 1)
    for i in tl.static_range(INS):
        at = (token * INS + i) * WIDTH + column
        tl.store(partials + i, tl.sum(grad * load(x + at, inside), 1, keep_dims=True), row < OUTS)
        if grad_x is not None:
            store(grad_x + at, tl.sum(grad * load(mix + own * INS + i, row < OUTS), 0, keep_dims=True), inside)
    if update is not None:
        at = token * WIDTH + column
        tl.store(partials + INS, tl.sum(grad * load(update + at, inside), 1, keep_dims=True), row < OUTS)
        if grad_update is not None:
            store(grad_update + at, tl.sum(grad * load(gain + own, row < OUTS), 0, keep_dims=True), inside)


def _plan(x: Tensor, mix: Tensor) -> tuple[tuple[int, int], dict[str, Any]]:
    (count, outs, ins), width = mix.shape, x.shape[-1]
    rows = next_power_of_2(outs)
    block = min(next_power_of_2(width), 1024 if rows <= 4 else 512)
    return (count, cdiv(width, block)), {"INS": ins, "OUTS": outs, "WIDTH": width, "ROWS": rows, "BLOCK": block}


def forward(x: Tensor, mix: Tensor, update: Tensor | None, gain: Tensor | None) -> tuple[Tensor]:
    out, (grid, plan) = x.new_empty(*mix.shape[:2], x.shape[-1]), _plan(x, mix)
    launch(_forward, grid, x, mix, update, gain, out, **plan)
    return (out,)


def backward(
    grad: Tensor, needs: tuple[bool, ...], x: Tensor, mix: Tensor, update: Tensor | None, gain: Tensor | None
) -> tuple[Tensor | None, ...]:
    grid, plan = _plan(x, mix)
    grad_x = torch.empty_like(x) if needs[0] else None
    grad_update = torch.empty_like(update) if needs[2] and update is not None else None
    partials = x.new_empty(*grid, mix.shape[1], mix.shape[2] + 1, dtype=torch.float32)
    launch(_backward, grid, grad, x, mix, update, gain, grad_x, grad_update, partials, **plan)
    sums = partials.sum(1)
    return grad_x, sums[..., :-1], grad_update, None if gain is None else sums[..., -1]
