"""Gated activations, and without `up` plain ones.

A tile is read whole before any of it is written, so an output may be one of the inputs.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.float8 import WIDEST_ROW, reserve, store_cast
from liger_dist_kernels.numerics import LOG2E, quick_exp2, quick_reciprocal, store
from liger_dist_kernels.rows import Plan, load, own_tile, row_stride
from liger_dist_kernels.runtime import Launch, by_sizes, cdiv, next_power_of_2

Scales = tuple[float, float]  # of the gate, and of the product
# The coefficients of 2u in GELU's tanh form.
_LINEAR, _CUBIC = (tl.constexpr(2 * math.sqrt(2 / math.pi) * factor) for factor in (1, 0.044715))


def _plan(width: int, whole_rows: bool) -> Plan:
    """As fast as a copy on an H100 at 65536 x 14336, in both directions."""
    block = min(next_power_of_2(width), WIDEST_ROW if whole_rows else 1024)
    return Plan(rows=max(1024 // block, 1), block=block, warps=max(block // 1024, 4))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its slope. Each is x times a distribution function.

    Instructions count here: a GEMM's epilogue has 256 copies of them, which must fit in the instruction cache.
    """
    if ACTIVATION == "gelu":
        # Abramowitz and Stegun's 26.2.17, which is good to 7.5e-8, as `0.5 + 0.5 * erf` is in fp32.
        density = 0.3989422804014327 * quick_exp2(x * x * (-0.5 * LOG2E))
        t = quick_reciprocal(1 + 0.2316419 * tl.abs(x))
        tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (t * 1.330274429 - 1.821255978))))
        share = tl.where(x < 0, tail, 1 - tail)
        return x * share, share + x * density
    else:
        if ACTIVATION == "silu":
            exponent, growth = x * -LOG2E, 1.0
        else:  # (1 + tanh(u)) / 2 is sigmoid(2u)
            square = x * x
            exponent, growth = x * (square * (-LOG2E * _CUBIC) - LOG2E * _LINEAR), square * (3 * _CUBIC) + _LINEAR
        share = quick_reciprocal(1 + quick_exp2(exponent))
        return x * share, share + x * share * (1 - share) * growth


@triton.jit
def _scaled(x: tl.tensor, ACTIVATION: tl.constexpr, INNER: tl.constexpr, OUTER: tl.constexpr) -> tuple[tl.tensor, ...]:
    """`OUTER * activation(INNER * x)`, or an activation that no GEMM has in its epilogue; and its slope."""
    if ACTIVATION == "relu_squared":
        positive = tl.where(x < 0, 0.0, x)
        activated, slope = positive * positive, 2 * positive
    elif ACTIVATION == "sigmoid":
        activated = quick_reciprocal(1 + quick_exp2(x * -LOG2E))
        slope = activated * (1 - activated)
    elif ACTIVATION == "quick_gelu":
        activated, slope = activate(x * 1.702, "silu")
        activated = activated * (1 / 1.702)
    elif INNER == 1 and OUTER == 1:
        activated, slope = activate(x, ACTIVATION)
    else:
        activated, slope = activate(x * INNER, ACTIVATION)
        activated, slope = activated * OUTER, slope * (INNER * OUTER)
    return activated, slope


