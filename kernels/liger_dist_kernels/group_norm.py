"""GroupNorm. A program walks one group of one sample twice: to measure it, then to write it.

The size of a channel is a sequence length or an image size, so nothing is specialised on it. Each kernel instead holds
its body twice, and takes the copy with 16-byte accesses when the size allows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.rows import dense, load, new_partials, sum_partials
from liger_dist_kernels.runtime import Launch, by_sizes, next_power_of_2


@triton.jit
def _channels(
    first: tl.tensor, size: tl.tensor, GROUPS: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """For a column of the group's channels: their offsets in x, their places in the weight, and which of them exist."""
    channel = (first + tl.arange(0, ROWS))[:, None]
    start = (tl.program_id(0).to(tl.int64) * CHANNELS + channel) * size
    return start, tl.program_id(0) % GROUPS * CHANNELS + channel, channel < CHANNELS


@triton.jit
def _normalise_group(
    x_ptr: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    moments: tl.tensor,
    size: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = tl.arange(0, BLOCK)[None, :]
    elements = size.to(tl.float32) * CHANNELS
    # Sums are taken about the first tile's mean, so that the variance doesn't cancel in a group far from zero.
    start, _index, live = _channels(0, size, GROUPS, CHANNELS, ROWS)
    shift = tl.sum(load(x_ptr + start + lane, live & (lane < size))) / (tl.minimum(size, BLOCK) * min(ROWS, CHANNELS))
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    squares = sums
    for first in range(0, CHANNELS, ROWS):
        start, _index, live = _channels(first, size, GROUPS, CHANNELS, ROWS)
        for done in range(0, size, BLOCK):
            mask = live & (done + lane < size)
            x = tl.where(mask, load(x_ptr + start + done + lane, mask) - shift, 0.0)
            sums += x
            squares += x * x
    mean = tl.sum(sums) / elements
    scale = tl.rsqrt(tl.maximum(tl.sum(squares) / elements - mean * mean, 0.0, tl.PropagateNan.ALL) + eps)
    tl.store(moments, shift)
    tl.store(moments + 1, mean)
    tl.store(moments + 2, scale)
    for first in range(0, CHANNELS, ROWS):
        start, index, live = _channels(first, size, GROUPS, CHANNELS, ROWS)
        multiplier = scale if weight is None else scale * load(weight + index, live)
        offset = 0.0 if bias is None else load(bias + index, live)
        for done in range(0, size, BLOCK):
            mask = live & (done + lane < size)
            x = load(x_ptr + start + done + lane, mask) - shift - mean
            store(out + start + done + lane, x * multiplier + offset, mask)


@triton.jit(do_not_specialize=["size"])
def _forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    moments: tl.tensor,
    size: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    moments += tl.program_id(0).to(tl.int64) * 3
    if size % 8 == 0:
        _normalise_group(x, weight, bias, out, moments, size // 8 * 8, eps, GROUPS, CHANNELS, ROWS, BLOCK)
    else:
        _normalise_group(x, weight, bias, out, moments, size, eps, GROUPS, CHANNELS, ROWS, BLOCK)


@triton.jit
def _differentiate_group(
    tensors: tl.tuple,
    weight: tl.tensor,
    grad_x: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    size: tl.tensor,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    x_ptr, grad_ptr, moments = tensors
    shift, mean, scale = tl.load(moments), tl.load(moments + 1), tl.load(moments + 2)
    lane = tl.arange(0, BLOCK)[None, :]
    sample = (tl.program_id(0) // GROUPS).to(tl.int64) * (GROUPS * CHANNELS)
    alongs = tl.zeros((ROWS, 1), tl.float32)
    levels = alongs
    for first in range(0, CHANNELS, ROWS):
        start, index, live = _channels(first, size, GROUPS, CHANNELS, ROWS)
        multiplier = 1.0 if weight is None else load(weight + index, live)
        products = tl.zeros((ROWS, BLOCK), tl.float32)
        grads = products
        for done in range(0, size, BLOCK):
            mask = live & (done + lane < size)
            grad = load(grad_ptr + start + done + lane, mask)
            products += grad * (load(x_ptr + start + done + lane, mask) - shift - mean)
            grads += grad
        weight_sums, bias_sums = tl.sum(products, 1, keep_dims=True) * scale, tl.sum(grads, 1, keep_dims=True)
        if weight_partials is not None:
            tl.store(weight_partials + sample + index, weight_sums, mask=live)
        if bias_partials is not None:
            tl.store(bias_partials + sample + index, bias_sums, mask=live)
        alongs += weight_sums * multiplier
        levels += bias_sums * multiplier
    if grad_x is not None:
        elements = size.to(tl.float32) * CHANNELS
        along, level = tl.sum(alongs) / elements * scale, tl.sum(levels) / elements
        # A group of one element has a gradient of exactly zero, which a fused multiply-subtract would miss.
        scale = tl.where(elements > 1, scale, 0.0)
        for first in range(0, CHANNELS, ROWS):
            start, index, live = _channels(first, size, GROUPS, CHANNELS, ROWS)
            multiplier = 1.0 if weight is None else load(weight + index, live)
            for done in range(0, size, BLOCK):
                offset, mask = start + done + lane, live & (done + lane < size)
                x = load(x_ptr + offset, mask) - shift - mean
                store(grad_x + offset, (load(grad_ptr + offset, mask) * multiplier - level - x * along) * scale, mask)


@triton.jit(do_not_specialize=["size"])
def _backward(
    x: tl.tensor,
    grad: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    size: tl.tensor,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tensors = x, grad, moments + tl.program_id(0).to(tl.int64) * 3
    if size % 8 == 0:
        _differentiate_group(
            tensors, weight, grad_x, weight_partials, bias_partials, size // 8 * 8, GROUPS, CHANNELS, ROWS, BLOCK
        )
    else:
        _differentiate_group(
            tensors, weight, grad_x, weight_partials, bias_partials, size, GROUPS, CHANNELS, ROWS, BLOCK
        )


@by_sizes
def _launch(backward: bool, shape: torch.Size, groups: int, *eps: float) -> Launch:
    """`ROWS` is channels at a time. The tiling won on an H100 at the benchmark's shape."""
    channels = shape[1] // groups
    rows = min(next_power_of_2(channels), 8)
    kernel, warps = (_backward, 8) if backward else (_forward, 4)
    constants = {"GROUPS": groups, "CHANNELS": channels, "ROWS": rows, "BLOCK": 4096 // rows}
    return Launch(kernel, (shape[0] * groups,), shape[2:].numel(), *eps, num_warps=warps, **constants)


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """The result, and for each group a rough mean, its correction and the scale. x is not empty."""
    x, shape = x.contiguous(), x.shape
    out, moments = torch.empty_like(x), x.new_empty(shape[0], groups, 3, dtype=torch.float32)
    _launch(False, shape, groups, eps)(x, dense(weight), dense(bias), out, moments)
    return out, moments


def backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, moments: Tensor, needs: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """The gradients of x, weight and bias, for those that `needs` names."""
    x, shape = x.contiguous(), x.shape
    grad_x = torch.empty_like(x) if needs[0] else None
    partials = new_partials(needs[1], x, shape[0], shape[1]), new_partials(needs[2], x, shape[0], shape[1])
    _launch(True, shape, moments.shape[1])(x, grad.contiguous(), moments.contiguous(), dense(weight), grad_x, *partials)
    return grad_x, *sum_partials(partials[0], weight, partials[1], bias)
