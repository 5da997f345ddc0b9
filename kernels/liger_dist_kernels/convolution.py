"""The short causal convolution of each channel by itself, which starts afresh at each document."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.rows import Plan, dense, load, new_partials, own_tile, store_partial, sum_partials, tile_rows
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2


def _plan(width: int) -> Plan:
    """These settings won on an H100, with 8192 tokens of 6144 channels."""
    block = min(next_power_of_2(width), 128)
    return Plan(rows=2048 // block, block=block, warps=4, programs_per_multiprocessor=8)


@triton.jit
def _convolved(
    source: tl.tuple, weight: tl.tensor, bias: tl.tensor, tile: tl.tuple, WIDTH: tl.constexpr, TAPS: tl.constexpr
) -> tl.tensor:
    x, stride, place = source
    row, column, mask = tile
    total = tl.zeros(mask.shape, tl.float32)
    if bias is not None:
        total += load(bias + column, column < WIDTH)
    for back in tl.static_range(TAPS):
        earlier = load(x + (row - back) * stride + column, mask & (place >= back))
        total += earlier * load(weight + column * TAPS + (TAPS - 1 - back), column < WIDTH)
    return total


@triton.jit(do_not_specialize=["count"])
def _forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column, mask = own_tile(count, WIDTH, ROWS, BLOCK)
    y = _convolved((x, stride, tl.load(places + row, row < count, 0)), weight, bias, (row, column, mask), WIDTH, TAPS)
    store(out + row * WIDTH + column, y * tl.sigmoid(y) if SILU else y, mask)


@triton.jit(do_not_specialize=["count"])
def _before_activation(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    places: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """The gradient before SiLU goes to `out`. `SLOTS` is the power of two that holds the taps."""
    column, slot = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :], tl.arange(0, SLOTS)[:, None]
    of_weight, of_bias = tl.zeros((SLOTS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        row = tile_rows(tile, ROWS)
        mask, place = (row < count) & (column < WIDTH), tl.load(places + row, row < count, 0)
        inner = load(grad + row * WIDTH + column, mask)
        if SILU:
            y = _convolved((x, stride, place), weight, bias, (row, column, mask), WIDTH, TAPS)
            gate = tl.sigmoid(y)
            inner *= gate * (1 + y * (1 - gate))
            store(out + row * WIDTH + column, inner, mask)
        of_bias += inner
        if weight_partials is not None:
            for back in tl.static_range(TAPS):
                earlier = load(x + (row - back) * stride + column, mask & (place >= back))
                of_weight += tl.where(slot == TAPS - 1 - back, tl.sum(inner * earlier, 0, keep_dims=True), 0.0)
    if weight_partials is not None:
        at = (tl.program_id(0).to(tl.int64) * WIDTH + column) * TAPS + slot
        tl.store(weight_partials + at, of_weight, (column < WIDTH) & (slot < TAPS))
    if bias_partials is not None:
        store_partial(bias_partials, of_bias, column, WIDTH)


@triton.jit(do_not_specialize=["count"])
def _input_gradient(
    grad: tl.tensor,
    weight: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column, mask = own_tile(count, WIDTH, ROWS, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for ahead in tl.static_range(TAPS):
        sees_it = tl.load(places + row + ahead, row + ahead < count, -1) >= ahead
        later = load(grad + (row + ahead) * WIDTH + column, mask & sees_it)
        total += later * load(weight + column * TAPS + (TAPS - 1 - ahead), column < WIDTH)
    store(out + row * WIDTH + column, total, mask)


def _with_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, places: Tensor, silu: bool) -> Tensor:
    """x: (tokens, width). weight: (width, taps). `places` is how far each token is from the start of its document."""
    x, out, (count, width), plan = _with_rows(x), x.new_empty(x.shape), x.shape, _plan(x.shape[1])
    grid, inputs = (cdiv(count, plan.rows) * cdiv(width, plan.block),), (x, weight.contiguous(), dense(bias), places)
    sizes = {"WIDTH": width, "TAPS": weight.shape[1], "ROWS": plan.rows, "BLOCK": plan.block}
    launch(_forward, grid, *inputs, out, count, x.stride(0), SILU=silu, **sizes)
    return out


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, places: Tensor, silu: bool, needs: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """The gradients of x, weight and bias, for those that `needs` names."""
    x, grad, weight, (count, width), plan = (
        _with_rows(x),
        grad.contiguous(),
        weight.contiguous(),
        x.shape,
        _plan(x.shape[1]),
    )
    sizes = {"WIDTH": width, "TAPS": weight.shape[1], "ROWS": plan.rows, "BLOCK": plan.block}
    grid, inner, of_x = plan.persistent_grid(count, width, x.device), torch.empty_like(grad) if silu else grad, None
    of_weight, of_bias = new_partials(needs[1], x, grid[0], weight.numel()), new_partials(needs[2], x, grid[0], width)
    if silu or needs[1] or needs[2]:
        tensors = x, weight, dense(bias), places, grad, inner, of_weight, of_bias
        slots = next_power_of_2(weight.shape[1])
        launch(_before_activation, grid, *tensors, count, x.stride(0), SILU=silu, SLOTS=slots, **sizes)
    if needs[0]:
        of_x = torch.empty_like(grad)
        launch(_input_gradient, (cdiv(count, plan.rows) * grid[1],), inner, weight, places, of_x, count, **sizes)
    return of_x, sum_partials(of_weight, weight)[0], sum_partials(of_bias, bias)[0]