@triton.jit(do_not_specialize=["count"])
def _forward(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out: tl.tensor,
    cast: tl.tensor,
    scales: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    ACTIVATION: tl.constexpr,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column, mask = own_tile(count, WIDTH, ROWS, BLOCK)
    gate = load(gate_ptr + row * gate_stride + column, mask)
    up = 1.0 if up_ptr is None else load(up_ptr + row * up_stride + column, mask)
    activated, _ = _scaled(gate, ACTIVATION, INNER, OUTER)
    store(out + row * out_stride + column, activated * up, mask)
    if cast is not None:
        store_cast(cast, scales, (activated * up,), (row, column, count), out.dtype.element_ty, WIDTH)


@triton.jit(do_not_specialize=["count"])
def _backward(
    grad_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    product: tl.tensor,
    cast: tl.tensor,
    scales: tl.tensor,
    grad_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    grad_gate_stride: tl.tensor,
    grad_up_stride: tl.tensor,
    product_stride: tl.tensor,
    count: tl.tensor,
    ACTIVATION: tl.constexpr,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column, mask = own_tile(count, WIDTH, ROWS, BLOCK)
    grad = load(grad_ptr + row * grad_stride + column, mask)
    gate = load(gate_ptr + row * gate_stride + column, mask)
    up = 1.0 if up_ptr is None else load(up_ptr + row * up_stride + column, mask)
    activated, slope = _scaled(gate, ACTIVATION, INNER, OUTER)
    # This store comes first because it waits for all three loads, whichever threads made them.
    if grad_gate is not None:
        store(grad_gate + row * grad_gate_stride + column, grad * up * slope, mask)
    if grad_up is not None:
        store(grad_up + row * grad_up_stride + column, grad * activated, mask)
    if product is not None:
        store(product + row * product_stride + column, activated * up, mask)
    if cast is not None:
        grads = grad * up * slope, grad * activated
        store_cast(cast, scales, grads, (row, column, count), grad_gate.dtype.element_ty, WIDTH)


@by_sizes
def _launch(
    backward: bool, shape: torch.Size, activation: str, scales: Scales, strides: tuple[int, ...] | None, casts: bool
) -> Launch:
    """Without `strides` every tensor is contiguous."""
    width, count = shape[-1], shape[:-1].numel()
    rows, block, warps, *_ = _plan(width, casts)
    kernel, tensors = (_backward, 6) if backward else (_forward, 3)
    grid, numbers = (cdiv(count, rows) * cdiv(width, block),), (*(strides or (width,) * tensors), count)
    form = {"ACTIVATION": activation, "INNER": scales[0], "OUTER": scales[1]}
    return Launch(kernel, grid, *numbers, num_warps=warps, **form, WIDTH=width, ROWS=rows, BLOCK=block)


def _run(backward: bool, activation: str, scales: Scales, cast_for: Tensor | None, *tensors: Any) -> None:
    """`tensors` are the kernel's: its inputs, then its outputs."""
    shape = tensors[0].shape
    cast: Any = None, None
    if casts := cast_for is not None and shape[-1] <= WIDEST_ROW:
        cast = reserve(cast_for, shape[-1] * (1 + backward))
    for tensor in tensors:
        if tensor is not None and not tensor.is_contiguous():
            break
    else:
        _launch(backward, shape, activation, scales, None, casts)(*tensors, *cast)
        return
    rows, strides, staged = [], [], []
    for index, tensor in enumerate(tensors):
        stride = shape[-1] if tensor is None else row_stride(tensor)
        if stride is None:
            given, tensor, stride = tensor.detach(), tensor.detach().contiguous(), shape[-1]
            if index >= (3 if backward else 2):
                staged.append((given, tensor))
        rows.append(tensor)
        strides.append(stride)
    _launch(backward, shape, activation, scales, tuple(strides), casts)(*rows, *cast)
    for given, written in staged:
        given.copy_(written)


def forward(
    gate: Tensor,
    up: Tensor | None,
    out: Tensor,
    activation: str,
    scales: Scales = (1.0, 1.0),
    cast_for: Tensor | None = None,
) -> None:
    _run(False, activation, scales, cast_for, gate, up, out)


def backward(
    grad: Tensor,
    gate: Tensor,
    up: Tensor | None,
    grad_gate: Tensor | None,
    grad_up: Tensor | None,
    product: Tensor | None,
    activation: str,
    scales: Scales = (1.0, 1.0),
    cast_for: Tensor | None = None,
) -> None:
    """Fills those of the three outputs that are given. The cast to FP8 is that of both gradients, side by side."""
    _run(True, activation, scales, cast_for, grad, gate, up, grad_gate, grad_up, product)
